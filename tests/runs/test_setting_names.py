"""Overrides that end alike: each meaning has a folder of its own, and is found there again."""

import shutil
from pathlib import Path

import pytest
from support import houses, write_config

import stoker
from stoker.experiment.plan import plan


def train(*overrides, config="houses.yaml"):
    (result,) = stoker.train(config, overrides, verbose=0)
    return result.directory.parent.name, result.reused


def names(*overrides):
    return [job.place.base.name for job in plan("houses.yaml", overrides, Path("runs"))]


@pytest.fixture
def two_runs():
    write_config()
    train("group=a")
    train("group=b", "seed=1")


def test_runs_to_start_from_do_not_supersede_each_other(two_runs):
    assert names("weights=b/base") == ["weights=b_base"]
    assert train("weights=a/base") == ("weights=a_base", False)
    assert train("weights=b/base") == ("weights=b_base", False)
    assert train(f"weights={Path('runs/a/base').absolute()}") == ("weights=a_base", True)
    table = stoker.compare("houses")
    assert sorted(table["rank"]) == [1, 2] and table["superseded_by"].isna().all()
    assert names("sweep.weights=[a/base, b/base]") == ["weights=a_base", "weights=b_base"]


def test_a_folder_with_the_short_name_is_found_by_its_own_weights_alone(two_runs):
    train("weights=a/base")
    Path("runs/houses/weights=a_base").rename("runs/houses/weights=base")
    assert train("weights=a/base") == ("weights=base", True)
    train("group=a", "name=base", "optimizer.lr=0.5")
    assert names("weights=a/base") == ["weights=base"]
    shutil.rmtree("runs/a")
    assert names("weights=b/base") == ["weights=b_base"]


def test_a_file_goes_by_its_last_part_unless_that_means_another(monkeypatch):
    Path("first").mkdir()
    monkeypatch.chdir("first")
    write_config()
    for seed, folder in ((1, "a"), (2, "b"), (1, "copy")):
        Path(folder).mkdir()
        houses(seed=seed).to_csv(f"{folder}/t.csv", index=False)
    assert train("data.train=a/t.csv") == ("data.train=t.csv", False)
    assert train("data.train=b/t.csv") == ("data.train=b_t.csv", False)
    assert train("data.train=copy/t.csv") == ("data.train=t.csv", True)
    Path("a").rename("moved")
    assert train("data.train=moved/t.csv") == ("data.train=t.csv", True)
    Path("moved").rename("a")

    monkeypatch.chdir(shutil.copytree(".", "../second"))
    houses(seed=3).to_csv("a/t.csv", index=False)
    assert train("data.train=a/t.csv") == ("data.train=t.csv@2", False)
    assert train("data.train=b/t.csv") == ("data.train=b_t.csv", True)
