import numpy as np
import pandas as pd
import pytest

import stoker

QUICK = {"epochs": 1, "model": {"type": "mlp", "hidden": [4]}}


def prepare():
    pytest.importorskip("pymatgen.core")
    rows = range(40)
    table = {"formula": [f"Fe{n + 1}Ni" for n in rows], "furnace": [n % 3 for n in rows]}
    table["notes"] = [f"{['cracked', 'bent'][n % 2]} after {n} days" for n in rows]
    pd.DataFrame(table).assign(strength=np.sin(rows)).to_csv("alloys.csv", index=False)


def check(names):
    state = stoker.load("alloys").family.state
    assert [column.name for column in state.columns] == ["formula", "furnace", "notes"]
