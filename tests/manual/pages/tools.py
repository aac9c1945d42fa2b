import json
from pathlib import Path

from support import houses


def prepare():
    return {"frame": houses(40)}


def check(names):
    assert "definitions" in json.loads(Path(".stoker.schema.json").read_text())
    assert names["curves"]["valid", "rmse"].notna().any()
