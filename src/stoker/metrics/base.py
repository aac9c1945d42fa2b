"""The contract of a metric."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Literal, Self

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
