"""Kills, rivals and a bad network. The truth is the same run, unbroken, in a local folder."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil
import pytest
from stopping import Crash, Stopper, crash
from support import cli, logged, mlp, regression, weights_bytes

import stoker
from stoker.errors import StorageError
from stoker.state.store import CheckpointStore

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


@slow
def test_clean_spares_a_living_owner_and_shuts_out_a_silent_one(store, start):
    def clean():
        return cli("clean", "--interrupted", "--yes", "--runs", store.url)

    owner = start(hold=str(go := Path("go").absolute()), lease=3)
    owner.began()
    until(lambda: "running" in cli("list", "--runs", store.url).stdout)
    assert "nothing to remove" in clean().stderr
    owner.process.send_signal(signal.SIGSTOP)
    until(lambda: "Removed" in clean().stderr)
    go.touch()
    owner.process.send_signal(signal.SIGCONT)
    assert "was taken over" in owner.told()["error"]
    assert start().outcome() == start(name="unbroken").outcome()


def fit(directory, *callbacks):
    settings = {
        "epochs": 2,
        "batch_size": 32,
        "checkpoint": {"every": "1 steps"},
        "verbose": 0,
    }
    trainer = stoker.Trainer(mlp(), directory=directory, callbacks=list(callbacks), **settings)
    return trainer.fit(regression())


def assert_whole(store):
    store.new_machine()
    found, truth = fit(f"{store.url}/run"), fit("unbroken")
    assert found.reused
    assert weights_bytes(found.directory) == weights_bytes(truth.directory)
    assert logged(found.directory) == logged(truth.directory)


@pytest.mark.parametrize("share", [0.05, pytest.param(0.3, marks=slow)])
def test_dropped_connections_lose_nothing(store, share):
    store.proxy.share = share
    fit(f"{store.url}/run")
    assert_whole(store)
    assert store.proxy.dropped


@slow
@pytest.mark.parametrize("ends_in_time", [True, False])
def test_training_goes_on_through_an_outage(store, monkeypatch, capsys, ends_in_time):
    def cut_off(*_):
        saved(*_)
        store.proxy.share = 1

    saved, url = CheckpointStore.save, f"{store.url}/run"
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointStore, "save", cut_off)
        patch.setenv("STOKER_PATIENCE", "60" if ends_in_time else "2")
        if ends_in_time:
            threading.Timer(8, setattr, [store.proxy, "share", 0]).start()
            fit(url)
        else:
            with pytest.raises(StorageError, match="The next command with this address"):
                fit(url)
            store.proxy.share = 0
            assert "finished" in cli("list", "--runs", store.url).stdout
    assert "cannot be reached (no answer). Trying again." in capsys.readouterr().err
    assert_whole(store)


@slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(store):
    with pytest.raises(Crash):
        fit(url := f"{store.url}/run", Stopper(5, crash))
    (key,) = (key for key in store.objects() if "/manifest-" in key)
    entry = json.loads(store.read(key))["files"]["checkpoints/step-000000004/state.safetensors"]
    store.write(f"team/runs/run/.stoker/{entry['upload']}", bytes(entry["size"]))
    store.new_machine()
    result = fit(url, watcher := Stopper())
    assert watcher.starts == [3]
    assert weights_bytes(result.directory) == weights_bytes(fit("unbroken").directory)


def test_a_store_that_lets_every_writer_win_is_refused(store):
    store.proxy.change = lambda data: data.replace(b"if-none-match:", b"x-is-not-heard:")
    with pytest.raises(StorageError, match=r"ignores If-None-Match|refuses a request"):
        fit(f"{store.url}/run")
