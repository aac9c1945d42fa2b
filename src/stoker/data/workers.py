"""The life of the processes that read a data set."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.context import SpawnContext, SpawnProcess
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from stoker.data.batches import Batch, map_leaves

_SMALL_BYTES = 1 << 16  # setting up shared memory takes longer than sending this through a pipe
_NUMPY_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)
_FEWEST_SAMPLES = 200  # that repay the seconds which a new interpreter takes to import torch


def can_start_unasked(dataset: Any) -> bool:
    """A worker that is not forked, as on macOS, on Windows and from Python 3.14, would run the
    user's script again, and get only what can be pickled. So it must need none of their code."""
    return _forks() or (_is_self_contained(dataset) and len(dataset) >= _FEWEST_SAMPLES)


def worker_context(dataset: Any) -> SpawnContext | None:
    """None for Python's own way of starting processes."""
    return _ScriptlessContext() if _is_self_contained(dataset) and not _forks() else None


def _forks() -> bool:
    chosen = multiprocessing.get_start_method(allow_none=True)  # leaves the choice open
    return (chosen or multiprocessing.get_all_start_methods()[0]) == "fork"


def _is_self_contained(dataset: Any) -> bool:
    return getattr(type(dataset), "is_self_contained", False) is True


class _ScriptlessProcess(SpawnProcess):
    """Does not import the main script, which therefore needs no guard."""

    def start(self) -> None:
        script, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            super().start()
        finally:
            sys.modules["__main__"] = script


class _ScriptlessContext(SpawnContext):
    Process = _ScriptlessProcess


@dataclass(frozen=True)
class WorkerStart:
    """A terminal or a scheduler signals the workers too, but the step in hand still needs them."""

    then: Callable[[int], None] | None

    def __call__(self, worker: int) -> None:
        for name in ("SIGINT", "SIGTERM", "SIGUSR1"):
            if hasattr(signal, name):
                signal.signal(getattr(signal, name), signal.SIG_IGN)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        if self.then:
            self.then(worker)


def _end_with_parent() -> None:
    """A forked worker holds its parent's lock and connections, so it must not outlive a kill."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def stop_workers(iterator: Any) -> None:
    if workers := getattr(iterator, "_workers", None):
        iterator._shutdown_workers()
        for worker in workers:
            worker.kill()  # one that is stuck would ignore anything milder
            worker.join()


def for_the_pipe(batches: list[Batch]) -> Batch:
    return map_leaves(lambda leaf: _Inline(leaf) if _is_small(leaf) else leaf, batches)


def _is_small(leaf: Any) -> bool:
    is_plain = type(leaf) is Tensor and leaf.layout is torch.strided and not leaf.is_nested
    is_array = is_plain and leaf.is_cpu and leaf.dtype in _NUMPY_DTYPES and not leaf.requires_grad
    return is_array and leaf.is_contiguous() and leaf.nbytes <= _SMALL_BYTES


class _Inline:
    """Is sent as an array, and arrives as the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self._array = tensor.numpy()

    def __reduce__(self) -> tuple[Any, ...]:
        return torch.from_numpy, (self._array,)
