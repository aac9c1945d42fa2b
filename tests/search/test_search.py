"""Searches from end to end: what they try, what they keep, and what is said of them."""

import json
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import pandas as pd
import psutil
import pytest
import torch
from support import STOKER, cli, houses, logged, mlp, record, regression, write_config
from torch.utils.data import DataLoader, TensorDataset

import stoker
from stoker.engine.signals import raising_on_signals
from stoker.errors import Terminated
from stoker.experiment import search
from stoker.io.files import digest_file
from stoker.report.comparison import ranked_settings
from stoker.runs.folder import RunFolder, holding, is_held
from stoker.runs.search import read_search

RATES = {"optimizer.lr": {"min": 1e-3, "max": 0.3, "log": True}}
SWEEP = {"draws": 8, "search": "tpe", "prune": "halving", "confirm": 3, **RATES}
GROUP = Path("runs/houses")


@pytest.fixture
def small_rounds(monkeypatch):
    monkeypatch.setattr(search, "ROUND", 4)


def searching(**more):
    settings = {"epochs": 4, "batch_size": 64, "data": {"test": 0.1}}
    sweep = SWEEP | more.pop("sweep", {})
    return write_config(sweep=sweep, **settings | more)


def outcome(root):
    """All that a search leaves, but for its timings."""
    runs = {
        run.parent.relative_to(root): (
            {key: record(run.parent)[key] for key in ("status", "steps", "metrics")},
            logged(run.parent),
            [digest_file(file) for file in run.parent.glob("model.safetensors")],
        )
        for run in Path(root).rglob("run.json")
    }
    return Path(root, "houses/search.json").read_text(), runs


def test_a_search_prunes_confirms_and_is_reported(small_rounds):
    done = cli("train", searching(), "--json")
    (printed,) = json.loads(done.stdout)["searches"]
    found = read_search(GROUP)
    assert done.exit_code == 0 and printed["winner"] == found.winner
    assert [trial.round for trial in found.trials] == [0] * 4 + [1] * 4
    assert (found.trials[0].name, found.trials[0].status) == ("base", "finished")
    assert found.trials[1].name == f"lr={found.trials[1].values['optimizer.lr']}"

    # Of the second round, only the best at the rung goes on.
    second = sorted(found.trials[4:], key=lambda trial: trial.rungs[0])
    assert [trial.status for trial in second] == ["finished", "pruned", "pruned", "pruned"]
    first_epoch = next(
        row for row in logged(GROUP / second[1].name / "seed0") if row["split"] == "valid"
    )
    assert second[1].rungs == [first_epoch["metrics"]["loss"]]
    pruned = {trial.name for trial in found.trials if trial.status == "pruned"}
    assert len(pruned) == 5
    for name in pruned:
        assert all(row["split"] != "test" for row in logged(GROUP / name / "seed0"))
    listed = json.loads(cli("list", "--status", "pruned", "--json").stdout)["runs"]
    assert {Path(run["name"]).parent.name for run in listed} == pruned

    table = stoker.compare("houses")
    assert list(table.name) == [setting.name for setting in ranked_settings(GROUP)]
    assert len(table) == 3 and table.name[0] == f"houses/{found.winner}"
    assert found.confirmation.verdict in cli("compare", "houses").stdout
    assert cli("report", "houses").exit_code == 0
    assert "was pruned" in cli("compare", "houses", "--baseline", min(pruned)).stderr

    def rows(run, split):
        return set(pd.read_csv(run / "predictions" / f"{split}.csv").row)

    fresh = sorted(GROUP.glob("confirmation/base/seed*"))
    validated = [row for run in fresh for row in rows(run, "valid")]
    assert [run.name for run in fresh] == ["seed1000", "seed1001", "seed1002"]
    assert sorted(validated) == sorted(set(range(120)) - rows(GROUP / "base/seed0", "test"))


def test_the_test_data_has_no_say(small_rounds):
    found = []
    for root, sign in (("runs", 1), ("other", -1)):
        houses(30, seed=1).assign(price=lambda t, s=sign: s * t.price).to_csv("t.csv", index=False)
        stoker.train(searching(data={"test": "t.csv"}, sweep={"draws": 2}), runs=root, verbose=0)
        found.append(read_search(Path(root, "houses")))
    assert found[0] == found[1] and found[0].confirmation.finalists


def test_more_draws_go_on_and_retrain_nothing(small_rounds):
    config = searching(sweep={"draws": 6, "confirm": 0})
    stoker.train(config, verbose=0)
    before = read_search(GROUP).trials
    stamps = {file: file.stat().st_mtime_ns for file in GROUP.glob("*/*/model.safetensors")}
    assert all(result.reused for result in stoker.train(config, verbose=0))
    stoker.train(config, {"sweep.draws": 10}, verbose=0)
    after = read_search(GROUP).trials
    assert after[:4] == before[:4] and len(after) == 10
    assert [(t.values, t.rungs[0]) for t in after[:6]] == [(t.values, t.rungs[0]) for t in before]
    assert stamps == {file: file.stat().st_mtime_ns for file in stamps}
    assert len(list(GROUP.glob("*/seed0"))) == 10


def test_a_search_goes_on_from_wherever_it_was_cut_off(small_rounds, monkeypatch):
    """A copy of the folder, made as a record is about to be written, is what a kill would leave."""
    config, write, writes = (
        searching(model={"type": "mlp", "dropout": 0.1, "hidden": 8}),
        RunFolder.write,
        [],
    )

    def copying(folder, entries):
        writes.append(entries["status"])
        moment = (entries["status"], writes.count(entries["status"]))
        if moment in {("running", 2), ("pruned", 6), ("finished", 5)}:
            shutil.copytree("runs", f"cut-{len(writes)}")
        write(folder, entries)

    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write", copying)
        stoker.train(config, verbose=0)
    copies = list(Path().glob("cut-*"))
    assert len(copies) == 3
    for root in copies:
        stoker.train(config, runs=root, verbose=0)
        assert outcome(root) == outcome("runs")


@pytest.mark.slow
@pytest.mark.parametrize("jobs", [1, 2])
def test_a_search_killed_at_20_random_moments_ends_as_the_unbroken_one(jobs):
    sweep = {"draws": 40, "confirm": 5, "model.dropout": {"min": 0.0, "max": 0.3}}
    config = searching(sweep=sweep, epochs=18, checkpoint={"every": "7 steps"})
    stoker.train(config, runs="unbroken", verbose=0)

    def rows(root):
        with suppress(OSError):  # a checkpoint was removed under the walk
            return sum(file.read_bytes().count(b"\n") for file in Path(root).rglob("metrics.jsonl"))
        return 0

    chance, kills = random.Random(jobs), 0
    for mark in sorted(chance.sample(range(rows("unbroken") * 9 // 10), 20)):
        command = [*STOKER, "train", config, f"jobs={jobs}", "-q"]
        with subprocess.Popen(command) as process:
            started = time.time()
            while process.poll() is None and (rows("runs") < mark or not _is_at_work(started)):
                time.sleep(0.02)
            time.sleep(chance.random() / 20)
            process.kill()
        kills += process.returncode == -signal.SIGKILL
    stoker.train(config, verbose=0)
    assert kills == 20
    assert outcome("runs") == outcome("unbroken")


def _is_at_work(since):
    with suppress(OSError):
        return any(file.stat().st_mtime > since for file in Path("runs").rglob("run.json"))
    return False


@pytest.mark.skipif(sys.platform == "win32", reason="it sends SIGTERM")
def test_a_signal_that_a_library_swallows_still_stops_the_next_run():
    with pytest.raises(Terminated), raising_on_signals():
        with suppress(BaseException):
            signal.raise_signal(signal.SIGTERM)
        stoker.train(write_config(), verbose=0)
    assert RunFolder(GROUP / "base/seed0").saved_step() == 1


def test_failed_trials_do_not_end_it_and_a_diverged_one_is_not_tried_again():
    sweep = {"prune": "halving", "confirm": 0, "optimizer.lr": [1e20, 0.01]}
    sweep |= {"batch_size": [32, 1], "model.batch_norm": [True, False]}  # 1 and true conflict
    config = write_config(optimizer={"type": "sgd", "lr": 0.1}, epochs=None, steps=3, sweep=sweep)
    assert cli("train", config).exit_code == 0
    trials = read_search(GROUP).trials
    assert len(trials) == 9 and sum(trial.status == "failed" for trial in trials) == 5
    diverged = next(GROUP.glob("*1e+20*/seed0/run.json"))
    before = diverged.read_text()
    stoker.train(config, verbose=0)
    assert diverged.read_text() == before and read_search(GROUP).trials == trials


def test_a_locked_trial_stops_the_search_and_does_not_steer_it(monkeypatch):
    monkeypatch.setattr("stoker.runs.folder._PATIENCE", 0.01)
    (GROUP / "base/seed0").mkdir(parents=True)
    with holding(GROUP / "base/seed0"), pytest.raises(stoker.StorageError, match="locked"):
        stoker.train(searching(sweep={"draws": 2}), verbose=0)


def test_a_search_after_an_edit_supersedes_the_earlier_trials():
    def search_with(epochs, rates):
        sweep = {"prune": "halving", "confirm": 0, "optimizer.lr": rates}
        stoker.train(write_config(epochs=epochs, sweep=sweep), verbose=0)
        return {each.name.rpartition("/")[2] for each in ranked_settings(GROUP)}

    assert search_with(5, [0.02, 1e-6]) == {"base", "lr=0.02"}
    assert "was pruned" in cli("evaluate", "houses/lr=1e-06").stderr
    assert search_with(5, [0.01]) == {"base", "lr=0.02", "lr=0.01"}
    assert search_with(1, [1e-4]) == {"base@2", "lr=0.0001"}
    assert search_with(5, [0.01]) == {"base", "lr=0.02", "lr=0.01"}


def test_trials_with_different_losses_are_ranked_by_a_metric():
    sweep = {"search": "random", "confirm": 0, "loss": ["mse", "mae"]}
    stoker.train(write_config(sweep=sweep, loss="huber"), verbose=0)
    assert read_search(GROUP).metric == "rmse"


def test_with_folds_trials_are_ranked_on_validation():
    config = searching(folds=2, data={}, sweep={"draws": 2, "confirm": 0})
    results = stoker.train(config, verbose=0)
    own = [
        each.metrics["valid"]["loss"] for each in results if each.directory.parent.name == "base"
    ]
    assert read_search(GROUP).trials[0].score == pytest.approx(sum(own) / 2)


def test_fresh_folds_keep_the_groups_of_valid_where_the_test_rows_are_the_latest():
    data = {"valid": {"share": 0.2, "by": "street"}, "test": {"share": 0.1, "latest": "day"}}
    config = searching(data=data | {"train": "streets.csv"}, epochs=1, sweep={"draws": 2})
    table = houses().assign(street=lambda t: t.index % 12, day=lambda t: t.index * 7 % 50)
    table.to_csv("streets.csv", index=False)
    stoker.train(config, verbose=0)
    folds = GROUP.glob("confirmation/base/*/predictions/valid.csv")
    streets = [street for each in folds for street in set(table.street[pd.read_csv(each).row])]
    assert sorted(streets) == list(range(12))


def test_data_that_cannot_be_dealt_into_folds_never_shows_that_tuning_helped():
    data = {"train": DataLoader(TensorDataset(*regression()), 48), "valid": regression(seed=1)}
    sweep = {"search": "random", "confirm": 3, "optimizer.lr": [0.05]}
    config = {"task": "custom", "data": data, "model": lambda: mlp(), "epochs": 3}
    stoker.train(config | {"sweep": sweep}, verbose=0)
    confirmation = read_search(Path("runs/default")).confirmation
    assert confirmation.helped is None and "3 fresh seeds" in confirmation.verdict


def test_a_note_on_the_data_is_shown_once():
    config = searching(sweep={"draws": 3, "confirm": 0}, data={"valid": "seen.csv"}, stack=False)
    houses().head(20).to_csv("seen.csv", index=False)
    assert cli("train", config).stderr.count("also in train") == 1


def test_a_time_limit_stops_it_and_the_same_command_goes_on():
    config = searching(sweep={"draws": 2, "confirm": 0})
    stopped = stoker.train(config, {"time_limit": "0.000001 s"}, verbose=0)
    assert {each.status for each in stopped} == {"interrupted"}
    assert {each.status for each in stoker.train(config, verbose=0)} == {"finished"}


def test_a_smoke_test_and_another_shard_search_nothing():
    config = searching()
    smoked = json.loads(cli("train", config, "--smoke", "--json").stdout)["runs"]
    assert [run["status"] for run in smoked] == ["finished"] * 3  # the default, and both ends
    assert "another shard's" in cli("train", config, "--shard", "1/2").stderr
    assert not Path("runs").exists()


def test_a_missing_optuna_is_named_before_anything_trains(monkeypatch):
    monkeypatch.setitem(sys.modules, "optuna", None)
    with pytest.raises(stoker.ConfigError, match="extra `search`"):
        stoker.train(write_config(sweep="auto"))
    assert not Path("runs").exists()


_FORKING = """
import sys, torch, stoker
torch.set_num_threads(2)
torch.ones(1 << 20).sum()  # OpenMP now has threads, which a copy must not wait for
sys.executable = "none"  # so no worker can be started anew
for jobs in (1, 2):
    stoker.train(sys.argv[1], {"jobs": jobs}, runs=f"jobs{jobs}", verbose=0)
"""


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it forks")
def test_a_forked_worker_shares_a_search_and_changes_no_byte():
    sweep = {"draws": 4, "confirm": 0, "search": "random", "optimizer.lr": [0.01]}
    sweep |= {"model.hidden": [[1024], [1025], [1026]]}
    config = searching(sweep=sweep, threads=2, model={"type": "mlp", "dropout": 0.1})
    subprocess.run([sys.executable, "-c", _FORKING, config], check=True, timeout=300)
    assert outcome("jobs1") == outcome("jobs2")
    owners = {record(run)["owner"]["pid"] for run in Path("jobs2").glob("houses/*/seed0")}
    assert len(owners) == 2


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it forks")
def test_no_signal_leaves_a_forked_worker_or_a_lock_behind():
    sweep = {"draws": 24, "confirm": 0, "model.hidden": [[8], [9], [10]]}
    config = searching(sweep=sweep, epochs=18, checkpoint={"every": "7 steps"})

    def until(condition):
        deadline = time.monotonic() + 60
        while not (found := condition()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return found

    def a_busy_copy(parent):
        with suppress(OSError):
            records = [record(file.parent) for file in GROUP.glob("*/*/run.json")]
            owners = {each["owner"]["pid"] for each in records if each["status"] == "running"}
            copies = (each for each in parent.children() if each.cmdline() == parent.cmdline())
            return next((each for each in copies if each.pid in owners), None)

    def has_gone(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() == psutil.STATUS_ZOMBIE
        return True

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        for hits_worker in (False, True):
            with psutil.Popen([*STOKER, "train", config, "jobs=3", "-q"]) as parent:
                worker, children = until(partial(a_busy_copy, parent)), parent.children()
                if hits_worker:
                    worker.send_signal(number)
                    until(partial(has_gone, worker))
                    assert parent.poll() is None
                    children += parent.children()
                parent.send_signal(number)
                assert parent.wait(60) in (-number, 128 + number)
            for child in children:
                until(partial(has_gone, child))
            assert not any(is_held(run.parent) for run in GROUP.rglob("run.json"))
    for runs in ("runs", "unbroken"):
        stoker.train(config, {"jobs": 1}, runs=runs, verbose=0)
    assert outcome("runs") == outcome("unbroken")


_TOKENIZING = """
import os, tokenizers
from stoker.distributed.copies import Copy, can_be_copied
os.environ["TOKENIZERS_PARALLELISM"] = "true"
tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
tokenizer.encode_batch(["a"] * 5000)
assert can_be_copied()
copy = Copy(lambda: os.write(1, b"%d" % len(tokenizer.encode_batch(["a"] * 5000))))
assert copy.stdout.read() == b"5000"
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_a_forked_worker_tokenizes_without_its_parents_threads():
    subprocess.run([sys.executable, "-c", _TOKENIZING], check=True, timeout=60)
