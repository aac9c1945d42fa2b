import pandas as pd
from support import record, write_config


def prepare():
    write_config(data={"valid": 0.3}, epochs=4, optimizer={"lr": 0.05})


def check(names):
    assert 0 < record("runs/houses/careful/seed0")["threshold"] < 1
    bands = pd.read_csv("bands.csv")
    assert ((bands["prediction"] == "high") == (bands["probability_high"] > 0.8)).all()
    assert (names["bounds"]["lower"] < names["bounds"]["upper"]).all()
