import pandas as pd
from support import record, write_config


def prepare():
    write_config(data={"valid": 0.3}, epochs=4, optimizer={"lr": 0.05})


def check(names):
    bands, label = pd.read_csv("bands.csv"), record("runs/houses/careful/seed0")["positive"]
    assert ((bands["prediction"] == label) == (bands[f"probability_{label}"] > 0.8)).all()
    assert pd.read_csv("prices.csv").eval("lower < upper").all()
