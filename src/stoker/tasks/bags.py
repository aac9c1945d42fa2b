"""Bagging inside one model: which samples each bag of its members holds out.

The first bag holds out `valid`, and alone is scored on it. Each further bag trains on `valid` too,
and holds out as many other samples, on which it chooses its own weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.config.experiments import Split
from stoker.data.opened import Part
from stoker.data.splits import Ties, split_rows
from stoker.errors import DataError

MOST_SAMPLES = 100_000
"""Beyond this many, `valid` is no loss to training, and a second copy of the samples would be."""


def draw_bags(
    data: Any, count: int, train: Part, valid: Part | None, strata: Callable[[], Any]
) -> NDArray[np.int8] | None:
    """For each training sample, the bag from 1 up that holds it out, or -1. None for no bags.

    In a split by time there are none, as a bag would choose on the past with the future in hand.
    """
    rules = [rule for rule in (data.valid, data.test) if rule]
    if count < 2 or valid is None or not data.valid.share or len(train) > MOST_SAMPLES:
        return None
    if any(rule.ordered_by for rule in rules):
        return None
    source, by = train.source, next((rule.groups for rule in rules if rule.groups), None)
    if by and {*source.column(by)[valid.index]} & {*source.column(by)[train.index]}:
        by = None  # there were too few groups for `valid` to take any whole
    known = source.groups(), source.hashes(), strata()
    size = min(len(valid), len(train) / count)
    bags = np.full(len(train), -1, np.int8)
    for bag in range(1, count):
        free = np.flatnonzero(bags < 0)
        rows = train.index[free]
        groups, hashes, classes = (None if each is None else each[rows] for each in known)
        try:
            drawn = split_rows(
                len(rows),
                valid=Split(share=size / len(rows), by=by),
                test=None,
                seed=data.split_seed + bag,
                classes=classes,
                column=lambda name, rows=rows: source.column(name)[rows],  # type: ignore[misc]
                ties=Ties(groups, hashes),
            )
        except DataError:  # nothing is left to spare
            return None
        bags[free[drawn["valid"]]] = bag
    return bags
