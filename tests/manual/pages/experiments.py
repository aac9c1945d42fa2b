from pathlib import Path

from support import write_config


def prepare():
    write_config("housing.yaml")


def check(names):
    assert len(list(Path("runs").rglob("run.json"))) == 12
    assert Path("runs/rates/optimizer.lr=0.001/oof.csv").exists()
    assert Path("runs/rates/optimizer.lr=0.003/seed1-fold2").exists()
