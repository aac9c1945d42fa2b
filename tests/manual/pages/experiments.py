from pathlib import Path

import pandas as pd
from support import houses, write_config


def prepare():
    write_config("housing.yaml")
    later = houses(60, seed=1).assign(id=lambda table: "new" + table["id"])
    pd.concat([houses()[:40], later]).to_csv("recent.csv", index=False)


def check(names):
    assert len(list(Path("runs/rates").rglob("run.json"))) == 12
    assert Path("runs/rates/optimizer.lr=0.001/oof.csv").exists()
    assert Path("runs/rates/optimizer.lr=0.001/seed0-fold2").exists()
    base, tuned = (
        set(pd.read_csv(f"runs/housing/{name}/seed0/predictions/valid.csv", dtype=str)["id"])
        for name in ("base", "tuned")
    )
    assert {each for each in tuned if not each.startswith("new")} <= base
