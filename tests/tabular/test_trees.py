"""Boosted trees beside the default model: what they find, and what they must not see."""

from itertools import islice

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.metrics import log_loss, mean_poisson_deviance, mean_squared_error
from stopping import stops_anywhere, training
from support import record

import stoker
from stoker.errors import ConfigError
from stoker.tasks.tabular.trees import Rows, Trees, boost

GIVEN = {"trees": {"share": 0.5, "rounds": 20}}


def rules(rows=300, seed=0):
    """Each target follows from whether a and b are both past a threshold, and from `kind`."""
    random = np.random.default_rng(seed)
    table = pd.DataFrame(random.normal(size=(rows, 3)).round(3), columns=list("abc"))
    table["kind"] = random.choice(["p", "q", "r"], rows)
    level = 2 * ((table.a > 0.2) & (table.b < 0.5)) + (table.kind == "q")
    table.loc[::7, "c"] = np.nan
    return table.assign(
        level=level,
        label=np.array(["w", "x", "y", "z"])[level],
        amount=level - 1 + 0.1 * random.normal(size=rows),
        gappy=(-3.0 * level).mask(table.index % 3 == 0),
        price=np.exp(1.5 * level + 0.1 * random.normal(size=rows)),
    )


def config(table, target="amount", file="table.csv", **data):
    table.to_csv(file, index=False)
    section = {"train": file, "target": target, "features": [*"abc", "kind"]} | data
    return {"task": "tabular", "data": section, "model": {"hidden": [8]}, "steps": 2, "group": "g"}


def train(table, settings=None, **data):
    return stoker.train(config(table, **data) | (settings or {}), verbose=0)[0]


def trees_of(run):
    saved = load_file(run.directory / "model.safetensors")
    return {key.removeprefix("trees."): v for key, v in saved.items() if key.startswith("trees.")}


@pytest.mark.parametrize("link", ["identity", "log", "softmax"])
def test_they_are_about_as_good_as_scikit_learns(link):
    table, random = rules(2000), np.random.default_rng(1)
    x = torch.tensor(np.c_[table.a, table.b, table.kind == "q"]).float()
    if link == "softmax":
        y = np.where(random.random(2000) < 0.2, random.integers(4, size=2000), table.level)
        peer, loss, truth = HistGradientBoostingClassifier(max_iter=20), log_loss, np.eye(4)[y]
    else:
        y = random.poisson(np.exp(table.level / 2))
        name = "poisson" if link == "log" else "squared_error"
        loss = mean_poisson_deviance if link == "log" else mean_squared_error
        peer, truth = HistGradientBoostingRegressor(loss=name, max_iter=30), y[:, None]
    rows = Rows(x, torch.tensor(truth).float(), link)
    own, new = rows[torch.arange(1000)], rows[torch.arange(1000, 2000)]
    outputs = Trees.of([[*islice(boost(own, 0), 30)]])(new.x, torch.zeros_like(new.truth))
    found = {"identity": outputs, "log": outputs.exp(), "softmax": outputs.softmax(1)}[link].numpy()
    assert float(new.losses(outputs).mean()) == pytest.approx(loss(y[1000:], found), rel=1e-4)
    peer.fit(own.x, y[:1000])
    theirs = peer.predict_proba(new.x) if link == "softmax" else peer.predict(new.x)
    assert loss(y[1000:], found) < 1.03 * loss(y[1000:], theirs)


@pytest.mark.parametrize("target", ["label", "price", ["amount", "gappy"]], ids=str)
def test_they_make_up_for_a_network_that_misses_the_rule(target, device):
    run = train(rules(), {"trees": {"rounds": 40}, "device": device}, target=target, test=0.2)
    model = stoker.load(run.directory)
    assert record(run.directory)["completed_with"]["trees.share"] > 0.8
    assert model.evaluate(rules(seed=1))["accuracy" if target == "label" else "r2"] > 0.85
    assert ("log" in record(run.directory).get("output", {}).values()) == (target == "price")
    for split in ("valid", "test"):
        assert model.evaluate(split=split) == pytest.approx(run.metrics[split], rel=1e-4)


def test_they_are_left_out_where_the_network_is_better():
    table = rules(600).assign(amount=lambda rows: rows.a - 2 * rows.b)
    run = train(table, {"steps": 100, "trees": {"rounds": 10}})
    assert record(run.directory)["completed_with"] == {"trees.share": 0, "trees.rounds": 10}
    assert not trees_of(run)


def test_valid_rows_reach_other_forests_than_the_one_that_scores_them():
    table = rules()
    first = train(table, GIVEN | {"eval_every": "2 steps"})
    before = pd.read_csv(first.directory / "predictions/valid.csv")
    table.loc[before.row, "amount"] += 5
    second = train(table, GIVEN | {"eval_every": "2 steps", "name": "shifted"}, file="shifted.csv")
    after = pd.read_csv(second.directory / "predictions/valid.csv")
    assert after.prediction.equals(before.prediction)
    leaves = trees_of(first)["leaves"], trees_of(second)["leaves"]
    assert [*map(torch.equal, *leaves)] == [True, False, False, False]


def test_on_noise_they_stop_early_and_flatter_nothing():
    table = rules(1000).assign(amount=np.random.default_rng(1).normal(size=1000))
    run = train(table, valid=0.4)
    assert record(run.directory)["completed_with"]["trees.rounds"] < 10
    assert run.metrics["valid"]["r2"] < 0.02


@pytest.mark.parametrize(
    ("settings", "data"),
    [
        ({"trees": 0}, {}),
        ({"loss": "mae"}, {}),
        ({"loss": {"weight": "balanced"}}, {"target": "label"}),
        ({"loss": {"ignore_index": 0}}, {"target": "label"}),
        ({"output": {"link": "sqrt"}}, {"target": "price"}),
        ({"model": "mlp"}, {}),
        ({}, {"valid": 0.1}),
        ({}, {"valid": None}),
    ],
)
def test_there_are_none_without_their_loss_or_enough_rows_to_choose_on(settings, data):
    assert not trees_of(train(rules(), settings, **data))
    if settings.keys() & {"loss", "output", "model"}:
        with pytest.raises(ConfigError, match="trees: they go with"):
            train(rules(), settings | GIVEN, **data)


def test_a_sweeps_runs_have_the_trees_that_each_has_alone():
    table, sweep = rules(), {"sweep": {"trees.rounds": [3, 4], "optimizer.lr": [0.01, 0.1]}}
    runs = stoker.train(config(table) | sweep | {"trees": 0.5, "stack": False}, verbose=0)
    alone = train(table, {"trees": {"share": 0.5, "rounds": 4}, "group": "alone"})
    is_same = [torch.equal(trees_of(run)["leaves"], trees_of(alone)["leaves"]) for run in runs]
    assert sorted(is_same) == [False, False, True, True]


def test_a_refit_grows_as_many_and_a_tuned_run_its_own(caplog):
    source = train(rules(), valid=0.3, test=0.2)
    chosen, (refit,) = record(source.directory)["completed_with"], stoker.refit("g", verbose=0)
    assert record(refit.directory)["completed_with"] == chosen
    assert trees_of(refit)["leaves"].shape == (1, chosen["trees.rounds"], 64, 1)
    assert stoker.load(refit.directory).evaluate(rules(seed=1))["r2"] > 0.85

    onward = {"weights": source.directory, "group": "tuned", "trees": 0}
    assert not trees_of(train(rules(seed=2), onward, file="other.csv"))
    assert "Skipped" not in caplog.text


def test_values_that_differ_by_rounding_alone_get_the_same_answer():
    """The sines of midnight and noon, and neighbouring floats. ONNX has others in their place."""
    pairs = torch.tensor([[0, 0.7, -3], [np.sin(np.pi), 0.7 + 6e-8, -3 - 2e-7]]).float()
    x = torch.cat([pairs, torch.ones(1, 3)]).repeat(20, 1)
    rows = Rows(x, torch.eye(3)[:, :2].repeat(20, 1), "identity")
    outputs = Trees.of([[*islice(boost(rows, 0), 5)]])(x[:3], torch.zeros(3, 2))
    assert torch.equal(outputs[0], outputs[1])
    assert not torch.equal(outputs[0], outputs[2])


def test_they_are_exported_where_hours_fall_on_the_quarters_of_a_day():
    table = pd.DataFrame({"when": pd.date_range("2024-01-01", periods=240, freq="h")})
    table["amount"] = table.when.dt.hour.isin([12, 18]) + table.index / 1000
    run = train(table, GIVEN, features=["when"], valid={"share": 0.3, "latest": "when"})
    check = stoker.load(run.directory).export("model.onnx", "table.csv")["check"]
    assert check["largest_differences"]["prediction"] < 1e-5


def test_a_loaded_run_refuses_another_share_and_is_trained_further_without_them():
    run = train(rules(), GIVEN)
    for overrides in ({"trees": 0}, ["trees.share=0.2"]):
        with pytest.raises(ConfigError, match="trees: this is settled in training"):
            stoker.load(run.directory, overrides)
    onward = train(rules(), {"model": stoker.load(run.directory).model, "group": "onward"})
    assert trees_of(run)
    assert not trees_of(onward)


def test_they_stop_anywhere():
    stops_anywhere(training(config(rules(160)), {"steps": 4, "trees.rounds": 3}))
