import io
import json
import runpy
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
import runpy, sys
sys.modules.update(dict.fromkeys(["stoker", "torch", "onnx", "pydantic", "pymatgen", "xxhash"]))
sys.argv = ["model_reader.py", "new.csv", "--interval", "0.8"]
runpy.run_path("model_reader.py", run_name="__main__")
"""


def read(data, name="model", interval=None):
    return runpy.run_path(f"{name}_reader.py")["load"]().predict(data, interval)


def assert_alike(found, expected):
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, rtol=1e-4, atol=1e-6)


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


def test_the_reader_alone_reproduces_predict(train):
    shutil.move(train(["price", "rent"], ["band"], trees={"share": 0.5, "rounds": 9}), "moved")
    result = cli("export", "moved", "-o", "model.onnx", "--json")
    assert result.exit_code == 0 and "agrees with predict" in result.stderr
    assert "Rare or" not in result.stderr
    alone = subprocess.run([sys.executable, "-c", ALONE], check=True, capture_output=True)
    expected = cli("predict", "moved", "new.csv", "--interval", "0.8").stdout
    assert_alike(pd.read_csv(io.BytesIO(alone.stdout)), pd.read_csv(io.StringIO(expected)))

    contract = json.loads(Path("model.onnx.json").read_text())
    assert json.loads(result.stdout) == {"output": "model.onnx", "contract": contract}
    assert list(contract["inputs"]) == ["numbers", "dates", "categories"]
    assert contract["outputs"] == {"prediction": {"dtype": "float64", "shape": ["batch", 2]}}
    assert contract.pop("check")["batch_sizes"] == [1, 2, 5]
    onnx.checker.check_model(model := onnx.load("model.onnx"), full_check=True)
    assert [json.loads(p.value) for p in model.metadata_props if p.key == "stoker"] == [contract]
    assert {node.domain for node in model.graph.node} == {""}
    assert str(Path(stoker.__file__).parent).encode() not in Path("model.onnx").read_bytes()
    assert sorted(path.name for path in Path().glob("*model*")) == [
        "model.onnx",
        "model.onnx.json",
        "model_reader.py",
    ]


@pytest.mark.parametrize("target", ["band", "price"])
def test_folds_with_their_own_scales_and_levels_are_averaged_in_one_file(train, target):
    drop = [name for name in ("band", "price", "rent") if name != target]
    loss = {"loss": "bce"} if target == "band" else {}
    folder = train(target, drop, folds=2, model={"type": "mlp", "hidden": [8]}, **loss).parent
    ensemble = stoker.load(folder)
    first, second = (member.family.state.categories for member in ensemble.members)
    assert first != second
    contract = ensemble.export("model.onnx", example="new.csv")
    assert len(contract["runs"]) == 2 and contract["check"]["samples"] == 40
    assert_alike(read("new.csv"), ensemble.predict("new.csv"))
    if target == "price":
        assert_alike(read("new.csv", interval=0.9), ensemble.predict("new.csv", interval=0.9))
    else:
        with pytest.raises(ValueError, match="is for a regression"):
            read("new.csv", interval=0.9)


def every_type(rows, seed):
    random = np.random.default_rng(seed)
    formulas = ["Al2(SO4)3", "NaCl", "K4[Fe(CN)6]", "CuSO4·5H2O", "Fe0.9Ni0.1", "Na", None]
    table = {name: random.choice(np.array(formulas), rows) for name in ("salt", "alloy")}
    table["shop"] = [f"s{n}" for n in random.integers(330, size=rows)]
    table["at"] = [
        f"{n % 12 + 1}:{n % 60:02} {'AP'[n % 2]}M" for n in random.integers(999, size=rows)
    ]
    table["took"] = pd.to_timedelta(random.integers(200_000, size=rows), unit="s")
    table["note"] = [*map(" ".join, random.choice(["it's", "bent", "很好", "fine!"], (rows, 3)))]
    table["purity"] = [f"{n}%" for n in random.integers(70, 100, rows)]
    return pd.DataFrame(table).assign(y=random.choice(["low", "high"], rows))


def test_the_reader_takes_every_type_of_column():
    pytest.importorskip("pymatgen.core")
    types = {"salt": "formula", "alloy": "composition", "note": "text"}
    data = {"train": every_type(3000, 0), "target": "y", "types": types}
    config = {"task": "tabular", "data": data, "steps": 3, "folds": 2, "threshold": 0.4}
    runs = stoker.train(config | {"model": {"type": "mlp", "hidden": [4]}}, verbose=0)
    model = stoker.load(runs[0].directory.parent)
    inputs = model.export("2 kinds.onnx")["inputs"]
    assert {*inputs} >= {"formulas", "times", "durations", "descriptors", "terms"}
    new = every_type(30, 1).set_axis(range(100, 130))
    new.loc[100, ["alloy", "shop", "note"]] = ["PtAu", "new", "¿qué?"]
    new.to_csv("new.csv", index=False, sep=";", encoding="utf-16")
    for source in (new, "new.csv"):
        assert_alike(read(source, "_2_kinds"), model.predict(source))
    with pytest.raises(ValueError, match="row 1, column 'at': '25:00' is not a time"):
        read(new.assign(at="25:00"), "_2_kinds")


def test_a_wrong_reader_is_not_written_nor_used(monkeypatch):
    config = write_config(model={"type": "mlp", "hidden": [2]})
    model = stoker.load(stoker.train(config, verbose=0)[0].directory)
    model.export("model.onnx")
    code = Path("model_reader.py").read_text("utf-8")
    Path("other_reader.py").write_text(code.replace("Quantity(name='area'", "Quantity(name='a'"))
    with pytest.raises(ValueError, match="is another model"):
        read("houses.csv", "other")

    Path("mine_reader.py").write_text("print('mine')")
    with pytest.raises(stoker.ConfigError, match="which it did not write"):
        model.export("mine.onnx")

    from stoker.inference import readers

    bundle, wrong = readers.bundle, ("cells.numbers(self.unit)}", "cells.numbers(self.unit) * 1.2}")
    monkeypatch.setattr(readers, "bundle", lambda names: bundle(names).replace(*wrong))
    with pytest.raises(stoker.StokerError, match="reader"):
        model.export("model.onnx")
    assert Path("model_reader.py").read_text("utf-8") == code


def test_the_checkpoint_picks_the_weights():
    config = write_config(epochs=3, monitor={"metric": "rmse", "mode": "max"})
    run = stoker.train(config, verbose=0)[0].directory
    assert cli("export", run, "-o", "last.onnx", "--checkpoint", "last").exit_code == 0
    last, best = (stoker.load(run, checkpoint=c).predict("houses.csv") for c in ("last", "best"))
    assert not np.allclose(last["prediction"], best["prediction"], rtol=1e-3)
    assert_alike(read("houses.csv", "last"), last)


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
