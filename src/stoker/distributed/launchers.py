"""What torchrun or Slurm's srun tells a process of its place among the others. No torch.

Slurm's variables are those of srun(1), under "Output environment variables".
"""

import os
import re
from dataclasses import dataclass

import psutil

_FIRST_SPECIAL_STEP = (
    0xFFFFFFF0  # in slurm.h, those above are for a job's script and salloc's shell
)
_PORTS = range(15_000, 29_500)  # below torchrun's, and those that Linux hands out by itself


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int | None = None
    """None where the launcher does not say."""
    local_size: int | None = None
    address: str = "env://"
    """Where the processes meet."""
    is_presumed: bool = False
    """Whether these may as well be separate commands: srun starts both kinds alike."""


def launch_of_process() -> Launch | None:
    """torchrun's word counts first, since srun often starts one torchrun on each node."""
    step = _slurm_step()
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return step
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    if size == 1:
        return None
    # A job script may have copied some of Slurm's variables into torchrun's.
    known = step if step and (step.rank, step.size) == (rank, size) else Launch(rank, size)
    return Launch(
        rank,
        size,
        _number("LOCAL_RANK", known.local_rank),
        _number("LOCAL_WORLD_SIZE", known.local_size),
        "env://" if {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys() else known.address,
    )


def has_own_gpus() -> bool:
    """Whether Slurm may be showing each task only the GPUs that are its own."""
    names = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_PER_TASK", "SLURM_TRES_BIND")
    return any(
        "gpu" in f"{name}={value}".lower() and not value.endswith("none")
        for name in names
        if (value := os.environ.get(name))
    )


def _slurm_step() -> Launch | None:
    """Only srun makes a step. SLURM_NTASKS is also set for a job's script, which runs once."""
    size, step = _number("SLURM_STEP_NUM_TASKS"), _number("SLURM_STEP_ID") or 0
    if not size or size == 1 or step >= _FIRST_SPECIAL_STEP:
        return None
    # `srun --pty` gives a shell. An srun from there hands the variable on, but not the terminal.
    if "SLURM_PTY_PORT" in os.environ and psutil.Process().terminal():
        return None
    nodes = os.environ.get("SLURM_STEP_NODELIST") or os.environ["SLURM_JOB_NODELIST"]
    host = os.environ.get("MASTER_ADDR") or _first_host(nodes)
    # Jobs and steps that share a node must not share a port.
    own_port = _PORTS[((_number("SLURM_JOB_ID") or 0) * 101 + step) % len(_PORTS)]
    tasks = _tasks_by_node(os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return Launch(
        int(os.environ["SLURM_PROCID"]),
        size,
        _number("SLURM_LOCALID"),
        tasks.get(_number("SLURM_NODEID") or 0),
        f"tcp://{f'[{host}]' if ':' in host else host}:{_number('MASTER_PORT', own_port)}",
        is_presumed=True,
    )


def _first_host(nodes: str) -> str:
    """`gpu07` of `gpu[07-09,12],cpu1`."""
    return re.sub(r"\[(\w+)[^]]*]", r"\1", nodes).partition(",")[0]


def _tasks_by_node(counts: str) -> dict[int, int]:
    """`2(x3),1` is two tasks on each of three nodes, and one on the fourth."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return dict(enumerate(int(tasks) for tasks, nodes in runs for _ in range(int(nodes or 1))))


def _number(name: str, default: int | None = None) -> int | None:
    return int(os.environ[name]) if os.environ.get(name) else default
