import pandas as pd
from crystals import write_salts

QUICK = {"epochs": 1}


def prepare():
    write_salts()
    write_salts("new.csv", 4, seed=1)


def check(names):
    assert pd.read_csv("stiffness.csv")["path"].tolist() == ["0.cif", "1.vasp", "2.vasp", "3.vasp"]
