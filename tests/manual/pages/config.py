from pathlib import Path

from support import houses

QUICK = {"epochs": 3}


def prepare():
    for seed, name in enumerate(["housing.csv", "housing-test.csv"]):
        houses(seed=seed).rename(columns={"price": "median_house_value"}).to_csv(name, index=False)


def check(names):
    assert Path("runs/housing/optimizer.lr=0.003/seed0/predictions/test.csv").exists()
