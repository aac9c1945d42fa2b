"""Stoker with no extra installed: all that pyproject.toml does not require is hidden from it."""

import json
import runpy
import subprocess
import sys
import tomllib
from importlib import metadata
from pathlib import Path

import h5py
import numpy as np
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from scipy.io import savemat
from support import ROOT, houses, write_config

import stoker

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]

SCRIPT = """
import json, shlex, sys
hidden, lines = json.load(sys.stdin)
sys.modules.update(dict.fromkeys(set(hidden) - sys.modules.keys()))
from click.testing import CliRunner
from stoker.cli.main import main
answers = [CliRunner().invoke(main, shlex.split(line), catch_exceptions=False) for line in lines]
answers = [[answer.exit_code, answer.stderr] for answer in answers]
try:
    import stoker.sklearn
except Exception as error:
    answers.append([2, str(error)])
print(json.dumps(answers))
"""

WORKING = [
    "init tabular houses.csv -o first.yaml",
    "train houses.yaml seeds=2",
    "resume houses/base/seed0 epochs=3",
    "evaluate houses/base/seed0",
    "predict houses/base houses.xlsx -o out.parquet",
    "extract houses/base/seed0 -o out.npz",
    "compare",
    "report",
    "schema",
    "check boxes.yaml",
    "init text -o words.yaml",
]
NEEDING = {
    "init image photos": "vision",
    "train image.yaml": "vision",
    "predict image new": "vision",
    "init detection cells": "detection",
    "init crystal houses.csv -o crystals.yaml": "materials",
    "train boxes.yaml": "detection",
    "train texts.yaml": "text",
    "train clips.yaml": "arrays",
    "train views.yaml": "arrays",
    "export houses/base/seed0 -o model.onnx": "export",
    "train houses.yaml seed=5 trackers=[tensorboard]": "tensorboard",
    "train houses.yaml weights=hf:owner/name": "hub",
}


def modules_not_required():
    required, waiting = {"stoker"}, list(PROJECT["dependencies"])
    while waiting:
        wanted = Requirement(waiting.pop())
        name = canonicalize_name(wanted.name)
        if name not in required and (not wanted.marker or wanted.marker.evaluate({"extra": ""})):
            required.add(name)
            waiting += metadata.requires(name) or []
    return [
        module
        for module, owners in metadata.packages_distributions().items()
        if not required & set(map(canonicalize_name, owners))
    ]


def write_inputs():
    write_config()
    houses().to_excel("houses.xlsx", index=False)
    pages = ROOT / "tests/manual/pages"
    runpy.run_path(pages / "detection.py")["prepare"]()
    images = runpy.run_path(pages / "images.py")
    images["prepare"]()
    Path("clips").mkdir()
    for number in range(4):
        savemat(f"clips/a{number % 2}_s{number}.mat", {"joints": np.ones((20, 3, 8))})
    with h5py.File("views.h5", "w") as file:
        file["a"] = file["b"] = np.ones((20, 3))
    clips = {"pattern": "a{label}_s{subject}.mat", "axes": ["joint", "xyz", "frame"]}
    configs = {
        "image": {"task": "image", "data": {"train": "photos"}} | images["QUICK"],
        "texts": {
            "task": "text",
            "data": {"train": "houses.csv", "text": "id", "target": "price"},
            "model": "owner/name",
        },
        "boxes": {"task": "detection", "data": {"train": "cells"}},
        "clips": {"task": "skeleton", "data": {"train": "clips", "layout": "utd20", **clips}},
        "views": {
            "task": "retrieval",
            "data": {"train": {"views": {"a": "views.h5:a", "b": "views.h5:b"}}},
        },
    }
    for name, config in configs.items():
        Path(f"{name}.yaml").write_text(json.dumps(config))
    stoker.train("image.yaml", verbose=0)


def test_tables_work_and_each_other_feature_names_its_extra():
    write_inputs()
    asked = json.dumps([modules_not_required(), [*WORKING, *NEEDING]])
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT], input=asked, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    needing = NEEDING | {"import stoker.sklearn": "sklearn"}
    answers = dict(zip([*WORKING, *needing], json.loads(result.stdout), strict=True))

    assert {line: answers[line][1] for line in WORKING if answers[line][0]} == {}
    assert set(needing.values()) <= PROJECT["optional-dependencies"].keys()
    assert {
        line: answers[line]
        for line, extra in needing.items()
        if answers[line][0] != 2 or f"'.[{extra}]'" not in answers[line][1]
    } == {}
