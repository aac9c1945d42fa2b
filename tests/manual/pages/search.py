from pathlib import Path

from support import houses, write_config

QUICK = {"sweep.draws": 3, "sweep.confirm": 3}


def prepare():
    write_config("housing.yaml", data={"test": 0.1})
    houses(5).to_csv("new.csv", index=False)


def check(names):
    assert len(names["search"]["trials"]) == 3
    assert "rmse" in names["best"].evaluate()
    assert Path("runs/tuned/refit/seed0/model.safetensors").exists()
