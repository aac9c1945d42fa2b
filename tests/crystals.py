"""Small crystals with a property that a model can learn."""

from pathlib import Path

import numpy as np
import pandas as pd
from ase.build import bulk

PAIRS = ("NaCl", "MgO", "KBr", "CaS", "LiF", "SrO")


def salts(count=24, seed=0):
    """Each has `stiffness`, `volume` and `form` in its `info`."""
    random, found = np.random.default_rng(seed), []
    for number in range(count):
        form = ("rocksalt", "zincblende")[number % 2]
        atoms = bulk(PAIRS[number // 2 % len(PAIRS)], form, a=random.uniform(4.2, 6.5))
        stiffness = 1000 / atoms.get_distance(0, 1, mic=True) ** 2
        atoms.info = {"stiffness": stiffness, "volume": atoms.get_volume() / 2, "form": form}
        found.append(atoms)
    return found


def write_salts(path="salts.csv", count=24, seed=0):
    """A table, and its files in a folder of the same name: a CIF for every few POSCARs."""
    (folder := Path(path).with_suffix("")).mkdir()
    rows = []
    for number, atoms in enumerate(salts(count, seed)):
        atoms.write(file := folder / f"{number}.{'vasp' if number % 6 else 'cif'}")
        rows.append({"file": f"{folder.name}/{file.name}"} | atoms.info)
    (table := pd.DataFrame(rows)).to_csv(path, index=False)
    return table
