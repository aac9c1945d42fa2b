"""A matrix from a text file of plain numbers. No torch."""

import csv
import re
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_COMMENT = re.compile(r"(?!#[A-Z/0]+[!?]?(?:[,;\t]|$))#.*")  # but #N/A is a spreadsheet's cell
_ADVICE = (
    "It should hold numbers alone, with a point for decimals, and commas or spaces between them"
)


def read_numbers(path: Path) -> NDArray[np.float64]:
    """Comments and a header are skipped, and an empty cell is NaN. A fault is a ValueError."""
    lines = enumerate(path.read_text("utf-8-sig").splitlines(), 1)
    bare = ((number, _COMMENT.sub("", line) if "#" in line else line) for number, line in lines)
    texts = {number: line for number, line in bare if line.strip(",; \t")}
    if not texts:
        raise ValueError("it is empty")
    last = next(reversed(texts.values()))
    marks = ";,\t" if path.suffix.lower() == ".tsv" else ";,"  # elsewhere, tabs may only align
    delimiter = next((mark for mark in marks if mark in last), None)
    rows = {number: _cells(text, delimiter) for number, text in texts.items()}
    if len(rows) > 1 and _is_header(*list(rows.values())[:2]):
        del rows[min(rows)]
    while all(row and not row[-1].strip() for row in rows.values()):  # each ends in a delimiter
        rows = {number: row[:-1] for number, row in rows.items()}
    matrix = np.empty((len(rows), width := len(rows[min(rows)])))
    for place, (number, row) in enumerate(rows.items()):
        if len(row) != width:
            raise ValueError(f"line {number} has {len(row)} cells, not {width}. {_ADVICE}")
        try:
            matrix[place] = [float(cell.strip() or "nan") for cell in row]
        except ValueError as error:
            cell = str(error).partition(": ")[2]
            raise ValueError(f"line {number} has {cell}. {_ADVICE}") from None
    return matrix


def _cells(line: str, delimiter: str | None) -> list[str]:
    if delimiter is None:
        return line.split()
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))


def _is_header(first: list[str], second: list[str]) -> bool:
    """Names, or the 0, 1, 2… that pandas writes above the columns of fractions."""
    if len(first) > 1 and first == list(map(str, range(len(first)))):
        return any("." in cell for cell in second)
    return not any(map(_is_number, first))


def _is_number(cell: str) -> bool:
    try:
        float(cell)
    except ValueError:
        return False
    return True
