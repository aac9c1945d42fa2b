"""What belongs together stays on one side of a split, and what was trained on is not held out."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import ROOT, cli, mlp, record, regression

import stoker
from stoker.errors import DataError


def noise(rows, seed=0):
    values = np.random.default_rng(seed).normal(size=(rows, 5)).round(3)
    return pd.DataFrame(values, columns=list("abcdy")).assign(
        name=[f"s{seed}-{n}" for n in range(rows)]
    )


def train(table, data=None, *, file="table.csv", **settings):
    table.to_parquet(file) if file.endswith("parquet") else table.to_csv(file, index=False)
    section = {"train": file, "target": "y", "id": "name", "test": 0.2} | (data or {})
    model = {"type": "mlp", "hidden": [4]}
    config = {"task": "tabular", "data": section, "model": model, "steps": 2, "group": "g"}
    results = stoker.train(config | settings, verbose=0)
    return results[0].directory if len(results) == 1 else [each.directory for each in results]


def held(run, split="*", column="name"):
    files = Path(run, "predictions").glob(f"{split}.csv")
    return {value for file in files for value in pd.read_csv(file)[column]}


def log(run):
    return Path(run, "log.txt").read_text()


@pytest.mark.parametrize("kind", ["same", "grown", "shuffled", "fewer columns", "another target"])
def test_what_the_source_trained_on_is_not_held_out(kind):
    old = noise(200)
    source = train(old)
    trained = set(old.name) - held(source)
    new = old if kind == "same" else pd.concat([noise(60, 1), old])
    if kind == "grown":  # over the source's own file
        tuned = train(new, weights=source, name="tuned")
    else:
        new = new.sample(frac=1, random_state=0).iloc[:, ::-1] if kind == "shuffled" else new
        new = new.drop(columns="c") if kind == "fewer columns" else new
        target = "z" if kind == "another target" else "y"
        new = new.assign(y=np.cos(new.y)).rename(columns={"y": "z"}) if target == "z" else new
        tuned = train(new, {"target": target}, file="new.parquet", weights=source, name="tuned")
    assert not held(tuned) & trained
    assert len(held(tuned, "test")) == round(0.2 * len(new))
    assert f"trained on {len(trained)} of the {len(new)} rows" in log(tuned)
    if kind == "same":
        assert record(tuned)["held_out"] == record(source)["held_out"]
    scores = stoker.load(tuned).evaluate(split="test")
    assert scores == pytest.approx(record(tuned)["metrics"]["test"])


def test_it_holds_for_the_sources_source_and_for_folds():
    first, second = noise(60), noise(60, 1)
    grandparent = train(first, {"valid": None, "test": None}, name="a")
    parent = train(second, file="second.csv", weights=grandparent, name="b")
    everything = pd.concat([first, second, noise(30, 2)])
    runs = train(everything, {"test": None}, file="all.csv", weights=parent, folds=3)
    tested = [held(run, "test") for run in runs]
    assert sum(map(len, tested)) == len(set.union(*tested))
    assert set.union(*tested) == held(parent) | set(noise(30, 2).name)


def test_rows_of_few_values_are_known_by_their_place():
    random = np.random.default_rng(0)
    table = pd.DataFrame(random.integers(0, 2, (150, 3)), columns=list("aby"))
    source = train(table[:100], {"id": None})
    tuned = train(table, {"id": None}, weights=source, name="tuned")
    assert held(tuned, column="row") <= held(source, column="row") | set(range(100, 150))
    assert "also in" not in log(source)


def test_a_test_file_loses_its_trained_rows_or_is_refused():
    source = train(old := noise(80), {"valid": None, "test": None})
    pd.concat([old[:7], noise(20, 1)]).to_csv("test.csv", index=False)
    tuned = train(noise(50, 2), {"test": "test.csv"}, file="new.csv", weights=source, name="tuned")
    assert held(tuned, "test") == set(noise(20, 1).name)
    with pytest.raises(DataError, match=r"has trained on all the 80 samples that data\.test"):
        train(old, weights=source, name="refused")


def test_evaluate_counts_the_samples_that_were_trained_on():
    source = train(old := noise(100))
    mixed = pd.concat([old[:40], noise(25, 1)])
    mixed.to_csv("mixed.csv", index=False)
    Path("table.csv").unlink()
    expected = len(set(old.name[:40]) - held(source))
    result = cli("evaluate", source, "mixed.csv", "--json")
    found = json.loads(result.stdout)
    assert (found["samples"], found["trained_on"]) == (65, expected)
    assert f"{expected} of these 65 rows were trained on" in result.stderr


def test_a_first_release_run_is_read_again_to_see_what_it_trained_on():
    shutil.copytree(ROOT / "tests/formats/1", "old")
    model, table = stoker.load("old/run", trust_code=True), pd.read_csv("old/houses.csv")
    counts = model.evaluate_with_counts("old/houses.csv")[1]
    assert counts["trained_on"] == len(table) - len(held("old/run", column="row"))


def test_a_trainers_arrays_are_known_again():
    inputs, target = regression(100)
    stoker.Trainer(mlp(), steps=2, directory="source", verbose=0).fit((inputs[:70], target[:70]))
    order = torch.randperm(100, generator=torch.Generator().manual_seed(0))
    tuned = stoker.Trainer(mlp(), steps=2, weights="source", directory="tuned", verbose=0)
    run = tuned.fit((inputs[order].double().numpy(), target[order]), valid=0.2).directory
    rows = order[sorted(held(run, column="row"))]
    assert len(rows) == 20
    assert rows.min() >= 70
    counts = tuned.trained().evaluate_with_counts((inputs, target))[1]
    assert counts == {"samples": 100, "trained_on": 80}


def replicates():
    table = noise(60).loc[np.arange(180) % 60].reset_index(drop=True)
    return table.assign(a=table.a + np.arange(180) * 1e-3)


@pytest.mark.parametrize("folds", [None, 3, {"count": 3, "seed": 1}])
def test_rows_of_one_id_are_on_one_side(folds):
    table = replicates()
    runs = train(table, {"test": None}, folds=folds) if folds else [train(table)]
    for run in runs:
        for split in ("valid", "test"):
            rows = held(run, split, "row")
            assert rows == set(table.index[table.name.isin(held(run, split))])


def test_duplicates_are_on_one_side_with_no_id():
    table = noise(50).loc[np.arange(150) % 50].drop(columns="name")
    run = train(table.assign(number=range(150)), {"id": None})
    assert len(rows := held(run, "test", "row")) == 30
    assert {row % 50 + 50 * copy for row in rows for copy in range(3)} == rows
    assert "also in" not in log(run)


def test_rows_that_two_files_share_are_named_and_ids_are_refused():
    (table := replicates())[:4].to_csv("test.csv", index=False)
    files = {"test": "test.csv", "valid": None}
    with pytest.raises(DataError, match="both have rows with the id 's0-0'"):
        train(table, files)
    assert "4 row(s) of test are also in train" in log(train(table, files | {"id": None}))


def as_of_the_first_release(run):
    Path(run, "samples.safetensors").unlink()
    entries = record(run)
    del entries["held_out"], entries["checksums"]
    Path(run, "run.json").write_text(json.dumps(entries))


def test_an_old_run_is_reused_only_if_its_split_was_sound():
    as_of_the_first_release(sound := train(noise(60), name="sound"))
    assert train(noise(60), name="sound") == sound
    as_of_the_first_release(train(replicates(), name="leaky"))
    assert (again := train(replicates(), name="leaky")) == Path("runs/g/leaky@2/seed0")
    assert "an earlier Stoker split its data otherwise" in log(again)
    assert stoker.resume("g/leaky@1").reused


def specimens(rows, seed=0):
    numbers = np.random.default_rng(seed).choice(10_000, rows, replace=False)
    return noise(rows, seed).assign(name=[f"batch{seed}/{number}" for number in numbers])


def test_a_specimen_is_known_by_its_name_though_its_values_were_corrected():
    old = specimens(100)
    source = train(old)
    new = pd.concat([old.round(1), specimens(60, 1)])
    tuned = train(new, file="new.csv", weights=source, name="tuned")
    assert not held(tuned) & (set(old.name) - held(source))
    old[:5].assign(a=0.5).to_csv("again.csv", index=False)
    with pytest.raises(DataError, match="both have rows with the id"):
        train(old, {"test": "again.csv"}, name="parted")


def test_content_still_tells_where_names_and_columns_have_changed():
    old = specimens(100)
    source = train(old)
    new = pd.concat([old.assign(name="new " + old.name), specimens(60, 1)]).drop(columns="c")
    tuned = train(new, file="new.csv", weights=source, name="tuned")
    assert not held(tuned) & {f"new {name}" for name in set(old.name) - held(source)}


@pytest.mark.parametrize(
    "ids",
    [
        range(1, 97),
        [f"S{n:03}" for n in range(96)],
        [f"{row}{n:02}" for row in "ABCDEFGH" for n in range(1, 13)],
        pd.date_range("2024-01-01", periods=96).astype(str),
    ],
    ids=["numbers", "prefixed", "wells", "dates"],
)
def test_ids_that_each_file_counts_anew_name_nothing(ids):
    source = train(noise(96).assign(name=ids))
    _, counts = stoker.load(source).evaluate_with_counts(noise(96, 1).assign(name=ids))
    assert counts["trained_on"] == 0


def test_the_runs_of_a_design_are_known_in_another_order():
    design = pd.MultiIndex.from_product([range(6)] * 3, names=list("abc")).to_frame(index=False)
    design["y"] = np.random.default_rng(0).choice(["fails", "holds"], len(design))
    old, data = design[design.a < 5], {"id": None}
    source = train(old, data)
    trained = set(old.index) - held(source, column="row")
    tuned = train(design[::-1], data, file="new.csv", weights=source, name="tuned")
    assert not {len(design) - 1 - row for row in held(tuned, column="row")} & trained


def test_many_replicates_of_each_specimen_are_on_one_side():
    table = noise(20).loc[np.repeat(range(20), 12)].assign(y=noise(240, 1).y.to_numpy())
    run = train(table, {"id": None, "drop": ["name"]})
    assert set(np.bincount([row // 12 for row in held(run, "test", "row")])) == {0, 12}
