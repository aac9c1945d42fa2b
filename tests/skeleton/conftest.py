"""Tiny clips, whose class is the joint that swings."""

import importlib
import json
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

from stoker.experiment.build import prepare_data
from stoker.experiment.plan import resolve

EDGES = [[1, 2], [2, 3], [3, 4], [3, 5]]


def _clip(number, joints=5):
    random = np.random.default_rng(number)
    frames = 8 + number % 5
    clip = np.linspace(0, 1, joints * 3).reshape(joints, 3) + random.normal(0, 0.01, (frames, 1, 3))
    clip[:, (0, 3, 4)[number % 3], 0] += np.sin(np.linspace(0, 6, frames))
    return clip.astype(np.float32)


@pytest.fixture
def clip():
    return _clip


@pytest.fixture
def direct(monkeypatch):
    """The plain transcription of the published description."""
    monkeypatch.syspath_prepend(ROOT)
    return importlib.import_module("benchmarks.skeleton_direct")


@pytest.fixture
def section():
    """Writes 24 clips, of three classes and four subjects, and returns their `data` section."""
    Path("clips").mkdir()
    for number in range(24):
        np.save(f"clips/a{number % 3 + 1}_s{number // 6 + 1}_t{number}.npy", _clip(number))
    pattern = "a{label}_s{subject}_t{trial}.npy"
    return {"train": "clips", "pattern": pattern, "layout": EDGES, "frames": 8}


@pytest.fixture
def config(section):
    def write(data=None, **settings):
        whole = {"task": "skeleton", "data": section | {"inputs": "joint"} | (data or {})}
        Path("moves.yaml").write_text(json.dumps(whole | {"epochs": 1, "batch_size": 8} | settings))
        return "moves.yaml"

    return write


@pytest.fixture
def prepared():
    return lambda **data: prepare_data(
        resolve({"task": "skeleton", "data": {"valid": None} | data}, ())
    )
