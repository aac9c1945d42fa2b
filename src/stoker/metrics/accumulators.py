"""Two ways to hold what a metric has seen on the device until the score is asked for."""

from itertools import groupby
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.errors import DataError

Floats = NDArray[np.float64]


class Tally:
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


class Rows:
    """Tensors that are kept as they come and joined along their first axis on the host."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []

    def __bool__(self) -> bool:
        return bool(self._parts)

    def add(self, rows: Tensor) -> None:
        # The caller may reuse its buffer, and a view would pin and pickle all that it looks into.
        self._parts.append(rows.detach().clone())

    def merge(self, other: Self) -> None:
        self._parts.extend(other._parts)

    def join(self) -> Tensor:
        if len({part.shape[1:] for part in self._parts}) > 1:
            raise DataError(
                "A metric cannot join batches that differ in shape beyond their first axis. "
                "Pad them to one shape, or give sequences a last axis: (batch, length, 1)."
            )
        # One transfer for each stretch of parts on a device, not one for each batch.
        stretches = groupby(self._parts, key=lambda part: part.device)
        return torch.cat([torch.cat(list(parts)).cpu() for _, parts in stretches])

    def fetch(self) -> Floats:
        return self.join().double().numpy()
