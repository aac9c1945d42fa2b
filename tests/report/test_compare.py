import json
import math
import shutil
import subprocess
import sys

import numpy as np
import pytest
from scipy import stats
from support import cli

import stoker

BASE = [5.0, 5.4, 4.9, 5.2]
LOWER = [4.1, 4.4, 4.05, 4.2]
FAST = {"optimizer.lr": "0.01"}


def test_settings_are_ranked_on_validation_and_reported_on_test(write_seeds, compared):
    write_seeds("g/base", BASE, valid=1.0)
    write_seeds("g/fast", LOWER, valid=2.0, setting=FAST)
    rows = compared()
    assert [(name, row["rank"]) for name, row in rows.items()] == [("g/base", 1), ("g/fast", 2)]
    assert rows["g/fast"]["config"] == {"optimizer.lr": 0.01}
    assert rows["g/fast"]["n"] == 4
    expected = {"mean": np.mean(LOWER), "std": np.std(LOWER, ddof=1)}
    assert rows["g/fast"]["metrics"]["test"]["mae"] == pytest.approx(expected)
    assert list(compared("--metric", "r2")) == ["g/base", "g/fast"]
    assert list(compared("--metric", "mae", "--mode", "max")) == ["g/fast", "g/base"]


def test_without_validation_nothing_is_ranked(write_seeds, compared):
    write_seeds("g/a", BASE, valid=None)
    write_seeds("g/b", LOWER, valid=None, setting=FAST)
    assert [(name, row["rank"]) for name, row in compared().items()] == [
        ("g/a", None),
        ("g/b", None),
    ]


def test_seeds_are_paired_by_number_and_the_comparisons_corrected(write_seeds, write_run, compared):
    write_seeds("g/base", BASE)
    write_seeds("g/fast", [*LOWER, 99.0], setting=FAST)
    for seed, score in {3: 5.3, 1: 5.3, 2: 5.1}.items():
        write_run("g/slow", 1.0, score, seed=seed, setting={"optimizer.lr": "0.0001"})
    rows = compared("--baseline", "base")
    for name, own, base in [("g/fast", LOWER, BASE), ("g/slow", [5.3, 5.1, 5.3], BASE[1:])]:
        low, high = stats.ttest_rel(own, base).confidence_interval(1 - 0.05 / 2)
        assert (rows[name]["low"], rows[name]["high"]) == pytest.approx((low, high))
    assert [row["verdict"] for row in rows.values()] == [
        "baseline",
        "better",
        "no clear difference",
    ]
    higher = compared("fast", "--baseline", "runs/g/base", "--metric", "r2")["g/fast"]
    assert (higher["verdict"], higher["difference"] > 0) == ("better", True)


def test_folds_average_their_seeds_and_take_the_corrected_test(write_run, compared):
    scores = np.random.default_rng(0).normal(5, 1, (2, 3, 5))  # (settings, seeds, folds)
    for (which, seed, fold), score in np.ndenumerate(scores):
        write_run(f"g/{which}", 1.0, score, seed=seed, fold=fold, setting=FAST if which else {})
    row, means = compared("--baseline", "0")["g/1"], scores.mean(axis=1)
    differences = means[1] - means[0]
    error = np.sqrt((1 / 5 + 1 / 4) * differences.var(ddof=1))
    assert (row["n"], row["finished"]) == (5, 15)
    assert row["metrics"]["test"]["mae"]["std"] == pytest.approx(means[1].std(ddof=1))
    assert (row["low"], row["high"]) == pytest.approx(
        stats.t.interval(0.95, 4, differences.mean(), error)
    )


@pytest.mark.parametrize(
    ("scores", "setting", "reason"),
    [
        (LOWER[:2], FAST, "under 3 shared seeds"),
        (LOWER, {"data.test.path": "digest:cccccccc"}, "different test data"),
        (LOWER, {"data.test.path": None, "data.test.share": "0.2"}, "different test data"),
        (LOWER, {"data.labels.a": "b"}, "different test data"),
        (LOWER, {"data.target.0": "area"}, "different test data"),
        ([*LOWER[:3], math.nan], FAST, "a score is not finite"),
        ([score - 1 for score in BASE], FAST, "the seeds do not vary"),
        (BASE, FAST, "identical scores"),
    ],
)
def test_no_verdict(write_seeds, compared, scores, setting, reason):
    write_seeds("g/base", BASE)
    write_seeds("g/other", scores, setting=setting)
    row = compared("--baseline", "base")["g/other"]
    assert (row["verdict"], row["low"], row["p"]) == (f"no verdict: {reason}", None, None)


SHARE = {"data.test.path": None, "data.test.share": "0.2"}


@pytest.mark.parametrize(
    ("test", "change", "is_same"),
    [
        ({}, {"data.train": "digest:cccccccc"}, True),
        ({}, {"data.split_seed": "1"}, True),
        (SHARE, {"data.drop.0": "age"}, True),
        (SHARE, {"data.valid.share": "0.2"}, True),
        (SHARE, {"data.train": "digest:cccccccc"}, False),
        (SHARE, {"data.split_seed": "1"}, False),
        (SHARE, {"the data of train": "digest:cccccccc"}, False),
        ({"the data of test": "digest:d"}, {"the data of train": "digest:c"}, True),
        ({"the data of test": "digest:d"}, {"the data of test": "digest:e"}, False),
    ],
)
def test_what_changes_the_test_data(write_seeds, compared, test, change, is_same):
    write_seeds("g/base", BASE, setting=test)
    write_seeds("g/other", LOWER, setting=test | change)
    assert (compared("--baseline", "base")["g/other"]["verdict"] == "better") == is_same


def test_scores_that_only_share_a_name_get_no_verdict(write_seeds, compared):
    write_seeds("g/base", BASE, setting={"metrics.0.type": "mae", "metrics.0.average": "macro"})
    other = {"metrics.0.type": "mae", "metrics.0.average": "micro", "loss.type": "huber"}
    write_seeds("g/other", LOWER, setting=other)
    for metric in ("loss", "mae"):
        row = compared("--baseline", "base", "--metric", metric)["g/other"]
        assert row["verdict"] == f"no verdict: {metric} is defined differently"


def test_unfinished_runs_are_counted(write_run, write_seeds):
    planned = [f"seed{seed}" for seed in range(6)]
    write_seeds("g/base", BASE, planned=planned)
    write_run("g/base", seed=4, status="failed", planned=planned)
    write_run("g/fast", status="running", setting=FAST)  # but nothing holds its lock
    text = cli("compare").stdout
    assert "4/6" in text and "0/1" in text
    assert "1 failed, 1 pending, 1 interrupted" in text


def test_a_diverged_setting_ranks_last_and_one_short_of_a_fold_not_at_all(write_run, compared):
    for fold in range(3):
        write_run("g/a", math.nan if fold else 0.1, fold=fold)
        write_run("g/b", 0.5, fold=fold, setting=FAST, status="finished" if fold else "failed")
        write_run("g/c", 2.0, fold=fold, setting={"ema": "0.9"})
    ranks = [(name, row["rank"]) for name, row in compared().items()]
    assert ranks == [("g/c", 1), ("g/a", 2), ("g/b", None)]


def test_the_last_epoch_comes_from_the_log_and_has_no_test_score(write_run, compared):
    write_run("g/steady", 2.0)
    folder = write_run("g/overfits", 1.0, best_step=10, setting=FAST)
    rows = [
        {"step": step, "epoch": 1, "split": split, "metrics": {"mae": mae}, "system": {}}
        for step, split, mae in [(10, "valid", 1), (20, "valid", 3), *[(20, "train", 9)] * 300]
    ]
    (folder / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)) + '\n[]\n{"step": 2')
    assert list(compared()) == ["g/overfits", "g/steady"]
    last = compared("--epoch", "last")
    assert list(last) == ["g/steady", "g/overfits"]
    assert last["g/overfits"]["metrics"] == {"valid": {"mae": {"mean": 3, "std": None}}}


def test_a_trainers_folders_are_seeds_but_a_copy_is_no_new_evidence(write_run, compared):
    for seed in range(3):
        write_run(f"deep/down/run{seed}", seed=seed, member=None)
    folder = write_run("g/base")
    shutil.copytree(folder, folder.with_name("seed0 copy"))
    shutil.copytree("runs/deep/down/run1", "runs/deep/down/run1@2")
    assert {name: row["n"] for name, row in compared().items()} == {
        "deep/down/run*": 3,
        "deep/down/run1": 1,
        "g/base": 1,
        "g/base/seed0 copy": 1,
    }


def test_each_problem_has_its_own_table_and_baseline(write_seeds, compared):
    other = {"data.train": "digest:x", "data.test.path": "digest:y"}
    for group, data in (("houses", {}), ("flats", other)):
        write_seeds(f"{group}/base", BASE, setting=data)
        write_seeds(f"{group}/fast", LOWER, setting=data | FAST)
    verdicts = [row["verdict"] for row in compared("--baseline", "base").values()]
    assert verdicts == ["baseline", "better"] * 2


def test_lists_are_shown_whole(write_run, compared):
    write_run("g/a", setting={"model.hidden.0": "8"})
    write_run("g/b", setting={"model.hidden.0": "8", "model.hidden.1": "4", "epochs": "3"})
    assert [row["config"] for row in compared().values()] == [
        {"model.hidden": "[8]", "epochs": None},
        {"model.hidden": "[8, 4]", "epochs": 3},
    ]


def test_python_gives_a_data_frame(write_seeds):
    write_seeds("g/base", BASE)
    write_seeds("g/fast", LOWER, setting=FAST)
    table = stoker.compare(["g"], baseline="base", metric="mae").set_index("name")
    assert table["directory"].tolist() == ["runs/g/base", "runs/g/fast"]
    assert table["optimizer.lr"].tolist() == [0.001, 0.01]
    assert table["test_mae"].tolist() == pytest.approx([np.mean(BASE), np.mean(LOWER)])
    assert table.loc["g/fast", "p"] == pytest.approx(stats.ttest_rel(LOWER, BASE).pvalue)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--metric", "mea"], "Did you mean 'mae'?"),
        (["--baseline", "g/bass"], "Did you mean 'g/base'?"),
        (["--baseline", "g"], "could be any of g/base, g/fast"),
        (["--epoch", "7"], "unknown epoch"),
        (["--mode", "min"], "name the metric"),
        (["--metric", "r2"], "--mode min, or max"),
        (["nothing"], "no run in runs matches nothing"),
        (["--runs", "nowhere"], "there are no runs in nowhere"),
        (["--from", "none.txt"], "cannot read the list of runs none.txt"),
    ],
)
def test_mistakes_are_explained(write_run, words, message):
    write_run("g/base", directions={"mae": "min"})
    write_run("g/fast", setting=FAST, directions={"mae": "min"})
    result = cli("compare", *words)
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("command", "unwanted"),
    [("list", "torch numpy pydantic"), ("compare", "torch numpy pydantic"), ("report", "torch")],
)
def test_heavy_imports_are_avoided(write_seeds, command, unwanted):
    write_seeds("g/base", BASE)
    words = [sys.executable, "-X", "importtime", "-m", "stoker", command, "g*"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    imported = {line.rpartition(" ")[2] for line in done.stderr.splitlines()}
    assert "click" in imported and imported.isdisjoint(unwanted.split())
