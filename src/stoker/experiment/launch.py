"""The processes of a run: this one alone, those that `devices` asks for, or torchrun's."""

import atexit
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from stoker.engine.world import World
from stoker.errors import ConfigError, StokerError, TrainingError
from stoker.experiment.hardware import choose_device
from stoker.experiment.plan import Job

_GRACE_SECONDS = 5.0


@contextmanager
def processes(job: Job) -> Iterator[World]:
    wanted = job.config.devices
    if is_launched():
        world = _join_launched(job)
        if wanted not in ("auto", world.size):
            raise ConfigError(f"devices is {wanted}, but {world.size} processes were launched")
        yield world
    elif wanted in ("auto", 1):
        yield World()
    else:
        with _started(job, int(wanted)) as world:
            yield world


def is_launched() -> bool:
    if dist.is_available() and dist.is_initialized():
        return True
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def join(job: Job, meeting: Path, rank: int, size: int) -> World:
    """Processes on one machine meet through a file, and then talk over the loopback alone."""
    loopback = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address == "127.0.0.1" for address in addresses)
    )
    with _environment({"GLOO_SOCKET_IFNAME": loopback}):
        store = dist.FileStore(str(meeting / "store"), size)  # type: ignore[attr-defined]
        return _connect(job, World(rank, size, rank, size), store=store, rank=rank, world_size=size)


def _join_launched(job: Job) -> World:
    ready = dist.is_initialized()
    rank = dist.get_rank() if ready else int(os.environ["RANK"])
    size = dist.get_world_size() if ready else int(os.environ["WORLD_SIZE"])
    local = (
        int(os.environ.get(name, default))
        for name, default in (("LOCAL_RANK", rank), ("LOCAL_WORLD_SIZE", size))
    )
    world = World(rank, size, *local)
    if ready:
        has_gloo = "gloo" in dist.get_backend_config()
        return world if has_gloo else replace(world, host_group=dist.new_group(backend="gloo"))
    atexit.register(_leave)  # the launcher's meeting place cannot be joined a second time
    return _connect(job, world)


def _connect(job: Job, world: World, **how: Any) -> World:
    device = choose_device(job.config.device, world)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **how)
    return world


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _started(job: Job, size: int) -> Iterator[World]:
    """This process is the first. The others get the job as it stands, live objects and all."""
    choose_device(job.config.device, World(0, size, 0, size))
    try:
        message = cloudpickle.dumps((sys.path, cloudpickle.dumps(job)))
    except (TypeError, AttributeError, RuntimeError, cloudpickle.pickle.PicklingError) as error:
        raise ConfigError(
            "devices: the model, data and callbacks cannot be copied to other processes "
            f"({error}). Launch the script with torchrun instead."
        ) from None
    with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
        meeting = Path(folder)
        (meeting / "job").write_bytes(message)
        del message
        command = [sys.executable, "-m", "stoker.experiment.follower", folder, str(size)]
        followers = [
            # In a session of its own, so that Ctrl-C reaches the first process alone.
            subprocess.Popen([*command, str(rank)], stdin=subprocess.PIPE, start_new_session=True)
            for rank in range(1, size)
        ]
        hook = sys.excepthook  # torch.distributed replaces it
        try:
            _await(followers, meeting)
            yield join(job, meeting, 0, size)
        except RuntimeError as error:
            if not isinstance(error, StokerError) and (
                failure := _failure(followers, meeting, error)
            ):
                raise failure from None
            raise
        finally:
            for follower in followers:
                follower.kill()
                follower.communicate()
            _leave()
            sys.excepthook = hook


def _await(followers: list[subprocess.Popen[bytes]], meeting: Path) -> None:
    """Joining would wait for half an hour on a process that died while starting."""
    while len(list(meeting.glob("ready-*"))) < len(followers):
        if any(follower.poll() is not None for follower in followers):
            raise RuntimeError("a process ended before training began")
        time.sleep(0.02)


def _failure(
    followers: list[subprocess.Popen[bytes]], meeting: Path, error: RuntimeError
) -> StokerError | None:
    """Here, another process's failure shows as a broken connection. This finds its cause."""
    looks_remote = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
    deadline = time.monotonic() + (_GRACE_SECONDS if looks_remote else 0)
    while all(follower.poll() is None for follower in followers) and time.monotonic() < deadline:
        time.sleep(0.02)
    for rank, follower in enumerate(followers, start=1):
        if (status := follower.poll()) is not None and status < 0:
            return TrainingError(f"process {rank} was killed by signal {-status}")
    reports = sorted(meeting.glob("error-*"), key=lambda path: path.stat().st_mtime_ns)
    if not reports or not (looks_remote or any(f.poll() for f in followers)):
        return None
    failure: StokerError = cloudpickle.loads(reports[0].read_bytes())
    return failure


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    added = values.keys() - os.environ.keys()
    os.environ.update({name: values[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
