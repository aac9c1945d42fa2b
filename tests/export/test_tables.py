import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
from support import cli, houses, write_config

import stoker

ALONE = """
import sys
sys.modules.update(dict.fromkeys(["stoker", "torch", "pandas", "pyarrow", "onnx"]))
import numpy
from predict_table import predict_table
numpy.save("found.npy", predict_table("model.onnx", "new.csv"))
"""


def untidy(rows=120, seed=0):
    """Dates, flags, large offsets, gaps in all their spellings, and categories that are rare."""
    random, table = np.random.default_rng(seed), houses(rows, seed)
    sold = pd.Timestamp("2019-01-01") + pd.to_timedelta(random.integers(9e7, size=rows), unit="s")
    table = table.assign(
        sold=sold.astype(str),
        meter=1e12 + random.normal(size=rows).round(2),
        garden=random.choice(["true", "FALSE"], rows),
        garage=random.choice(["None", "Single", "double"], rows),
        rent=table["area"] / 1e4,
    ).astype(object)
    table.loc[:7, "town"] = [f"hamlet {n // 2}" for n in range(8)]
    for column, gap in {"area": "n/a", "sold": "", "town": "?", "age": -1, "meter": "na"}.items():
        table.loc[random.choice(rows, 6), column] = gap
    return table


@pytest.fixture
def train():
    def train(target, drop, **settings):
        untidy().to_csv("train.csv", index=False)
        new = untidy(40, seed=1)
        new.loc[10:15, "town"] = ["NORTH", " coast ", "moon", "null", "", "hamlet 9"]
        new.loc[16:18, ["street", "area", "garage"]] = ["3.0", 1e9, ""]
        new.loc[19, ["area", "meter"]] = [1e200, -1.797e308]
        new.iloc[:, ::-1].to_csv("new.csv", index=False)
        data = {"train": "train.csv", "target": target, "drop": drop, "missing": ["-1"], "id": "id"}
        data["types"] = {"street": "category"}
        config = {"task": "tabular", "data": data, "epochs": 3, "batch_size": 32}
        results = stoker.train(config | settings, verbose=0)
        Path("train.csv").unlink()
        return results[0].directory

    return train


def test_numpy_and_onnxruntime_alone_reproduce_predict(train, reader):
    shutil.move(train(["price", "rent"], ["band"]), "moved")
    result = cli("export", "moved", "-o", "model.onnx", "--json")
    assert result.exit_code == 0 and "agrees with predict" in result.stderr
    assert "Rare or" not in result.stderr
    reader("predict_table")
    subprocess.run([sys.executable, "-c", ALONE], check=True)
    expected = stoker.load("moved").predict("new.csv")[["prediction_price", "prediction_rent"]]
    np.testing.assert_allclose(np.load("found.npy"), expected, rtol=1e-4)

    contract = json.loads(Path("model.onnx.json").read_text())
    assert json.loads(result.stdout) == {"output": "model.onnx", "contract": contract}
    assert list(contract["inputs"]) == ["numbers", "dates", "categories"]
    assert contract["outputs"] == {"prediction": {"dtype": "float64", "shape": ["batch", 2]}}
    assert contract.pop("check")["batch_sizes"] == [1, 2, 5]
    onnx.checker.check_model(model := onnx.load("model.onnx"), full_check=True)
    assert [json.loads(p.value) for p in model.metadata_props if p.key == "stoker"] == [contract]
    assert {node.domain for node in model.graph.node} == {""}
    assert str(Path(stoker.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    assert sorted(path.name for path in Path().glob("*model*")) == ["model.onnx", "model.onnx.json"]


@pytest.mark.parametrize("target", ["band", "price"])
def test_folds_with_their_own_scales_and_levels_are_averaged_in_one_file(train, reader, target):
    drop = [name for name in ("band", "price", "rent") if name != target]
    loss = {"loss": "bce"} if target == "band" else {}
    folder = train(target, drop, folds=2, model={"type": "mlp", "hidden": [8]}, **loss).parent
    ensemble = stoker.load(folder)
    first, second = (member.family.state.categories for member in ensemble.members)
    assert first != second
    contract = ensemble.export("model.onnx", example="new.csv")
    assert len(contract["runs"]) == 2 and contract["check"]["samples"] == 40
    found, expected = reader("predict_table")("model.onnx", "new.csv"), ensemble.predict("new.csv")
    if target == "band":
        assert found.tolist() == expected["prediction"].tolist()
    else:
        np.testing.assert_allclose(found, expected["prediction"], rtol=1e-5)


def test_formulas_and_per_cents(reader):
    formulas = ["Fe2O3", "NaCl", "Al2O3", "Fe0.9Ni0.1", "Na", None] * 5
    frame = pd.DataFrame({"alloy": formulas, "strength": np.arange(30.0)})
    frame.assign(purity=[f"{n}%" for n in range(70, 100)]).to_csv("train.csv", index=False)
    frame.assign(purity=np.arange(70, 100) / 100).to_csv("plain.csv", index=False)
    data = {"train": "train.csv", "target": "strength", "types": {"alloy": "formula"}}
    data["features"] = ["alloy", "purity"]
    config = {"task": "tabular", "data": data, "epochs": 1, "model": "mlp"}
    model = stoker.load(stoker.train(config, verbose=0)[0].directory)
    model.export("model.onnx")
    found = reader("predict_table")("model.onnx", "plain.csv")
    np.testing.assert_allclose(found, model.predict("train.csv")["prediction"], rtol=1e-5)


def test_the_checkpoint_picks_the_weights(reader):
    config = write_config(epochs=3, monitor={"metric": "rmse", "mode": "max"})
    run = stoker.train(config, verbose=0)[0].directory
    assert cli("export", run, "-o", "last.onnx", "--checkpoint", "last").exit_code == 0
    last, best = (stoker.load(run, checkpoint=c).predict("houses.csv") for c in ("last", "best"))
    assert not np.allclose(last["prediction"], best["prediction"], rtol=1e-3)
    found = reader("predict_table")("last.onnx", "houses.csv")
    np.testing.assert_allclose(found, last["prediction"], rtol=1e-5)


def test_mistakes_are_told_before_any_work(monkeypatch):
    run = stoker.train(write_config(), verbose=0)[0].directory
    for words, message in [
        (["-o", "houses.csv"], "such as model.onnx"),
        (["-o", "gone/model.onnx"], "no folder gone"),
        (["-o", "model.onnx", "--raw"], "your own model"),
        (["-o", "model.onnx", "--example", "houses.yaml"], "houses.yaml"),
    ]:
        result = cli("export", run, *words)
        assert result.exit_code == 2 and message in result.stderr
    for name in ("stoker.inference.export", "stoker.inference.onnx_check"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    result = cli("export", run, "-o", "model.onnx")
    assert result.exit_code == 2 and "extra `export`" in result.stderr
    assert not list(Path().glob("*onnx*"))


def test_made_up_rows_get_no_warning(caplog):
    table = pd.DataFrame({"c": list("pq") * 20, "y": np.random.default_rng(0).normal(size=40)})
    config = {"task": "tabular", "data": {"train": table, "target": "y"}, "steps": 1}
    (run,) = stoker.train(config | {"model": {"type": "mlp", "hidden": [2]}}, verbose=0)
    model = stoker.load(run.directory)
    model.export("model.onnx")
    assert "unlike those trained on" not in caplog.text
    model.predict({"c": ["r"]})
    assert "unlike those trained on" in caplog.text
