"""`weights: RUN`. With no update, the new run must predict as its source did."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from support import mlp
from torch import nn

import stoker
from stoker.errors import ConfigError

STILL = {"steps": 1, "optimizer": {"type": "sgd", "lr": 1e-30}, "ema": None, "name": "tuned"}
ELEMENTS = ["Al", "Si", "Fe", "Ni", "Cu", "Zn"]


class Own(nn.Module):
    def __init__(self, in_features, out_features):
        super().__init__()
        self.norm, self.skip = nn.BatchNorm1d(in_features), nn.Linear(in_features, 5)
        self.body, self.last = nn.Linear(in_features, 5), nn.Linear(5, out_features)

    def forward(self, x):
        return self.last(self.skip(x) + self.body(self.norm(x)).tanh())


MODELS = {
    "ensemble": {"type": "ensemble", "hidden": [8, 8], "members": 2},
    "linear ensemble": {"type": "ensemble", "hidden": [], "members": 2},
    "mlp": {"type": "mlp", "hidden": [8]},
}


def alloys(rows, seed, elements=ELEMENTS[:5], labs="abc", warmer=0):
    random = np.random.default_rng(seed)
    pairs = [random.choice(elements, 2, replace=False) for _ in range(rows)]
    table = pd.DataFrame(
        {
            "heat": random.normal(500 + warmer, 40, rows),
            "hours": random.exponential(3, rows),
            "lab": random.choice(list(labs), rows),
            "formula": [f"{a}{random.integers(1, 9)}{b}{random.integers(1, 9)}" for a, b in pairs],
        }
    )
    return table.assign(y=table.heat / 9 + table.hours + 4 * (table.lab == "b"))


def train(table, model="mlp", data=None, **settings):
    table.to_csv(file := f"{settings.get('name', 'source')}.csv", index=False)
    section = {"train": file, "target": "y", "valid": None} | (data or {})
    config = {"task": "tabular", "data": section, "model": MODELS.get(model, model)}
    (result,) = stoker.train(config | (settings or {"epochs": 3}), verbose=0)
    return result.directory


def predicted(run, table, columns="prediction"):
    return stoker.load(run).predict(table)[columns].to_numpy()


CHANGES = {
    "columns in another order": lambda t: t[t.columns[::-1]],
    "a column more": lambda t: t.assign(acid=np.sin(t.heat))[["acid", *t.columns]],
    "a category column more": lambda t: t.assign(oven=np.where(t.heat > 560, "big", "old")),
    "a constant column": lambda t: t.assign(hours=2.0, lab="c"),
    "gaps": lambda t: t.assign(heat=t.heat.where(t.hours < 4), lab=t.lab.where(t.hours > 1)),
    "other elements": lambda t: t.assign(formula=alloys(len(t), 5, ELEMENTS[2:]).formula),
    "other categories": lambda t: t.assign(lab=alloys(len(t), 5, labs="0bz").lab),
}


@pytest.mark.parametrize("model", MODELS)
def test_a_small_table_keeps_the_sources_columns_and_scaling(model):
    source = train(alloys(1500, 0), model)
    for number, change in enumerate(CHANGES.values()):
        small = change(alloys(40, 1, warmer=60))
        tuned = train(small, model, weights=source, **STILL | {"name": f"tuned{number}"})
        rows = pd.concat([small, change(alloys(30, 2)).assign(**alloys(30, 2))])
        assert predicted(tuned, rows) == pytest.approx(predicted(source, rows), rel=1e-5), number


def test_a_wide_table_keeps_the_width_of_its_embeddings():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.normal(size=(60, 67))).add_prefix("x").rename(columns={"x0": "y"})
    source = train(table.iloc[:, :65], "ensemble")
    tuned = train(table, "ensemble", weights=source, **STILL)
    again = train(table, "ensemble", weights=tuned, **STILL | {"name": "again"})
    assert predicted(again, table) == pytest.approx(predicted(source, table), abs=1e-5)


def test_an_own_model_has_every_layer_on_its_inputs_bound():
    source = train(alloys(200, 0), Own)
    small = CHANGES["a column more"](alloys(40, 1, ELEMENTS[2:], labs="bc"))
    tuned = train(small, Own, weights=source, **STILL, freeze={"params": ["norm"]})
    expected, found = (stoker.load(run, model=Own).predict(small) for run in (source, tuned))
    assert found["prediction"].tolist() == pytest.approx(expected["prediction"].tolist(), rel=1e-5)


def test_an_own_model_whose_inputs_cannot_be_told_is_refused():
    source = train(table := alloys(200, 0), Own)
    with pytest.raises(ConfigError, match="other columns"):
        train(table.rename(columns={"heat": "acid"}), Own, weights=source, **STILL)


def test_a_missing_column_counts_as_typical():
    source = train(table := alloys(200, 0))
    tuned = train(table.drop(columns="heat"), weights=source, **STILL)
    as_gaps = predicted(source, table.assign(heat=np.nan))
    assert predicted(tuned, table) == pytest.approx(as_gaps, rel=1e-5)


@pytest.mark.parametrize("model", ["ensemble", "mlp"])
def test_targets_are_bound_by_name_and_a_new_one_has_its_own_scale(model):
    table = alloys(200, 0).eval("z = -1000 * hours").eval("w = 1e6 + heat * hours")
    source = train(table.drop(columns="w"), model, {"target": ["y", "z"]})
    small = table[:50].drop(columns="y")
    tuned = train(small, model, {"target": ["w", "z"]}, weights=source, **STILL)
    expected = predicted(source, table, "prediction_z")
    assert predicted(tuned, table, "prediction_z") == pytest.approx(expected, rel=1e-4, abs=0.01)
    other = train(small, model, {"target": "w", "drop": ["z"]}, weights=source, **STILL)
    assert abs(predicted(other, small).mean() - small.w.mean()) < small.w.std()


@pytest.mark.parametrize("model", ["ensemble", "mlp"])
def test_classes_keep_their_odds_when_one_is_swapped_for_another(model):
    table = alloys(300, 0)
    source = train(table.assign(y=pd.qcut(table.y, 3, ["low", "mid", "top"])), model)
    small = table[:60].assign(y=["mid", "top", "zero"] * 20)
    tuned = train(small, model, weights=source, **STILL)
    both = ["probability_mid", "probability_top"]
    odds = [np.divide(*predicted(run, table, both).T) for run in (source, tuned)]
    assert odds[1] == pytest.approx(odds[0], rel=1e-4)


def test_a_photo_class_can_be_added():
    def write(root, classes, light):
        for place, name in enumerate(classes):
            Path(root, name).mkdir(parents=True)
            for number in range(6):
                pixels = np.random.default_rng([light, place, number]).integers(0, 60, (8, 8, 3))
                pixels[..., len(name) % 3] += light
                Image.fromarray(pixels.astype("u1")).save(f"{root}/{name}/{number}.png")
        model = {"type": "cnn", "channels": [4], "hidden": []}
        return {"task": "image", "data": {"train": root, "valid": None}, "model": model}

    (source,) = stoker.train(write("old", ["red", "teal"], 190), {"epochs": 5}, verbose=0)
    frozen = {"weights": source.directory, "freeze": {"params": ["features"]}}
    (tuned,) = stoker.train(write("new", ["amber", "red", "teal"], 90) | STILL | frozen, verbose=0)
    before, after = (stoker.load(run.directory).predict("new") for run in (source, tuned))
    assert after["prediction"].tolist() == before["prediction"].tolist()
    odds = [(each.probability_red / each.probability_teal).tolist() for each in (before, after)]
    assert odds[1] == pytest.approx(odds[0], rel=1e-4)


def test_a_trainers_frames_and_text_labels_are_bound_by_name():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 4)), columns=list("abcd"))
    source = stoker.Trainer(mlp(4, 3), epochs=2, directory="source", verbose=0)
    source.fit((frame, frame[["b", "c", "d"]].idxmax(axis=1)))
    labels, still = frame.idxmax(axis=1), {"steps": 1, "optimizer": STILL["optimizer"]}
    still["directory"] = "tuned"
    tuned = stoker.Trainer(mlp(4, 4, seed=1), weights="source", verbose=0, **still)
    result = tuned.fit((frame[list("dcba")], labels))
    for model in (tuned, stoker.load(result.directory, model=mlp(4, 4))):
        assert model.predict(frame).tolist() == source.predict(frame).tolist()
        raw = model.predict(frame, "raw")[:, 1:]
        torch.testing.assert_close(raw, source.predict(frame, "raw"))


def test_retrieval_keeps_its_scaling_and_the_order_of_its_columns():
    def config(rows, shift, order):
        random = np.random.default_rng(rows)
        for view in ("image", "text"):
            table = pd.DataFrame(random.normal(shift, 1, (rows, 3)), columns=list("abc"))
            table[list(order)].to_csv(f"{view}{rows}.csv", index=False)
        views = {view: f"{view}{rows}.csv" for view in ("image", "text")}
        model = {"type": "two_tower", "hidden": [], "dim": 4}
        data = {"train": {"views": views}, "valid": None}
        return {"task": "retrieval", "data": data, "model": model}

    (source,) = stoker.train(config(40, 0, "abc"), {"epochs": 2}, verbose=0)
    small = config(20, 5, "cab") | STILL | {"weights": source.directory}
    (tuned,) = stoker.train(small, verbose=0)
    found = [stoker.load(run.directory).extract(small["data"]["train"]) for run in (source, tuned)]
    torch.testing.assert_close(*found)
