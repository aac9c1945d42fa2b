"""Numbers as people read them: no more digits than mean something, and alike down a column."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from stoker.report.statistics import Spread


@dataclass(frozen=True)
class Digits:
    decimals: int

    @classmethod
    def for_spreads(cls, spreads: Iterable[Spread | None]) -> Self:
        """Four digits of the typical mean, or up to six if the typical deviation needs them."""
        known = [spread for spread in spreads if spread]
        mean = _magnitude(spread.mean for spread in known)
        deviation = _magnitude(spread.std or 0 for spread in known)
        if mean is None:
            return cls(3)
        needed = 0 if deviation is None else 1 - deviation
        return cls(max(0, 3 - mean, min(needed, 5 - mean)))

    def __call__(self, value: float, sign: str = "") -> str:
        if not math.isfinite(value):
            return "NaN"
        is_extreme = abs(value) >= 1e9 or self.decimals > 8
        return f"{value:{sign}.3e}" if is_extreme else f"{value:{sign},.{self.decimals}f}"

    def spread(self, spread: Spread | None) -> str:
        if spread is None:
            return ""
        return self(spread.mean) + ("" if spread.std is None else f" ± {self(spread.std)}")


def brief(value: float) -> str:
    if not math.isfinite(value):
        return "NaN"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:#.4g}"


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.1f} {unit}"
    return f"{seconds:.1f} s"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _magnitude(values: Iterable[float]) -> int | None:
    """The power of ten of the median size."""
    sizes = sorted(abs(value) for value in values if value and math.isfinite(value))
    return math.floor(math.log10(sizes[(len(sizes) - 1) // 2])) if sizes else None
