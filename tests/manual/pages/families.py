import pandas as pd
from clips import write_clips

QUICK = {"epochs": 2}


def prepare():
    write_clips()


def check(names):
    assert pd.read_csv("predictions.csv").prediction.isin(["high", "low"]).sum() == 4
    assert list(pd.read_csv("hertz.csv")) == ["path", "prediction", "lower", "upper"]
