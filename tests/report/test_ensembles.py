import io
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.model_selection import KFold
from support import classification, cli, houses, mlp, record, regression, write_config
from torch import nn

import stoker
from stoker.inference.intervals import kept_intervals
from stoker.metrics.error_sizes import fit_error_size
from stoker.runs.listing import members_of
from stoker.runs.out_of_fold import write_out_of_fold

BASE = Path("runs/houses/base")
CLASSES = {"target": "band", "drop": ["price"], "labels": {"high": "=high", "low": "007"}}


def train(data=None, **settings):
    return stoker.train(write_config(data=data, **settings))


def each_alone(results, data, *arguments, **options):
    return [stoker.load(each.directory, **options).predict(data, *arguments) for each in results]


def read(path):
    return pd.read_csv(path, dtype={"id": str, "band": str})


def mark(folder, status):
    (folder / "run.json").write_text(json.dumps(record(folder) | {"status": status}))


def test_a_note_on_the_input_comes_once_for_all_members():
    train(seeds=2)
    houses().assign(town="moon").to_csv("new.csv", index=False)
    assert cli("predict", BASE, "new.csv").stderr.count("never seen in training") == 1


def test_out_of_fold_rows_are_in_order_and_averaged_over_seeds():
    train(folds=3, seeds=2)
    table, data = read(BASE / "oof.csv"), houses()
    assert list(table) == ["row", "id", "fold", "price", "prediction"]
    pd.testing.assert_frame_equal(table[["id", "price"]], data[["id", "price"]])
    for fold, (_, held) in enumerate(KFold(3, shuffle=True, random_state=0).split(data)):
        models = [stoker.load(BASE / f"seed{seed}-fold{fold}") for seed in (0, 1)]
        mean = np.mean([model.predict(data.iloc[held])["prediction"] for model in models], axis=0)
        assert (table["fold"][held] == fold).all()
        np.testing.assert_allclose(table["prediction"][held], mean, rtol=1e-5)

    for seed in (0, 1):
        shutil.rmtree(BASE / f"seed{seed}-fold2")
    assert write_out_of_fold(BASE) is None


def test_classes_go_by_the_mean_probability():
    results = train(CLASSES, folds=2, seeds=2)
    columns = ["probability_007", "probability_=high"]
    alone = each_alone(results, houses())
    mean = np.mean([table[columns] for table in alone], axis=0)
    together = stoker.load(BASE).predict(houses())
    np.testing.assert_allclose(together[columns], mean, rtol=1e-5)
    assert together["prediction"].tolist() == [["007", "=high"][n] for n in mean.argmax(1)]
    assert together["id"].tolist() == houses()["id"].tolist()

    table = pd.read_csv(BASE / "oof.csv", dtype={"band": str, "prediction": str})
    assert table["band"].tolist() == houses()["band"].map({"high": "'=high", "low": "007"}).tolist()
    assert ((table["prediction"] == "007") == (table[columns[0]] > 0.5)).all()
    with pytest.raises(stoker.ConfigError, match="for regression"):
        stoker.load(BASE).predict(houses(), interval=0.9)


def test_each_member_keeps_its_own_scaling_and_unfinished_ones_are_named():
    results = train({"target": ["price", "area"]}, folds=3)
    mark(results[2].directory, "interrupted")
    done = cli("predict", "houses", "houses.csv", "--interval", "0.8")
    table, columns = read(io.StringIO(done.stdout)), ["prediction_price", "prediction_area"]
    mean = np.mean([each[columns] for each in each_alone(results[:2], "houses.csv")], axis=0)
    np.testing.assert_allclose(table[columns], mean, rtol=1e-6)
    assert list(table)[3:] == ["lower_price", "upper_price", "lower_area", "upper_area"]
    assert "Only 2 of the 3 runs" in done.stderr and "1 interrupted" in done.stderr


class Pairs(stoker.Task):
    def loss(self, model, batch):
        return stoker.Loss((model(batch[0])[:, 0] - batch[1]).square().sum(), len(batch[1]))

    def predict(self, model, batch):
        output = self.raw(model, batch)
        return {"amounts": output, "choice": output.argmax(1)}


def train_own(data, outputs, **settings):
    def build():
        return nn.Linear(4, outputs)

    config = {"task": "custom", "data": {"train": data, "valid": 0.25}, "model": build}
    return stoker.train(config | {"epochs": 1, "seeds": 3} | settings), build


@pytest.mark.parametrize("loss", ["cross_entropy", nn.MultiMarginLoss()])
def test_arrays_of_classes(loss):
    inputs, labels = classification()
    results, _ = train_own((inputs, labels), 3, loss=loss)
    options = {"model": nn.Linear(4, 3), "overrides": {"loss": loss}}  # one module for them all
    mean = np.mean(each_alone(results, inputs, "probabilities", **options), axis=0)
    ensemble = stoker.load(results[0].directory.parent, **options)
    np.testing.assert_allclose(ensemble.predict(inputs, "probabilities"), mean, rtol=1e-5)
    np.testing.assert_array_equal(ensemble.predict(inputs), mean.argmax(1))
    np.testing.assert_array_equal(ensemble.predict(iter(inputs)), mean.argmax(1))


def test_a_users_task_is_averaged_or_voted_on():
    inputs, target = regression()
    results, build = train_own((inputs, target), 2, task=Pairs())
    options = {"model": build, "overrides": {"task": Pairs()}}
    alone = each_alone(results, inputs, **options)
    together = stoker.load(results[0].directory.parent, **options).predict(inputs)
    amounts, choices = (np.mean([each[key] for each in alone], 0) for key in ("amounts", "choice"))
    np.testing.assert_allclose(together["amounts"], amounts, rtol=1e-6)
    np.testing.assert_array_equal(together["choice"], choices.round())


def noisy(rows, seed):
    """The noise is skewed, and grows with x."""
    random = np.random.default_rng(seed)
    x, z = random.uniform(0, 2, (2, rows))
    return pd.DataFrame(
        {"x": x, "z": z, "y": 100 * (z + (0.2 + x) * random.exponential(size=rows))}
    )


@pytest.mark.parametrize("members", [{}, {"seeds": 2}, {"folds": 3}])
def test_intervals_cover_new_rows(members):
    noisy(4000, 0).to_csv("rows.csv", index=False)
    config = {"task": "tabular", "data": {"train": "rows.csv", "target": "y", "valid": 0.4}}
    results = stoker.train(
        config
        | {
            "model": {"type": "mlp", "hidden": [8]},
            "epochs": 5,
            "ema": None,
            "optimizer": {"lr": 0.1},
        }
        | members
    )
    model, new = stoker.load(results[0].directory.parent), noisy(20_000, 1)
    for level in (0.5, 0.9):
        bounds = model.predict(new, interval=level)
        covered = new["y"].between(bounds["lower"], bounds["upper"]).mean()
        assert covered == pytest.approx(level, abs=0.03)
    widths, is_held = (
        bounds["upper"] - bounds["lower"],
        new["y"].between(*bounds.iloc[:, 1:3].T.values),
    )
    assert np.corrcoef(widths, new["x"])[0, 1] > 0.9
    assert is_held.groupby(pd.qcut(widths, 3), observed=True).mean().min() > 0.85
    assert bounds["lower"].min() >= 0


def test_a_run_without_held_out_rows_keeps_the_intervals_of_others():
    config = {"task": "tabular", "data": {"train": "rows.csv", "target": "y", "valid": 0.5}}
    noisy(1000, 0).to_csv("rows.csv", index=False)
    (result,) = stoker.train(config | {"model": {"type": "mlp", "hidden": [8]}, "epochs": 3})
    before = stoker.load(result.directory).predict("rows.csv", interval=0.9)
    kept = {"intervals": kept_intervals(members_of(result.directory.parent))}
    (result.directory / "run.json").write_text(json.dumps(record(result.directory) | kept))
    shutil.rmtree(result.directory / "predictions")
    after = stoker.load(result.directory).predict("rows.csv", interval=0.9)
    pd.testing.assert_frame_equal(after, before)
    assert (after["upper"] - after["lower"]).std() > 10


def test_even_noise_among_many_columns_gets_honest_sizes():
    random = np.random.default_rng(0)
    for _ in range(5):
        columns, errors = random.normal(size=(100, 200)), random.normal(size=200)
        sizes = fit_error_size(zip(map(str, range(100)), columns, strict=True), errors)[1]
        assert np.log(sizes).std() < 0.15


def test_the_bound_is_the_conformal_quantile_of_a_trainers_validation_errors():
    (inputs, target), valid = regression(), regression(29, seed=1)
    stoker.Trainer(mlp(), epochs=1, directory="first").fit((inputs, target), valid=valid)
    model = stoker.load("first", model=mlp())
    errors = (valid[1] - torch.from_numpy(model.predict(valid[0]))).abs().sort().values
    bounds = model.predict(inputs, interval=0.9)
    np.testing.assert_allclose(bounds["prediction"], model.predict(inputs))
    np.testing.assert_allclose(bounds["upper"] - bounds["prediction"], errors[27 - 1], rtol=1e-4)


def test_mistakes_are_explained():
    train(seeds=2)
    train({"valid": None}, name="bare")
    predict = ["predict", BASE, "houses.csv"]
    for words, message in [
        ([*predict, "--interval", "90"], "between 0 and 1"),
        ([*predict, "--interval", "0.99"], "at least 99 held-out rows, and there are 12"),
        ([*predict, "--interval", "0.5", "--checkpoint", "last"], "only for the checkpoint `best`"),
        (["predict", "houses/bare", "houses.csv", "--interval", "0.9"], "`valid` or `folds`"),
        (["predict", "houses", "houses.csv"], "holds 2 experiments"),
        (["extract", BASE, "-o", "x.npz"], f"such as {BASE / 'seed0'}"),
        (["extract", BASE, "-o", "e.npz"], "no common axes"),
    ]:
        result = cli(*words)
        assert result.exit_code == 2 and message in result.stderr
    shutil.rmtree(BASE / "seed0")
    shutil.copytree("runs/houses/bare/seed0", BASE / "seed0")
    assert "differ in more than their seed" in cli(*predict).stderr
