"""A checked X as the model is fed it: scaled, and dense a few rows at a time."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.sparse import issparse
from torch import Tensor

from stoker.data.resident import Tensors


@dataclass(frozen=True)
class Scaling:
    """Along the second axis: a table's columns, or an image's channels."""

    mean: Any = 0.0
    scale: Any = 1.0

    @classmethod
    def of(cls, values: Any) -> Self:
        if issparse(values):  # centring would fill it, and a deviation would blow up rare words
            largest = abs(values).max(axis=0).toarray().ravel()
            return cls(0.0, np.where(largest > 0, largest, 1))
        axes = (0, *range(2, values.ndim))
        mean = values.mean(axes, np.float64, keepdims=True)
        rounding = 4 * np.finfo(np.result_type(values, np.float32)).eps * np.abs(mean)
        varies = np.ptp(values, axes, keepdims=True) > rounding
        return cls(mean, np.where(varies, values.std(axes, np.float64, keepdims=True), 1))

    def __call__(self, values: Any) -> Any:
        scaled = np.subtract(values, self.mean, dtype=np.float64)
        scaled /= self.scale
        return scaled

    def undone(self, values: Any) -> Any:
        return values.astype(np.float64) * self.scale + self.mean


def batches_of(inputs: Any, scaling: Scaling | None, *target: Any) -> Any:
    """The data for `Trainer`."""
    if not issparse(inputs):
        return inputs if scaling is None else scaling(inputs), *target

    def dense(fields: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        rows = inputs[fields[0].numpy(force=True)].toarray()
        return torch.from_numpy(rows if scaling is None else scaling(rows)), *fields[1:]

    places = torch.arange(inputs.shape[0])
    return Tensors((places, *map(torch.tensor, target)), dense, growth=inputs.shape[1])
