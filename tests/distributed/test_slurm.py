"""Launching by srun, from the variables that srun(1) lists. No test here runs Slurm."""

import contextlib
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from by_hand import by_hand, fit
from support import ROOT, mlp, regression

from stoker.distributed.launch import leads
from stoker.distributed.launchers import launch_of_process
from stoker.distributed.world import World
from stoker.errors import ConfigError
from stoker.experiment.hardware import choose_device

JOB = {"SLURM_JOB_ID": 4711, "SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}


def step(rank, tasks="4(x2)", nodes="gpu[07-08]", size=8, node=1, local=1):
    own = {"PROCID": rank, "LOCALID": local, "NODEID": node, "NTASKS": size, "STEP_ID": 0}
    own |= {"STEP_NUM_TASKS": size, "STEP_TASKS_PER_NODE": tasks, "STEP_NODELIST": nodes}
    return JOB | {f"SLURM_{name}": value for name, value in own.items()}


@pytest.fixture
def under(monkeypatch):
    def under(variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        return launch_of_process()

    return under


@pytest.mark.parametrize(
    "variables",
    [
        pytest.param(JOB, id="a job's script"),
        pytest.param(JOB | {"SLURM_ARRAY_TASK_ID": 3, "SLURM_ARRAY_TASK_COUNT": 8}, id="an array"),
        pytest.param(step(0, "1", size=1) | {"SLURM_NTASKS": 8}, id="one task"),
        pytest.param(step(0) | {"SLURM_STEP_ID": 4294967290}, id="salloc's shell"),
        pytest.param(step(5) | {"RANK": 0, "WORLD_SIZE": 1}, id="a torchrun of one in each task"),
    ],
)
def test_what_is_not_a_launch(under, variables):
    assert under(variables) is None


@pytest.mark.parametrize("terminal", ["/dev/pts/3", None])
def test_a_shell_is_no_launch_though_an_srun_from_it_is(under, monkeypatch, terminal):
    monkeypatch.setattr("psutil.Process.terminal", lambda _: terminal)
    assert (under(step(0) | {"SLURM_PTY_PORT": 4000}) is None) == bool(terminal)


@pytest.mark.parametrize(
    ("nodes", "first"),
    [("gpu[07-08]", "gpu07"), ("a1,b[2-3]", "a1"), ("r[3,5]n[01-04].x,c", "r3n01.x"), ("n", "n")],
)
def test_the_tasks_meet_on_the_first_node(under, nodes, first):
    assert under(step(5, nodes=nodes)).address.startswith(f"tcp://{first}:")


def test_each_step_has_a_port_and_the_users_choice_holds(under):
    addresses = {under(step(rank)).address for rank in (0, 5)}
    assert len(addresses) == 1
    addresses |= {under(step(0) | {name: 1}).address for name in ("SLURM_STEP_ID", "SLURM_JOB_ID")}
    assert len(addresses) == 3
    assert under({"MASTER_ADDR": "ib7", "MASTER_PORT": 1234}).address == "tcp://ib7:1234"


@pytest.mark.parametrize("copied", [{}, {"RANK": 6, "WORLD_SIZE": 7, "LOCAL_RANK": 2}])
def test_a_node_needs_gpus_for_its_own_tasks_alone(under, monkeypatch, copied):
    launch = under(step(6, "2(x2),3", size=7, node=2, local=2) | copied)
    world = World(launch.rank, launch.size, launch.local_rank, launch.local_size)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    assert choose_device("cuda", world) == torch.device("cuda", 2)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    with pytest.raises(ConfigError, match="needs 3 GPU"):
        choose_device("cuda", world)
    under({"SLURM_GPUS_PER_TASK": 1})
    assert choose_device("cuda", world) == torch.device("cuda", 0)


def test_torchrun_inside_srun_decides(under):
    own = {"RANK": 6, "WORLD_SIZE": 8, "LOCAL_RANK": 2, "LOCAL_WORLD_SIZE": 4}
    launch = under(step(1, "1(x2)", size=2, local=0) | own)
    assert (launch.rank, launch.size, launch.local_rank, launch.local_size) == (6, 8, 2, 4)
    assert launch.address == "env://"


def test_one_device_keeps_the_tasks_apart(under):
    under(step(5, nodes="127.0.0.1"))
    assert fit(mlp(), regression(), devices=1).status == "finished"
    assert leads()


TASK = """
import datetime, json, os, pathlib, sys, time
import stoker, torch, torch.distributed as dist
from by_hand import fit
from support import mlp, regression

rank, case = int(os.environ["SLURM_PROCID"]), sys.argv[2]
if rank == 0:  # or the store would listen on every interface
    port, bound = int(os.environ["MASTER_PORT"]), int(sys.argv[1])
    store = dist.TCPStore(
        "127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=bound
    )

def note(name, value=True):
    pathlib.Path(f"{name}{rank}.json").write_text(json.dumps(value))

destroy, init = dist.destroy_process_group, dist.init_process_group
def destroying():
    note("left", [os.path.exists(f"done{n}.json") for n in range(2)])
    destroy()
def impatient(*arguments, **keywords):
    init(*arguments, **keywords)
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.2))
dist.destroy_process_group, dist.init_process_group = destroying, impatient

class Slow:
    def on_start(self, event):
        time.sleep(0.5)
    def on_end(self, event):
        time.sleep(0.5) if case == "together" else os._exit(9)

try:
    data = regression(seed=rank if case == "apart" else 0)
    fit(model := mlp(), data, callbacks=[Slow()])
    torch.save(model.state_dict(), f"weights{rank}.pt")
    time.sleep(0.5 * (rank == 0))
except stoker.StokerError as error:
    note("error", str(error))
note("done")
"""


def srun(case):
    """Two nodes of one task. Returns what they noted."""
    Path("task.py").write_text(TASK)
    paths = os.pathsep.join([str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")])
    loopback = socket.if_indextoname(1)
    with socket.create_server(("127.0.0.1", 0)) as meeting, contextlib.ExitStack() as cleanup:
        shared = {"PYTHONPATH": paths, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""}
        shared |= {"MASTER_PORT": meeting.getsockname()[1]}
        tasks = []
        for rank in range(2):
            own = step(rank, "1(x2)", "127.0.0.[1-2]", 2, node=rank, local=0) | shared
            task = subprocess.Popen(
                [sys.executable, "task.py", str(meeting.fileno()), case],
                env=os.environ | {name: str(value) for name, value in own.items()},
                pass_fds=[meeting.fileno()] * (rank == 0),
            )
            cleanup.enter_context(task)
            cleanup.callback(task.kill)
            tasks.append(task)
        meeting.close()
        for task in tasks:
            task.wait(600)
    return {path.stem: json.loads(path.read_text()) for path in Path().glob("*.json")}


def test_the_tasks_train_one_model_wait_for_the_first_and_leave_together():
    notes = srun("together")
    assert notes["left0"] == notes["left1"] == [True, True]
    for rank in range(2):
        expected = by_hand(mlp(), regression()).state_dict()
        torch.testing.assert_close(torch.load(f"weights{rank}.pt"), expected)


def test_the_wait_ends_when_the_first_dies():
    assert "another process is gone" in srun("dies")["error1"]


def test_tasks_with_runs_of_their_own_are_refused():
    notes = srun("apart")
    assert "differ in the data of train" in notes["error0"] and "devices=1" in notes["error1"]
