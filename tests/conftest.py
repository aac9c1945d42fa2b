"""Keeps each test away from the user's own folders and on one thread, and finds it a device."""

import gc
import multiprocessing
import os
import re
import sys
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"  # the tests run side by side, and so do their child processes

from emulation import driver

EMULATES = os.environ.get("EMULATE_CUDA") == "1"
OBSTACLE = driver.load() if EMULATES else None  # before torch looks for the real one

import pytest  # noqa: E402
import torch  # noqa: E402


def pytest_ignore_collect(collection_path):
    """Importing all the other files would take as long as a good part of the emulated tests."""
    if EMULATES and collection_path.match("test_*.py"):
        return not re.search(r"mark\.gpu|[(, ]device[,)]", collection_path.read_text()) or None
    return None


def pytest_collection_modifyitems(config, items):
    """The other tests expect `device: auto` to find a CPU."""
    if EMULATES:
        wanted = [item for item in items if item.get_closest_marker("gpu")]
        config.hook.pytest_deselected(items=[item for item in items if item not in wanted])
        items[:] = wanted


def pytest_collection_finish(session):
    """Or each full collection would go through all that the libraries hold."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_addoption(parser):
    methods = multiprocessing.get_all_start_methods()
    parser.addoption("--start-method", choices=methods, help="how Python starts workers")


def pytest_configure(config):
    if method := config.getoption("--start-method"):
        here = Path(__file__).parent
        multiprocessing.set_start_method(method, force=True)
        sys.path.append(str(here.parent))  # for a worker to import a test's module
        paths = [str(here / "start_method"), os.environ.get("PYTHONPATH")]
        os.environ.update(START_METHOD=method, PYTHONPATH=os.pathsep.join(filter(None, paths)))


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not (EMULATES or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device, or `make emulated`")
    if OBSTACLE:
        pytest.skip(f"CUDA cannot be emulated: {OBSTACLE}")
    if EMULATES and (reason := _excuses(item).get("skip")):
        pytest.skip(f"not emulated: {reason}")


def _excuses(item):
    """Those of all its marks: the file's, the test's and a parameter's."""
    return {key: why for mark in item.iter_markers("emulated") for key, why in mark.kwargs.items()}


@pytest.fixture(scope="session")
def emulated_device():
    if not EMULATES:
        pytest.skip("needs `make emulated`")
    from emulation.runtime import install

    return install()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    if not EMULATES:
        return (yield)
    from emulation.guards import guarded

    with guarded(item.funcargs["emulation"], **_excuses(item)):
        return (yield)


@pytest.fixture(autouse=EMULATES)
def emulation(emulated_device):
    with emulated_device:
        yield emulated_device


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def own_folders(tmp_path, tmp_path_factory, monkeypatch):
    """The working folder is the test's own, so `runs` and relative paths are too."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("STOKER_RUNS", raising=False)
    home = tmp_path_factory.getbasetemp() / "homes" / tmp_path.name
    monkeypatch.setenv("XDG_STATE_HOME", str(home / "state"))
    monkeypatch.setenv("STOKER_CACHE", str(home / "cache"))


@pytest.fixture
def plays(monkeypatch):
    """Grows by one for each step that a recording takes."""
    from stoker.accel.capture import Capture

    calls, play = [], Capture._play

    def counted(*arguments):
        played = play(*arguments)  # unless it stops at a guard
        calls.append(None)
        return played

    monkeypatch.setattr(Capture, "_play", counted)
    return calls
