"""Real processes and real signals."""

import json
import os
import signal
import time
from pathlib import Path

import psutil
import pytest
from stopping import assert_same_run
from support import STOKER, cli, record, write_config

import stoker
from stoker.runs.folder import RunFolder

RUN = Path("runs/houses/base/seed0")
# Holds the run at a step until the test has done its deed, so that nothing depends on timing.
GATE = """
import os, pathlib, time

class Gate:
    def on_step(self, event):
        if event.step == int(os.environ.get("GATE", 0)):
            if os.environ.get("FORK") and (child := os.fork()) == 0:  # as a loader's worker is
                time.sleep(600)
            pathlib.Path("waiting").touch()
            while not pathlib.Path("go").exists():
                time.sleep(0.01)
                pathlib.Path("waiting").touch()
"""


@pytest.fixture
def start():
    Path("gate.py").write_text(GATE)
    model = {"type": "mlp", "hidden": [8], "dropout": 0.2}
    write_config(model=model, callbacks=["gate.py:Gate"], checkpoint={"every": "2 steps"})
    started = []

    def start(step, **environment):
        environment = os.environ | {"GATE": str(step)} | environment
        with Path("stdout").open("w") as stdout, Path("stderr").open("w") as stderr:
            command = [*STOKER, "train", "houses.yaml", "--json"]
            started.append(psutil.Popen(command, env=environment, stdout=stdout, stderr=stderr))
        await_gate(started[-1])
        started.extend(started[-1].children())
        return started[0]

    yield start
    for process in started:
        if process.is_running():
            process.kill()


def await_gate(process):
    Path("waiting").unlink(missing_ok=True)
    while not Path("waiting").exists():
        assert process.poll() is None, Path("stderr").read_text()
        time.sleep(0.01)


def status():
    return RunFolder(RUN).status(record(RUN))


def assert_rerun_completes(from_step):
    done = cli("train", "houses.yaml")
    assert done.exit_code == 0, done.stderr
    assert f"from step {from_step} " in done.stderr
    assert_same_run(RUN, stoker.train("houses.yaml", runs="unbroken")[0].directory)


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGUSR1"])
def test_a_signal_finishes_the_step_saves_and_stops(start, name):
    process = start(3)
    process.send_signal(number := getattr(signal, name))
    if number != signal.SIGINT:  # a scheduler may repeat itself
        await_gate(process)
        process.send_signal(number)
    Path("go").touch()
    assert process.wait(600) == 128 + number
    (run,) = json.loads(Path("stdout").read_text())["runs"]
    assert (run["status"], run["steps"], status()) == ("interrupted", 3, "interrupted")
    assert f"Stopped by {name} at step 3" in Path("stderr").read_text()
    assert "Traceback" not in Path("stderr").read_text()
    assert_rerun_completes(3)


def test_a_second_ctrl_c_stops_at_once(start):
    process = start(3)
    process.send_signal(signal.SIGINT)
    await_gate(process), await_gate(process)
    process.send_signal(signal.SIGINT)
    assert process.wait(600) == 130  # though the step never ended
    assert (record(RUN)["status"], record(RUN)["steps"]) == ("interrupted", 2)
    assert "Traceback" not in Path("stderr").read_text()
    assert_rerun_completes(2)


def test_a_run_has_one_writer_and_a_dead_ones_is_taken_over(start):
    process = start(5, FORK="1")
    assert status() == "running"
    for words in (("train", "houses.yaml"), ("resume", RUN)):
        refused = cli(*words)
        assert refused.exit_code == 1
        assert f"process {process.pid} of" in refused.stderr
    assert (status(), record(RUN)["owner"]["pid"]) == ("running", process.pid)
    assert cli("predict", RUN, "houses.csv", "--checkpoint", "last").exit_code == 0
    assert stoker.train("houses.yaml", {"seed": 1})[0].directory == RUN.with_name("seed1")

    process.kill()  # its child lives on
    process.wait(600)
    assert (record(RUN)["status"], status()) == ("running", "interrupted")
    (listed,) = json.loads(cli("list", RUN, "--json").stdout)["runs"]
    assert (listed["status"], listed["steps"]) == ("interrupted", 4)
    assert_rerun_completes(4)
    assert record(RUN)["owner"]["pid"] == os.getpid()


def test_the_users_signal_handlers_are_put_back():
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = list(map(signal.getsignal, numbers))
    stoker.train(write_config())
    assert list(map(signal.getsignal, numbers)) == before
