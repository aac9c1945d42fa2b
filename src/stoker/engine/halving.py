"""`micro_batch: auto`: a step that runs out of memory is done again, in pieces half as large."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

import torch
from torch import nn

from stoker.data.batches import Batch, length_of
from stoker.data.sources import BatchSource, Pass
from stoker.distributed.world import World
from stoker.errors import TrainingError
from stoker.state.snapshot import is_writable

Attempts = Iterable[AbstractContextManager[None]]

_REFUSALS = ("can't allocate memory", "not enough memory", "MPS backend out of memory")

log = logging.getLogger(__name__)


def is_out_of_memory(error: Exception) -> bool:
    """Only CUDA's has a class of its own."""
    is_refusal = isinstance(error, RuntimeError) and any(text in str(error) for text in _REFUSALS)
    return is_refusal or isinstance(error, torch.OutOfMemoryError)


@dataclass(eq=False)
class Halving:
    """The size is learned, and so is saved: a resumed run halves where the unbroken one did."""

    source: BatchSource
    modules: Sequence[nn.Module]
    """Their buffers must not count the samples of a failed attempt."""
    world: World
    whole: int | None
    """A process's samples in an update. None where the data comes in batches of its own."""
    tell: Callable[[int | None], None]
    size: int | None = None
    """None until memory has run out."""
    _steps: range = field(init=False)  # this one, and those to come
    _coming: Generator[list[Batch], None, None] = field(init=False)
    _current: list[Batch] = field(init=False)
    _ran_out: bool = field(default=False, init=False)

    def batches(self, start: int, stop: int) -> Generator[list[Batch], None, None]:
        """As the source's. A step's list is filled anew when the size changes."""
        self.tell(self.size or self.whole)
        self._coming = self.source.batches(start, stop, self.size)
        for step in range(start, stop):
            self._steps, self._current = range(step, stop), next(self._coming)
            yield self._current

    def attempts(self, usual: Callable[[], Attempts]) -> Iterator[AbstractContextManager[None]]:
        """The `usual` attempts at a step's passes, over again until they fit in every process."""
        buffers = [each for part in self.modules for each in part.buffers() if is_writable(each)]
        before = [each.clone() for each in buffers]
        while True:
            self._ran_out = False
            yield from map(self._watched, usual())
            if not any(self.world.greatest(self._ran_out)):
                return
            for buffer, value in zip(buffers, before, strict=True):
                buffer.detach().copy_(value)
            self._halve()

    @contextmanager
    def _watched(self, attempt: AbstractContextManager[None]) -> Iterator[None]:
        try:
            with attempt:
                yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            self._ran_out = True  # the error is let go, and with it the pass's tensors

    def _halve(self) -> None:
        size = self.size or self.whole or max(self.world.gather(sum(map(length_of, self._current))))
        if size == 1:
            raise TrainingError(
                "memory ran out on a single sample. Use a smaller model or smaller inputs, or "
                "precision=bf16."
            )
        self.size, step = -(-size // 2), self._steps.start
        log.warning("Memory ran out at step %d. Going on with micro_batch %d.", step + 1, self.size)
        self.tell(self.size)
        self._current.clear()
        self._coming.close()
        self._coming = self.source.batches(step, self._steps.stop, self.size)
        self._current += next(self._coming)

    def state_dict(self) -> int | None:
        return self.size

    def load_state_dict(self, size: int | None) -> None:
        self.size = size


class HalvingPass:
    """Evaluates in batches no larger than those that training has found to fit."""

    def __init__(self, halving: Halving, within: Callable[[int | None], Pass]) -> None:
        self._halving, self._within = halving, within
        self._size: int | None = None
        self._pass = within(None)

    def once(self) -> Iterator[tuple[int, Batch]]:
        if self._size != (size := self._halving.size):
            self._pass.close()
            self._size, self._pass = size, self._within(size)
        return self._pass.once()

    def close(self) -> None:
        self._pass.close()
