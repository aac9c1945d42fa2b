"""Columns that flatter the scores: those that count the rows, and those that copy the target."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.io.tables import Table
from stoker.io.tables.cells import Cells, Column, Conventions, Floats, read_cells

Truth = NDArray[Any]
"""(rows, targets) amounts with NaN for gaps, or (rows,) class numbers."""

_FEWEST_ROWS = 10  # below which any pattern may be chance


def find_counters(
    table: Table, names: Sequence[str], conventions: Conventions, places: Any, truth: Truth
) -> dict[str, bool]:
    """The columns that count the rows, each with whether that is all that it can be.

    Years and the temperatures of a sweep count the rows too. `truth` is of the rows at `places`.
    """

    def verdict(cells: Cells) -> bool | None:
        known = np.searchsorted(places, len(cells))
        return _is_only_a_counter(cells.parsed[0], places[:known], truth[:known])

    found = {}
    _, block = next(table.blocks(names)) if names else (0, [])
    for name, values in zip(names, block, strict=True):
        cells = Cells(Column(table, name, conventions), values, range(len(values)))
        if pa.types.is_temporal(values.type) or not _are_whole(next(cells.pieces(64)).parsed[0]):
            continue
        # The first block rules out nearly every column, and spares a pass over the table.
        if verdict(cells) is not None:
            found[name] = verdict(read_cells(table, [name], conventions)[0])
    return {name: is_sure for name, is_sure in found.items() if is_sure is not None}


def are_names(ids: pa.Array) -> bool:
    """Whether these are more than a file's own numbering, as 1, S001 and the well A01 may be."""
    digits = pc.extract_regex(ids, r"(?P<number>\d{1,15})\D*$").flatten()[0].drop_null()
    if 2 * len(digits) < len(ids):
        return True
    numbers = np.unique(np.asarray(digits.cast(pa.int64())))
    return bool(
        len(numbers) > 1 and (np.ptp(numbers) > 3 * len(ids) or not _starts_as_counters_do(numbers))
    )


def _is_only_a_counter(values: Floats, places: Any, truth: Truth) -> bool | None:
    """None if it does not count the rows at all."""
    if np.isnan(values).mean() > 0.5 or not _are_whole(values):
        return None
    numbers, is_known = values[~np.isnan(values)], ~np.isnan(values[places])
    labelled, truth = values[places][is_known], truth[is_known]
    if not _never_repeat(numbers):
        return True if truth.ndim == 1 and _restarts(labelled, truth) else None
    # Classes in the order of a counter are a sorted file far more often than they are a sweep.
    if truth.ndim == 1:
        return True
    in_order = [amounts[~np.isnan(amounts)] for amounts in truth[np.argsort(labelled)].T]
    if _starts_as_counters_do(numbers):  # unless it is the time of a curve, such as a decay
        return not any(_has_a_course(amounts) and _is_smooth(amounts) for amounts in in_order)
    return not any(_has_a_course(amounts) and not _is_sorted(amounts) for amounts in in_order)


def _are_whole(values: Floats) -> bool:
    numbers = values[~np.isnan(values)]
    return len(numbers) > 0 and bool(((numbers == np.rint(numbers)) & (abs(numbers) < 2**53)).all())


def _never_repeat(numbers: Floats) -> bool:
    """Where measurements that lie so close together would, in whatever order the rows are."""
    steps = np.diff(np.unique(numbers)).astype(np.int64)
    if len(steps) < _FEWEST_ROWS - 1:
        return False
    steps //= np.gcd.reduce(steps)
    repeats = len(numbers) - 1 - len(steps)
    if len(numbers) / np.median(steps) >= 30 + 10 * repeats:  # chance would repeat a third of that
        return True
    return bool((steps == 1).mean() >= 0.7) and _is_strictly_ordered(numbers)


def _is_strictly_ordered(numbers: Floats) -> bool:
    steps = np.diff(numbers)
    return bool((steps > 0).all() or (steps < 0).all())


def _starts_as_counters_do(numbers: Floats) -> bool:
    """In steps of 1, from about 0 or from a round number such as 1001."""
    first, steps = numbers.min(), np.diff(np.unique(numbers)).astype(np.int64)
    is_round = str(int(first) // 2 * 2).rstrip("0") == "1" and first >= 1000
    return bool(np.gcd.reduce(steps) == 1 and (0 <= first <= len(numbers) / 10 or is_round))


def _restarts(numbers: Floats, classes: Truth) -> bool:
    """Whether it counts the rows of each class."""
    if not len(numbers) or len(np.unique(numbers)) * (int(classes.max()) + 1) < len(numbers):
        return False
    runs = [numbers[classes == number] for number in np.unique(classes)]
    longest = max(runs, key=len)
    are_in_order = all(map(_is_strictly_ordered, runs))
    return are_in_order and _never_repeat(longest) and _starts_as_counters_do(longest)


def _has_a_course(amounts: Floats) -> bool:
    """A trend, or neighbours that are alike, by three standard errors."""
    fit = max(_fit(amounts, np.arange(len(amounts))), _fit(amounts[1:], amounts[:-1]))
    return fit * (len(amounts) - 2) > 9 * (1 - fit)


def _is_sorted(amounts: Floats) -> bool:
    """In order, by the uneven steps of sorted values and not the smooth ones of a curve."""
    steps = np.diff(amounts)
    return bool((steps >= 0).all() or (steps <= 0).all()) and not _is_smooth(amounts)


def _is_smooth(amounts: Floats) -> bool:
    """Each step is like the last, as with neither noise, a random walk nor sorted values."""
    steps = np.diff(amounts)
    return bool(np.median(abs(np.diff(steps))) < 0.6 * np.median(abs(steps)))


def _fit(one: Any, other: Any) -> float:
    """R² of a straight line."""
    if len(one) < 3:
        return 0.0
    with np.errstate(all="ignore"):
        return float(np.nan_to_num(np.corrcoef(one, other)[0, 1] ** 2))


def copied_target(cells: Cells, role: str, truth: Truth) -> int | None:
    """The place of the target that these cells only say again. `truth` is of the same rows."""
    if truth.ndim == 1 and role in ("number", "category"):
        values = cells.parsed[0] if role == "number" else cells.levels().codes
        is_gap = np.isnan(values) if role == "number" else values < 0
        # A gap may be how one of the classes is written.
        readings = (np.where(is_gap, np.inf, values), truth), (values[~is_gap], truth[~is_gap])
        return 0 if any(_relabels(*reading) for reading in readings) else None
    targets = enumerate(truth.T if role == "number" else ())
    return next((place for place, amounts in targets if _restates(cells.parsed[0], amounts)), None)


def _relabels(values: NDArray[Any], classes: Truth) -> bool:
    """One value for each class, and one class for each value."""
    counts = np.bincount(classes)
    if len(values) < 2 * _FEWEST_ROWS or (counts >= 3).sum() < 2:
        return False
    names = np.zeros(len(counts), values.dtype)
    names[classes] = values
    used = names[counts > 0]
    return bool((names[classes] == values).all()) and len(np.unique(used)) == len(used)


def _restates(values: Floats, amounts: Floats) -> bool:
    """Equal but for scale, offset, a logarithm or a power, and rounding. Any noise rules it out."""
    known = np.isfinite(values) & np.isfinite(amounts)
    pairs = np.stack([values[known], amounts[known]])  # (2, rows)
    if not (_keep_order(pairs[:, :1000]) and _keep_order(pairs)):
        return False
    pairs = np.unique(pairs, axis=1)
    counts = [len(np.unique(each)) for each in pairs]
    if known.sum() < _FEWEST_ROWS or min(counts) < 3:
        return False
    coarse, fine = pairs[np.argsort(counts)]
    forms = ([each, np.log(each)] if each.min() > 0 else [each] for each in (coarse, fine))
    misfit = 1 - max(_fit(*pair) for pair in product(*forms))
    merges_few = max(counts) - min(counts) < _FEWEST_ROWS
    if misfit < (1e-5 if merges_few else 1e-9):
        return True
    if merges_few and any(abs(fine.round(n) - coarse).max() < 1e-9 for n in range(-6, 7)):
        return True
    # Rounding cuts between close neighbours, where the levels of a strong cause lie apart. And it
    # misses the line by no more than the spread within one rounded value.
    order = np.argsort(fine, kind="stable")
    steps, is_cut = np.diff(fine[order]), np.diff(coarse[order]) != 0
    if is_cut.all() or (steps[is_cut] <= 2 * steps[~is_cut].mean()).sum() < 3:
        return False
    _, cell, sizes = np.unique(coarse, return_inverse=True, return_counts=True)
    within = ((fine - (np.bincount(cell, fine) / sizes)[cell]) ** 2).sum() / (~is_cut).sum()
    return bool(misfit <= 2 * within / fine.var())


def _keep_order(pairs: Floats) -> bool:
    """Whether the second never falls as the first rises, or never rises."""
    first, second = pairs
    return any((np.diff(each[np.lexsort((each, first))]) >= 0).all() for each in (second, -second))
