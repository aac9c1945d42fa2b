"""Writing a large checkpoint from a copy, while training goes on."""

from collections.abc import Callable, Mapping
from pathlib import Path
from threading import Event, Thread

import torch
from torch import Tensor

from stoker.io.memory import free_memory

_FEWEST_BYTES = 64 << 20  # less is written in about a tenth of a second
_MEMORY_SHARE = 0.5  # of what is free, as training may yet need more


def copies_to_write(tensors: Mapping[str, Tensor]) -> dict[str, Tensor] | None:
    """In the host's memory. None where they are too small to gain by it, or too large to fit."""
    size = sum(tensor.nbytes for tensor in tensors.values())
    if size < _FEWEST_BYTES or size > _MEMORY_SHARE * free_memory():
        return None
    try:
        return {
            name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            for name, tensor in tensors.items()
        }
    except RuntimeError:  # under a limit such as `ulimit -v`
        return None


class Write:
    """A checkpoint on its way to the disk."""

    def __init__(self, step: int, commit: Callable[[], Path]) -> None:
        self.step = step
        self._ended = Event()
        self._outcome: Path | BaseException
        Thread(target=self._run, args=(commit,), name="stoker-checkpoint").start()

    @property
    def has_ended(self) -> bool:
        return self._ended.is_set()

    def wait(self) -> None:
        """Through Ctrl-C too, or the next owner of the folder would meet a second writer."""
        try:
            self._ended.wait()
        finally:
            if not self.has_ended:
                self.wait()

    def result(self) -> Path:
        """Once it has ended."""
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _run(self, commit: Callable[[], Path]) -> None:
        try:
            self._outcome = commit()
        except BaseException as error:
            self._outcome = error
        finally:
            self._ended.set()
