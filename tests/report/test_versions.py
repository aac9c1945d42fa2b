"""Which of `base`, `base@2`… a word means, and which are superseded. Nothing is trained."""

import json
import logging
import shutil
from pathlib import Path

import pytest
from support import cli

import stoker
from stoker.runs.names import locate, name_of, tell_version

ROOT = Path("runs")
OTHER = {"optimizer.lr": "0.01"}
SEEDS = ["seed0", "seed1", "seed2"]


def meant(word, **how):
    return locate(word, ROOT, **how).relative_to(ROOT).as_posix()


@pytest.fixture
def said(caplog):
    def warnings(word):
        caplog.clear()
        tell_version(word, locate(word, ROOT))
        return [each.message for each in caplog.records if each.levelno >= logging.WARNING]

    return warnings


def forked_from(folder):
    return {"parent": {"directory": f"/elsewhere/{folder}", "step": 20}, "planned": SEEDS}


@pytest.mark.parametrize(
    ("word", "expected", "is_old"),
    [
        ("g/base", "g/base@10", False),
        ("g/base/", "g/base@10", False),
        ("g", "g/base@10", False),
        ("runs/g", "g/base@10", False),
        ("g/base/seed0", "g/base@10/seed0", False),
        ("g/base@10", "g/base@10", False),
        ("g/base@9", "g/base@9", True),
        ("g/base@1", "g/base", True),
        ("g/base@1/seed0", "g/base/seed0", True),
        ("g/base@2/seed0", "g/base@2/seed0", True),
        ("runs/g/base", "g/base", True),
        ("runs/g/base@9/seed0", "g/base@9/seed0", True),
    ],
)
def test_a_name_is_the_newest_and_a_path_is_that_folder(write_run, said, word, expected, is_old):
    for name in ("base@10", "base", "base@2", "base@9"):
        write_run(f"g/{name}")
    assert meant(word) == expected
    assert said(word) == [f"Using runs/{expected}, though runs/g/base@10 is newer."] * is_old


@pytest.mark.parametrize(
    ("status", "why", "resumed"),
    [("running", "is not finished", "g/base@2"), ("failed", "has failed", "g/base")],
)
def test_a_version_without_a_result_supersedes_nothing(
    write_run, said, compared, status, why, resumed
):
    write_run("g/base")
    newer = write_run("g/base@2", status=status, setting=OTHER)
    assert meant("g/base") == "g/base"
    assert said("g/base") == [f"Using runs/g/base. runs/g/base@2 is newer, but it {why}."]
    row = compared("--baseline", "base")["g/base"]
    assert (row["rank"], row["superseded_by"], row["verdict"]) == (1, None, "baseline")
    assert meant("g/base", to_resume=True) == resumed
    (newer / "checkpoints/step-000000005").mkdir(parents=True)
    assert meant("g/base", to_resume=True) == "g/base@2"


def test_an_older_version_never_stands_in_for_a_damaged_one(write_run):
    write_run("g/base")
    (write_run("g/base@2") / "run.json").write_text("{")
    for word in ("g/base", "g"):
        with pytest.raises(stoker.StorageError, match=r"base@2/seed0/run\.json"):
            stoker.load(word)


def test_folds_take_over_once_each_has_ended(write_run, said):
    write_run("g/base")
    planned = [f"seed0-fold{n}" for n in range(3)]
    for fold, status in enumerate(["finished", "failed", "finished"]):
        assert meant("g/base") == "g/base"
        write_run("g/base@2", fold=fold, planned=planned, status=status)
    assert meant("g/base") == "g/base@2"
    assert meant("g/base/seed0-fold2") == "g/base@2/seed0-fold2"
    assert meant("g/base/seed0") == "g/base/seed0"
    assert "base@2 is newer" in said("g/base/seed0")[0]


def test_a_fork_of_one_seed_stands_for_that_seed_alone(write_run, write_seeds, said, compared):
    write_seeds("g/base", [1, 2, 3], planned=SEEDS)
    write_run("g/base@2", setting=OTHER, **forked_from("g/base/seed0"))
    assert [meant(f"g/base{end}") for end in ("", "/seed0", "/seed1")] == [
        "g/base",
        "g/base@2/seed0",
        "g/base/seed1",
    ]
    assert "fork of only some" in said("g/base")[0] and not said("g/base/seed1")
    again = write_run("g/base@3", **forked_from("g/base@2/seed0"))
    assert meant("g/base") == "g/base" and compared()["g/base"]["rank"]
    shutil.rmtree(again.parent)
    for seed in (1, 2):
        write_run("g/base@2", seed=seed, setting=OTHER, **forked_from(f"g/base/seed{seed}"))
    assert meant("g/base") == "g/base@2" and not compared()["g/base"]["rank"]


def test_a_link_or_the_working_folder_is_told_of_a_newer_version(write_run, said, monkeypatch):
    old, _ = write_run("g/base").absolute(), write_run("g/base@2")
    Path("latest").symlink_to(old.parent)
    assert "base@2 is newer" in said("latest")[0]
    for folder, word in ((old, "."), (old, ".."), (old.parent, "seed0")):
        monkeypatch.chdir(folder)
        assert "base@2 is newer" in said(word)[0]


def test_a_name_outlives_its_first_folder(write_run):
    write_run("g/base@2")
    assert meant("g/base") == "g/base@2"
    with pytest.raises(stoker.ConfigError, match=r"not a run folder.*There is runs/g/base@2"):
        meant("runs/g/base")
    with pytest.raises(stoker.ConfigError, match="not a run folder"):
        meant("g/base@1")


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("g", "2 experiments. Name one of them: g/base, g/fast$"),
        ("g/bass", "Did you mean 'g/base'"),
        ("g/base@3", "not a run folder"),
        ("x" * 300, "not a run folder"),
    ],
)
def test_a_word_that_means_no_one_thing_is_refused(write_run, word, message):
    for name in ("base", "base@2", "fast"):
        write_run(f"g/{name}")
    with pytest.raises(stoker.ConfigError, match=message):
        meant(word)


def test_the_plainest_word_for_a_folder_leads_back_to_it(write_run):
    words = {"g/a": "g/a@1", "g/a@2": "g/a@2", "g/a@3": "g/a", "-g/a": "runs/-g/a"}
    words |= {"g/k@5": "g/k@5@1", "g/k@5@2": "g/k@5"}
    folders = {write_run(name).parent: word for name, word in words.items()}
    for folder, word in folders.items():
        assert (name_of(folder, ROOT), locate(word, ROOT)) == (word, folder)


@pytest.fixture
def retrained(write_seeds):
    write_seeds("g/base", [0.1, 0.2, 0.4], valid=0.1)
    write_seeds("g/base@2", [2.0, 2.1, 2.2], valid=2.0, setting={"epochs": "9"})
    write_seeds("g/fast", [1.0, 1.2, 1.1], valid=1.0, setting=OTHER)


@pytest.mark.parametrize("patterns", [[], ["g"], ["g/base", "g/fast"]])
def test_a_superseded_setting_is_shown_last_with_no_rank_or_verdict(retrained, compared, patterns):
    rows = compared(*patterns, "--baseline", "base")
    assert [
        (name, row["rank"], row["superseded_by"], row["verdict"]) for name, row in rows.items()
    ] == [
        ("g/fast", 1, None, "better"),
        ("g/base@2", 2, None, "baseline"),
        ("g/base", None, "base@2", "no verdict: superseded"),
    ]
    alone = compared("g/base@2", "g/fast", "--baseline", "base@2")
    assert rows["g/fast"]["p"] == alone["g/fast"]["p"]
    assert list(compared(*patterns)) == list(rows)


@pytest.mark.parametrize("baseline", ["base@1", "g/base@1", "runs/g/base"])
def test_an_old_version_can_be_the_baseline(retrained, compared, baseline):
    verdicts = {name: row["verdict"] for name, row in compared("--baseline", baseline).items()}
    assert verdicts == {"g/fast": "worse", "g/base@2": "worse", "g/base": "baseline"}
    assert "though base@2 is newer" in cli("compare", "--baseline", baseline).stdout


def test_a_path_or_a_version_selects_that_folder_alone(retrained, compared):
    shutil.copytree("runs", "archive")
    for word in ("g/base@1", "runs/g/base", "archive/g/base"):
        (row,) = compared(word).values()
        assert (row["rank"], row["superseded_by"]) == (None, "base@2")


def test_all_versions_can_be_ranked(retrained, compared):
    assert [row["rank"] for row in compared("--all-versions").values()] == [1, 2, 3]
    assert stoker.compare(all_versions=True)["name"][0] == "g/base"


def test_the_list_and_the_report_show_what_is_superseded(retrained):
    runs = json.loads(cli("list", "--json").stdout)["runs"]
    assert [run["superseded_by"] for run in runs] == ["base@2"] * 3 + [None] * 6
    assert "finished  base@2" in cli("list", "g/base/seed0").stdout
    assert cli("report").exit_code == 0
    page = Path("report.html").read_text()
    assert "superseded by" in page and "Best on validation</small><b>fast" in page


def test_a_new_target_leaves_the_old_table_without_a_baseline(write_seeds, compared):
    write_seeds("g/base", [1, 2, 3])
    write_seeds("g/base@2", [1, 2, 3], setting={"data.target.0": "rent"})
    rows = compared("--baseline", "base")
    assert [name for name, row in rows.items() if row["verdict"] == "baseline"] == ["g/base@2"]


def test_a_trainers_seeds_in_one_directory_all_count(write_run, compared):
    def train(names, **how):
        for seed, name in enumerate(names):
            write_run(name, seed=seed, member=None, **how)
        return {name: (row["n"], row["rank"]) for name, row in compared().items()}

    assert train(["x", "x@2", "x@3"]) == {"x*": (3, 1)}
    assert train(["x@4"]) == {"x@*": (3, 1), "x": (1, None)}
    assert train(["x@5", "x@6"], setting=OTHER)["x@*"] == (2, 1)
    assert [row["rank"] for row in compared().values()].count(1) == 1
    assert compared("--baseline", "x")["x@*"]["verdict"] == "baseline"
    assert meant("x") == "x@6"
