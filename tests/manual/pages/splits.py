import pandas as pd
from support import houses, write_config


def prepare():
    write_config("housing.yaml")
    later = houses(60, seed=1).assign(id=lambda table: "new" + table["id"])
    pd.concat([houses()[:40], later]).to_csv("recent.csv", index=False)


def check(names):
    held_out = (
        set(pd.read_csv(f"runs/housing/{name}/seed0/predictions/valid.csv", dtype=str)["id"])
        for name in ("base", "tuned")
    )
    base, tuned = held_out
    assert {each for each in tuned if not each.startswith("new")} <= base
