from pathlib import Path

from support import houses

QUICK = {"epochs": 3}


def prepare():
    houses().to_csv("housing.csv", index=False)


def check(names):
    assert Path("runs/housing/optimizer.lr=0.003/seed0/predictions/test.csv").exists()
