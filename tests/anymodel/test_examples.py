"""Each example, as its config's first line says to run it."""

import shutil

import numpy as np
import pytest
from stopping import stops_anywhere, training
from support import ROOT, cli, logged

import stoker

EXAMPLES = ROOT / "examples"


def test_two_inputs(tmp_path):
    project = shutil.copytree(EXAMPLES / "two_inputs", tmp_path / "project")
    (result,) = stoker.train(project / "two_inputs.yaml")
    assert result.metrics["test"]["r2"] > 0.9
    assert stoker.train(project / "two_inputs.yaml")[0].reused

    shutil.rmtree(project)  # the run has its own copy of the code
    wave = np.sin(np.arange(64) * 0.7)
    np.savez("new.npz", make=[0, 0, 2], vibration=np.outer([0.7, 1.3, 1.4], wave))
    assert cli("predict", result.directory, "new.npz", "-o", "wear.npy").exit_code == 0
    assert np.load("wear.npy") == pytest.approx([0.2, 0.8, 0.2], abs=0.12)


def test_language_model(capsys):
    (result,) = stoker.train(EXAMPLES / "language_model/language_model.yaml", {"steps": 80})
    assert result.exact and result.metrics["valid"]["loss"] < 0.3  # from ln 128 = 4.85
    assert capsys.readouterr().out.startswith(("the ", "a ", "an "))


def test_language_model_stops_anywhere():
    small = {"steps": 4, "model.width": 8, "data.valid.count": 5, "eval_every": "2 steps"}
    stops_anywhere(training(EXAMPLES / "language_model/language_model.yaml", small))


def test_gan():
    (result,) = stoker.train(EXAMPLES / "gan/gan.yaml")
    points = stoker.load(result.directory).predict(np.random.default_rng(0).normal(size=(999, 8)))
    assert np.median(np.abs(np.hypot(*points.T) - 2)) < 0.3
    quadrants = np.bincount((points > 0) @ [1, 2], minlength=4)
    assert quadrants.min() > 100
    names = {"loss/critic", "loss/critic/fake", "loss/generator", "lr/generator"}
    assert names <= logged(result.directory)[0]["metrics"].keys()
