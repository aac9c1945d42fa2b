"""The labels in a table: classes, tags or amounts. No torch."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.data.kinds import TwoReadings, kind_of_labels
from stoker.errors import DataError
from stoker.io.keys import GAPS, key_of, tidy
from stoker.io.spreadsheets import PARQUET, table_suffix
from stoker.io.tables import Table, listed
from stoker.io.tables.numbers import are_doubtful, as_written, read_amounts, shown_mark

LABEL_NAMES = ("label", "class", "target", "category")

_GAPS = (*GAPS, "NA", "null")
_FLAGS = {"0": 0.0, "1": 1.0, "false": 0.0, "true": 1.0, "no": 0.0, "yes": 1.0}
_LIST_ITEM = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s]+)""")
_MISTAKES = 0.1  # of the samples, below which those with two labels may be just that

Labels = dict[int, Any]
"""By row, for the rows that make a sample."""


def read_labels(
    table: Table,
    source: Any,
    keys: Sequence[str],
    targets: Sequence[str],
    kind: str,
    notes: list[str],
    noun: str,
) -> tuple[str, Labels]:
    """Their kind, which may be given as `auto`, and the labels.

    Rows with the same one of `keys` are about one sample, so they may give it several tags.
    """
    if len(targets) > 1:
        kind, labels = _of_columns(table, targets, kind)
    else:
        kind, labels = _of_column(table, source, keys, targets[0], kind, noun)
    if not labels:
        raise DataError(f"{table.title} has no label in its column {listed(targets)}")
    if lost := len(set(keys) - {"", *(keys[row] for row in labels)}):
        notes.append(f"Left out, for want of a label: {lost:,} {noun}s of {table.title}.")
    if kind == "multilabel":
        labels = _joined({row: labels[row] for row in labels if keys[row] or labels[row]}, keys)
        if bare := sum(label == [] for label in labels.values()):
            notes.append(f"{bare:,} {noun}s of {table.title} have an empty cell, and so no tag.")
    return kind, labels


def label_of(cell: Any) -> int | str | None:
    if cell is None or cell != cell or (text := tidy(str(cell))) in _GAPS:
        return None
    if isinstance(cell, str):
        return whole[1] if (whole := re.fullmatch(r"(0|-?[1-9][0-9]*)[.,]0", text)) else text
    return int(key) if (key := key_of(cell)).lstrip("-").isdecimal() else key


def column_of(table: Table, name: str, rows: NDArray[np.int64]) -> NDArray[Any]:
    """To split by. Numbers where all the cells are, so that `latest` puts 10 after 9."""
    cells = [label_of(cell) for cell in table.read([name], rows)[name].to_pylist()]
    values = np.array(cells, dtype=object)
    try:
        numbers = values.astype(np.float64)
    except ValueError:
        return values
    return numbers if len(np.unique(numbers)) == len(set(cells)) else values  # long ids stay apart


def are_flags(table: Table, names: Sequence[str]) -> bool:
    """Whether these columns hold nothing but 0 and 1, or words for them."""
    cells = (each.unique().to_pylist() for each in table.read(names).values())
    return all(str(label_of(cell)).lower() in _FLAGS for column in cells for cell in column)


def _lists(table: Table, source: Any, name: str) -> list[Any]:
    """A column's cells, which may be lists. A `Table` has none, unlike frames and Parquet."""
    try:
        cells = table.read([name])[name].to_pylist()
    except DataError:
        if isinstance(source, Path) and table_suffix(source) not in PARQUET:
            raise
        from pyarrow.parquet import read_table

        column = (read_table(source, columns=[name]) if isinstance(source, Path) else source)[name]
        return list(pa.array(column, from_pandas=True).to_pylist())
    texts = [str(cell).strip() for cell in cells if label_of(cell) is not None]
    if not texts or not all(text[0] + text[-1] == "[]" for text in texts):
        return list(cells)
    # As pandas writes lists into a text file.
    return [
        cell
        if label_of(cell) is None
        else list(map("".join, _LIST_ITEM.findall(cell.strip()[1:-1])))
        for cell in cells
    ]


def _of_column(
    table: Table, source: Any, keys: Sequence[str], name: str, kind: str, noun: str
) -> tuple[str, Labels]:
    may_be_lists = kind in ("auto", "multilabel")
    cells = _lists(table, source, name) if may_be_lists else table.read([name])[name].to_pylist()
    labels: Labels = {
        row: list(map(str, cell)) if isinstance(cell, list) else label_of(cell)
        for row, cell in enumerate(cells)
    }
    known = {row: label for row, label in labels.items() if label is not None}
    if kind == "auto" and known:
        kind = _judged(table, known, keys, noun)
    if kind == "regression":
        amounts = _numbers(table, name, cells)
        return kind, {row: amounts[row] for row in known}
    if kind != "multilabel":
        return kind, known
    blank: Labels = {
        row: [] for row, cell in enumerate(cells) if cell is None or not str(cell).strip()
    }
    # Here 3,0 is two tags, and not the number 3.
    known |= {row: tidy(cells[row]) for row in known if str(cells[row]).strip().endswith(",0")}
    tags = {row: label if isinstance(label, list) else [str(label)] for row, label in known.items()}
    return kind, dict(sorted((tags | blank).items()))


def _judged(table: Table, labels: Labels, keys: Sequence[str], noun: str) -> str:
    values = list(labels.values())
    if any(isinstance(label, list) for label in values):
        return _kind_of_lists(table, values)
    texts = list(dict.fromkeys(map(str, values)))
    if len(texts) > 2 and shown_mark(texts) == "," and not np.isnan(_amounts(texts, ",")).any():
        parts = {part for text in texts for part in text.split(",")}
        if table.doubts_points and not parts <= set(texts):  # tags would also occur alone
            return "regression"
        raise TwoReadings(
            f"the labels of {table.title}, such as {next(t for t in texts if ',' in t)!r}, may be "
            "amounts or joined tags. Set data.kind to regression or to multilabel.",
            "multilabel",
        )
    each = defaultdict(set)
    for row, label in labels.items():
        each[keys[row]].add(label)
    several = [path for path, found in each.items() if len(found) > 1]
    try:
        kind = kind_of_labels(table.title, values)
    except TwoReadings as doubt:
        if not several:
            raise
        more = f"If one {noun}'s several rows give its tags, set it to multilabel."
        raise TwoReadings(f"{doubt} {more}", "multilabel") from None
    if kind != "multiclass" or not several or len(each) == 1:
        return kind
    are_votes = {text.lower() for text in texts} <= _FLAGS.keys()
    if len(several) >= _MISTAKES * len(each) and not are_votes:
        return "multilabel"
    raise TwoReadings(
        f"{table.title} gives {len(several):,} of its {len(each):,} {noun}s different labels, such "
        f"as {listed(sorted(map(str, each[several[0]])))} for {several[0]}. If those are tags, set "
        "data.kind to multilabel. If they are mistakes, correct them. To train on every row as "
        "it is, set data.kind to multiclass."
    )


def _kind_of_lists(table: Table, lists: Sequence[Any]) -> str:
    items = {key_of(item) for row in lists for item in row}
    if len(set(map(len, lists))) == 1 and items == {"0", "1"}:
        raise DataError(f"{table.title} has rows of 0 and 1 in one cell. Give each a column.")
    return "multilabel"


def _of_columns(table: Table, names: Sequence[str], kind: str) -> tuple[str, Labels]:
    cells = {name: column.to_pylist() for name, column in table.read(names).items()}
    values = np.array([_numbers(table, name, cells[name], _FLAGS) for name in names]).T
    rows = np.flatnonzero(~np.isnan(values).all(1)).tolist()
    if kind not in ("multiclass", "binary"):
        labels = {row: dict(zip(names, values[row].tolist(), strict=True)) for row in rows}
        is_open = kind == "auto" and labels
        return kind_of_labels(table.title, list(labels.values())) if is_open else kind, labels
    for row in rows:
        if sorted(values[row]) != [0] * (len(names) - 1) + [1]:
            raise DataError(
                f"{table.title}, row {row + 1}: data.kind is {kind}, so one of {listed(names)} "
                "must be 1 and the others 0."
            )
    return kind, {row: names[values[row].argmax()] for row in rows}


def _numbers(table: Table, name: str, cells: Sequence[Any], words: Any = None) -> list[float]:
    """NaN for gaps."""
    texts = {cell: as_written(cell).strip() for cell in set(cells) if label_of(cell) is not None}
    mark = _decimal_mark(table, name, sorted(cell for cell in texts if isinstance(cell, str)))
    numbers = dict(zip(texts, _amounts(list(texts.values()), mark).tolist(), strict=True))
    numbers |= {cell: words[key] for cell in texts if (key := texts[cell].lower()) in (words or ())}
    for row, cell in enumerate(cells):
        if cell in numbers and numbers[cell] != numbers[cell]:
            raise DataError(
                f"{table.title}, row {row + 1}, column {name!r}: {cell!r} is not a number"
            )
    return [numbers.get(cell, np.nan) for cell in cells]


def _decimal_mark(table: Table, name: str, texts: Sequence[str]) -> str:
    if not texts:
        return "."
    if mark := table.decimal_mark or shown_mark(texts):
        return mark
    for text, is_doubtful in zip(texts, are_doubtful(pa.array(texts)).to_pylist(), strict=True):
        if is_doubtful and ("," in text or table.doubts_points):
            raise DataError(
                f"{table.title}, column {name!r}: {text!r} may have a decimal mark, or be a "
                "thousand times more. Write the numbers without a mark for thousands."
            )
    return "."


def _amounts(texts: Sequence[str], mark: str) -> Any:
    return read_amounts(pa.array(texts, pa.string()), mark).values if texts else np.empty(0)


def _joined(labels: Labels, keys: Sequence[str]) -> Labels:
    """All the tags of a sample, in its first row."""
    first: dict[str, int] = {}
    joined: Labels = {}
    for row, label in labels.items():
        home = first.setdefault(keys[row], row)
        if home == row:
            joined[row] = label
        elif isinstance(label, list):
            joined[home] = joined[home] + label
        else:
            joined[home] = {k: float(np.fmax(v, joined[home][k])) for k, v in label.items()}
    return joined
