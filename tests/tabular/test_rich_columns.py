"""Compositions, free text, and categories with thousands of values."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from encoded_tables import encoded_tables
from sklearn.feature_extraction.text import TfidfTransformer
from support import cli

import stoker
from stoker.errors import StokerError
from stoker.io.tables.cells import Cells
from stoker.tasks.tabular.widening import Widening

SMALL = {"task": "tabular", "model": {"type": "mlp", "hidden": [16]}, "ema": None}
SMALL["optimizer"] = {"type": "adam", "lr": 0.03}


def trained(table, steps=60, **data):
    config = SMALL | {"data": {"train": table, "target": "y", **data}, "steps": steps}
    return stoker.train(config, verbose=0)[0]


def cells(encoder, values) -> Cells:
    return encoder.cells({"x": values}, ["x"])["x"]


@pytest.fixture
def salts():
    core = pytest.importorskip("pymatgen.core")
    metals = ["Li", "Na", "Rb", "Cs", "Mg", "Ca", "Ba", "Al", "Ga", "Zn", "Cu", "Fe", "Ni", "Ag"]
    formulas = [f"{a}{b}{n}" for a in metals for b in ("F", "Cl", "I", "O", "S") for n in (1, 2, 3)]
    return pd.DataFrame(
        {"x": formulas, "y": [core.Composition(f).average_electroneg for f in formulas]}
    )


def test_descriptors_are_pymatgens(salts):
    from pymatgen.core import Composition

    encoder = encoded_tables(train=salts, target="y", types={"x": "composition"}).encoder
    parts, gaps = encoder.quantities[0].parts(cells(encoder, ["Al2(SO4)3", None, "OgF2"]))
    assert parts["mean X"][0] == pytest.approx(Composition("Al2(SO4)3").average_electroneg)
    assert (parts["lowest Z"][0], parts["highest Z"][0], parts["element count"][0]) == (8, 16, 3)
    assert gaps.tolist() == [False, True, False]
    assert np.isfinite([values[2] for values in parts.values()]).all()


def test_unseen_elements_are_predicted_without_the_library(salts, monkeypatch):
    from pymatgen.core import Composition

    run = trained(salts, 150, types={"x": "composition"})
    monkeypatch.setitem(sys.modules, "pymatgen.core", None)
    new = ["KBr", "SrBr2", "KF", "CoBr3"]
    found = stoker.load(run.directory).predict({"x": new})
    truth = [Composition(formula).average_electroneg for formula in new]
    assert np.abs(found["prediction"] - truth).mean() < 0.4 * salts["y"].std()
    assert "only the properties of the element K" in found["unfamiliar"][0]
    with pytest.raises(StokerError, match="extra `materials`"):
        encoded_tables(train=salts, target="y", types={"x": "composition"})


def test_in_one_family_of_alloys_an_unseen_element_counts_as_its_kin(monkeypatch):
    pytest.importorskip("pymatgen.core")
    amounts = np.random.default_rng(0).integers(1, 9, (40, 4))
    table = {"x": ["Fe70Ni{}Cr{}Nb{}C{}".format(*row) for row in amounts], "y": np.sin(range(40))}
    encoder = encoded_tables(
        train=pd.DataFrame(table), target="y", types={"x": "composition"}
    ).encoder
    monkeypatch.setattr("stoker.tasks.tabular.columns._MOST_FORMULAS", 1)
    rows = encoder.encode({"x": ["Fe70Ni4Cr3Nb3C3", "Fe70Ni4Cr3Ta3C3"]}, labelled=False)
    assert rows.numbers.shape == (2, 5) and np.array_equal(*rows.numbers)
    assert rows.unfamiliar.tolist() == [
        "",
        "x: the model knows only the properties of the element Ta",
    ]


@pytest.mark.parametrize(
    ("gap", "good", "bad", "others"),
    [
        (" ", "Great!", "awful", "the food was really quite a place we had"),
        ("", "好吃", "难吃", "这家 餐厅 的 菜 我们 觉得 非常 今天"),
        ("", "อร่อย", "แย่", "ร้าน นี้ อาหาร มาก วันนี้ เรา กิน ข้าว"),
        (" ", "दिन", "दीन", "यह खाना बहुत था हम आज गए और"),  # which differ in a vowel sign alone
    ],
)
def test_text_is_learned_in_any_script(gap, good, bad, others):
    random = np.random.default_rng(0)
    labels = random.choice([good, bad], 300)
    texts = [gap.join(random.permutation([y, *random.choice(others.split(), 5)])) for y in labels]
    pd.DataFrame({"x": texts, "y": labels}).to_csv("t.csv", index=False)
    cli("init", "tabular", "t.csv")
    assert "types: {x: text}" in Path("t.yaml").read_text()
    run = trained("t.csv", types={"x": "text"}, test=0.2, valid=None)
    assert run.metrics["test"]["accuracy"] > 0.95


def test_terms_are_weighted_as_by_scikit_learn():
    random = np.random.default_rng(0)
    texts = [" ".join(random.choice([*"abcdefgh"], 3)) for _ in range(100)]
    table = pd.DataFrame({"x": texts, "y": random.normal(size=100)})
    found = encoded_tables(train=table, target="y", types={"x": "text"}, valid=None)
    rows, (text,) = found.splits["train"], found.encoder.texts
    (matrix,) = Widening(found.encoder)((torch.tensor(rows.numbers), torch.tensor(rows.codes)))
    has = np.array([[term in f" {each} " for term in text.terms] for each in texts])
    expected = TfidfTransformer(smooth_idf=False).fit_transform(has).toarray()
    np.testing.assert_allclose(matrix[:, 1:] / matrix[0].norm(), expected, atol=1e-3)


def test_init_names_compositions_and_phrases_but_not_codes():
    table = pd.DataFrame({"alloy": [f"Fe{n}NiO2" for n in range(1, 41)], "y": np.sin(range(40))})
    table["who"] = [f"Smith{n}, Mr. John" for n in range(40)]
    table["mail"] = [f"user{n}@example.org" for n in range(40)]
    table.to_csv("t.csv", index=False)
    cli("init", "tabular", "t.csv")
    assert "types: {alloy: composition, who: text}" in Path("t.yaml").read_text()


def shops(effect, rows=6000, count=1500):
    random = np.random.default_rng(0)
    shop = random.integers(count, size=rows)
    y = effect * random.normal(size=count)[shop] + random.normal(size=rows)
    return pd.DataFrame({"x": [f"shop {n}" for n in shop], "y": y})


def test_a_training_row_never_sees_its_own_target():
    found = encoded_tables(train=shops(effect=0), target="y")
    rows = found.splits["train"]
    assert found.encoder.width < 5 and rows.numbers[:, 1].std() > 0.1
    assert abs(np.corrcoef(rows.numbers[:, 1], rows.target[:, 0])[0, 1]) < 0.05
    table = shops(effect=0)
    table.loc[found.splits["valid"].rows, "y"] += 100
    assert encoded_tables(train=table, target="y").encoder.categories == found.encoder.categories


def test_thousands_of_values_are_learned_as_well_as_by_scikit_learn():
    from sklearn.preprocessing import TargetEncoder

    table = shops(effect=2)
    train, test = table[:5000], table[5000:]
    run = trained(train, test=test, valid=None)
    means = TargetEncoder().fit(train[["x"]], train["y"]).transform(test[["x"]])[:, 0]
    assert run.metrics["test"]["rmse"] < 1.03 * np.sqrt(np.mean((means - test["y"]) ** 2))
    found = stoker.load(run.directory).predict({"x": [train["x"][0].upper(), "new"]})
    assert found["unfamiliar"].str.contains("absent").tolist() == [False, True]


def test_starting_weights_keep_their_words_and_get_new_means():
    table = shops(effect=1, rows=3000, count=300)
    table["note"] = np.where(table["y"] > 0, "sold well", "sold badly")
    first = trained(table, 5, types={"note": "text"})
    table["note"] = table["note"].replace("sold well", "went quickly")
    data = {"train": table.assign(y=-table["y"]), "target": "y"}
    (run,) = stoker.train(SMALL | {"data": data, "steps": 1, "weights": first.directory}, verbose=0)
    old, new = (stoker.load(each.directory).family.state for each in (first, run))
    assert new.texts[0].terms[: len(old.texts[0].terms)] == old.texts[0].terms != new.texts[0].terms
    means = [
        [each.categories[0].means.values[f"shop {n}"][1] for n in range(9)] for each in (old, new)
    ]
    assert np.corrcoef(means)[0, 1] < -0.9


@pytest.mark.parametrize("rows", [100, 1500])  # too few for means of their own, and enough
def test_starting_weights_keep_their_means_for_a_smaller_table(rows):
    table = shops(effect=2, rows=4500, count=300)
    first = trained(table[:3000], 20)
    data = {"train": table[-rows:], "target": "y"}
    still = {"data": data, "steps": 1, "optimizer": {"lr": 0}, "weights": first.directory}
    (run,) = stoker.train(SMALL | still, verbose=0)
    old, new = (stoker.load(each.directory).predict(table)["prediction"] for each in (first, run))
    assert np.allclose(old, new, atol=1e-4)


def test_texts_are_widened_on_the_device(device):
    table = pd.DataFrame({"x": ["sold well", "sold badly", None] * 9, "y": np.sin(range(27))})
    data = {"train": table, "target": "y", "types": {"x": "text"}}
    (run,) = stoker.train(SMALL | {"data": data, "steps": 3, "device": device}, verbose=0)
    found = stoker.load(run.directory).predict(table[:3])["prediction"]
    assert len({*found}) == 3
