"""The processes of a run: this one alone, those that `devices` asks for, or torchrun's."""

import atexit
import os
import pickle
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from stoker.engine.world import LostProcess, World
from stoker.errors import ConfigError, StokerError, TrainingError
from stoker.experiment.machine.children import start_child
from stoker.experiment.machine.hardware import choose_device, environment
from stoker.experiment.plan import Job

_FOLLOWER = "stoker.experiment.machine.follower"
_FAILURE = "stoker/failure"
_GRACE_SECONDS = 2.0  # between a connection breaking and its process being seen to have ended

Followers = list[subprocess.Popen[bytes]]


@contextmanager
def processes(job: Job) -> Iterator[World]:
    wanted = job.config.devices
    if is_launched():
        world = _join_launched(job)
        if wanted not in ("auto", world.size):
            raise ConfigError(f"devices is {wanted}, but {world.size} processes were launched")
        store = dist.distributed_c10d._get_default_store()
        with reporting_failure(store, world.rank):
            yield replace(world, cause=partial(_reported, store))
    elif wanted in ("auto", 1):
        yield World()
    else:
        with _started(job, int(wanted)) as world:
            yield world


def is_launched() -> bool:
    if dist.is_available() and dist.is_initialized():
        return True
    return "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", "1")) > 1


def leads() -> bool:
    """Whether this is the process that speaks for a launch."""
    return not is_launched() or _launched_as()[0] == 0


def meeting_store(meeting: Path) -> Any:
    return dist.FileStore(str(meeting / "store"))  # type: ignore[attr-defined]


def join(job: Job, store: Any, rank: int, size: int, cause: Callable[[], Any]) -> World:
    """Processes on one machine meet through a file, and then talk over the loopback alone."""
    loopback = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address == "127.0.0.1" for address in addresses)
    )
    world = World(rank, size, rank, size, cause=cause)
    with environment(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback):
        return _connect(job, world, store=store, rank=rank, world_size=size)


@contextmanager
def reporting_failure(store: Any, rank: int) -> Iterator[None]:
    """Leaves an error where the other processes look once their connection to this one breaks."""
    try:
        yield
    except LostProcess:
        raise
    except Exception as error:
        told = TrainingError(f"process {rank} failed:\n{traceback.format_exc().strip()}")
        with suppress(RuntimeError):  # the store may have gone with the process that held it
            if not store.check([_FAILURE]):
                store.set(_FAILURE, pickle.dumps(error if isinstance(error, StokerError) else told))
        raise


def _reported(store: Any) -> Exception | None:
    with suppress(RuntimeError):
        if store.check([_FAILURE]):
            failure: Exception = pickle.loads(store.get(_FAILURE))
            return failure
    return None


def _launched_as() -> tuple[int, int]:
    if dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _join_launched(job: Job) -> World:
    rank, size = _launched_as()
    local_rank = int(os.environ.get("LOCAL_RANK", rank))
    world = World(rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
    if not dist.is_initialized():
        atexit.register(_leave)  # the launcher's meeting place cannot be joined a second time
        return _connect(job, world)
    has_gloo = "gloo" in dist.get_backend_config()
    return world if has_gloo else replace(world, host_group=dist.new_group(backend="gloo"))


def _connect(job: Job, world: World, **how: Any) -> World:
    device, hook = choose_device(job.config.device, world), sys.excepthook
    if device.type == "cuda":
        how["device_id"] = device
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo", **how)
    sys.excepthook = hook  # torch.distributed has replaced it
    return world


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


@contextmanager
def _started(job: Job, size: int) -> Iterator[World]:
    """This process is the first. The others get the job as it stands, live objects and all."""
    choose_device(job.config.device, World(0, size, 0, size))
    with tempfile.TemporaryDirectory(prefix="stoker-") as folder:
        meeting = Path(folder)
        _write_job(job, meeting / "job")
        store, followers = meeting_store(meeting), Followers()
        cause = partial(_cause, store, followers)
        try:
            followers.extend(start_child(_FOLLOWER, meeting, n, size) for n in range(1, size))
            # Joining would wait for half an hour on a process that died while starting.
            while store.add("ready", 0) < len(followers):
                if any(follower.poll() is not None for follower in followers):
                    raise cause() or TrainingError("a process ended before training began")
                time.sleep(0.02)
            yield join(job, store, 0, size, cause)
        finally:
            for follower in followers:
                follower.kill()
                follower.communicate()
            _leave()


def _write_job(job: Job, path: Path) -> None:
    """In torch's format, so that views stay views and all the processes can map one copy."""
    try:
        torch.save(job, path, pickle_module=cloudpickle, pickle_protocol=pickle.HIGHEST_PROTOCOL)
    except (TypeError, AttributeError, RuntimeError, pickle.PicklingError) as error:
        raise ConfigError(
            "devices: the model, data and callbacks cannot be copied to other processes "
            f"({error}). Launch the script with torchrun instead."
        ) from None


def _cause(store: Any, followers: Followers) -> Exception | None:
    deadline = time.monotonic() + _GRACE_SECONDS
    while not (failure := _reported(store)) and time.monotonic() < deadline:
        for rank, follower in enumerate(followers, start=1):
            if (status := follower.poll()) is not None and not _reported(store):
                how = f"was killed by signal {-status}" if status < 0 else f"exited with {status}"
                return TrainingError(f"process {rank} {how}")
        time.sleep(0.02)
    return failure
