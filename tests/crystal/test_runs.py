import gzip
import json
import logging
import os
import shutil
from pathlib import Path

import ase.io
import numpy as np
import pandas as pd
import pytest
from ase import Atoms
from ase.build import bulk, molecule
from crystals import salts, write_salts
from pymatgen.io.ase import AseAtomsAdaptor
from stopping import stops_anywhere, training
from support import cli, weights_bytes

import stoker
from stoker.tasks.crystal import source

ROCK_SALT = """data_NaCl
_chemical_formula_sum 'Cl Na'
_symmetry_space_group_name_H-M 'F m -3 m'
_cell_length_a 5.640(2)
_cell_length_b 5.640(2)
_cell_length_c 5.640(2)
_cell_angle_alpha 90
_cell_angle_beta 90
_cell_angle_gamma 90
loop_
_atom_site_label
_atom_site_type_symbol
_atom_site_fract_x
_atom_site_fract_y
_atom_site_fract_z
_atom_site_occupancy
Na1 Na1+ 0 0 0 1.0
Cl1 Cl1- 0.5 0.5 0.5 1.0
"""
BONDS = """
from torch import nn

class Bonds(nn.Module):
    def __init__(self, out_features, width=16):
        super().__init__()
        self.embedding, self.head = nn.Embedding(119, width), nn.Linear(width, out_features)

    def forward(self, graph):
        states = self.embedding(graph.elements)
        messages = states[graph.neighbours] / graph.distances[:, None] ** 2
        return self.head(graph.mean(states * graph.gathered(messages)))
"""


def held_out(result, split="valid"):
    return pd.read_csv(result.directory / "predictions" / f"{split}.csv")


@pytest.mark.parametrize("model", ["mpnn", "cgcnn"])
def test_it_learns_and_predicts_on_its_own(train, model, device):
    settings = {"model.type": model, "optimizer.lr": 0.02, "ema": None}
    result = train(settings, epochs=25, device=device)
    shutil.rmtree("salts")
    new = write_salts("new.csv", 12, seed=1)
    found = stoker.load(result.directory).predict("new.csv")
    assert found["path"].tolist() == new["file"].tolist()
    assert np.corrcoef(found["prediction"], new["stiffness"])[0, 1] > 0.7


@pytest.mark.parametrize("model", ["mpnn", "cgcnn"])
def test_it_stops_anywhere(config, model):
    stops_anywhere(training(config, {"model.type": model, "epochs": 2}))


def test_the_folds_of_your_own_model_predict_with_intervals(config):
    Path("bonds.py").write_text(BONDS)
    first, *_ = stoker.train(config | {"model": "bonds.py:Bonds", "folds": 3}, verbose=0)
    model = stoker.load(first.directory.parent)
    cell = bulk("NaCl", "rocksalt", a=5.64)
    found = model.predict([cell, cell * (2, 1, 1)], interval=0.8)
    assert found.eval("lower < prediction < upper").all()
    assert found["prediction"][1] == pytest.approx(found["prediction"][0], rel=1e-5)


def test_classes_and_several_targets(train):
    forms = train({"data.target": "form"}, name="forms", precision="bf16")
    assert {"probability_rocksalt", "probability_zincblende"} < set(held_out(forms))
    both = held_out(train({"data.target": ["stiffness", "volume"]}, name="both"))
    table = pd.read_csv("salts.csv").set_index("file")
    np.testing.assert_allclose(both["target_volume"], table["volume"][both["path"]])


def test_every_form_of_the_data_trains_the_same_weights(train):
    structures = [AseAtomsAdaptor.get_structure(atoms) for atoms in salts()]
    values = [atoms.info["stiffness"] for atoms in salts()]
    ase.io.write("salts.extxyz", salts())
    rows = [[each.as_dict(), value] for each, value in zip(structures, values, strict=True)]
    with gzip.open("salts.json.gz", "wt") as file:
        json.dump({"index": [], "columns": ["structure", "stiffness"], "data": rows}, file)
    Path("cifs").mkdir()
    for number, structure in enumerate(structures):
        structure.to(f"cifs/mp-{number}.cif")
    Path("id_prop.csv").write_text(
        "".join(f"mp-{n},{x!r}\n" for n, x in enumerate(map(float, values)))
    )
    forms = [
        {"data.train": "salts.extxyz"},
        {"data.train": "salts.json.gz"},
        {"data.train": salts()},
        {"data.train": pd.DataFrame({"structure": structures, "stiffness": values})},
        {"data.train": "id_prop.csv", "data.root": "cifs", "data.header": ["id", "stiffness"]},
    ]
    expected = weights_bytes(train().directory)
    for number, form in enumerate(forms):
        assert weights_bytes(train(form, name=f"form{number}").directory) == expected, form


def test_every_form_of_a_new_crystal_has_one_prediction(train):
    model, salt = stoker.load(train().directory), bulk("NaCl", "rocksalt", a=5.64)
    Path("new").mkdir()
    Path("new/symmetric.cif").write_text(ROCK_SALT)
    Path("new/windows.CIF").write_text(ROCK_SALT, "utf-8-sig", newline="\r\n")
    Path("new/notes.txt").write_text("no structure")
    for name in ("POSCAR", "CONTCAR.gz", "large.xyz"):
        salt.repeat((2, 1, 3)).write(f"new/{name}")
    salt.write("new/vasp4.vasp", vasp5=False)
    (structure := AseAtomsAdaptor.get_structure(salt)).to("salt.json")
    forms = ["new", "new/POSCAR", "salt.json", ["new/large.xyz", salt], salt, structure]
    found = np.concatenate([model.predict(each)["prediction"] for each in forms])
    np.testing.assert_allclose(found, np.full(12, found[0]), rtol=1e-5)
    Path("rounded.cif").write_text(ROCK_SALT.replace("0.5 0.5 0.5", "0.5003 0.5 0.5"))
    assert model.predict("rounded.cif")["prediction"][0] == pytest.approx(found[0], rel=1e-3)


def test_one_message_names_each_bad_file_and_its_cause(train):
    poscar = Path("salts/1.vasp").read_text()
    lines = poscar.splitlines(keepends=True)
    texts = {
        "mixed.cif": (ROCK_SALT.replace("0 0 0 1.0", "0 0 0 0.5\nK1 K 0 0 0 0.5"), "Na 0.5, K 0.5"),
        "vacant.cif": (ROCK_SALT.replace("0 0 0 1.0", "0 0 0 0.9"), "partial occupancy (Na 0.9)"),
        "cut.cif": (ROCK_SALT.rpartition("Cl1 ")[0], "do not add up"),
        "group.cif": (ROCK_SALT.replace("F m -3 m", "Q 7"), "space group is not known"),
        "free.cif": (ROCK_SALT.replace("_cell_", "_other_"), "no periodic cell"),
        "two.cif": (ROCK_SALT + ROCK_SALT.replace("data_", "data_2"), "holds 2 structures"),
        "small.cif": (ROCK_SALT.replace("5.640", "0.564"), "ångströms"),
        "cut.vasp": (poscar[:-70], "damaged"),
        "old.vasp": ("In Paris\n" + "".join(lines[1:5] + lines[6:]), "names no elements"),
        "empty.vasp": ("", "it is empty"),
    }
    for name, (text, _) in texts.items():
        Path(name).write_text(text)
    molecule("H2O").write("water.xyz")
    Atoms("CC", [[0, 0, 0], [3.9, 0, 0]], cell=[4, 4, 4], pbc=True).write("close.vasp")
    causes = {name: cause for name, (_, cause) in texts.items()}
    causes |= {"water.xyz": "no periodic cell", "close.vasp": "0.10 Å apart", "gone.cif": "no such"}
    with Path("salts.csv").open("a") as file:
        file.writelines(f"{name},1.5,1.5,rocksalt\n" for name in causes)
    with pytest.raises(stoker.DataError, match=f"{len(causes)} structures cannot be read") as error:
        train()
    for line, (name, cause) in zip(str(error.value).splitlines()[1:], causes.items(), strict=True):
        assert f"{name}: " in line and cause in line


def test_graphs_are_cached_until_a_file_or_the_cache_changes(train, monkeypatch):
    calls, graph_of = [], source.graph_of
    monkeypatch.setattr(source, "graph_of", lambda *each: calls.append(0) or graph_of(*each))
    first = weights_bytes(train(name="first").directory)
    assert weights_bytes(train(name="cached").directory) == first and len(calls) == 24

    (file,) = Path(os.environ["STOKER_CACHE"]).rglob("*.rows")
    file.write_bytes(file.read_bytes().replace(b"\0\0\0", b"\0\1\0"))
    assert weights_bytes(train(name="damaged").directory) == first and len(calls) == 48

    for path in Path("salts").glob("*.vasp"):
        path.write_text(path.read_text().replace(" 1.0000", " 1.0200", 1))
    assert weights_bytes(train(name="changed").directory) != first


def test_copies_in_other_cells_stay_in_one_split(train):
    copies = salts(12) + [atoms.repeat((2, 1, 1))[::-1] for atoms in salts(12)]
    rows = held_out(train({"data.train": copies}))["row"]
    assert set((rows % 12).value_counts()) == {2}


def test_totals_and_unseen_elements_are_pointed_out(train, caplog):
    cells = [atoms.repeat((1 + number % 4, 1, 1)) for number, atoms in enumerate(salts())]
    for atoms in cells:
        atoms.info["stiffness"] = -3.1 * len(atoms) + atoms.info["volume"] / 100
    with caplog.at_level(logging.INFO, "stoker"):
        model = stoker.load(directory := train({"data.train": cells}).directory)
        assert np.isfinite(model.predict(bulk("RbI", "rocksalt", a=7.3))["prediction"]).all()
    assert "'Rb', 'I'" in caplog.text
    assert "divide it by the atoms" in (directory / "log.txt").read_text()


def test_it_goes_on_from_a_run_with_the_same_graphs(train):
    first = train()
    write_salts("more.csv", seed=1)
    going_on = {"weights": str(first.directory), "data.train": "more.csv", "optimizer.lr": 1e-12}
    second = train(going_on, name="second")
    before, after = (stoker.load(each.directory).predict(salts(4)) for each in (first, second))
    np.testing.assert_allclose(after["prediction"], before["prediction"], rtol=1e-5)
    with pytest.raises(stoker.ConfigError, match=r"Set data\.neighbours to 12"):
        train(going_on | {"data.neighbours": 8}, name="third")


def test_init_finds_the_labels(config):
    pd.read_csv("salts.csv").drop(columns="volume").to_csv("salts.csv")
    assert cli("init", "crystal", "salts.csv", "-o", "first.yaml").exit_code == 0
    (result,) = stoker.train("first.yaml", {"epochs": 1}, verbose=0)
    table, found = pd.read_csv("salts.csv").set_index("file"), held_out(result, "test")
    np.testing.assert_allclose(found["target"], table["stiffness"][found["path"]])


def test_a_new_file_that_is_missing_is_not_taken_from_the_training_folder(train):
    Path("new").mkdir()
    salts(1)[0].write("new/1.vasp")
    Path("new/table.csv").write_text("file\n1.vasp\n2.vasp\n")
    Path("names.csv").write_text(
        "file,stiffness\n" + "".join(f"{n}.vasp,{n}.5\n" for n in range(1, 6))
    )
    model = stoker.load(train({"data.train": "names.csv", "data.root": "salts"}).directory)
    assert len(model.predict("names.csv")) == 5
    with pytest.raises(stoker.DataError, match=r"new.2\.vasp: there is no such file"):
        model.predict("new/table.csv")
