"""A matrix from a text file of plain numbers. No torch."""

import csv
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from stoker.data.keys import GAPS
from stoker.texts import read_text

Rows = dict[int, list[str]]
"""Cells, by the number of their line."""

_MOST_BYTES = 8 << 30
_GAPS = frozenset((*GAPS, "NA"))
_COMMENT = re.compile(r"(?!#[A-Z/0]+[!?]?(?:[,;\s]|$))#.*")  # but #N/A is a spreadsheet's cell
_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2}(,[0-9]{3})+")
_ADVICE = (
    "It should hold numbers alone, with a point for decimals, and commas or spaces between them"
)


def read_numbers(path: Path) -> NDArray[np.float64]:
    """Comments and a header are skipped, and a gap is NaN. A fault is a ValueError.

    A row of empty cells stays, as the rows after it would otherwise stand for other joints.
    """
    lines = enumerate(read_text(path, _MOST_BYTES, "text file").splitlines(), 1)
    bare = ((number, _COMMENT.sub("", line) if "#" in line else line) for number, line in lines)
    texts = {number: line for number, line in bare if line.strip(" ")}
    if not (filled := [number for number, line in texts.items() if line.strip(",; \t")]):
        raise ValueError("it is empty")
    marks = ";\t," if path.suffix.lower() == ".tsv" else ";,"  # elsewhere, tabs may only align
    delimiter = next((mark for mark in marks if mark in texts[filled[-1]]), None)
    rows = {number: row for number, text in texts.items() if (row := _cells(text, delimiter))}
    rows = _without_margins(rows, filled)
    if delimiter in (";", "\t"):
        rows = _with_points(rows)
    matrix = np.empty((len(rows), width := len(rows[min(rows)])))
    for place, (number, row) in enumerate(rows.items()):
        if len(row) != width and any(row):
            raise ValueError(f"line {number} has {len(row)} cells, not {width}. {_ADVICE}")
        try:
            matrix[place] = [
                np.nan if c in _GAPS else float(c) for c in (row if any(row) else [""])
            ]
        except ValueError as error:
            cell = str(error).partition(": ")[2]
            raise ValueError(f"line {number} has {cell}. {_ADVICE}") from None
    return matrix


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.split()
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip() for cell in cells] if delimiter in line or line.strip() else []


def _without_margins(rows: Rows, filled: list[int]) -> Rows:
    """Less a header, pandas' column of row numbers, and a delimiter that ends every line."""
    first = rows[filled[0]]
    if all(not row[-1] for row in rows.values()):
        rows, first = {number: row[:-1] for number, row in rows.items()}, first[:-1]
    if len(filled) < 2 or not _is_header(first, rows[filled[1]]):
        return rows
    rows = {number: row for number, row in rows.items() if number > filled[0]}
    is_indexed = not first[0] and _counts([rows[number][0] for number in filled[1:]])
    return {number: row[1:] for number, row in rows.items()} if is_indexed else rows


def _is_header(first: list[str], second: list[str]) -> bool:
    """Names, or the 0, 1, 2… that pandas writes. A few of those may be a point's coordinates."""
    if len(names := first if first[0] else first[1:]) > 1 and _counts(names):
        return len(names) > 3 or any("." in cell or "," in cell for cell in second)
    return not any(map(_is_number, first)) and not _GAPS.issuperset(first)


def _with_points(rows: Rows) -> Rows:
    """Commas are decimal if no cell has a point, and one of them cannot be a thousand."""
    cells = [cell for row in rows.values() for cell in row if "," in cell or "." in cell]
    if any("." in cell for cell in cells) or all(map(_THOUSANDS.fullmatch, cells)):
        return rows
    return {number: [cell.replace(",", ".") for cell in row] for number, row in rows.items()}


def _counts(cells: list[str]) -> bool:
    return cells == list(map(str, range(len(cells))))


def _is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
