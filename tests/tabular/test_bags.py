"""Every row trains some members of the default model, and is scored only by the others."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from safetensors.torch import load_file
from stopping import stops_anywhere, training
from support import record

import stoker
from stoker.errors import DataError
from stoker.experiment.plan import plan
from stoker.tasks.prepare import OpenData


def noise(rows=100):
    values = np.random.default_rng(0).normal(size=(rows, 4)).round(3)
    table = pd.DataFrame(values, columns=list("abcy"))
    return table.assign(site=[f"s{n % 25}" for n in range(rows)], day=np.arange(rows) // 3)


def config(table, file="table.csv", **data):
    table.to_csv(file, index=False)
    section = {"train": file, "target": "y", "features": list("abc")} | data
    return {"task": "tabular", "data": section, "model": {"hidden": [16]}, "group": "g"}


def train(table, settings, **data):
    return stoker.train(config(table, **data) | settings, verbose=0)[0]


def prepared(table, **data):
    settings = plan(config(table, **data), (), Path("runs"))[0].config
    return OpenData(settings).prepare(settings.data)


def predictions(run):
    return pd.read_csv(run.directory / "predictions/valid.csv")


def test_valid_rows_train_other_members_than_those_that_score_them():
    table, settings = noise(), {"epochs": 60, "eval_every": "60 epochs"}
    first = train(table, settings)
    rows = predictions(first).row
    table.loc[rows, "y"] += 5
    second = train(table, settings | {"name": "shifted"}, file="shifted.csv")
    assert predictions(second).prediction.equals(predictions(first).prediction)
    before, after = (stoker.load(run.directory).predict(table.loc[rows]) for run in (first, second))
    assert (after.prediction - before.prediction).mean() > 0.5

    model = stoker.load(second.directory)
    scores, counts = model.evaluate_with_counts(split="valid")
    assert scores == pytest.approx(second.metrics["valid"])
    assert counts == {"samples": 10, "trained_on": 0}
    assert model.evaluate_with_counts(table)[1] == {"samples": 100, "trained_on": 100}


@pytest.mark.parametrize(
    ("data", "bags", "rows"),
    [
        ({}, 4, 100),
        ({"valid": 0.1}, 1, 90),
        ({"valid": 0.3, "bags": 4}, 4, 100),
        ({"valid": None, "bags": 4}, 1, 100),
        ({"test": {"share": 0.1, "latest": "day"}}, 1, 81),
    ],
)
def test_rows_that_the_user_sets_aside_and_later_rows_are_not_trained_on(data, bags, rows):
    found = prepared(noise(), **data)
    assert (found.family.bags, len(found.splits["train"].data)) == (bags, rows)


@pytest.mark.parametrize("data", [{"id": "site"}, {"test": {"share": 0.2, "by": "site"}}])
def test_bags_hold_out_whole_groups(data):
    table = noise().assign(a=lambda rows: rows.site.str[1:].astype(int) ** 2)
    inputs, bags, _ = prepared(table, **data).splits["train"].data.fields
    assert set(bags.tolist()) == {-1, 0, 1, 2, 3}
    assert pd.Series(bags).groupby(inputs[:, 0].numpy()).nunique().max() == 1


class Watcher(stoker.Callback):
    def __init__(self):
        self.heads = []

    def on_eval(self, event):
        self.heads.append(event.model.head.weight.detach().clone())


def test_each_bag_keeps_the_weights_of_its_own_best_evaluation():
    watcher, table = Watcher(), noise()
    run = train(
        table, {"epochs": 12, "ema": None, "optimizer": {"lr": 0.05}, "callbacks": [watcher]}
    )
    kept = load_file(run.directory / "model.safetensors")["head.weight"]
    chosen = [
        next(
            n for n, head in enumerate(watcher.heads, 1) if torch.equal(head[member], kept[member])
        )
        for member in range(8)
    ]
    assert chosen[:4] == chosen[4:] and len(set(chosen)) > 1
    assert chosen[0] == record(run.directory)["best_step"]


def test_training_goes_on_from_a_bagged_run_only_where_scores_stay_honest():
    source = train(noise(), {"steps": 2}, test=0.2)
    onward = {"steps": 2, "weights": source.directory, "name": "tuned"}
    tuned = train(noise(), onward, test=0.2)
    assert record(tuned.directory)["held_out"] == record(source.directory)["held_out"]
    with pytest.raises(DataError, match="has trained on all"):
        train(noise(), onward | {"name": "whole"}, test=0.2, valid=0.1)


def test_bags_stop_anywhere():
    stops_anywhere(training(config(noise()), {"epochs": 4, "optimizer.lr": 0.1}))
