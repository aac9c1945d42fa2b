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
    positives, negatives = int(positive.sum()), int((~positive).sum())
    wins = midranks(scores)[positive].sum() - positives * (positives + 1) / 2
    return float(wins / (positives * negatives))


def average_precision(scores: Floats, positive: NDArray[np.bool]) -> float:
    """The mean over the positives of the precision with their own score as the threshold."""
    _, level, ties = np.unique(-scores, return_inverse=True, return_counts=True)
    found = np.bincount(level, weights=positive)
    return float((found * found.cumsum() / ties.cumsum()).sum() / found.sum())
