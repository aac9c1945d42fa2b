"""Kills, rivals and a bad network. The truth is the same run, unbroken, in a local folder."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest
from stopping import Stopper
from support import logged, mlp, regression, weights_bytes

import stoker
from stoker.errors import StorageError

slow = pytest.mark.slow


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Machine:
    def __init__(self, home, pid):
        self.home, self.process = home, psutil.Process(pid)

    def began(self):
        """The step that it went on from."""
        until(lambda: (self.home / "began").exists() and (self.home / "began").read_text())
        return int((self.home / "began").read_text())

    def told(self):
        until(lambda: not self.process.is_running())
        return json.loads(file.read_text()) if (file := self.home / "told").exists() else None

    def outcome(self):
        directory = self.told()["directory"]
        return weights_bytes(directory), logged(directory)


@pytest.fixture
def start(store):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    words, numbers, started = [sys.executable, Path(__file__).with_name("machines.py")], count(), []

    def machine(**order):
        home = Path(f"machine{next(numbers)}").absolute()
        order = {"home": str(home), "name": f"{store.url}/run", "epochs": 10} | order
        print(json.dumps(order), file=parent.stdin, flush=True)
        started.append(Machine(home, int(parent.stdout.readline())))
        return started[-1]

    with subprocess.Popen(
        words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as parent:
        yield machine
        for each in started:
            with suppress(psutil.NoSuchProcess):
                each.process.kill()


@pytest.mark.parametrize("kills", [2, pytest.param(50, marks=slow)])
def test_kills_that_each_take_the_disk_end_in_the_same_bytes(store, start, kills):
    chance, epochs, steps = random.Random(0), 4 * kills, []
    for _ in range(kills):
        machine = start(epochs=epochs, kill=chance.uniform(0.5, 1.4))
        assert machine.told() is None
        steps.append(machine.began())
        shutil.rmtree(machine.home)
    last = start(epochs=epochs)
    assert last.outcome() == start(epochs=epochs, name="unbroken").outcome()
    assert steps == sorted(steps)
    assert last.began() > 0 or kills < 50  # a busy machine may not have uploaded in time
    print("It went on from the steps", *steps, last.began())
    (manifest,) = (key for key in store.objects() if "/manifest-" in key)
    uploads = [key for key in store.objects() if key.rpartition("/")[2][0].isdigit()]
    assert len(uploads) == len(json.loads(store.read(manifest))["files"])


@slow
def test_of_two_racing_writers_one_wins(store, start):
    for number in range(10):
        go = Path(f"go{number}").absolute()
        rivals = [start(name=f"{store.url}/run{number}", hold=str(go), lease=8) for _ in range(2)]
        until(lambda: not all(each.process.is_running() for each in rivals))  # noqa: B023
        go.touch()
        loser, winner = sorted(rivals, key=lambda each: "directory" in each.told())
        assert "is locked" in loser.told()["error"]
        assert not (loser.home / "began").exists()
        assert winner.told()["directory"].endswith(f"run{number}")


@slow
def test_an_owner_that_was_taken_over_can_commit_no_more(store, start):
    old = start(hold=str(go := Path("go").absolute()))
    old.began()
    until(lambda: len(store.objects()) > 4)
    old.process.send_signal(signal.SIGSTOP)
    assert start().outcome() == (truth := start(name="unbroken").outcome())
    go.touch()
    old.process.send_signal(signal.SIGCONT)
    assert "was taken over" in old.told()["error"]
    later = start()
    assert later.told()["reused"]
    assert later.outcome() == truth


def fit(directory, *callbacks, **more):
    settings = {
        "epochs": 2,
        "batch_size": 32,
        "checkpoint": {"every": "1 steps"},
        "verbose": 0,
    } | more
    trainer = stoker.Trainer(mlp(), directory=directory, callbacks=list(callbacks), **settings)
    return trainer.fit(regression())


def assert_whole(store, **more):
    store.new_machine()
    found, truth = fit(f"{store.url}/run", Stopper(), **more), fit("unbroken", Stopper(), **more)
    assert found.reused
    assert weights_bytes(found.directory) == weights_bytes(truth.directory)
    assert logged(found.directory) == logged(truth.directory)


@pytest.mark.parametrize("share", [0.05, pytest.param(0.3, marks=slow)])
def test_dropped_connections_lose_nothing(store, share):
    store.proxy.share = share
    fit(f"{store.url}/run", Stopper())
    assert_whole(store)
    assert store.proxy.dropped


@slow
def test_training_goes_on_through_an_outage_and_is_uploaded_later(store, monkeypatch, capsys):
    monkeypatch.setenv("STOKER_PATIENCE", "2")
    cut = Stopper(2, lambda: setattr(store.proxy, "share", 1))
    with pytest.raises(StorageError, match="The next command with this address"):
        fit(f"{store.url}/run", cut)
    assert cut.last == 6
    assert "cannot be reached (no answer). Trying again." in capsys.readouterr().err
    store.proxy.share = 0
    assert fit(f"{store.url}/run", Stopper()).reused
    assert_whole(store)
