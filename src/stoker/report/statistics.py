"""Means, deviations and the paired t-test. Importing SciPy would take longer than all the rest."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Self

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Spread:
    mean: float
    """NaN if any value is not finite: a diverged run is not left out of its setting's score."""
    std: float | None
    """The sample standard deviation, which one value does not have."""

    @classmethod
    def of(cls, values: Sequence[float]) -> Self:
        if not all(map(math.isfinite, values)):
            return cls(math.nan, None)
        mean = average(values)
        distance = math.hypot(*(value - mean for value in values))
        return cls(mean, distance / math.sqrt(len(values) - 1) if len(values) > 1 else None)


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    p: float
    """Two-sided, and corrected as the interval is, so under 0.05 just when that excludes 0."""


def average(values: Sequence[float]) -> float:
    return sum(values) / len(values)


def variance(values: Sequence[float]) -> float:
    mean = average(values)
    return sum((value - mean) * (value - mean) for value in values) / (len(values) - 1)


def paired_interval(
    differences: Sequence[float],
    *,
    comparisons: int = 1,
    test_share: float = 0.0,
    confidence: float = CONFIDENCE,
) -> Interval:
    """The t-interval of the mean difference. The differences must vary.

    It is widened so that all of `comparisons` such intervals hold at once (Bonferroni). Folds
    share their training rows, so their differences agree more than independent ones would;
    `test_share`, the size of a test fold over the rest, makes up for it (Nadeau and Bengio).
    """
    count, spread = len(differences), Spread.of(differences)
    assert spread.std
    error = spread.std * math.sqrt(1 / count + test_share)
    margin = error * critical_t((1 - confidence) / comparisons, count - 1)
    p = min(1.0, comparisons * two_sided_p(spread.mean / error, count - 1))
    return Interval(spread.mean - margin, spread.mean + margin, p)


def crossed_p(differences: Sequence[Sequence[float]], test_share: float) -> float:
    """As `paired_interval` tests folds, but allowing that a seed is lucky in all of them at once.

    `differences` is (seeds, folds), at least two of each. What the seeds' means vary by, beyond
    the noise of single runs, is added to the variance, with Satterthwaite's degrees of freedom.
    """
    seeds, folds = len(differences), len(differences[0])
    by_seed = [average(row) for row in differences]
    by_fold = [average(column) for column in zip(*differences, strict=True)]
    mean = average(by_seed)
    residuals = (
        value - of_seed - of_fold + mean
        for row, of_seed in zip(differences, by_seed, strict=True)
        for value, of_fold in zip(row, by_fold, strict=True)
    )
    noise = sum(each * each for each in residuals) / ((seeds - 1) * (folds - 1))
    of_folds = variance(by_fold) * (1 / folds + test_share)
    of_seeds = max(0.0, variance(by_seed) - noise / folds) / seeds
    if not 0 < (total := of_folds + of_seeds) < math.inf:
        return 1.0
    freedom = 1 / ((of_folds / total) ** 2 / (folds - 1) + (of_seeds / total) ** 2 / (seeds - 1))
    return two_sided_p(mean / math.sqrt(total), max(1, min(round(freedom), folds - 1)))


def two_sided_p(t: float, freedom: int) -> float:
    return _beyond(math.atan(abs(t) / math.sqrt(freedom)), freedom)


@cache
def critical_t(p: float, freedom: int) -> float:
    """The t whose `two_sided_p` is p, by bisection."""
    low, high = 0.0, math.pi / 2
    while low < (middle := (low + high) / 2) < high:
        low, high = (middle, high) if _beyond(middle, freedom) > p else (low, middle)
    return math.sqrt(freedom) * math.tan(middle)


def _beyond(angle: float, freedom: int) -> float:
    """P(|T| > √freedom · tan(angle)), which is a finite series for whole degrees of freedom."""
    cosine, is_odd = math.cos(angle), freedom % 2
    total, term = 0.0, cosine if is_odd else 1.0
    for power in range(is_odd, freedom - 1, 2):
        total += term
        term *= cosine**2 * (power + 1) / (power + 2)
    within = total * math.sin(angle)
    return max(0.0, 1 - (2 / math.pi * (angle + within) if is_odd else within))
