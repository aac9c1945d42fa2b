"""Keeps each test away from the user's own folders, and on one thread."""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and so do their child processes

import pytest
import torch


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """The working folder is the test's own, so `runs` and relative paths are too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STOKER_RUNS", raising=False)
    home = tmp_path_factory.getbasetemp() / "homes" / tmp_path.name
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("STOKER_CACHE", str(home / "cache"))
