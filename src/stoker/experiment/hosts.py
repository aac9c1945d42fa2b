"""Where a command's runs can train side by side: on its cores, on its GPUs, or on a cluster."""

from collections.abc import Sequence
from contextlib import suppress

import torch

from stoker.config.schema import ExperimentConfig
from stoker.distributed.children import inherited_variables
from stoker.distributed.copies import can_be_copied
from stoker.distributed.workers import Host, ThisMachine, Worker
from stoker.distributed.world import World
from stoker.errors import ConfigError
from stoker.experiment.resolve import all_threads
from stoker.identity.own_code import has_own_code

_MOST_COPIES = 3  # a round of a search seldom has more than four stacks


def choose_host(
    configs: Sequence[ExperimentConfig], most: int | None, cluster: str | None
) -> Host | None:
    """None where `jobs` is auto, and there is room for one run alone."""
    devices, threads = {config.device for config in configs}, all_threads(World())
    has_several = any(config.devices not in ("auto", 1) for config in configs)
    may_use_gpus = devices <= {"auto", "cuda"} and not has_several
    if cluster:
        if has_several:
            raise ConfigError("cluster gives each run one process, so `devices` must be 1")
        from stoker.distributed.cluster import RayCluster

        return RayCluster(cluster, torch.get_num_threads(), may_use_gpus=may_use_gpus)
    gpus = _like_gpus() if may_use_gpus else []
    on_cores = not has_several and devices <= ({"cpu"} if _has_accelerator() else {"cpu", "auto"})
    cores = threads if on_cores else 1
    return (
        ThisMachine(cores, gpus, inherited_variables()) if most or cores > 1 or gpus[1:] else None
    )


def copy_workers(host: Host, configs: Sequence[ExperimentConfig], most: int | None) -> list[Worker]:
    """They are ready at once, and numbered from 1. A device or own code may not survive a fork."""
    is_plain = not (_has_accelerator() or any(map(has_own_code, configs)))
    workers: list[Worker] = []
    if isinstance(host, ThisMachine) and is_plain and can_be_copied():
        room = int(min(most or host.room(1), host.holds(), _MOST_COPIES + 1))
        with suppress(OSError):  # the pool starts others, or says why it cannot
            for number in range(1, room):
                workers.append(host.copy(number))
    return workers


def _has_accelerator() -> bool:
    return torch.cuda.is_available() or torch.backends.mps.is_available()


def _like_gpus() -> list[int]:
    """Like the first: another model would give other bits, by the chance of which came free."""
    count = torch.cuda.device_count()
    names = [torch.cuda.get_device_name(index) for index in range(count) if count > 1]
    return [index for index, name in enumerate(names) if name == names[0]]
