"""Brings a numeric column to a range that a neural network learns from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

LARGEST = 1e150
"""Of a shifted value, so that its square is finite too."""
_MOST_VALUES = 200_000  # a sample of this size measures a longer column well enough


@dataclass(frozen=True)
class Scaler:
    """Maps x to `(asinh((x - center) / width) - mean) / deviation`.

    The asinh is linear over the bulk of a column and logarithmic in its tails. Outliers are tamed
    but never clipped, so order and trends survive beyond the range seen in training.
    """

    center: float
    width: float
    mean: float
    deviation: float

    @classmethod
    def fit(cls, values: NDArray[np.float64]) -> Self:
        """Measure a column from its training values, which must be finite."""
        low, high = float(values.min()), float(values.max())
        if low == high:
            return cls(low, 1.0, 0.0, 1.0)
        if len(values) > _MOST_VALUES:
            # Random rather than strided, as rows may be periodic. The extremes keep it varied.
            rows = np.random.default_rng(0).integers(len(values), size=_MOST_VALUES)
            values = np.append(values[rows], [low, high])

        lower, center, upper = np.quantile(values, [0.25, 0.5, 0.75])
        # Where one value fills most of the column, the other values set the width.
        width = upper - lower or np.median(np.abs(values[values != center] - center))
        squashed = np.arcsinh((values - center) / width)
        # Standardising would blow up a rare flag, so two values are put 1 apart instead.
        is_flag = np.all((values == low) | (values == high))
        deviation = np.ptp(squashed) if is_flag else squashed.std()
        return cls(float(center), float(width), float(squashed.mean()), float(deviation))

    def __call__(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        """Scale `values`. NaN stays NaN."""
        with np.errstate(over="ignore"):  # as on -1.8e308, which some programs write for a gap
            shifted = (values - self.center) / self.width
        squashed: NDArray[np.float64] = np.arcsinh(np.clip(shifted, -LARGEST, LARGEST))
        return ((squashed - self.mean) / self.deviation).astype(np.float32)

    def to_json(self) -> dict[str, float]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**saved)
