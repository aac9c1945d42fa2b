"""`stoker explain`, on tables whose truth is known."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.inspection import permutation_importance
from support import cli

import stoker

PLANTED = ["strong", "shop", "weak"]


def planted(rows, seed):
    random = np.random.default_rng(seed)
    names = ["noise", "weak", "static", "strong"]
    table = pd.DataFrame(random.normal(size=(rows, 4)), columns=names)
    table["colour"], table["shop"] = (random.choice([*"abcd"], rows) for _ in range(2))
    signal = 3 * table["strong"] + 4 * (table["shop"] == "a") + table["weak"]
    return table.assign(y=signal + random.normal(size=rows))


def trained(table, **settings):
    config = {"task": "tabular", "model": {"type": "mlp", "hidden": [16]}, "epochs": 15}
    data = {"train": table, "target": "y", "test": None if "folds" in settings else 0.3}
    config |= {"data": data, "batch_size": 64, "optimizer": {"lr": 0.02}, "group": "planted"}
    return stoker.train(config | settings, verbose=0)


@pytest.mark.parametrize("has_classes", [False, True])
def test_planted_columns_come_first_and_noise_may_be_zero(has_classes):
    table = planted(900, 0)
    table.assign(y=table["y"] > 1 if has_classes else table["y"]).to_csv("t.csv", index=False)
    trained("t.csv", **({"folds": 3} if has_classes else {}))
    assert "no clear effect" in cli("explain", "planted/base", "-o", "found.csv").stdout
    found = pd.read_csv("found.csv")
    assert list(found["column"][:3]) == PLANTED and (found["low"][:3] > 0).all()
    assert (found["low"][3:] <= 0).all() and (found["high"][3:] >= 0).all()
    assert set(found["metric"]) == {"log_loss" if has_classes else "rmse"}
    cli("report")
    assert "Columns that matter" in Path("report.html").read_text()


def test_it_agrees_with_scikit_learn_and_its_intervals_hold():
    trained(planted(600, 0))
    model = stoker.load("planted/base")

    class Wrapped(BaseEstimator):
        def fit(self):
            raise NotImplementedError

        def predict(self, inputs):
            return model.predict(inputs)["prediction"]

    large = planted(20_000, 1)
    inputs = large.drop(columns="y")
    scoring = "neg_mean_absolute_error"
    truth = permutation_importance(
        Wrapped(), inputs, large["y"], scoring=scoring, n_repeats=1, random_state=0
    )
    truth = pd.Series(truth.importances_mean, inputs.columns)
    misses = 0
    for seed in range(2, 8):
        found = stoker.explain(model, planted(300, seed), metric="mae").set_index("column")
        misses += not truth.between(found["low"][truth.index], found["high"][truth.index]).all()
        assert (found["high"] - found["low"])["strong"] < truth["strong"] / 2
    assert misses <= 1 and not list(Path("runs").rglob("importance.csv"))


def test_folds_of_one_group_each_are_pooled():
    table = planted(250, 0).assign(site=[*"vwxyz"] * 50)
    table.to_csv("t.csv", index=False)
    trained("t.csv", folds={"by": "site", "count": 5}, epochs=6)
    found = stoker.explain("planted/base").set_index("column")
    assert 0 < found["low"]["strong"] < found["high"]["strong"] < 2 * found["importance"]["strong"]


def test_mistakes_are_explained():
    planted(100, 0).to_csv("t.csv", index=False)
    planted(50, 1).to_csv("u.csv", index=False)
    trained("t.csv", epochs=1, data={"train": "t.csv", "test": "u.csv", "target": "y"})
    assert "Did you mean 'mae'" in cli("explain", "planted/base", "--metric", "maee").stderr
    assert "cannot score amounts" in cli("explain", "planted/base", "--metric", "auc").stderr
    found = json.loads(cli("explain", "planted/base", "--split", "valid", "--json").stdout)
    assert {each["split"] for each in found["columns"]} == {"valid"}
