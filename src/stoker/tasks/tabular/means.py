"""What the target says of each value of a category that has too many for an input each.

The means are shrunk as in Micci-Barreca (2001), "A Preprocessing Scheme for High-Cardinality
Categorical Attributes". A training row never sees its own target: it gets the means of other rows.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.io.keys import by_loose_key, loose_key
from stoker.io.tables.cells import Floats, Levels

_FOLDS = 5
_MOST_CLASSES = 8
_MOST_VALUES = 200_000


@dataclass(frozen=True)
class Means:
    values: dict[str, list[float]]
    """By level, with "" for a gap: how common it is, then its means. An unseen one has zeros."""
    source_rows: int = 0
    """If they came with the starting weights, the number of rows that they were fitted on."""

    @classmethod
    def fit(cls, levels: Levels, truth: NDArray[Any]) -> Self:
        keys, codes = ["", *levels.keys], levels.codes + 1
        table = _table(codes, _outcomes(truth), len(keys)) / _spread(levels, truth)
        counts = np.bincount(codes, minlength=len(keys))
        kept = np.sort(np.argsort(-counts, kind="stable")[:_MOST_VALUES])
        return cls({keys[level]: table[level].round(4).tolist() for level in kept})

    @property
    def width(self) -> int:
        return len(next(iter(self.values.values())))

    def encode(self, levels: Levels) -> NDArray[np.float32]:
        """(rows, width)"""
        unseen = [0.0] * self.width
        table = [self.values.get(key) or self._loose.get(loose_key(key)) for key in levels.keys]
        rows = [each or unseen for each in (*table, self.values.get(""))]
        return np.array(rows, np.float32)[levels.codes]

    @cached_property
    def _loose(self) -> dict[str, list[float]]:
        return by_loose_key(self.values)


def held_out_means(levels: Levels, truth: NDArray[Any]) -> Floats:
    """In place of `Means.encode`, for the very rows that it was fitted on."""
    return _cross_fitted(levels, truth) / _spread(levels, truth)


def _spread(levels: Levels, truth: NDArray[Any]) -> Floats:
    """Means that say little stay small: they are in units of the target's own spread, or near."""
    spread: Floats = np.sqrt(np.mean(_cross_fitted(levels, truth) ** 2, axis=0))
    return np.maximum(spread, 0.2)


def _cross_fitted(levels: Levels, truth: NDArray[Any]) -> Floats:
    codes, outcomes = levels.codes + 1, _outcomes(truth)
    # With a seed that no user's table was made or shuffled by.
    folds = np.random.default_rng([*b"tabular/means"]).permutation(len(codes)) % _FOLDS
    found = np.empty((len(codes), 1 + outcomes.shape[1]))
    for fold in range(_FOLDS):
        others = folds != fold
        table = _table(codes[others], outcomes[others], len(levels.keys) + 1)
        table[:, 0] = np.log1p(np.expm1(table[:, 0]) * _FOLDS / (_FOLDS - 1))
        found[~others] = table[codes[~others]]
    return found


def _outcomes(truth: NDArray[Any]) -> Floats:
    """(rows, outcomes), standardised: the commonest classes, or amounts' ranks. NaN for gaps."""
    if truth.ndim == 1:
        counts = np.bincount(truth)
        commonest = np.sort(np.argsort(-counts, kind="stable")[:_MOST_CLASSES])
        outcomes = (truth[:, None] == (commonest if len(counts) > 2 else [1])).astype(float)
    else:
        outcomes = np.where(np.isnan(truth), np.nan, np.apply_along_axis(_ranks, 0, truth))
    centred = outcomes - np.nanmean(outcomes, axis=0)
    return np.asarray(centred / np.maximum(np.nanstd(centred, axis=0), 1e-12))


def _ranks(values: Floats) -> Floats:
    """Ties share one. Unlike the amounts, ranks keep one outlier from speaking for its level."""
    ordered = np.sort(values)
    return (np.searchsorted(ordered, values) + np.searchsorted(ordered, values, "right")) / 2


def _table(codes: NDArray[Any], outcomes: Floats, size: int) -> Floats:
    """(levels, 1 + outcomes): log(1 + rows), and means that few rows move little from 0."""
    columns = [np.log1p(np.bincount(codes, minlength=size))]
    for outcome in outcomes.T:
        own, values = codes[~np.isnan(outcome)], outcome[~np.isnan(outcome)]
        counts, sums = np.bincount(own, minlength=size), np.bincount(own, values, size)
        # The mean product of two rows of one level is the variance between levels, of 1 in all.
        between = (sums @ sums - values @ values) / max(counts @ (counts - 1), 1)
        between = np.clip(between, 0.02, 0.9)
        columns.append(sums / (counts + (1 - between) / between))
    return np.stack(columns, axis=1)
