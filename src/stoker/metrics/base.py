"""The contract of a metric, and the ways to hold what one has seen until it is scored."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.errors import DataError

Direction = Literal["min", "max"]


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


Floats = NDArray[np.float64]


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


def midranks(values: Floats) -> Floats:
    """Ranks from 1, where equal values share the mean of theirs."""
    _, level, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = ties.cumsum() - (ties - 1) / 2
    return ranks[level]


def rank_correlation(first: Floats, second: Floats) -> float:
    """Spearman's coefficient."""
    middle = (len(first) + 1) / 2
    x, y = midranks(first) - middle, midranks(second) - middle
    spread = math.sqrt((x * x).sum() * (y * y).sum())
    return float((x * y).sum() / spread) if spread else math.nan


def area_under_roc(scores: Floats, positive: NDArray[np.bool]) -> float:
    """The chance that a positive outscores a negative, where a tie counts as half."""
    # Sorting values is several times as fast as ranking them.
    positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
    below, not_above = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return float((below.sum() + not_above.sum()) / (2 * len(positives) * len(negatives)))


def average_precision(scores: Floats, positive: NDArray[np.bool]) -> float:
    """The mean over the positives of the precision with their own score as the threshold."""
    thresholds, found = np.unique(-scores[positive], return_counts=True)
    predicted = np.sort(-scores).searchsorted(thresholds, "right")
    return float((found * found.cumsum() / predicted).sum() / found.sum())
