import pandas as pd
from support import houses

TABLE = houses(60)[["area", "town", "price"]].rename(columns={"price": "median_house_value"})


def prepare():
    TABLE.to_csv("housing.csv", index=False)
    TABLE[["town", "area"]].to_csv("new.csv", index=False)


def check(names):
    assert pd.read_csv("predictions.csv").prediction.corr(TABLE.median_house_value) > 0.9
