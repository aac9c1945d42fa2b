"""Runs side by side: real workers, real signals and real kills."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from side_by_side import held, holding, owners, products, wait_until
from support import STOKER, cli, record, regression, weights_bytes, write_config

import stoker
from stoker.distributed import workers
from stoker.experiment import pool, runner
from stoker.experiment.packing import why_not_shared
from stoker.experiment.plan import plan
from stoker.runs.folder import holding as locking


@pytest.fixture
def started(monkeypatch):
    """The ids of the workers that were started."""
    ids, start = [], workers.ThisMachine.start

    def noted(*arguments):
        ids.append((worker := start(*arguments)).pid)
        return worker

    monkeypatch.setattr(workers.ThisMachine, "start", noted)
    return ids


@pytest.fixture
def two_cores(monkeypatch):
    machine = workers.ThisMachine(2, [], dict(os.environ))
    monkeypatch.setattr(runner, "choose_host", lambda *_: machine)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_number_of_jobs_changes_no_byte_name_or_order(started, capsys):
    model = {"type": "mlp", "hidden": [8], "dropout": 0.2, "batch_norm": True}
    sweep = {"model.hidden": [[8], [4], [4, 4]], "optimizer.lr": [0.01, 0.02]}
    config = write_config(model=model, sweep=sweep, folds=2, threads=2)
    in_turn = stoker.train(config, {"jobs": 1}, runs="one", verbose=0)
    together = stoker.train(config, {"jobs": 3}, runs="three")
    assert products(together) == products(in_turn)
    assert set(owners(together)) == {os.getpid(), *started}
    assert len(started) == 2 and all(map(is_gone, started))
    theirs = [line for line in capsys.readouterr().err.splitlines() if line.startswith("[")]
    assert any("] Training for" in line for line in theirs)
    assert "[" not in (together[0].directory / "log.txt").read_text()


SCRIPT = """
import json, torch, stoker
from torch import nn

WIDTH = 3
class Net(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, WIDTH), nn.Dropout(0.1), nn.Linear(WIDTH, 1))

print("started")
x = torch.arange(160.0).reshape(40, 4).sin()
config = {"task": "custom", "model": Net, "data": {"train": (x, x[:, :1])}, "loss": "mse"}
config |= {"seeds": 2, "stack": False, "epochs": 1}
for jobs, runs in (2, "two"), (1, "one"), (1, "two"):
    results = stoker.train(config, {"jobs": jobs}, runs=runs, verbose=0)
print(json.dumps([result.reused for result in results]))
"""


def test_a_script_without_a_main_guard_sends_its_class_and_its_tensors():
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("started\n[true, true]\n", "")
    one, two = (sorted(Path(runs).glob("*/*/seed*")) for runs in ("one", "two"))
    assert list(map(weights_bytes, one)) == list(map(weights_bytes, two))
    assert len({record(run)["owner"]["pid"] for run in two}) == 2


def test_objects_that_collect_something_stay_in_this_process(started, capsys):
    seen = []

    def loss(output, target):
        seen.append(len(output))
        return (output.flatten() - target.flatten()).square().mean()

    config = {"task": "custom", "model": lambda: torch.nn.Linear(4, 1), "loss": loss, "epochs": 1}
    config |= {"data": {"train": regression(32)}, "seeds": 3, "stack": False, "jobs": 3}
    assert owners(stoker.train(config)) == [os.getpid()] * 3
    assert len(seen) >= 3 and not started
    assert "Some runs stay in this process: loss" in capsys.readouterr().err


def test_later_calls_meet_live_objects_as_the_first_did():
    seen = []

    def loss(output, target):
        seen.append(0)
        return (output.flatten() - target.flatten()).square().mean() / len(seen) + len(seen)

    config = {"task": "custom", "model": lambda: torch.nn.Linear(4, 1), "loss": loss, "epochs": 2}
    config |= {"data": {"train": regression(32)}, "seeds": 3, "stack": False}
    at_once, count = stoker.train(config, runs="once"), len(seen)
    seen.clear()
    jobs, results = plan(config, (), Path("rounds")), []
    with runner.Runner() as rounds:
        for part in (jobs[:2], jobs[2:]):
            rounds.run(part, results)
    assert products(results) == products(at_once) and len(seen) == count


def test_auto_starts_no_worker_for_reused_runs_or_without_memory(two_cores, started, monkeypatch):
    monkeypatch.setattr(pool, "_START_SECONDS", 0)
    monkeypatch.setattr(pool, "_TICK_SECONDS", 0.002)
    config = write_config(seeds=3, stack=False)
    with monkeypatch.context() as short:
        short.setattr(workers, "free_memory", lambda: psutil.Process().memory_info().rss)
        stoker.train(config)
    assert all(result.reused for result in stoker.train(config)) and not started


def test_a_number_of_jobs_is_kept_within_memory(started, monkeypatch, capsys):
    monkeypatch.setattr(workers, "free_memory", lambda: 0)
    stoker.train(write_config(seeds=2, stack=False, jobs=8))
    assert "jobs is 8, but memory holds 1." in capsys.readouterr().err and not started


def test_a_worker_that_is_still_starting_is_not_waited_for(two_cores, started, monkeypatch):
    monkeypatch.setattr(pool, "_START_SECONDS", 0)
    monkeypatch.setattr(pool, "_TICK_SECONDS", 0.002)
    Path("never_ready.py").write_text("import time; time.sleep(3600)")
    monkeypatch.setattr(workers, "_PROGRAM", "never_ready")
    monkeypatch.setitem(runner.choose_host()._variables, "PYTHONPATH", str(Path.cwd()))
    assert owners(stoker.train(write_config(seeds=4, stack=False))) == [os.getpid()] * 4
    assert len(started) == 1 and is_gone(started[0])


def test_runs_train_here_if_no_worker_can_start(monkeypatch):
    monkeypatch.setattr(workers, "_PROGRAM", "no_such_module")
    results = stoker.train(write_config(seeds=3, stack=False, jobs=2))
    assert [result.status for result in results] == ["finished"] * 3


def test_each_worker_sees_one_gpu_of_those_that_are_visible(monkeypatch):
    seen = []

    class Noting:
        pid = 2**22 + 1  # beyond any process's

        def __init__(self, variables):
            seen.append(variables["CUDA_VISIBLE_DEVICES"])

    monkeypatch.setattr(workers, "Child", Noting)
    machine = workers.ThisMachine(8, [0, 1, 3], {"CUDA_VISIBLE_DEVICES": "4,5,6,7"})
    for number in (1, 2, 3):
        machine.start(number, 1)
    assert seen == ["5", "7", "4"] and machine.room(8) == 3


def test_a_killed_workers_run_goes_on_in_another_and_keeps_its_folder(capsys):
    config = write_config(seeds=2, **holding())  # one group, until it turns out not to stack
    unbroken = stoker.train(config, {"jobs": 1})
    for file in Path().glob("at-*"):
        file.unlink()
    Path("hold").touch()

    def kill():
        try:
            os.kill(held("seed1"), signal.SIGKILL)
        finally:
            Path("hold").unlink()

    with ThreadPoolExecutor() as threads:
        killing = threads.submit(kill)
        results = stoker.train(config, {"jobs": 2}, restart=True)
    killing.result()
    assert [result.directory.parent.name for result in results] == ["base@2"] * 2
    assert [each[1:] for each in products(results)] == [each[1:] for each in products(unbroken)]
    assert "Continuing from step 4" in (results[1].directory / "log.txt").read_text()
    assert "base/seed1 was killed by signal 9" in capsys.readouterr().err


@pytest.mark.slow
def test_a_run_that_kills_every_worker_fails_alone():
    Path("crash.py").write_text(
        "import os\n"
        "class Crash:\n"
        "    def on_step(self, event):\n"
        "        if event.directory.name == 'seed1':\n"
        "            os._exit(7)\n"
    )
    config = write_config(seeds=4, stack=False, jobs=2, callbacks=["crash.py:Crash"])
    results = stoker.train(config)
    assert [result.status for result in results] == ["finished", "failed", "finished", "finished"]
    assert "exited with 7" in str(results[1].error) and results[1].directory.name == "seed1"


@pytest.mark.parametrize(
    "number",
    [signal.SIGINT]
    + [pytest.param(each, marks=pytest.mark.slow) for each in (signal.SIGTERM, signal.SIGKILL)],
    ids=lambda number: number.name,
)
def test_a_signal_to_the_command_leaves_no_worker_and_loses_nothing(number):
    config = write_config(seeds=3, **holding())
    Path("hold").touch()
    words = [*STOKER, "train", config, "jobs=2", "epochs=100000", "name=a", "--json"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, text=True) as command:
        try:
            worker = held("seed1")
            assert held("seed0") == command.pid != worker
            command.send_signal(number)
            if number == signal.SIGKILL:
                wait_until(lambda: is_gone(worker))
                return
            Path("hold").unlink()
            runs = json.loads(command.communicate()[0])["runs"]
        finally:
            command.kill()
    assert command.returncode == 128 + number and is_gone(worker)
    assert [run["status"] for run in runs] == ["interrupted"] * 2
    for run in runs:
        assert f"Stopped by {number.name} at step {run['steps']}." in (
            Path(run["directory"], "log.txt").read_text()
        )


@pytest.mark.slow
def test_a_time_limit_stops_the_workers_too():
    Path("meet.py").write_text(
        "import time\n"
        "class Meet:\n"
        "    def on_start(self, event):\n"
        "        while not event.directory.with_name('seed1').exists():\n"
        "            time.sleep(0.01)\n"
    )
    config = write_config(seeds=3, stack=False, jobs=2, epochs=10**6, callbacks=["meet.py:Meet"])
    results = stoker.train(config, {"time_limit": "1 s"})
    assert [result.status for result in results] == ["interrupted"] * 2


@pytest.mark.parametrize("stack", [True, False])
def test_a_locked_member_fails_alone(stack, monkeypatch):
    monkeypatch.setattr("stoker.runs.folder._PATIENCE", 0)
    config = write_config(seeds=3, stack=stack)
    whole = stoker.train(config, runs="whole")
    (locked := Path("runs/houses/base/seed1")).mkdir(parents=True)
    with locking(locked):
        results = stoker.train(config)
    assert [result.status for result in results] == ["finished", "failed", "finished"]
    assert "is locked" in str(results[1].error)
    assert [result.directory.parent.name for result in results[::2]] == ["base"] * 2
    assert [result.reused for result in stoker.train(config)] == [True, False, True]
    assert stack or products(stoker.train(config)) == products(whole)


@pytest.mark.parametrize(
    ("damage", "stack"), [("torn", True), ("gone", False), ("partial", False), ("weights", False)]
)
def test_a_damaged_member_trains_anew_in_place_and_its_siblings_are_reused(damage, stack):
    config = write_config(seeds=3, stack=stack)
    whole = products(stoker.train(config))
    run = Path("runs/houses/base/seed0")
    if damage == "weights":
        for file in run.rglob("*.safetensors"):
            file.unlink()
        (run / "checkpoints").rename(run / "old")
    elif damage == "gone":
        (run / "run.json").unlink()
    else:
        partial = {key: value for key, value in record(run).items() if key != "seconds"}
        (run / "run.json").write_text("{" if damage == "torn" else json.dumps(partial))
    log = (run / "metrics.jsonl").read_bytes()
    results = stoker.train(config)
    assert [result.reused for result in results] == [False, True, True]
    assert [each[0] for each in products(results)] == [each[0] for each in whole]
    assert stack or products(results) == whole  # alone, it rounds otherwise than in its stack
    assert (run / "damaged-1" / "metrics.jsonl").read_bytes() == log
    assert len(json.loads(cli("list", "--json").stdout)["runs"]) == 3


def test_a_folder_that_another_machine_lacks_is_named(monkeypatch):
    monkeypatch.setattr("stoker.experiment.packing._SHARING_SECONDS", 0)
    Path("here").touch()
    assert why_not_shared([Path("here")]) is None
    assert "does not see the runs folder" in why_not_shared([Path("runs/a/.shared-1")])


@pytest.mark.slow
def test_a_search_is_the_same_with_any_number_of_jobs():
    space = {"optimizer.lr": {"min": 1e-3, "max": 0.1, "log": True}, "model.hidden": [[4], [8]]}
    config = write_config(epochs=9, sweep={"draws": 8, "prune": "halving", **space})
    one, two = (stoker.train(config, {"jobs": n}, runs=f"runs{n}") for n in (1, 2))
    assert products(one) == products(two) and len(set(owners(two))) == 2


def test_a_cluster_is_ray_or_an_address():
    assert cli("check", write_config(), "cluster=head.local:6379").exit_code == 0
    assert "expected `ray`" in cli("check", write_config(), "cluster=slurm").stderr
