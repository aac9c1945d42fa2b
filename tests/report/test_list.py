import json
import os
import subprocess
from pathlib import Path

import pytest
from support import cli

from stoker.runs.folder import holding

EXPERIMENTS = ["a/base", "a/base@2", "a/lr=0.1", "b/base"]
ALL = [f"{name}/seed{seed}" for name in EXPERIMENTS for seed in (0, 1)]


def listed(*words):
    result = cli("list", "--json", *words)
    assert result.exit_code == 0, result.stderr
    return {run["name"]: run["status"] for run in json.loads(result.stdout)["runs"]}


@pytest.fixture
def runs(write_seeds):
    for name in EXPERIMENTS:
        write_seeds(name, [1.0, 2.0])


@pytest.mark.parametrize(
    "pattern",
    [
        "a",
        "base",
        "base*",
        "a/base",
        "a/base/",
        "/b",
        "a/*",
        "*/base",
        "seed1",
        "lr=*",
        "a/**/seed0",
        "base@[0-9]",
    ],
)
def test_a_pattern_matches_what_git_would_ignore(runs, pattern):
    subprocess.run(["git", "init", "-q"], cwd="runs", check=True)
    Path("runs/.gitignore").write_text(pattern)
    words = ["git", "check-ignore", *ALL]
    ignored = subprocess.run(words, cwd="runs", capture_output=True, text=True).stdout.split()
    assert list(listed(pattern)) == ignored


def test_later_patterns_take_away_and_add_again(runs):
    assert list(listed("a", "!base*", "a/base/seed1")) == [ALL[1], *ALL[4:6]]
    assert list(listed("!a")) == ALL[6:]


def test_paths_and_list_files(runs):
    Path("runs/notes.txt").touch()
    Path("paper.txt").write_text("# table 1\n\nruns/b\r\na/lr=*\n!seed1\n")
    assert list(listed("--from", "paper.txt")) == ["a/lr=0.1/seed0", "b/base/seed0"]
    Path("paper.txt").write_text(Path("paper.txt").read_text("utf-8-sig"), "utf-16")
    assert list(listed("--from", "paper.txt")) == ["a/lr=0.1/seed0", "b/base/seed0"]
    assert list(listed("runs/b/", "runs/notes.txt")) == list(listed("runs/b/*")) == ALL[6:]
    assert list(listed(Path("runs/b").absolute())) == ALL[6:]
    assert list(listed("runs")) == ALL
    Path("runs/b").rename("archive")
    assert list(listed("archive")) == ["archive/base/seed0", "archive/base/seed1"]
    assert "No run matches typo" in cli("list", "a", "typo").stderr
    assert "--from" in cli("list", "paper.txt").stderr


def test_statuses(write_run):
    planned = [f"seed{seed}" for seed in (0, 1, 2, 3, 10)]
    statuses = ["finished", "running", "running", "failed"]
    folders = [
        write_run("g/base", seed=n, status=s, planned=planned) for n, s in enumerate(statuses)
    ]
    with holding(folders[1]):
        found = list(listed().values())
    assert found == ["finished", "running", "interrupted", "failed", "pending"]
    assert list(listed("--status", "failed")) == ["g/base/seed3"]


def test_no_runs_is_no_error():
    assert listed() == {}
    assert "no runs" in cli("list").stderr


DAMAGE = [b"", b'{"format": 1, "sta', b"\xff\x00\xfe", b"[]", b'{"format": 1}', b'{"format": 99}']
COMMANDS = [["list"], ["list", "--json"], ["compare", "--epoch", "last"], ["report"]]


def test_stray_and_damaged_files_do_no_harm(runs, compared):
    before = listed(), compared()
    for number, content in enumerate(DAMAGE):
        Path(f"runs/a/base/junk{number}").mkdir()
        Path(f"runs/a/base/junk{number}/run.json").write_bytes(content)
    for name in ("runs/.DS_Store", "runs/a/notes.txt", "runs/a/base/seed0/.partial-run.json"):
        Path(name).write_text("{")
    Path("runs/odd/run.json").mkdir(parents=True)
    Path("runs/a/loop").symlink_to("..")
    Path("runs/a/self").symlink_to("self")
    Path("runs/a/gone").symlink_to("nowhere")
    Path("runs/latest").symlink_to("b/base")
    Path("runs/a/base/again").symlink_to("seed0")
    os.mkfifo("runs/b/run.json")
    assert (listed(), compared()) == before
    assert "junk0: its run.json cannot be read" in cli("list").stderr
    assert [cli(*words).exit_code for words in COMMANDS] == [0] * 4


@pytest.mark.parametrize("value", [None, "text", -3, [[]], {"a": {"b": []}}])
def test_no_value_in_a_record_stops_a_command(write_run, value):
    optional = ["planned", "samples", "auto", "hardware", "versions", "seconds", "error", "started"]
    for key in [*json.loads((write_run("g/base") / "run.json").read_text()), *optional]:
        file = write_run(f"g/{key}") / "run.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {key: value}))
    for words in [*COMMANDS, ["compare", "--baseline", "base"]]:
        assert cli(*words).exit_code == 0


def test_a_damaged_member_is_still_counted(write_seeds):
    folders = write_seeds("g/base", [1.0, 2.0], planned=["seed0", "seed1"])
    (folders[1] / "run.json").write_text("{")
    assert list(listed().values()) == ["finished", "unreadable"]
    assert "1/2" in cli("compare").stdout


def test_a_fork_does_not_wait_for_its_parents_siblings(write_run):
    write_run("g/base@2", planned=["seed0", "seed1"], parent={"step": 20})
    assert listed() == {"g/base@2/seed0": "finished"}
