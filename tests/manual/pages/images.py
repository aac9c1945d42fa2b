from pathlib import Path

import pandas as pd
from PIL import Image

QUICK = {"model": {"type": "cnn", "channels": [4], "hidden": []}, "epochs": 2}


def prepare():
    for folder, level in (("photos/cat", 0), ("photos/dog", 200), ("new", 100)):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for number in range(10):
            Image.new("RGB", (16, 16), (level, number, 0)).save(f"{folder}/{number}.png")


def check(names):
    assert pd.read_csv("predictions.csv").prediction.isin(["cat", "dog"]).sum() == 10
