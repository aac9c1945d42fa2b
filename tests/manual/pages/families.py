import pandas as pd
from clips import write_clips, write_examples

QUICK = {"epochs": 2}


def prepare():
    write_clips()
    write_examples()


def check(names):
    assert pd.read_csv("predictions.csv").prediction.isin(["high", "low"]).sum() == 4
