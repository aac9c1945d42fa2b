"""The life of the processes that read a data set."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.data.batches import Batch, map_leaves

_SMALL_BYTES = 1 << 16  # setting up shared memory takes longer than sending this through a pipe
_NUMPY_DTYPES = (torch.float32, torch.float64, torch.int64, torch.int32, torch.uint8, torch.bool)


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


def for_the_pipe(pieces: list[Batch]) -> Batch:
    return map_leaves(lambda leaf: _Inline(leaf) if _is_small(leaf) else leaf, pieces)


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
