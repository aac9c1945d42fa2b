from pathlib import Path

import pandas as pd
from support import write_config


def prepare():
    write_config("concrete.yaml", data={"test": 0.2}, epochs=3)


def check(names):
    assert list(names["table"]["n"]) == [5, 5, 5]
    assert Path("report.html").exists()
    assert Path("runs/concrete/trees/seed2/run.json").exists()
    assert pd.read_csv("importance.csv")["column"][0] == "area"
