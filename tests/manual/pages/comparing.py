from pathlib import Path

from support import houses, write_config


def prepare():
    write_config("concrete.yaml", data={"test": 0.2}, epochs=1)
    houses(5).to_csv("new.csv", index=False)
    return {"frame": houses(5)}


def check(names):
    assert list(names["table"]["n"]) == [5, 5, 5]
    assert Path("report.html").exists()
