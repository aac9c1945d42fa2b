"""Large checkpoints are written while training goes on. Here every checkpoint counts as large."""

import errno
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from stopping import Crash, Stopper, assert_same_run, crash, fitting, interrupt, stops_anywhere
from support import ROOT, mlp, record, regression
from torch import nn

import stoker
from stoker.state import background, store
from stoker.state.store import CheckpointStore

SAVING = {"steps": 7, "batch_size": 16, "ema": 0.9, "checkpoint": {"every": "2 steps", "keep": 1}}
job = fitting(lambda: mlp(4, 1, nn.BatchNorm1d(8), nn.Dropout()), regression(), **SAVING)


class SlowDisk:
    """Holds the background write of `step` until it is let go, and may fail it then."""

    def __init__(self, step, error=None):
        self.is_held, self._free = threading.Event(), threading.Event()
        self._step, self._error, self._write = step, error, store.write_tensors
        self.in_background = 0

    def __call__(self, tensors, path):
        if threading.current_thread() is not threading.main_thread():
            self.in_background += 1
            if self.in_background * 2 == self._step:
                self.is_held.set()
                assert self._free.wait(60)
                if self._error:
                    raise self._error
        self._write(tensors, path)

    def let_go(self):
        self._free.set()


class Listener(stoker.Callback):
    def __init__(self):
        self.heard = []

    def on_checkpoint(self, event):
        is_whole = (event.checkpoint / "state.json").exists()
        self.heard.append((event.step, event.checkpoint.name[-1], is_whole))


@pytest.fixture(autouse=True)
def all_are_large(monkeypatch):
    monkeypatch.setattr(background, "_FEWEST_BYTES", 0)
    yield
    for thread in writers():
        thread.join(1)
    assert not writers()


@pytest.fixture
def slow_disk(monkeypatch):
    def install(*how):
        monkeypatch.setattr(store, "write_tensors", disk := SlowDisk(*how))
        return disk

    return install


def writers():
    return [thread for thread in threading.enumerate() if thread.name == "stoker-checkpoint"]


def saved(root):
    return CheckpointStore(Path(root, "run/checkpoints")).steps()


def test_it_stops_anywhere(device):
    settings = {"steps": 5, "eval_every": "2 steps", "device": device}
    stops_anywhere(fitting(mlp, regression(), 0.25, **settings), save_every=2)


def test_a_write_has_the_state_of_its_step_and_prunes_and_tells_only_after(slow_disk, monkeypatch):
    disk, listener, seen = slow_disk(4), Listener(), []

    def look():
        assert disk.is_held.wait(60)
        seen.extend([saved("slow"), list(listener.heard)])
        disk.let_go()

    job("slow", [Stopper(5, look), listener])
    assert seen == [[2], [(2, "2", True)]] and disk.in_background == 3
    assert listener.heard == [(step, str(step), True) for step in (2, 4, 6, 7)]

    monkeypatch.setattr(store, "write_tensors", disk._write)
    late, keeping = slow_disk(4), {"checkpoint": {"every": "2 steps", "keep": "all"}}
    job("late", [Stopper(5, late.let_go)], **keeping)
    monkeypatch.setattr(background, "_FEWEST_BYTES", 1 << 30)
    job("at once", [Stopper()], **keeping)
    files = (
        Path(root, "run/checkpoints/step-000000004/state.safetensors")
        for root in ("late", "at once")
    )
    assert len({file.read_bytes() for file in files}) == 1 and late.in_background == 3


def test_a_failed_write_stops_the_run_at_the_next_step(slow_disk):
    job("unbroken", [Stopper()])
    disk = slow_disk(4, OSError(errno.ENOSPC, "No space left on device"))

    def fail():
        disk.let_go()
        for thread in writers():
            thread.join()

    stopper = Stopper(5, fail)
    with pytest.raises(stoker.StorageError, match=r"step-000000004.*Free some space"):
        job("full", [stopper])
    assert stopper.last == 5 and saved("full") == [2] and record("full/run")["status"] == "failed"
    job("full", [Stopper()])
    assert_same_run("full/run", "unbroken/run")


@pytest.mark.parametrize(
    ("how", "error", "last"),
    [
        (interrupt, KeyboardInterrupt, 5),
        (crash, Crash, 4),
        (lambda: [interrupt(), interrupt()], KeyboardInterrupt, 4),
    ],
)
def test_however_the_run_ends_it_waits_for_the_write(slow_disk, how, error, last):
    disk, listener = slow_disk(4), Listener()

    def stop():
        threading.Timer(0.05, disk.let_go).start()
        how()

    with pytest.raises(error):
        job("stopped", [Stopper(5, stop), listener])
    assert saved("stopped") == [last] and record("stopped/run")["steps"] == last
    assert [step for step, *_ in listener.heard] == sorted({2, 4, last})


def test_a_callback_that_looks_at_the_model_finds_it_as_it_was_saved(slow_disk):
    class Comparing(stoker.Callback):
        def on_checkpoint(self, event):
            state = CheckpointStore(event.checkpoint.parent).load(event.step)
            torch.testing.assert_close(state["model"], dict(event.model.state_dict()))

    disk = slow_disk(None)
    job("looked at", [Comparing()])
    assert not disk.in_background


def test_without_room_for_a_copy_training_waits(slow_disk, monkeypatch):
    monkeypatch.setattr(background, "free_memory", lambda: 100)
    disk = slow_disk(None)
    job("crowded")
    assert not disk.in_background and saved("crowded") == [7]


KILLED = """
import os, runpy, signal, sys
shared = runpy.run_path(sys.argv[1])
shared["background"]._FEWEST_BYTES = 0
shared["store"].write_tensors = disk = shared["SlowDisk"](4)
kill = lambda: disk.is_held.wait(60) and os.kill(os.getpid(), signal.SIGKILL)
shared["job"]("killed", [shared["Stopper"](5, kill)])
"""


@pytest.mark.slow
def test_a_kill_during_a_write_resumes_to_the_unbroken_bytes():
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    done = subprocess.run(
        [sys.executable, "-c", KILLED, __file__], env=os.environ | {"PYTHONPATH": paths}
    )
    assert done.returncode == -signal.SIGKILL and Path("killed/run/checkpoints/.partial").exists()
    job("killed", [stopper := Stopper()])
    job("unbroken", [Stopper()])
    assert stopper.starts == [2]
    assert_same_run("killed/run", "unbroken/run")
