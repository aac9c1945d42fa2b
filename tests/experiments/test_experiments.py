"""Seeds, folds, sweeps and shards."""

import json
import signal
import subprocess
import time
from functools import reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import KFold
from support import (
    STOKER,
    cli,
    houses,
    logged,
    mlp,
    record,
    regression,
    weights_bytes,
    write_config,
)
from torch.nn import HuberLoss

import stoker
from stoker.config.experiments import Folds, Split
from stoker.data.splits import split_rows
from stoker.experiment.plan import plan, shard
from stoker.tasks.prepare import OpenData


def names(results):
    return ["/".join(result.directory.parts[2:]) for result in results]


def held_out(result):
    return pd.read_csv(result.directory / "predictions" / "test.csv").row.tolist()


def fold_rows(count, folds, fold, classes=None, column=None, valid=None):
    test = Split(fold=fold, folds=Folds(**folds))
    return split_rows(count, valid=valid, test=test, seed=0, classes=classes, column=column)


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.integers(10, 300), st.integers(2, 10), st.integers(0, 2**32 - 1))
def test_unstratified_folds_are_scikit_learns(rows, count, seed):
    theirs = KFold(count, shuffle=True, random_state=seed).split(np.arange(rows))
    for fold, (train, test) in enumerate(theirs):
        ours = fold_rows(rows, {"count": count, "seed": seed}, fold)
        assert (ours["train"].tolist(), ours["test"].tolist()) == (train.tolist(), test.tolist())


@settings(derandomize=True, max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 6), min_size=30, max_size=200), st.integers(2, 5))
def test_stratified_and_grouped_folds_cover_each_row_once(values, count):
    labels = np.array([*values, *range(7)])
    tests = [fold_rows(len(labels), {"count": count}, n, labels)["test"] for n in range(count)]
    assert sorted(np.concatenate(tests)) == list(range(len(labels)))
    assert np.ptp([np.bincount(labels[rows], minlength=7) for rows in tests], axis=0).max() <= 1

    by = {"count": count, "by": "subject"}
    parts = [fold_rows(len(labels), by, n, column=lambda _: labels) for n in range(count)]
    assert sorted(np.concatenate([part["test"] for part in parts])) == list(range(len(labels)))
    assert all(set(labels[part["train"]]).isdisjoint(labels[part["test"]]) for part in parts)


def test_seeds_count_up_from_seed_or_are_listed():
    assert names(stoker.train(write_config(seed=3, seeds=2))) == ["base/seed3", "base/seed4"]
    results = stoker.train("houses.yaml", {"seeds": [4, 9]})
    assert names(results) == ["base/seed4", "base/seed9"]
    assert [result.reused for result in results] == [True, False]


def test_a_seed_in_turn_is_the_run_with_that_seed():
    _, second = stoker.train(write_config(seeds=2, stack=False))
    (alone,) = stoker.train("houses.yaml", {"seeds": None, "seed": 1}, runs="alone")
    assert weights_bytes(second.directory) == weights_bytes(alone.directory)


def test_folds_are_ordinary_runs_that_learn_nothing_from_their_test_rows():
    results = stoker.train(write_config(folds={"count": 3, "seed": 7}, seeds=2))
    assert names(results)[:3] == ["base/seed0-fold0", "base/seed1-fold0", "base/seed0-fold1"]
    table, folds = houses(), KFold(3, shuffle=True, random_state=7).split(houses())
    for result, (_, test) in zip(results[::2], folds, strict=True):
        assert held_out(result) == test.tolist()
        valid = pd.read_csv(result.directory / "predictions" / "valid.csv").row
        train = table.drop([*test, *valid])
        target = json.loads((result.directory / "inputs.json").read_text())["target"]
        assert target["mean"] == pytest.approx([train.price.mean()])
        assert stoker.load(result.directory).evaluate() == pytest.approx(result.metrics["test"])
    assert len(pd.read_csv("runs/houses/base/oof.csv")) == len(table)


def test_folds_by_group_and_by_column():
    streets = houses().street
    grouped = stoker.train(write_config(folds={"count": 4, "by": "street"}))
    assert [streets[held_out(result)].nunique() for result in grouped] == [3] * 4
    given = stoker.train(write_config("given.yaml", folds={"column": "street"}, epochs=1))
    assert [set(streets[held_out(result)]) for result in given] == [{n} for n in range(12)]
    assert "street" not in (given[0].directory / "inputs.json").read_text()


def test_folds_of_data_from_python_share_one_folder():
    config = {
        "task": "custom",
        "data": {"train": regression()},
        "model": lambda: mlp(),
        "epochs": 1,
    }
    results = stoker.train(config, {"folds": 3, "stack": False})
    assert names(results) == [f"base/seed0-fold{n}" for n in range(3)]
    assert all("loss" in result.metrics["test"] for result in results)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"folds": 3, "data": {"test": 0.2}}, "each fold is the test data"),
        ({"folds": 1}, "greater than or equal to 2"),
        ({"seeds": [1, 1]}, "different seeds"),
        ({"sweep": {"optimizer.lrr": [1, 2]}}, "Did you mean 'lr'"),
        ({"sweep": {"epochs": [1, -1]}}, "epochs"),
        ({"sweep": {"optimizer.lr": {"min": 0.1, "max": 1}}}, "needs `draws`"),
        ({"sweep": {"seed": [1, 2]}}, "cannot be swept"),
    ],
)
def test_mistakes_are_found_before_anything_trains(settings, message):
    answer = cli("train", write_config(**settings))
    assert answer.exit_code == 2
    assert message in answer.stderr
    assert not Path("runs").exists()


def test_a_built_module_cannot_serve_several_runs():
    with pytest.raises(stoker.ConfigError, match="a function that builds one"):
        stoker.train(
            {"task": "custom", "data": {"train": regression()}, "model": mlp(), "seeds": 2}
        )


def test_a_grid_reads_its_data_once_and_meets_the_same_run_made_by_hand(monkeypatch):
    reads, prepare = [], OpenData.prepare
    monkeypatch.setattr(OpenData, "prepare", lambda *given: reads.append(1) or prepare(*given))
    sweep = {"optimizer.lr": [0.01, 0.1], "model.hidden": [[4], [4, 4]]}
    results = stoker.train(write_config(sweep=sweep, seeds=2, stack=False))
    assert len(results) == 8
    assert len(reads) == 1
    assert names(results)[-1] == "model.hidden=4-4,optimizer.lr=0.1/seed1"
    assert record(results[-1].directory)["identity"]["optimizer.lr"] == "0.1"
    by_hand = {"sweep": None, "optimizer.lr": 0.1, "model.hidden": [4, 4]}
    assert all(result.reused for result in stoker.train("houses.yaml", by_hand))


def test_an_override_pins_a_swept_key():
    config = write_config(sweep={"optimizer.lr": [0.01, 0.1], "epochs": [1, 2]})
    jobs = plan(config, ["optimizer.lr=0.5"], Path("runs"))
    assert [(job.config.optimizer.lr, job.config.epochs) for job in jobs] == [(0.5, 1), (0.5, 2)]


@pytest.mark.parametrize(
    ("sweep", "word", "read", "expected"),
    [
        ({"model.hidden": [[4], [6]]}, "model.hidden=[5,5]", "model.hidden", [[5, 5]]),
        ({"optimizer": ["adam", "sgd"]}, "optimizer=rmsprop", "optimizer.type", ["rmsprop"]),
        ({"optimizer.type": ["adam", "sgd"]}, "optimizer.lr=0.5", "optimizer.lr", [0.5, 0.5]),
        ({"optimizer.lr": [0.1, 0.2]}, "optimizer=sgd", "optimizer.lr", [0.1, 0.2]),
        ({"epochs": [1, 2]}, "steps=7", "steps", [7]),
        ({"schedule.floor": [0.1, 0.2]}, "schedule=null", "schedule", [None]),
    ],
)
def test_a_sweep_never_undoes_an_override(sweep, word, read, expected):
    config = write_config(sweep=sweep, optimizer={"type": "adamw", "lr": 0.01})
    documents = [job.config.written() for job in plan(config, [word], Path("runs"))]
    assert [reduce(getitem, read.split("."), each) for each in documents] == expected


def test_of_a_seed_and_a_list_of_seeds_the_later_layer_wins():
    def seeds(config, *words):
        return [job.config.seed for job in plan(config, words, Path("runs"))]

    assert seeds(write_config(seeds=[1, 2]), "seed=7") == [7]
    assert seeds(write_config(seed=7), "seeds=[1,2]") == [1, 2]
    with pytest.raises(stoker.ConfigError, match="no effect"):
        seeds(write_config(seed=7, seeds=[1, 2]))


def test_forks_of_some_folds_get_no_rank_and_no_out_of_fold_table():
    forked = Path("runs/houses/base@2/oof.csv")
    for fold in stoker.train(write_config(folds=3)):
        assert not forked.exists()
        assert stoker.compare().query("name == 'houses/base@2'")["rank"].isna().all()
        stoker.resume(fold.directory, {"epochs": 3})
    assert len(pd.read_csv(forked)) == len(houses())
    assert stoker.compare().dropna(subset="rank")["name"].tolist() == ["houses/base@2"]


def test_a_mistake_that_every_run_meets_is_explained_once():
    done = cli("train", write_config(folds=200), "-q")
    assert done.exit_code == 2
    assert done.stderr.count("Warning") == 1


def test_a_sweep_from_python_takes_arrays_and_objects_that_print_alike():
    sweep = {"optimizer.lr": np.logspace(-3, -2, 2), "loss": [HuberLoss(delta=d) for d in (1, 2)]}
    config = {"task": "custom", "data": {"train": regression()}, "model": mlp, "sweep": sweep}
    jobs = plan(config, "epochs=1", Path("runs"))
    assert [job.config.loss.type.delta for job in jobs] == [1, 2, 1, 2]
    assert len({job.place for job in jobs}) == 4
    with pytest.raises(stoker.ConfigError, match="one file or a dict"):
        stoker.train([config])


def test_a_share_may_be_a_numpy_number():
    trainer = stoker.Trainer(mlp(), epochs=1)
    assert "valid" in trainer.fit(regression(), valid=np.float32(0.25)).metrics
    with pytest.raises(stoker.ConfigError, match="valid"):
        trainer.fit(regression(), valid=20)


def test_swept_paths_are_relative_to_their_config():
    Path("project").mkdir()
    houses(60).to_csv("project/few.csv", index=False)
    config = write_config("project/houses.yaml", sweep={"data.train": ["houses.csv", "few.csv"]})
    assert [record(run.directory)["samples"]["train"] for run in stoker.train(config)] == [108, 54]


def test_random_draws_lie_in_their_ranges_and_more_keep_the_earlier_ones():
    sweep = {
        "optimizer.lr": {"min": 1e-5, "max": 1e-1, "log": True},
        "model.dropout": {"min": 0, "max": 0.5},
        "epochs": {"min": 1, "max": 3},
        "model.activation": ["relu", "tanh"],
    }
    config = write_config(sweep=sweep | {"draws": 60})
    jobs = plan(config, (), Path("runs"))
    rates = np.log10([job.config.optimizer.lr for job in jobs])
    assert len({job.place for job in jobs}) == 60
    assert -5 <= rates.min() < -4.5 and -1.5 < rates.max() <= -1 and abs(rates.mean() + 3) < 0.4
    assert {job.config.epochs for job in jobs} == {1, 2, 3}
    assert all(0 <= job.config.model.dropout <= 0.5 for job in jobs)
    fewer = plan(config, ["sweep.draws=5"], Path("runs"))
    assert [job.place for job in fewer] == [job.place for job in jobs[:5]]


def test_one_failed_run_does_not_stop_the_rest():
    config = write_config(optimizer={"type": "sgd"}, sweep={"optimizer.lr": [1e20, 0.01]}, seeds=2)
    answer = cli("train", config, "--json")
    runs = json.loads(answer.stdout)["runs"]
    assert answer.exit_code == 1
    assert [run["status"] for run in runs] == ["failed", "failed", "finished", "finished"]
    assert "2 of 4 runs failed" in answer.stderr
    assert [bool(result.error) for result in stoker.train(config)] == [True, True, False, False]


@pytest.mark.parametrize(("jobs", "count"), [(10, 3), (3, 5), (12, 4)])
def test_shards_are_even_and_cover_every_job_once(jobs, count):
    shards = [shard(range(jobs), index, count) for index in range(count)]
    assert [job for each in shards for job in each] == list(range(jobs))
    assert np.ptp([len(each) for each in shards]) <= 1


@pytest.mark.parametrize("first", [0, 1])
def test_a_job_array_may_count_from_zero_or_from_one(first):
    config = write_config(folds=2, seeds=2)
    for index in (first, first + 1):
        assert (
            len(json.loads(cli("train", config, "--json", "--shard", f"{index}/2").stdout)["runs"])
            == 2
        )
    assert Path("runs/houses/base/oof.csv").exists()
    assert all(result.reused for result in stoker.train(config))
    assert cli("train", config, "--shard", "3/2").exit_code == 2


def test_a_killed_sweep_of_stacks_resumes_exactly():
    config = write_config(
        sweep={"model.hidden.0": [8, 12], "optimizer.lr": [0.01, 0.02]},
        seeds=2,
        model={"type": "mlp", "hidden": [8], "dropout": 0.2, "batch_norm": True},
        epochs=40,
        checkpoint={"every": "7 steps"},
    )
    unbroken = stoker.train(config, runs="unbroken")
    with subprocess.Popen([*STOKER, "train", config, "-q"]) as process:
        while process.poll() is None and not list(Path("runs").glob("*/*=12,*/seed0/*/step-*")):
            time.sleep(0.002)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    results = stoker.train(config)
    assert results[0].reused and not results[-1].reused
    for result, expected in zip(results, unbroken, strict=True):
        assert weights_bytes(result.directory) == weights_bytes(expected.directory)
        assert logged(result.directory) == logged(expected.directory)


def test_runs_are_named_after_the_data_that_they_read_even_if_its_file_is_edited():
    houses().to_csv("houses.csv", index=False)
    before = Path("houses.csv").read_text()

    class Edit(stoker.Callback):
        def on_end(self, event):
            Path("houses.csv").write_text(before[: before.rindex("\n", 0, -1) + 1])

    data = {"train": "houses.csv", "target": houses().columns[-1]}
    config = {"task": "tabular", "data": data, "model": "mlp", "steps": 1, "callbacks": [Edit()]}
    config["sweep"] = {"optimizer.lr": [0.1, 0.01]}
    first, second = (record(result.directory) for result in stoker.train(config, verbose=0))
    assert first["samples"] == second["samples"]
    assert first["data_fingerprint"] == second["data_fingerprint"]
    assert not any(result.reused for result in stoker.train(config, verbose=0))
