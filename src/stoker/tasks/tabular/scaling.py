"""Brings a numeric column to a range that a neural network learns from."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_KNEE = 3.0  # scaled values are about linear within ±_KNEE, and logarithmic beyond


@dataclass(frozen=True)
class Scaler:
    """Centres and scales one column, then compresses its tails without clipping them."""

    center: float
    scale: float

    @classmethod
    def fit(cls, values: NDArray[np.float64]) -> Self:
        """Measure a column from its finite training values."""
        if len(values) == 0:
            return cls(0.0, 1.0)
        low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
        return cls(float(median), float(high - low) or float(np.ptp(values)) or 1.0)

    def __call__(self, values: NDArray[np.float64]) -> NDArray[np.float32]:
        """Scale `values`. NaN stays NaN."""
        scaled = _KNEE * np.arcsinh((values - self.center) / (_KNEE * self.scale))
        return scaled.astype(np.float32)

    def to_json(self) -> dict[str, float]:
        return asdict(self)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(**saved)
