"""The processes of a run: this one alone, those that `devices` asks for, or a launcher's."""

import atexit
import pickle
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import cloudpickle
import psutil
import torch
import torch.distributed as dist

from stoker.config.schema import ExperimentConfig
from stoker.data.own_state import reading_undone
from stoker.distributed.children import end_child, how_it_ended, start_child
from stoker.distributed.launchers import Launch, launch_of_process
from stoker.distributed.world import LostProcess, World
from stoker.errors import ConfigError, StokerError, Terminated, TrainingError
from stoker.experiment.build import prepare_data
from stoker.experiment.hardware import choose_device, environment, usable_cores
from stoker.identity.identify import identify, with_built_data
from stoker.identity.job import Job
from stoker.identity.own_code import given_data
from stoker.identity.user_code import UserCode
from stoker.state.randomness import borrowed_generators

_FOLLOWER = "stoker.distributed.follower"
_FAILURE = "stoker/failure"
_LEAVING, _PARTING = "stoker/leaving", "stoker/parting"
_GRACE_SECONDS = 2.0  # between a connection breaking and its process being seen to have ended
_LEAVING_SECONDS = 30.0
_HOST_GROUP = "stoker"
# The first process may save or predict for any time. One that dies is noticed without a limit,
# since its connections close.
_NO_LIMIT = timedelta(days=365)

Followers = list[subprocess.Popen[bytes]]


@contextmanager
def processes(job: Job) -> Iterator[World]:
    wanted = job.config.devices
    if launch := _launch(job.config):
        if wanted not in ("auto", launch.size):
            raise ConfigError(f"devices is {wanted}, but {launch.size} processes were launched")
        world = _join_launched(job, launch)
        with reporting_failure(dist.distributed_c10d._get_default_store(), world.rank):
            yield world
    elif wanted in ("auto", 1):
        yield World()
    else:
        with _started(job, int(wanted)) as world:
            yield world


def is_launched(config: ExperimentConfig) -> bool:
    return _launch(config) is not None


def leads() -> bool:
    """Whether this is the process that speaks for a launch."""
    launch = _launch()
    return launch is None or launch.rank == 0 or launch.is_presumed


def meeting_store(meeting: Path) -> Any:
    return dist.FileStore(str(meeting / "store"))  # type: ignore[attr-defined]


def join(job: Job, store: Any, rank: int, size: int, cause: Callable[[], Any]) -> World:
    """Processes on one machine meet through a file, and then talk over the loopback alone."""
    loopback = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(address.address == "127.0.0.1" for address in addresses)
    )
    launch = Launch(rank, size, rank, size)
    with environment(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback):
        _connect(job, launch, store=store)
        return _meet(launch, cause)


def leave(
    store: Any, patience: float = _LEAVING_SECONDS, if_apart: Callable[[], None] = lambda: None
) -> None:
    """Closes the group in all the processes at once, or else abandons it.

    Closing NCCL waits for every process, and so hangs if one has gone (pytorch/pytorch#141510).
    """
    if not dist.is_initialized():
        return
    is_together = _all_come(store, patience)
    if not is_together:
        if_apart()
    if is_together or "nccl" not in dist.get_backend_config():
        dist.destroy_process_group()
    else:
        dist.distributed_c10d._abort_process_group()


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


def _launch(config: ExperimentConfig | None = None) -> Launch | None:
    """A group that is open already counts as a launch. `devices: 1` keeps srun's tasks apart."""
    told = launch_of_process()
    if dist.is_available() and dist.is_initialized():
        own = Launch(dist.get_rank(), dist.get_world_size())
        is_told = told is not None and (told.rank, told.size) == (own.rank, own.size)
        return replace(told, is_presumed=False) if told and is_told else own
    return None if told and told.is_presumed and config and config.devices == 1 else told


def _join_launched(job: Job, launch: Launch) -> World:
    is_new = not dist.is_initialized()
    if is_new:
        _connect(job, launch, init_method=launch.address)
    store = dist.distributed_c10d._get_default_store()
    if is_new:  # the launcher's meeting place cannot be joined a second time
        atexit.register(leave, store)
    world = _meet(launch, partial(_reported, store))
    if launch.is_presumed:
        _check_same_run(job, world)
    return world


def _connect(job: Job, launch: Launch, **how: Any) -> None:
    rank, size, hook = launch.rank, launch.size, sys.excepthook
    place = World(rank, size, launch.local_rank or 0, launch.local_size or 1)
    device = choose_device(job.config.device, place)
    if device.type == "cuda" and launch.local_rank is not None:
        how["device_id"] = device
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(backend, rank=rank, world_size=size, **how)
    sys.excepthook = hook  # torch.distributed has replaced it


def _meet(launch: Launch, cause: Callable[[], Any]) -> World:
    """The processes tell each other their machines and cores, which a launcher may not."""
    world = World(launch.rank, launch.size, host_group=_host_group(), cause=cause)
    places = world.gather((socket.gethostname(), usable_cores()))
    here = [rank for rank, (host, _) in enumerate(places) if host == places[world.rank][0]]
    shares = (
        len(cores) // sum(other == host and bool(theirs & cores) for other, theirs in places)
        for host, cores in places
    )
    return replace(
        world,
        local_rank=here.index(world.rank) if launch.local_rank is None else launch.local_rank,
        local_size=launch.local_size or len(here),
        cores=max(min(shares), 1),
    )


def _host_group() -> Any:
    """One for all the runs of a launch. The default group keeps its time limit, which is all
    that ends a wait for a process that never starts, or a GPU's wait for one that has died."""
    groups = dist.distributed_c10d._world.pg_map
    earlier = next((group for group in groups if group.group_desc == _HOST_GROUP), None)
    return earlier or dist.new_group(backend="gloo", timeout=_NO_LIMIT, group_desc=_HOST_GROUP)


def _check_same_run(job: Job, world: World) -> None:
    """Tasks that were meant to train a run each must not add up their gradients."""
    config = job.config.model_copy(update={"weights": None})
    identity = identify(replace(job, config=config))
    if config.builds_data and (given := given_data(config)):
        with UserCode(job.sources).active(), borrowed_generators(), reading_undone(*given):
            identity = with_built_data(identity, prepare_data(config))
    own = {"the run's name": job.place and job.place.base.name, **identity.parts}
    first, *others = world.gather(own)
    if keys := [key for each in others for key in first | each if first.get(key) != each.get(key)]:
        raise ConfigError(
            f"srun's {world.size} tasks are to train one model together, but they differ in "
            f"{keys[0]}. For a run in each task, set devices=1."
        )


def _all_come(store: Any, patience: float) -> bool:
    """By the store and not by a barrier, since the others may be in any exchange, or in none."""
    deadline = time.monotonic() + patience
    try:
        store.add(_LEAVING, 1)
        while not (are_all := store.add(_LEAVING, 0) == dist.get_world_size()):
            if time.monotonic() >= deadline or store.check([_FAILURE]) or store.check([_PARTING]):
                break
            time.sleep(0.01)
        # The first to decide does so for all.
        return bool(store.compare_set(_PARTING, "", "together" if are_all else "-") == b"together")
    except RuntimeError:  # the store has gone with the process that held it
        return False


@contextmanager
def _started(job: Job, size: int) -> Iterator[World]:
    """This process is the first. The others get the job as it stands, live objects and all."""
    choose_device(job.config.device, World(0, size, 0, size))
    # Windows cannot delete the file of a store that is still open.
    with tempfile.TemporaryDirectory(prefix="stoker-", ignore_cleanup_errors=True) as folder:
        meeting = Path(folder)
        _write_job(job, meeting / "job")
        store, followers = meeting_store(meeting), Followers()
        cause, patience = partial(_cause, store, followers), 0.0
        try:
            followers.extend(start_child(_FOLLOWER, meeting, n, size) for n in range(1, size))
            # Joining would wait for half an hour on a process that died while starting.
            while store.add("ready", 0) < len(followers):
                if any(follower.poll() is not None for follower in followers):
                    raise cause() or TrainingError("a process ended before training began")
                time.sleep(0.02)
            yield join(job, store, 0, size, cause)
            patience = _LEAVING_SECONDS
        except (KeyboardInterrupt, Terminated):
            patience = _GRACE_SECONDS  # outside the loop, the others have not heard of it
            raise
        finally:
            try:
                leave(store, patience, if_apart=partial(_end, followers, 0))
            finally:
                _end(followers, patience)


def _end(followers: Followers, patience: float) -> None:
    deadline = time.monotonic() + patience
    for follower in followers:
        with suppress(subprocess.TimeoutExpired):
            follower.wait(max(deadline - time.monotonic(), 0))
        end_child(follower)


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
                return TrainingError(f"process {rank} {how_it_ended(status)}")
        time.sleep(0.02)
    return failure
