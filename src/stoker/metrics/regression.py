"""Scores of real-valued predictions.

Each batch leaves a small summary on the device, and the summaries are combined on the host in
float64. So rounding does not build up over a long evaluation, even where the device has no float64.
"""

import math
import sys
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from torch import Tensor

from stoker.errors import DataError
from stoker.metrics.base import Metric, RowBuffer
from stoker.metrics.formulas import Floats, rank_correlation


class RegressionMetric(Metric):
    """Scores each target by itself, skipping its gaps (NaN), and averages those that had values.

    Named `targets` lie along the last axis. Without names the columns of a matrix are the targets,
    and a tensor with more axes is one target.
    """

    def __init__(self, targets: Sequence[str] | None = None) -> None:
        self.targets = tuple(targets or ())
        self._summaries = RowBuffer()

    @abstractmethod
    def _summarise(self, output: Tensor, target: Tensor) -> Tensor:
        """(rows, targets) twice -> (any number, statistics, targets)."""

    @abstractmethod
    def _score(self, summaries: Floats) -> tuple[Floats, Floats]:
        """Each target's score, and how many values it had."""

    def update(self, output: Tensor, target: Tensor) -> None:
        if target.numel():
            self._summaries.add(self._summarise(*self._as_columns(output, target)))

    def merge(self, other: Self) -> None:
        self._summaries.merge(other._summaries)

    def compute(self) -> float | Mapping[str, float]:
        scores, mean = np.full(len(self.targets), math.nan), math.nan
        if self._summaries:
            with np.errstate(all="ignore"):
                scores, counts = self._score(self._summaries.fetch())
                mean = float(scores[counts > 0].mean()) if counts.any() else math.nan
        if len(self.targets) < 2:
            return mean
        return {"": mean, **dict(zip(self.targets, scores.tolist(), strict=True))}

    def _as_columns(self, output: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        shapes = tuple(output.shape), tuple(target.shape)
        if shapes[0] not in (shapes[1], (*shapes[1], 1)) and shapes[1] != (*shapes[0], 1):
            raise DataError(
                f"A regression metric got an output of shape {shapes[0]} "
                f"and a target of shape {shapes[1]}. They must be equal."
            )
        shape = max(shapes, key=len)
        width = len(self.targets) or (shape[1] if len(shape) == 2 else 1)
        if width > 1 and (len(shape) < 2 or shape[-1] != width):
            raise DataError(f"{width} targets are named, but the output has shape {shapes[0]}.")
        dtype = widest_float(output.device)
        return output.detach().reshape(-1, width).to(dtype), target.reshape(-1, width).to(dtype)


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


class MeanError(RegressionMetric):
    """The mean of an error that each value has by itself."""

    direction = "min"

    @abstractmethod
    def _error(self, output: Tensor, target: Tensor) -> Tensor: ...

    def _summarise(self, output: Tensor, target: Tensor) -> Tensor:
        known = ~target.isnan()
        error = self._error(output, target).where(known, 0)
        return torch.stack([error.sum(0), known.sum(0, dtype=error.dtype)])[None]

    def _score(self, summaries: Floats) -> tuple[Floats, Floats]:
        total, count = summaries.sum(0)
        return total / count, count


class MeanSquaredError(MeanError):
    def _error(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).square()


class RootMeanSquaredError(MeanSquaredError):
    def _score(self, summaries: Floats) -> tuple[Floats, Floats]:
        mean, count = super()._score(summaries)
        return np.sqrt(mean), count


class MeanAbsoluteError(MeanError):
    def _error(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).abs()


class MeanAbsolutePercentageError(MeanError):
    """A share, not a percentage. A target of zero makes it huge, as in scikit-learn."""

    def _error(self, output: Tensor, target: Tensor) -> Tensor:
        return (output - target).abs() / target.abs().clamp(min=sys.float_info.epsilon)


class R2(RegressionMetric):
    """The coefficient of determination. NaN for a constant target."""

    direction = "max"

    def _summarise(self, output: Tensor, target: Tensor) -> Tensor:
        known = ~target.isnan()
        centre = target.nanmean(0)
        y, error = (target - centre).where(known, 0), (output - target).where(known, 0)
        sums = torch.stack([known.to(y.dtype), y, y * y, error * error]).sum(1)
        return torch.cat([centre[None], sums])[None]

    def _score(self, summaries: Floats) -> tuple[Floats, Floats]:
        centre, count, y, yy, squared_error = summaries.swapaxes(0, 1)
        spread = _comoment(count, yy, (centre, y), (centre, y))
        return np.where(spread > 0, 1 - squared_error.sum(0) / spread, math.nan), count.sum(0)


class Pearson(RegressionMetric):
    """Linear correlation. NaN where either side is constant."""

    direction = "max"

    def _summarise(self, output: Tensor, target: Tensor) -> Tensor:
        known = ~target.isnan()
        pair = torch.stack([output.where(known, math.nan), target])  # (2, rows, targets)
        centres = pair.nanmean(1)
        x, y = (pair - centres[:, None]).where(known, 0)
        sums = torch.stack([known.to(x.dtype), x, y, x * x, y * y, x * y]).sum(1)
        return torch.cat([centres, sums])[None]

    def _score(self, summaries: Floats) -> tuple[Floats, Floats]:
        x_centre, y_centre, count, x_sum, y_sum, xx, yy, xy = summaries.swapaxes(0, 1)
        x, y = (x_centre, x_sum), (y_centre, y_sum)
        spread = np.sqrt(_comoment(count, xx, x, x)) * np.sqrt(_comoment(count, yy, y, y))
        score = np.where(spread > 0, _comoment(count, xy, x, y) / spread, math.nan)
        return score.clip(-1, 1), count.sum(0)


class Spearman(RegressionMetric):
    """Rank correlation. Ranks depend on the whole set, so every value is kept."""

    direction = "max"

    def _summarise(self, output: Tensor, target: Tensor) -> Tensor:
        return torch.stack([output, target], dim=1)

    def _score(self, summaries: Floats) -> tuple[Floats, Floats]:
        scores, counts = [], []
        for column in summaries.T:  # (2, rows)
            output, target = column[:, ~np.isnan(column[1])]
            scores.append(math.nan if np.isnan(output).any() else rank_correlation(output, target))
            counts.append(len(target))
        return np.array(scores), np.array(counts, dtype=np.float64)


def _comoment(
    count: Floats, products: Floats, x: tuple[Floats, Floats], y: tuple[Floats, Floats]
) -> Floats:
    """The sum of (x - mean x)(y - mean y) over the whole set, from (batches, targets) summaries.

    `x` and `y` each give the batches' centres and the sums of deviations from them, and `products`
    sums the deviations' products. A large offset stays in the centres, where it is never squared.
    """
    size = count.clip(min=1)

    def offsets(centre: Floats, deviation: Floats) -> Floats:
        mean = centre + deviation / size
        # Measured from one of the means, those of a constant are exactly zero.
        origin = np.take_along_axis(mean, count.argmax(0)[None], axis=0)
        shifted = np.where(count > 0, mean - origin, 0)
        offset: Floats = shifted - (count * shifted).sum(0) / count.sum(0)
        return offset

    within = products - x[1] * y[1] / size
    between = count * offsets(*x) * offsets(*y)
    total: Floats = (within + between).sum(0)
    return total
