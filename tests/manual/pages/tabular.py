import pandas as pd
from support import houses

QUICK = {"epochs": 40}
TABLE = houses(60)[["id", "area", "town", "street", "price"]]


def prepare():
    TABLE.to_csv("housing.csv", index=False)
    TABLE[["town", "street", "area"]].to_csv("new.csv", index=False)


def check(names):
    assert pd.read_csv("predictions.csv").prediction.corr(TABLE.price) > 0.9
