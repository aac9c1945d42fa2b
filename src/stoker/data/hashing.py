"""Hashes of rows of numbers, and whether two equal rows are one sample or chance. No torch."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

Hashes = NDArray[np.uint64]

_MOST_CHANCE = 0.1  # twins that a row may have by chance


def value_bits(values: NDArray[Any]) -> NDArray[np.uint32]:
    """Equal for equal numbers, whatever their type, and for all NaNs."""
    with np.errstate(over="ignore"):
        floats = values.astype(np.float32) + np.float32(0)  # which makes -0 into 0
    floats[np.isnan(floats)] = np.nan
    return floats.view(np.uint32)


def cell_hashes(bits: NDArray[np.unsignedinteger[Any]], name: str) -> Hashes:
    """Of one column's cells. A row's hash is the sum of its cells', in any order."""
    mixed = bits ^ np.uint64(xxh3_64_intdigest(name.encode(errors="replace")))
    for _ in range(2):
        mixed *= np.uint64(0x9E3779B97F4A7C15)
        mixed ^= mixed >> np.uint64(32)
    return np.asarray(mixed)


def singles_out(columns: Iterable[NDArray[Any]], count: int) -> bool:
    """Whether, of `count` rows, hardly any would agree in all these columns by chance.

    Each column is a sample of its values. In a table of three yes-or-no answers, equal rows are
    other people. In one of three measurements, they are the same specimen.
    """
    twins = float(count - 1)
    for values in columns:
        copies = np.unique(values, return_counts=True)[1]
        twins *= (copies * (copies - 1)).sum() / max(len(values) * (len(values) - 1), 1)
        if twins < _MOST_CHANCE:
            return True
    return False
