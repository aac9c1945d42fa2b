"""A table through `train`, `evaluate`, `predict` and `extract`."""

import csv
import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import cli, houses, record, write_config

from stoker.cli import outputs

BANDS = {"target": "band", "drop": ["price"]}
GOOD = {"epochs": 30, "optimizer": {"type": "adam", "lr": 0.03}}
OWN_CODE = """
from torch import nn

class Net(nn.Linear):
    def forward(self, rows):
        return super().forward(rows).squeeze()

def three(in_features):
    return nn.Linear(in_features, 3)

def log_cosh(output, target):
    return (output - target).cosh().log().mean()

def focal(output, target, gamma):
    surprise = nn.functional.cross_entropy(output, target, reduction="none")
    return (1 - (-surprise).exp()) ** gamma * surprise
"""


def attempt(table=None, **settings):
    config = write_config(**settings)
    Path("own.py").write_text(OWN_CODE)
    if table is not None:
        table.to_csv("houses.csv", index=False)
    return cli("train", config, "--json")


def train(table=None, **settings):
    result = attempt(table, **settings)
    assert result.exit_code == 0, result.stderr
    return Path(json.loads(result.stdout)["runs"][0]["directory"])


def predict(run, table):
    table.to_csv("new.csv", index=False)
    result = cli("predict", run, "new.csv")
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), dtype={"id": str})


def evaluate(*words):
    return json.loads(cli("evaluate", *words, "--json").stdout)["metrics"]


def test_predictions_are_bound_by_name_and_in_the_original_units():
    run, new = train(**GOOD), houses(40, seed=1)
    expected = predict(run, new)
    assert metrics.r2_score(new.price, expected.prediction) > 0.9

    awkward = new.drop(columns=["price", "band"]).iloc[::-1, ::-1].assign(note="x")
    awkward.loc[3, "town"], awkward.loc[5, "area"] = "island", np.nan
    found = predict(run, awkward)
    assert found.id.tolist() == awkward.id.tolist()
    changed = ~np.isclose(found.prediction[::-1], expected.prediction, rtol=1e-5)
    assert np.flatnonzero(changed).tolist() == [3, 5]
    assert found.prediction.between(0, 1.2 * new.price.max()).all()
    assert "1 of the 40 values of 'town'" in cli("predict", run, "new.csv").stderr


def test_a_missing_column_is_named():
    run = train()
    houses().drop(columns="age").to_csv("new.csv", index=False)
    result = cli("predict", run, "new.csv", "-o", "out.csv")
    assert (result.exit_code, Path("out.csv").exists()) == (2, False)
    assert "has no column 'age'" in result.stderr


@pytest.mark.parametrize("loss", [None, "bce", {"type": "own.py:focal", "gamma": 2}])
def test_classes_agree_with_scikit_learn(loss):
    run = train(data=BANDS, loss=loss, model="mlp" if loss else "ensemble", epochs=10)
    new = houses(60, seed=1)
    found = predict(run, new)
    assert list(found) == ["id", "prediction", "probability_high", "probability_low"]
    assert np.allclose(found.probability_high + found.probability_low, 1)
    assert ((found.prediction == "low") == (found.probability_low > 0.5)).all()
    scores = evaluate(run, "new.csv")
    assert scores["accuracy"] == pytest.approx(metrics.accuracy_score(new.band, found.prediction))
    assert scores["auc"] == pytest.approx(metrics.roc_auc_score(new.band, found.probability_low))
    assert scores["accuracy"] > 0.8


@pytest.mark.parametrize("loss", ["mse", "own.py:log_cosh"])
def test_several_targets_with_gaps(loss):
    table = houses().assign(rent=lambda t: (t.area / 1000).where(t.street % 3 > 0))
    run = train(table, data={"target": ["price", "rent"]}, loss=loss, **GOOD)
    found, scores, known = predict(run, table), evaluate(run, "new.csv"), table.rent.notna()
    assert list(found) == ["id", "prediction_price", "prediction_rent"]
    for name, rows in (("price", slice(None)), ("rent", known)):
        pair = table[name][rows], found[f"prediction_{name}"][rows]
        assert scores[f"mae/{name}"] == pytest.approx(metrics.mean_absolute_error(*pair), rel=1e-4)
    assert metrics.r2_score(table.area / 1000, found.prediction_rent) > 0.9


def test_the_run_folder_agrees_with_evaluate_and_predict():
    run = train(data={"test": 0.2})
    for split in ("valid", "test"):
        assert evaluate(run, "--split", split) == pytest.approx(record(run)["metrics"][split])
        saved = pd.read_csv(run / "predictions" / f"{split}.csv", dtype={"id": str})
        rows = houses().iloc[saved.row]
        assert (saved.id.tolist(), saved.price.tolist()) == (rows.id.tolist(), rows.price.tolist())
        assert np.allclose(saved.prediction, predict(run, rows).prediction, rtol=1e-5)


def test_text_stays_text_in_a_spreadsheet():
    ids = ["=1+1", "@SUM(A1)", "+a", "-a", "\t=1", "-12", "-1.5e3", "-", "a=b", "007"]
    table = houses(60).assign(id=ids * 6, band=["=high", "<=50K", "-1"] * 20)
    run = train(table, data=BANDS | {"valid": 0.5})
    cli("predict", run, "houses.csv", "-o", "out.csv")
    safe = [f"'{text}" for text in ids[:5]] + ids[5:]
    printed = cli("predict", run, "houses.csv").stdout
    for text in (printed, Path("out.csv").read_text()):
        assert [row["id"] for row in csv.DictReader(io.StringIO(text))] == safe * 6
    with (run / "predictions/valid.csv").open() as file:
        assert {row["band"] for row in csv.DictReader(file)} == {"'=high", "<=50K", "-1"}
    as_json = json.loads(cli("predict", run, "houses.csv", "--json").stdout)["predictions"]
    assert [row["id"] for row in as_json] == ids * 6


def test_formats_lose_nothing():
    ids = pd.Series([2**60 + 1, None], dtype=object)
    table = pd.DataFrame({"=id": ids, "prediction": [-1.25e-20, np.nan]})
    for suffix in ("tsv", "json", "parquet"):
        outputs.save(table, "prediction", Path(f"out.{suffix}"))
    assert Path("out.tsv").read_text() == f"'=id\tprediction\n{2**60 + 1}\t-1.25e-20\n\t\n"
    rows = [{"=id": 2**60 + 1, "prediction": -1.25e-20}, {"=id": None, "prediction": None}]
    assert json.loads(Path("out.json").read_text()) == rows
    assert pd.read_parquet("out.parquet", dtype_backend="pyarrow")["=id"][0] == 2**60 + 1


@pytest.mark.parametrize("output", ["houses.csv", "out.xlsx", "nowhere/out.csv"])
def test_a_bad_output_is_refused_before_the_work(output):
    write_config()
    result = cli("predict", "no-such-run", "houses.csv", "-o", output)
    assert result.exit_code == 2
    assert output in result.stderr


def test_extract():
    run = train()
    assert cli("extract", run, "houses.csv", "-o", "hidden.npz").exit_code == 0
    assert cli("extract", run, "houses.csv", "--layer", "0", "-o", "first.npy").exit_code == 0
    with np.load("hidden.npz") as saved:
        assert saved["keys"].tolist() == houses().id.tolist()
        assert saved["embeddings"].shape == (120, 8)
        assert np.array_equal(saved["embeddings"], np.load("first.npy").clip(0))


AWKWARD = {
    "tiny": houses(4)[["area", "town", "price"]],
    "one input": houses()[["area", "price"]],
    "only categories": houses()[["town", "band"]],
    "rare classes": houses()[["area"]].assign(label=["a", "b", "b"] + ["c"] * 117),
    "truth values": houses()[["area"]].assign(label=lambda t: t.area > 99),
    "dates": houses()[["price"]].assign(day=pd.date_range("2024-01-01", periods=120)),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_tables_train_from_their_starter(name):
    AWKWARD[name].to_csv("odd.csv", index=False)
    cli("init", "tabular", "odd.csv")
    assert cli("train", "odd.yaml", "epochs=2", "name=base").exit_code == 0
    found = predict("runs/odd/base/seed0", AWKWARD[name])
    assert len(found) == len(AWKWARD[name])
    assert found.drop(columns="unfamiliar", errors="ignore").notna().all(axis=None)


def test_your_own_model_and_loss_without_validation():
    own = {"model": "own.py:Net", "loss": "own.py:log_cosh", "batch_size": 17}  # 120 = 7 × 17 + 1
    run = train(data={"valid": None}, **own, **GOOD)
    assert record(run)["metrics"] == {}
    assert metrics.r2_score(houses().price, predict(run, houses()).prediction) > 0.9
    assert len(predict(run, houses(1))) == 1


def test_several_optimizers_share_the_loss():
    matrices = {"type": "muon", "params": "*.weight", "lr": 0.05}
    rest = {"type": "adamw", "params": "*.bias", "lr": 0.03}
    run = train(optimizers={"matrices": matrices, "rest": rest}, epochs=20)
    assert record(run)["metrics"]["valid"]["r2"] > 0.8


@pytest.mark.parametrize(
    ("table", "settings", "status", "message"),
    [
        (houses(), {"optimizer": {"type": "sgd", "lr": 1e12}}, 1, "the loss is"),
        (houses().head(0), {}, 2, "is empty"),
        (houses(), {"model": "own.py:three"}, 2, "(32, 3), where the target"),
        (houses(), {"model": "own.py:three", "data": BANDS}, 2, "call for (32, 2)"),
        (houses(), {"loss": "cross_entropy"}, 2, "does not suit a regression target"),
        (houses(), {"loss": "bce", "data": {"target": "town"}}, 2, "does not suit a multiclass"),
        (houses()[["id", "price", "band"]], {}, 2, "no column to learn from"),
    ],
)
def test_failures_name_their_cause(table, settings, status, message):
    result = attempt(table, **settings)
    assert result.exit_code == status
    assert message in result.stderr
    assert not list(Path().rglob("model.safetensors"))


def test_an_unknown_label_is_named():
    houses(9).assign(band=["low"] * 8 + ["Higher"]).to_csv("test.csv", index=False)
    result = attempt(data=BANDS | {"test": "test.csv"})
    assert result.exit_code == 2
    assert "row 9, column 'band': 'Higher' is an unknown label" in result.stderr
    assert train(data=BANDS | {"test": "test.csv", "labels": {"Higher": "high"}})
