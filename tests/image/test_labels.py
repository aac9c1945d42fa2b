"""Tags and amounts, in every form in which they are written."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn import metrics
from support import cli

import stoker
from stoker.errors import DataError
from stoker.experiment.plan import resolve
from stoker.family.config import Origin, from_python, validate
from stoker.tasks.image.config import ImageConfig, ImageData

TAGS = ["mould", "rust", "scab"]
HOT = (np.arange(30)[:, None] % 8 >> np.arange(3)) & 1
LISTS = [[tag for tag, has in zip(TAGS, row, strict=True) if has] for row in HOT]
AMOUNTS = 18 + np.arange(30) * 1.25


@pytest.fixture
def table(write_folder):
    files = sorted(write_folder().rglob("*.png"), key=lambda file: int(file.stem))
    return pd.DataFrame({"path": [str(file.relative_to(Path.cwd())) for file in files]})


def targets(prepared):
    return prepared.splits["train"].data.labels


FORMS = {
    "columns": lambda t: t.join(pd.DataFrame(HOT, columns=TAGS)),
    "truths": lambda t: t.join(pd.DataFrame(HOT > 0, columns=TAGS).iloc[:, ::-1]),
    "spaces": lambda t: t.assign(label=list(map(" ".join, LISTS))),
    "commas": lambda t: t.assign(label=list(map(", ".join, LISTS))),
    "lists": lambda t: t.assign(label=LISTS),
    "rows": lambda t: t.assign(label=LISTS).explode("label"),
}


@pytest.mark.parametrize("saved", ["csv", "parquet", "frame"])
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_tags_gives_the_same_rows(table, prepare, form, saved):
    source = FORMS[form](table)
    if saved != "frame":
        getattr(source, f"to_{saved}")(source := f"a.{saved}", index=False)
    prepared = prepare(source, valid=None)
    assert prepared.family.target.classes == TAGS
    assert (targets(prepared) == HOT).all()


def test_other_splits_are_read_as_the_training_labels_were(table, prepare):
    FORMS["spaces"](table).to_csv("a.csv", index=False)
    FORMS["spaces"](table)[:3].to_csv("few.csv", index=False)
    assert (prepare("a.csv", valid="few.csv").splits["valid"].data.labels == HOT[:3]).all()


def test_the_words_of_a_name_stay_together(table, prepare):
    breeds = table.assign(label=["golden retriever", "labrador retriever", "pug"] * 10)
    assert prepare(breeds).family.target.kind == "multiclass"
    twice = prepare(pd.concat([breeds, breeds]), valid=None)
    assert twice.family.target.class_counts == [20, 20, 20]
    both = prepare(pd.concat([breeds, table[:9].assign(label="pug")]), valid=None)
    assert both.family.target.classes == ["golden retriever", "labrador retriever", "pug"]
    assert both.family.target.class_counts == [10, 10, 16]


def test_two_readings_stop_and_init_writes_its_guess(table, prepare):
    table.assign(label=np.arange(30) * 2 + 18).to_csv("ages.csv", index=False)
    slip = pd.concat([table.assign(label=["a", "b"] * 15), table[:1].assign(label="b")])
    for source in ("ages.csv", slip):
        with pytest.raises(DataError, match=r"data\.kind"):
            prepare(source)
    assert len(targets(prepare(slip, valid=None, kind="multiclass"))) == 31
    assert cli("init", "image", "ages.csv").exit_code == 0
    assert resolve("ages.yaml").data.kind == "regression"


@pytest.mark.parametrize("how", [{}, {"sep": ";", "decimal": ","}], ids=str)
def test_amounts_are_read_with_either_decimal_mark(table, prepare, how):
    table.assign(label=AMOUNTS).to_csv("a.csv", index=False, **how)
    standard = (AMOUNTS - AMOUNTS.mean()) / AMOUNTS.std()
    np.testing.assert_allclose(targets(prepare("a.csv", valid=None))[:, 0], standard, atol=1e-6)


def test_arrays_hold_tags_or_amounts(arrays, prepare):
    assert (targets(prepare((arrays[0], HOT), valid=None)) == HOT).all()
    fitted = prepare((arrays[0], AMOUNTS), valid=None).family.target
    assert fitted.target_mean == pytest.approx([AMOUNTS.mean()])


def test_mixed_tags_have_the_shares_of_their_images(arrays, prepare):
    images = np.broadcast_to(HOT[:, None, None] * 255, (30, 8, 8, 3)).astype(np.uint8)
    data = prepare((images, HOT), valid=None, augment=["mixup", "cutmix"]).splits["train"].data

    def fetch(places):
        return torch.from_numpy(images[places]), torch.from_numpy(data.labels[places])

    inputs, labels = data.augment(fetch, 30, slice(0, 30), np.random.RandomState(0))
    shares = inputs.mean((2, 3)) * torch.tensor(data.view.std) + torch.tensor(data.view.mean)
    assert labels.frac().any()
    torch.testing.assert_close(labels, shares, atol=1e-4, rtol=0)


def test_tags_go_through_folds_scores_and_export(table, config):
    FORMS["rows"](table).to_csv("a.csv", index=False)
    results = stoker.train(config("a.csv", folds=2, loss={"weight": "balanced"}), verbose=0)
    folder = results[0].directory
    kept = pd.read_csv(folder / "predictions/test.csv")
    true, said = kept.filter(like="target_"), kept.filter(like="prediction_")
    f1 = metrics.f1_score(true, said, average="macro")
    assert results[0].metrics["test"]["f1"] == pytest.approx(f1)
    assert stoker.load(folder).evaluate() == pytest.approx(results[0].metrics["test"])
    every = pd.read_csv(folder.parent / "oof.csv")
    assert (every.filter(like="target_").to_numpy() == HOT).all()

    ensemble = stoker.load(folder.parent)
    each = [stoker.load(r.directory).predict(table, "probabilities") for r in results]
    np.testing.assert_allclose(ensemble.predict(table).filter(like="prob"), np.mean(each, 0), 1e-5)
    assert ensemble.export("a.onnx")["classes"] == TAGS


def test_amounts_are_scored_and_exported_in_their_own_units(table, train):
    table.assign(age=AMOUNTS, mass=-AMOUNTS / 7).to_csv("a.csv", index=False)
    result = train("a.csv", data={"target": ["mass", "age"]})
    kept = pd.read_csv(result.directory / "predictions/valid.csv")
    assert kept.target_age.tolist() == AMOUNTS[kept.row].tolist()
    error = metrics.mean_absolute_error(kept.target_age, kept.prediction_age)
    assert result.metrics["valid"]["mae/age"] == pytest.approx(error, rel=1e-4)
    assert stoker.load(result.directory).export("a.onnx")["targets"] == ["mass", "age"]


def test_a_config_that_was_saved_without_a_kind_keeps_its_classes(table):
    table.assign(label=[3, 5, 9] * 10).to_csv("a.csv", index=False)
    data = validate(ImageData, from_python({"train": "a.csv"}, Origin("")), saved=True)
    assert ImageConfig.previewed(data, data.train, "train").kind == "multiclass"


def test_a_rare_spelling_is_merged_and_two_common_ones_stop(table, prepare):
    slip = prepare(table.assign(label=["Cat.", *["cat"] * 14, *["dog"] * 15]), valid=None)
    assert slip.family.target.class_counts == [15, 15]
    with pytest.raises(DataError, match="spellings of one class"):
        prepare(table.assign(label=["Cat", "cat", "dog"] * 10))


def test_numbered_tags_are_not_decimals(table, prepare):
    numbered = table.assign(label=["3,0", "0", "3"] * 10)
    assert prepare(numbered, valid=None, kind="multilabel").family.target.class_counts == [20, 20]
    with pytest.raises(DataError, match="a thousand times"):
        prepare(table.assign(label=[f"{n + 1},250" for n in range(30)]), kind="regression")


@pytest.mark.parametrize(("factor", "is_kept"), [(1.5, True), (1000, False), (0.001, False)])
def test_tuning_keeps_the_scale_of_amounts_unless_they_are_plainly_others(train, factor, is_kept):
    images = np.random.default_rng(0).integers(0, 256, (2, 8, 8, 8), np.uint8)
    amounts, how = np.linspace(0.5, 9, 8), {"data": {"valid": None}, "epochs": 1}
    source = train((images[0], amounts), **how).directory
    tuned = train((images[1], amounts * factor), weights=source, name="tuned", **how).directory
    expected = amounts.std() * (1 if is_kept else factor)
    assert stoker.load(tuned).family.target.target_scale == pytest.approx([expected])
