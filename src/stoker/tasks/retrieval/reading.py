"""What a locator names, from whichever kind of file: a view, or a value for each row. No torch."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.io.arrays import LazyArray
from stoker.io.keys import GAPS, NUMBER, key_of
from stoker.io.spreadsheets import TEXTS, table_suffix
from stoker.io.text import read_text
from stoker.tasks.retrieval.coot_files import read_paragraphs
from stoker.tasks.retrieval.features import open_features, read_features
from stoker.tasks.retrieval.items import Items
from stoker.tasks.retrieval.locators import Locator, sentence_splits_of
from stoker.tasks.retrieval.sheets import Columns, Sheet, is_table

_MOST_BYTES = 1 << 30


class Values(NamedTuple):
    title: str
    cells: NDArray[Any]
    """Text, one a row; or a (rows, classes) matrix of 0 and 1."""
    keys: NDArray[Any] | None = None


class Read(NamedTuple):
    items: Items
    columns: Columns | None = None
    labels: Values | None = None
    """Those in a table's `label` column."""
    key_names: Sequence[str] = ()
    """A table's columns that may hold its keys. The first is taken."""


def read_view(
    locator: Locator, known: Columns | None, others: Iterable[Locator] = (), *, keep: bool = False
) -> Read:
    """Columns that `others` take as labels or keys are no features."""
    source = locator.path
    if isinstance(source, Path) and sentence_splits_of(source).is_file():
        return Read(read_paragraphs(locator, None, keep=keep))
    if not is_table(source):
        return Read(read_features(locator, keep=keep))
    sheet = Sheet.open(locator)
    if len(sheet.names) == 1 and " " in sheet.table.first_cells(sheet.table.names[0])[-1].strip():
        return Read(read_features(locator, keep=keep))  # with spaces, as NumPy saves text
    if locator.select is not None:
        places = sheet.select(locator.select)
    else:
        beside = [each.select for each in others if each.select and _is_same(each.path, source)]
        places = sheet.feature_places(known, [n for each in beside for n in sheet.select(each)])
    items, key, label = sheet.features(places), sheet.key_place(), sheet.label_place()
    keys = None if key is None or key in places else sheet.texts(key)
    labels = None if label is None or label in places else Values(items.title, sheet.texts(label))
    return Read(replace(items, keys=keys), sheet.columns(places), labels, sheet.key_names())


def read_values(locator: Locator, *, may_be_matrix: bool = False) -> Values:
    title, keys = locator.title, None
    if (phrases := _phrases(locator)) is not None:
        return Values(title, phrases)
    if is_table(locator.path):
        sheet = Sheet.open(locator)
        key, places = sheet.key_place(), list(range(len(sheet.names)))
        if locator.select is not None:
            places = sheet.select(locator.select)
        elif may_be_matrix and (label := sheet.label_place()) is not None:
            places = [label]
        elif may_be_matrix and len(places) > 1:
            places = [place for place in places if place != key]
        keys = None if key is None or key in places else sheet.texts(key)
        cells = np.stack([sheet.texts(place) for place in places], axis=1)
    else:
        found = open_features(locator)
        if not isinstance(found, LazyArray):
            raise DataError(f"{title} holds several arrays. Name one, as in file.npz:labels.")
        cells = found.whole().T if locator.transpose else found.whole()
    if cells.dtype == object:
        cells = np.where(np.equal(cells, np.array(None)), "", cells)
    cells = np.char.decode(cells, "utf-8", "replace") if cells.dtype.kind == "S" else cells
    if sum(side > 1 for side in cells.shape) > 1:
        return Values(title, _matrix(cells, title, may_be_matrix), keys)
    return Values(title, np.char.strip(cells.reshape(-1).astype(str)), keys)


def spelled(cells: NDArray[Any], title: str) -> NDArray[Any]:
    """So that 2, 2.0 and "02" are one value. A gap is an error."""
    distinct, places = np.unique(cells, return_inverse=True)
    texts: NDArray[Any] = np.array([key_of(cell) for cell in distinct.tolist()], str)[places]
    if (is_gap := np.isin(texts, GAPS)).any():
        raise DataError(f"{title} has no value in row {is_gap.argmax() + 1}. Fill it in.")
    return texts


def _phrases(locator: Locator) -> NDArray[Any] | None:
    """The lines of a list such as "ice cream" and "hot dog", whose spaces divide no columns."""
    path = locator.path
    if locator.select or not (isinstance(path, Path) and " " in TEXTS.get(table_suffix(path), "")):
        return None
    text = read_text(path, _MOST_BYTES, "list")
    rows = [words for line in text.splitlines() if (words := line.split())]
    widths = set(map(len, rows))
    if widths <= {1} or any(mark in text for mark in ",;\t|"):
        return None
    is_keyed = len({row[0] for row in rows}) == len(rows)
    if len(widths) == 1 and (is_keyed or all(re.fullmatch(NUMBER, word) for word in rows[-1])):
        return None
    return np.array([" ".join(row) for row in rows[bool(locator.header) :]])


def _matrix(cells: NDArray[Any], title: str, may_be_matrix: bool) -> NDArray[Any]:
    """One-hot rows become their class."""
    texts = spelled(cells.reshape(-1), title).reshape(cells.shape) if may_be_matrix else None
    if texts is None or texts.ndim > 2 or not np.isin(texts, ["0", "1", "false", "true"]).all():
        raise DataError(
            f"{title} has the shape {cells.shape}, where each row needs one value"
            f"{', or a 0 or 1 for each class' if may_be_matrix else ''}. Of a table, name a "
            "column, as in table.csv:label or table.csv:-1."
        )
    hot: NDArray[Any] = np.isin(texts, ["1", "true"])
    return hot.argmax(1).astype(str) if (hot.sum(1) == 1).all() else hot


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (isinstance(one, Path) and isinstance(other, Path) and one == other)
