"""Exact statistics of order, with ties, computed on the host."""

import math

import numpy as np
from numpy.typing import NDArray

from stoker.metrics.accumulators import Floats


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
