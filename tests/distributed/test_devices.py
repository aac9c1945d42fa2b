"""`devices`, which starts the processes itself."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from pathlib import Path

import psutil
import pytest
import torch
from by_hand import assert_close, by_hand, fit
from stopping import Stopper, assert_same_run, interrupt
from support import STOKER, cli, mlp, record, regression
from torch import distributed, nn
from torch.nn import functional as F

import stoker
from stoker.data.order import Shard
from stoker.distributed import launch

DATA = regression(97)


@pytest.fixture(autouse=True)
def nothing_is_left(tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setattr("tempfile.tempdir", None)
    before = set(psutil.Process().children(recursive=True)), dict(os.environ), sys.excepthook
    yield
    environment = os.environ | {"PYTEST_CURRENT_TEST": before[1]["PYTEST_CURRENT_TEST"]}
    assert set(psutil.Process().children(recursive=True)) <= before[0]
    assert environment.items() >= before[1].items() and "GLOO_SOCKET_IFNAME" not in environment
    assert sys.excepthook is before[2] and not distributed.is_initialized()
    assert not list((tmp_path / "temporary").glob("stoker-*"))


def test_live_objects_train_on_two_devices():
    sizes, addresses, model = [], set(), mlp()

    def loss(output, target):
        sizes.extend([len(target)] * output.requires_grad)
        addresses.update(each.laddr.ip for each in psutil.Process().net_connections())
        return F.mse_loss(output, target)

    class Total(stoker.Metric):
        total = 0

        def update(self, output, target):
            self.total += target.sum()

        def merge(self, other):
            self.total += other.total

        def compute(self):
            return self.total

    methods, samples = dict(vars(Total)), list(zip(*DATA, strict=True))
    settings = {"loss": loss, "metrics": Total, "eval_every": "100%", "directory": "run"}
    result = fit(model, samples, samples, devices=2, **settings)
    assert result.metrics["valid"]["total"] == pytest.approx(DATA[1].sum().item(), abs=1e-4)
    assert vars(Total)["update"] is methods["update"]
    assert_close(model, by_hand(mlp(), DATA))
    assert sizes == 2 * [16, 16, 16, 1] and addresses == {"127.0.0.1"}
    assert result.exact and record("run")["hardware"]["devices"] == 2


def test_an_error_in_one_process_stops_all_with_its_traceback():
    def loss(output, target):
        return F.mse_loss(output, target) if distributed.get_rank() < 2 else {}["only here"]

    with pytest.raises(stoker.TrainingError, match=r"(?s)process 2 failed.*in loss.*only here"):
        fit(mlp(), DATA, loss=loss, devices=3, directory="run")
    assert record("run")["status"] == "failed" and "process 2 failed" in str(record("run"))


def test_a_killed_process_stops_all():
    def loss(output, target):
        if distributed.get_rank() == 1:
            signal.raise_signal(signal.SIGKILL)
        return F.mse_loss(output, target)

    with pytest.raises(stoker.TrainingError, match="process 1 was killed by signal 9"):
        fit(mlp(), list(zip(*DATA, strict=True)), loss=loss, devices=2, workers=1)


@pytest.mark.parametrize("is_stopped", [False, True])
def test_all_leave_the_group_together(monkeypatch, is_stopped):
    """Closing NCCL hangs if a process has gone. Each must be there, and end by itself."""
    followers, start, destroy = [], launch.start_child, distributed.destroy_process_group
    store, left = launch.meeting_store, []

    def starting(*arguments):
        followers.append((start(*arguments), arguments[1]))
        return followers[-1][0]

    def destroying():
        left.append(store(followers[0][1]).get(launch._PARTING))
        destroy()

    monkeypatch.setattr(launch, "start_child", starting)
    monkeypatch.setattr(launch, "_GRACE_SECONDS", 300)
    monkeypatch.setattr(distributed, "destroy_process_group", destroying)
    with pytest.raises(KeyboardInterrupt) if is_stopped else nullcontext():
        fit(mlp(), DATA, devices=2, callbacks=[Stopper(2, interrupt)] * is_stopped)
    assert left == [b"together"] and followers[0][0].returncode == 0


def test_nccl_is_abandoned_where_a_process_does_not_come(monkeypatch):
    calls = []
    for name, value in {"is_initialized": True, "get_world_size": 2}.items():
        monkeypatch.setattr(distributed, name, lambda value=value: value)
    monkeypatch.setattr(distributed, "get_backend_config", lambda: "cpu:gloo,cuda:nccl")
    monkeypatch.setattr(
        distributed.distributed_c10d, "_abort_process_group", lambda: calls.append(0)
    )
    store = distributed.HashStore()
    for _ in range(2):  # the second comes too late, and must do as the first did
        launch.leave(store, patience=0)
    monkeypatch.setattr(distributed, "is_initialized", lambda: False)
    assert calls == [0, 0]


def test_a_hook_that_only_the_first_process_has_is_refused():
    with (
        nn.modules.module.register_module_forward_hook(lambda module, inputs, output: 2 * output),
        pytest.raises(stoker.ConfigError, match="global module hook"),
    ):
        fit(mlp(), DATA, devices=2)


def test_an_unused_parameter_is_named():
    model = mlp()
    model.spare = nn.Parameter(torch.ones(1))
    with pytest.raises(stoker.ConfigError, match=r"spare got no gradient.*find_unused_parameters"):
        fit(model, DATA, devices=2)


def test_what_cannot_be_copied_is_explained():
    with pytest.raises(stoker.ConfigError, match="torchrun instead"):
        fit(mlp(), (DATA for _ in range(9)), loss="mse", steps=1, devices=2)


PARTS = """
import os, pathlib, time
import numpy, torch
from torch import nn

class Noisy:
    def __len__(self):
        return 50

    def __getitem__(self, index):
        return torch.rand(4) + numpy.random.rand(), index / 50

def net():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

class Pause:
    def on_step(self, event):
        if str(event.step) == os.environ.get("PAUSE_AT"):
            pathlib.Path("paused").touch()
            while pathlib.Path("paused").exists():
                time.sleep(0.01)
"""

CONFIG = """
task: custom
data: {train: parts.py:Noisy, valid: 0.2}
model: parts.py:net
callbacks: [parts.py:Pause]
checkpoint: {every: 2 steps}
schedule: cosine
epochs: 4
batch_size: 16
micro_batch: 4
ema: 0.9
workers: 1
device: cpu
devices: 2
"""


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def stopped(step, how):
    """Returns the exit status, once the command and all that it started are gone."""
    command, environment = [*STOKER, "train", "own.yaml"], os.environ | {"PAUSE_AT": str(step)}
    with subprocess.Popen(command, env=environment) as leader:
        try:
            wait_until(lambda: Path("paused").exists() or leader.poll() is not None)
            family = [psutil.Process(leader.pid), *psutil.Process(leader.pid).children(True)]
            assert len(family) >= 4  # two processes, each with a worker
            how(family)
            Path("paused").unlink()
            wait_until(lambda: all(map(has_ended, family)))
            return leader.wait()
        finally:
            leader.kill()


def test_kill_and_resume_is_exact_with_workers_ema_and_accumulation():
    Path("parts.py").write_text(PARTS)
    Path("own.yaml").write_text(CONFIG)
    assert stopped(5, lambda family: family[0].kill()) == -signal.SIGKILL
    # A scheduler signals every process of the job.
    assert stopped(9, lambda family: [each.terminate() for each in family]) == 128 + signal.SIGTERM
    assert record("runs/own/base/seed0")["steps"] == 9
    assert json.loads(cli("train", "own.yaml", "--json").stdout)["runs"][0]["steps"] == 12
    assert cli("train", "own.yaml", "workers=0", "--runs", "unbroken").exit_code == 0
    assert_same_run("runs/own/base/seed0", "unbroken/own/base/seed0")


@pytest.mark.parametrize("least", [1, 2])
@pytest.mark.parametrize("micro_batch", [None, 1, 3, 100])
def test_pieces_cover_any_update_once(least, micro_batch):
    for ranks in range(1, 6):
        for count in range(1, 40):
            shares = [
                Shard(rank, ranks, micro_batch, least).micro_batches(count) for rank in range(ranks)
            ]
            pieces = [range(count)[part] for share in shares for part in share]
            assert [sample for piece in pieces for sample in piece] == list(range(count))
            assert max(map(len, pieces)) <= (micro_batch or count)
            assert micro_batch == 1 or min(map(len, pieces)) >= min(least, count)
