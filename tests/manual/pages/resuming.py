from pathlib import Path

from support import record, write_config


def prepare():
    write_config()


def check(names):
    runs = [record(run) for run in Path("runs/houses").glob("*/seed0")]
    assert sorted(run["steps"] for run in runs) == [8, 8, 16]
