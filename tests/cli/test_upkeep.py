"""`tag`, `watch`, `clean`, and what `list` shows of a running run."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from stopping import Crash, Stopper, crash, interrupt
from support import cli, houses, logged, record, weights_bytes, write_config

import stoker
from stoker.report.watching import screen
from stoker.runs import cleaning
from stoker.runs.folder import holding
from stoker.runs.selection import runs_under

RUN = Path("runs/houses/base/seed0")
KEEP_ALL = {"checkpoint": {"every": "2 steps", "keep": "all"}}


def train(config="houses.yaml", stop=None, **settings):
    if not Path(config).exists():
        write_config(config, **KEEP_ALL)
    if stop is None:
        return stoker.train(config, settings, verbose=0)[0].directory
    with pytest.raises((Crash, KeyboardInterrupt)):
        stoker.train(config, settings | {"callbacks": [stop]}, verbose=0)
    return None


def listed(*words):
    return {each["name"]: each for each in json.loads(cli("list", "--json", *words).stdout)["runs"]}


def files(folder="runs"):
    return {path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock"}


def steps(folder=RUN):
    return sorted(int(path.name[5:]) for path in folder.glob("checkpoints/step-*"))


def clean(*words):
    result = cli("clean", "--yes", *words)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def test_tags_select_and_pass_from_an_experiment_to_its_runs():
    train(seeds=2), train(name="other", epochs=1)
    assert cli("tag", "houses/base", "paper", "draft", "--note", "Table \x1b2").exit_code == 0
    cli("tag", "houses/base/seed1", "odd")
    cli("tag", "houses/base", "--remove", "draft")
    assert {k: v["tags"] for k, v in listed("--tag", "paper").items()} == {
        "houses/base/seed0": ["paper"],
        "houses/base/seed1": ["paper", "odd"],
    }
    assert list(listed("tag:paper", "!tag:odd")) == ["houses/base/seed0"]
    assert r"paper, odd  Table \x1b2" in cli("list").stdout
    (setting,) = json.loads(cli("compare", "--json", "--tag", "paper").stdout)["settings"]
    assert setting["n"] == 2
    assert "paper" in cli("list", "--tag", "papre").stderr
    assert "its experiment" in cli("tag", RUN, "--remove", "paper").stderr
    assert cli("tag", RUN, "two words").exit_code == 2

    (RUN / "tags.json").write_text("[")
    assert len(listed()) == 3 and cli("tag", RUN, "new").exit_code == 1
    assert cli("clean", "!tag:odd", "--yes").exit_code == 1 and len(steps()) == 4


def test_a_tag_set_in_training_survives_it_and_a_resume():
    train(stop=Stopper(3, lambda: (cli("tag", RUN, "live"), interrupt())))
    train()
    assert listed()["houses/base/seed0"]["tags"] == ["live"]


def test_list_shows_a_running_runs_step_and_latest_score(monkeypatch):
    monkeypatch.setattr("stoker.runs.live._SECONDS", 0.01)
    seen = []

    def look():
        while not (file := RUN / ".step").exists() or file.read_text() != "7":
            time.sleep(0.01)
        seen.extend([listed()["houses/base/seed0"], cli("list").stdout])

    train(checkpoint={"every": "100 steps"}, callbacks=[Stopper(7, look)])
    (live, text), (trained, validated, *_) = seen, logged(RUN)
    assert (live["status"], live["steps"], validated["step"]) == ("running", 7, 4)
    assert live["metrics"]["valid"] == validated["metrics"]
    assert live["metrics"]["train"] == {"loss": trained["metrics"]["loss"]}
    assert "7/8" in text and not (RUN / ".step").exists()


def test_watch_writes_plain_lines_and_ends_with_the_run(monkeypatch):
    monkeypatch.setattr("stoker.report.watching._BETWEEN_RUNS", 0)
    train()
    finished, holds = record(RUN), holding(RUN)
    (RUN / "run.json").write_text(json.dumps(finished | {"status": "running"}))
    holds.__enter__()
    sleeps = []

    def meanwhile(seconds):
        sleeps.append(seconds)
        if len(sleeps) == 3:
            (RUN / "run.json").write_text(json.dumps(finished))
            holds.__exit__(None, None, None)

    monkeypatch.setattr("stoker.report.watching.sleep", meanwhile)
    first, last = cli("watch").stdout.splitlines()
    assert first.startswith("houses/base/seed0  running  step 8/8  train loss")
    assert last.startswith("houses/base/seed0  finished  step 8/8  valid") and len(sleeps) == 3
    assert cli("watch").stdout == f"{last}\n"


@pytest.mark.parametrize(("width", "height"), [(80, 24), (15, 8)])
def test_the_curves_fit_the_screen(width, height):
    train()
    lines = screen(runs_under(Path("runs")), ["mae"], width, height)
    assert len(lines) <= height
    if height > 20:
        first, last = (row["metrics"]["mae"] for row in logged(RUN) if row["split"] == "valid")
        top = next(line for line in lines if "│" in line)
        assert len(top) == width and top[12 if first > last else -1] == "█"


def test_clean_shows_first_and_a_cleaned_run_still_predicts():
    train()
    before, predicted = files(), stoker.load(RUN).predict(houses())
    for words in ((), ("--dry-run", "--yes")):
        assert "3 checkpoints, steps 2 to 6" in cli("clean", *words).stdout
    assert files() == before
    assert "3 checkpoints" in clean() and steps() == [8]
    assert cli("resume", RUN, "epochs=3").exit_code == 0
    clean("--all-checkpoints")
    assert files(RUN) == {
        each for each in before if RUN in each.parents and "step-" not in str(each)
    }
    np.testing.assert_array_equal(stoker.load(RUN).predict(houses()), predicted)
    assert train() == RUN


@pytest.mark.parametrize("answer", ["y", "n"])
def test_clean_asks_in_a_terminal(answer):
    pty = pytest.importorskip("pty")
    train()
    ours, theirs = pty.openpty()
    os.write(ours, f"{answer}\n".encode())
    code = "import sys; from stoker.cli.main import main\n"
    code += "for words in (['clean'], ['watch'], ['tag', 'houses', 'a']):\n"
    code += "    main(words, standalone_mode=False)\nassert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], stdin=theirs, check=True)
    os.close(ours), os.close(theirs)
    assert steps() == ([8] if answer == "y" else [2, 4, 6, 8])


def test_the_checkpoint_that_stays_is_whole_and_resumes_exactly():
    train(stop=Stopper(7, crash))
    (RUN / "checkpoints/step-000000006/state.safetensors").write_bytes(b"lost")
    assert "to go on" in clean("--all-checkpoints") and steps() == [4]
    assert weights_bytes(train()) == weights_bytes(train(name="unbroken"))


def test_frozen_weights_stay_while_a_checkpoint_reads_them():
    frozen = {"model": {"type": "mlp", "hidden": [512, 512]}, "freeze": ["*.weight"]}
    write_config(**KEEP_ALL, **frozen)
    train(stop=Stopper(7, crash))
    assert list(RUN.glob("checkpoints/frozen-*"))
    clean("--all-checkpoints")
    assert weights_bytes(train()) == weights_bytes(train(name="unbroken"))
    predicted = stoker.load(RUN).predict(houses())
    clean("--all-checkpoints")
    assert not (RUN / "checkpoints").exists()
    np.testing.assert_array_equal(stoker.load(RUN).predict(houses()), predicted)
    train(name="lost", stop=Stopper(7, crash))
    clean("--failed")
    assert not Path("runs/houses/lost").exists()


def test_the_only_sound_weights_stay():
    train()
    (RUN / "model.safetensors").write_bytes(b"lost")
    assert "only sound weights" in clean("--all-checkpoints") and steps() == [8]


def test_a_running_run_is_left_alone():
    def meanwhile():
        assert "it is running" in clean() and steps() == [2, 4]

    train(callbacks=[Stopper(5, meanwhile)])
    runs = runs_under(Path("runs"))
    (removal,) = cleaning.plan(runs, runs, cleaning.Wanted())
    with holding(RUN):  # as if it had been taken up since
        assert not cleaning.remove(removal)
    assert len(steps()) == 4


def test_only_stokers_files_go_and_no_link_is_followed():
    train(stop=Stopper(5, crash)), train(stop=Stopper(5, crash), name="plain")
    train(stop=Stopper(5, crash), name="linked")
    Path("runs/houses/linked").rename("linked")
    Path("runs/houses/linked").symlink_to(Path("linked").absolute())
    shutil.move(RUN / "checkpoints/step-000000002", "scratch")
    (RUN / "checkpoints/step-000000002").symlink_to(Path("scratch").absolute())
    mine = {RUN / "notes.md", RUN / "checkpoints/step-000000004/mine.pt", RUN / "code/mine.py"}
    for file in mine:
        file.parent.mkdir(exist_ok=True)
        file.touch()
    outside = files("linked") | files("scratch")
    assert "behind a link" in clean("--failed")
    assert {each for each in files(RUN.parent) if "step-000000002" not in str(each)} == mine
    assert files("linked") | files("scratch") == outside
    assert not Path("runs/houses/plain").exists()


def test_what_an_unfinished_run_starts_from_stays():
    train()
    train(stop=Stopper(1, interrupt), name="tuned", weights=str(RUN))
    train(name="base", epochs=1)
    assert "houses/tuned/seed0 needs it" in clean("--superseded") and RUN.exists()
    train(name="tuned", weights=str(RUN))
    assert "houses/tuned/seed0 started from it" in clean("--superseded")
    assert list(listed()) == ["houses/base@2/seed0", "houses/tuned/seed0"]
    assert len(stoker.load("houses/tuned").predict(houses())) == 120


def test_a_forks_checkpoint_stays_until_it_has_its_own(monkeypatch):
    def stop(run):
        raise KeyboardInterrupt

    train()
    with monkeypatch.context() as patch:
        patch.setattr("stoker.engine.run.Run.branch_off", stop)
        assert cli("resume", RUN, "epochs=3").exit_code == 130
    assert "needs step 8" in clean("--all-checkpoints") and steps() == [8]
    assert cli("resume", "runs/houses/base@2").exit_code == 0
    clean("--all-checkpoints")
    assert steps() == []


def test_a_further_set_is_listed_compared_and_drawn():
    houses(40, seed=1).to_csv("coast.csv", index=False)
    settings = {
        "valid_sets": {"coast": "coast.csv"},
        "monitor": {"metric": "mae", "split": "coast"},
    }
    train(**settings, sweep={"optimizer.lr": [0.01, 0.1]})
    scores = sorted(each["metrics"]["coast"]["mae"] for each in listed().values())
    for words in ((), ("--split", "coast"), ("--epoch", "last")):
        found = json.loads(cli("compare", "--json", *words).stdout)
        assert [each["metrics"]["coast"]["mae"]["mean"] for each in found["settings"]] == scores
        assert any("Ranked on coast mae" in note for note in found["notes"])
    assert cli("list").stdout.split()[4:6] == ["coast", "valid"]
    assert cli("report").exit_code == 0 and "coast mae" in Path("report.html").read_text()
