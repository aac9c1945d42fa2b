"""Deals rows out into the folds of a cross-validation."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError

Numbers = NDArray[np.int64]


class TooManyFolds(DataError):
    """Which holds for every fold and seed alike."""


def plain_folds(rows: int, count: int, seed: int) -> Numbers:
    """Each row's fold, as scikit-learn's `KFold(count, shuffle=True, random_state=seed)` has it."""
    _require(rows, count, "rows")
    sizes = rows // count + (np.arange(count) < rows % count)
    folds = np.empty(rows, np.int64)
    folds[np.random.RandomState(seed).permutation(rows)] = np.repeat(np.arange(count), sizes)
    return folds


def stratified_folds(classes: NDArray[Any], count: int, seed: int) -> Numbers:
    """Dealt like cards, class after class, so folds differ by one row at most in every class."""
    _require(len(classes), count, "rows")
    order = np.random.RandomState(seed).permutation(len(classes))
    folds = np.empty(len(classes), np.int64)
    folds[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(classes)) % count
    return folds


def group_folds(groups: Numbers, count: int, seed: int) -> Numbers:
    """The largest groups first, each into the fold that has the fewest rows so far."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _require(len(sizes), count, "groups")
    order = np.random.RandomState(seed).permutation(len(sizes))
    homes, totals = np.empty(len(sizes), np.int64), [0] * count
    for group in order[np.argsort(-sizes[order], kind="stable")].tolist():
        homes[group] = smallest = totals.index(min(totals))
        totals[smallest] += int(sizes[group])
    return homes[groups]


def _require(available: int, count: int, what: str) -> None:
    if available < count:
        raise TooManyFolds(
            f"{count} folds need at least as many {what}, and there are {available}. Lower `folds`."
        )
