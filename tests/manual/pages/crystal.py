import pandas as pd
from crystals import write_salts

QUICK = {"epochs": 1}


def prepare():
    write_salts()
    write_salts("new.csv", 4, seed=1)


def check(names):
    assert names["table"].columns.tolist() == ["prediction"]
    bounds = pd.read_csv("bounds.csv")
    assert bounds["path"].tolist() == ["0.cif", "1.vasp", "2.vasp", "3.vasp"]
    assert (bounds["lower"] < bounds["prediction"]).all()
