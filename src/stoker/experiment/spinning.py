"""Keeps torch's threads from spinning while other processes want the cores.

GNU OpenMP's threads spin for milliseconds between kernels, which is quickest on an idle machine.
On a busy one they take the core from the very thread that they are waiting for. How long they spin
is read from the environment once, when torch is imported. But the library all but stops spinning
while it has more threads than there are cores, so some more are kept asleep for as long as needed.
The kernels keep their own threads, and so their bits.
"""

import ctypes
import os
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import psutil

_LOOK_SECONDS = 0.2
_TOLERATED = 0.3  # of a core, that others may take beyond the spare ones
_CALM_LOOKS = 5  # in a row, before the threads spin again
_SOFT_PAUSE = 1  # omp_pause_soft, from omp.h


@contextmanager
def giving_way(threads: int, cores: Collection[int], *, is_crowded: bool = False) -> Iterator[None]:
    """Around work on so many `threads`. A user's own choice of how they wait is left as it is.

    Where it is known that the machine `is_crowded`, they give way from the start.
    """
    is_tuned = not os.environ.keys().isdisjoint(["OMP_WAIT_POLICY", "GOMP_SPINCOUNT"])
    if threads == 1 or is_tuned or not (openmp := _gnu_openmp()):
        yield
        return
    done = threading.Event()
    watch = partial(_watch, openmp, threads, cores, done, is_crowded)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _gnu_openmp() -> Any:
    """The one that torch has loaded, if it has."""
    try:
        library = ctypes.CDLL("libgomp.so.1", mode=os.RTLD_NOLOAD)
    except (OSError, AttributeError):  # Windows has no such mode
        return None
    return library if hasattr(library, "omp_pause_resource_all") else None


def _watch(
    openmp: Any, threads: int, cores: Collection[int], done: threading.Event, is_crowded: bool
) -> None:
    """The sleepers are this thread's own team, and end with it."""
    spare, calm = len(cores) - threads, _CALM_LOOKS
    then, before = time.monotonic(), _others_seconds(cores)
    while True:
        if is_crowded and calm >= _CALM_LOOKS:
            # Each runs a function that does nothing.
            openmp.GOMP_parallel(openmp.omp_get_level, None, max(spare, 0) + 2, 0)
        calm = 0 if is_crowded else calm + 1
        if calm == _CALM_LOOKS:
            openmp.omp_pause_resource_all(_SOFT_PAUSE)
        if done.wait(_LOOK_SECONDS):
            return
        now, after = time.monotonic(), _others_seconds(cores)
        is_crowded = (after - before) / (now - then) > spare + _TOLERATED
        then, before = now, after


def _others_seconds(cores: Collection[int]) -> float:
    """The processor time that other processes have had on these cores."""
    times = (each for core, each in enumerate(psutil.cpu_times(percpu=True)) if core in cores)
    return sum(each.user + each.nice + each.system for each in times) - time.process_time()
