"""A run of each format that was ever written still loads, predicts and resumes."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from support import logged, record

import stoker
from stoker.runs.folder import FORMAT

HERE = Path(__file__).parent


@pytest.fixture(params=range(1, FORMAT + 1))
def run(request):
    return shutil.copytree(HERE / str(request.param), Path("some where/else")) / "run"


def assert_predicts_as_it_did(run, expected):
    table = pd.read_csv(expected.with_name("houses.csv"), dtype={"id": str})
    predicted = stoker.load(run, trust_code=True).predict(table)["prediction"]
    assert predicted.tolist() == pytest.approx(
        pd.read_csv(expected)["prediction"].tolist(), rel=1e-3
    )


def test_it_predicts_with_nothing_but_its_folder(run):
    assert_predicts_as_it_did(run.rename("alone"), run.with_name("expected.csv"))


def test_its_checkpoints_open(run):
    first, last = (stoker.load(run, checkpoint=at, trust_code=True).model for at in (5, "last"))
    assert not all(map(torch.equal, first.parameters(), last.parameters()))


def test_it_finds_its_splits_again(run):
    scores = stoker.load(run, trust_code=True).evaluate(split="test")
    assert scores == pytest.approx(record(run)["metrics"]["test"], rel=1e-3)


def test_it_is_still_the_same_run(run):
    before = record(run)
    assert stoker.resume(run, trust_code=True).reused
    assert record(run) == before


def test_it_goes_on_from_the_middle_of_an_epoch_to_the_same_end(run):
    before = logged(run)
    (run / "model.safetensors").unlink()
    shutil.rmtree(max(run.glob("checkpoints/step-*")))
    for file in run.parent.glob("frozen-*"):
        shutil.copy(file, run / "checkpoints")
    assert stoker.resume(run, trust_code=True).directory == run
    assert record(run)["format"] == FORMAT  # so that an older Stoker leaves it alone
    assert "from step 5 " in (run / "log.txt").read_text()
    for row, old in zip(logged(run), before, strict=True):
        assert row["metrics"]["loss"] == pytest.approx(old["metrics"]["loss"], rel=1e-3)
    assert_predicts_as_it_did(run, run.with_name("expected.csv"))


def test_it_forks(run):
    fork = stoker.resume(run, {"epochs": 4}, trust_code=True)
    assert (fork.directory, fork.steps) == (run.with_name("run@2"), 12)
    assert record(fork.directory)["parent"]["changes"] == ["epochs: 3 -> 4"]


def test_it_names_no_real_machine(run):
    text = "".join((run / name).read_text() for name in ("config.yaml", "run.json", "log.txt"))
    assert set(re.findall(r"""[\s"']/(\w+)""", text)) == {"project"}
    assert record(run)["owner"] == {"pid": 1, "host": "a-host", "user": "someone"}
