"""`stoker baseline`, against scikit-learn on the same rows."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from support import cli, houses, record, write_config

import stoker


def by_name(results):
    return {each.directory.parent.name: each for each in results}


def predictions(result, split):
    return pd.read_csv(result.directory / f"predictions/{split}.csv")


def test_they_have_the_networks_rows_and_scikit_learns_scores():
    config = write_config(data={"test": 0.3, "valid": 0.2, "drop": ["band", "street"]})
    (network,), found = stoker.train(config), by_name(stoker.baseline(config))
    assert all(
        record(each.directory)["held_out"] == record(network.directory)["held_out"]
        for each in found.values()
    )
    table = pd.get_dummies(houses()[["area", "age", "town", "price"]])
    test, valid = (predictions(network, split)["row"] for split in ("test", "valid"))
    train, truth = table.drop([*test, *valid]), table["price"][test].to_numpy()
    mean = predictions(found["mean"], "test")["prediction"]
    assert list(mean) == pytest.approx([train["price"].mean()] * len(test))
    linear = LinearRegression().fit(train.drop(columns="price"), train["price"])
    errors = linear.predict(table.drop(columns="price").iloc[test]) - truth
    scores = {name: each.metrics["test"]["rmse"] for name, each in found.items()}
    assert scores["linear"] == pytest.approx(np.mean(errors**2) ** 0.5, 0.2)
    assert scores["linear"] < scores["trees"] < scores["mean"] / 2


def test_folds_get_a_paired_verdict_and_are_reused():
    data = {"target": "band", "drop": ["price"], "valid": 0.2}
    config = write_config(data=data, folds=4, sweep={"ema": [0.9]}, threshold="f1")
    shown = cli("baseline", config).stdout
    assert "worse" in next(line for line in shown.splitlines() if " mean " in line)
    assert "scikit-learn" not in shown
    again = json.loads(cli("baseline", config, "--json", "optimizer.lr=0.1").stdout)["runs"]
    assert [run["reused"] for run in again] == [True] * 12
    assert len(pd.read_csv("runs/houses/trees/oof.csv")) == 120
    assert "no model" in cli("predict", "houses/trees", "houses.csv").stderr
    assert "no model" in cli("resume", "houses/trees/seed0-fold0").stderr
    assert cli("report").exit_code == cli("list").exit_code == 0


def test_each_target_learns_from_the_rows_that_have_it():
    table = houses().drop(columns="band").assign(tax=lambda t: t["area"].where(t.index % 3 > 0))
    data = {"train": table, "target": ["price", "tax"], "id": "id", "valid": None, "test": 0.2}
    scores = by_name(stoker.baseline({"task": "tabular", "data": data}))["linear"].metrics["test"]
    assert scores["r2/price"] > 0.95 and scores["r2/tax"] > 0.95


def test_other_tasks_are_refused():
    config = {"task": "custom", "model": "torch.nn:Identity", "data": {"train": ([1.0], [1.0])}}
    with pytest.raises(stoker.ConfigError, match="columns of a table"):
        stoker.baseline(config | {"loss": "mse"})


def test_bags_change_no_test_rows():
    config = write_config(data={"test": 0.2}, seeds=3)
    for bags in (1, 4):
        stoker.baseline(config, {"data.bags": bags})
    table = stoker.compare(baseline="mean,data.bags=1")
    assert not table["verdict"].str.contains("different").any()


def test_they_learn_from_valid_too_where_the_network_may():
    table = houses()
    data = {"train": table[["area", "price"]], "target": "price", "test": 0.2}
    mean = by_name(stoker.baseline({"task": "tabular", "data": data}))["mean"]
    valid, test = predictions(mean, "valid"), predictions(mean, "test")
    rest = table["price"].drop(test["row"])
    assert test["prediction"][0] == pytest.approx(rest.mean())
    assert valid["prediction"][0] == pytest.approx(rest.drop(valid["row"]).mean())
