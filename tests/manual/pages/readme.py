import runpy
from pathlib import Path

import onnx
import pandas as pd
from support import houses

IMAGES = runpy.run_path(str(Path(__file__).with_name("images.py")))
TABLE = houses(60)[["area", "town", "price"]]
QUICK = {"photos.yaml": IMAGES["QUICK"], "housing.yaml": {"epochs": 40}}


def prepare():
    TABLE.to_csv("housing.csv", index=False)
    TABLE.drop(columns="price").to_csv("new.csv", index=False)
    IMAGES["prepare"]()


def check(names):
    assert pd.read_csv("predictions.csv").prediction.corr(TABLE.price) > 0.9
    assert names["result"].metrics["valid"]["r2"] > 0.8
    assert len(pd.read_csv("labels.csv")) == 10
    onnx.checker.check_model("photos.onnx")
