"""Rows of totals below a table, told from rows of data by their label and their arithmetic."""

import re
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.data.tables.headers import Row, filled
from stoker.data.tables.numbers import marks_that_fit, read_amounts

LAST_ROWS = 3
_LABEL = re.compile(
    r"((grand|sub|column) ?)?(totals?|totale|totaal|sum|summe|suma|somme|gesamt(summe|ergebnis)?"
    r"|average|mean|mittelwert|moyenne|итого|合计|合計|总计):?"
)


def label_place(row: Row) -> int | None:
    """Where the row has a word such as "Total", with nothing before it and only numbers after."""
    label, *others = filled(row) or [""]
    if _LABEL.fullmatch(label.lower()) and others and all(map(marks_that_fit, others)):
        return [cell.strip() for cell in row].index(label)
    return None


def sums_up(row: Row, label: int, columns_above: Sequence[pa.ChunkedArray]) -> bool:
    """Whether a row with such a label is about the others. "Average" is also a common grade."""
    cells = [cell.strip() for cell in row]
    columns = [pc.utf8_trim_whitespace(column).combine_chunks() for column in columns_above]
    if not len(columns[label]) or _holds(columns[label], cells[label]):
        return False
    agreements = []
    for place, (cell, column) in enumerate(zip(cells, columns, strict=True)):
        if not cell and not _holds(column, "") and len(column) > 1:
            return True
        if cell and place != label:
            readings = [_numbers(cell, column, mark) for mark in marks_that_fit(cell)]
            if any(is_sum(*reading) for reading in readings):
                return True
            agreements.append(any(_is_sum_or_mean(*reading) for reading in readings))
    return all(agreements)


def is_sum(total: float, others: NDArray[np.float64]) -> bool:
    """Beyond chance: of several values, none of which makes up nearly all of it."""
    if not np.isclose(np.nansum(others), total, 1e-4, 0):
        return False
    sizes = np.abs(others)
    return bool(np.count_nonzero(sizes > 0) >= 5 and not (sizes >= 0.9 * abs(total)).any())


def _is_sum_or_mean(value: float, others: NDArray[np.float64]) -> bool:
    """As far as the digits of a rounded one go."""
    if not len(known := others[~np.isnan(others)]):
        return False
    decimals = len(np.format_float_positional(value).partition(".")[2])
    return bool(np.isclose([known.sum(), known.mean()], value, 1e-4, 0.5 / 10**decimals).any())


def _numbers(cell: str, column: pa.Array, mark: str) -> tuple[float, NDArray[np.float64]]:
    values = read_amounts(pa.concat_arrays([column, pa.array([cell])]), mark).values
    return values[-1], values[:-1]


def _holds(column: pa.Array, text: str) -> bool:
    return bool(pc.any(pc.equal(column, text)).as_py())
