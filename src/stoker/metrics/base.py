"""The contract of a metric, and the ways to hold what one has seen until it is scored."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor

from stoker.errors import DataError
from stoker.metrics.formulas import Direction as Direction
from stoker.metrics.formulas import Floats


class Metric(ABC):
    """Accumulates over the batches of one evaluation.

    Each evaluation works on a fresh copy of the metric as it was built, so there is no reset.
    """

    direction: Direction | None = None
    """Which way is better. Without it, `monitor` has to give the mode."""

    @abstractmethod
    def update(self, output: Any, target: Any) -> None:
        """Take in one batch, leaving its tensors on their device."""

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Take in all that another process has seen, which may be nothing."""

    @abstractmethod
    def compute(self) -> float | Mapping[str, float]:
        """The score. A mapping's keys follow the name, as in `rmse/price`; "" is the name alone."""


class Counts:
    """A running sum of integer counts, which is exact on every device."""

    def __init__(self) -> None:
        self._sum: Tensor | None = None

    def __bool__(self) -> bool:
        return self._sum is not None

    def add(self, counts: Tensor) -> None:
        self._sum = counts if self._sum is None else self._sum + counts.to(self._sum.device)

    def merge(self, other: Self) -> None:
        if other._sum is not None:
            self.add(other._sum)

    def fetch(self) -> Floats:
        assert self._sum is not None
        return self._sum.cpu().double().numpy()


class RowBuffer:
    """Tensors joined along their first axis, in one buffer that doubles as it fills.

    A list would do, but each small tensor in it keeps the allocator from reusing the memory of
    that batch's activations: hundreds of megabytes over a long evaluation.
    """

    def __init__(self) -> None:
        self._buffer: Tensor | None = None
        self._length = 0

    def __bool__(self) -> bool:
        return self._buffer is not None

    def add(self, rows: Tensor) -> None:
        buffer = rows.new_empty(rows.shape) if self._buffer is None else self._buffer
        if buffer.shape[1:] != rows.shape[1:]:
            raise DataError(
                "A metric cannot join batches that differ in shape beyond their first axis. "
                "Pad them to one shape, or give sequences a last axis: (batch, length, 1)."
            )
        start, stop = self._length, self._length + len(rows)
        if stop > len(buffer) or buffer.dtype != rows.dtype:
            dtype = torch.promote_types(buffer.dtype, rows.dtype)
            held, buffer = buffer, buffer.new_empty((2 * stop, *rows.shape[1:]), dtype=dtype)
            buffer[:start] = held[:start]
        buffer[start:stop] = rows.detach()
        self._buffer, self._length = buffer, stop

    def merge(self, other: Self) -> None:
        if other._buffer is not None:
            self.add(other._buffer[: other._length])

    def held(self) -> Tensor:
        assert self._buffer is not None
        return self._buffer[: self._length]

    def join(self) -> Tensor:
        """A copy on the host."""
        return self.held().to("cpu", copy=True)

    def fetch(self) -> Floats:
        return self.join().double().numpy()
