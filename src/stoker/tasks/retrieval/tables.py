"""Features, labels and keys in the columns of a table. No torch."""

import logging
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.io.arrays import LazyArray
from stoker.io.keys import GAPS, NUMBER, are_codes, key_of
from stoker.io.spreadsheets import PARQUET, TEXTS, WORKBOOKS, table_suffix
from stoker.io.tables import Table, TextTable, listed, open_table
from stoker.io.tables.numbers import marks_that_fit, read_amounts
from stoker.io.text import read_text
from stoker.tasks.retrieval.features import Items, open_features, read_features, read_paragraphs
from stoker.tasks.retrieval.locators import Locator, sentence_splits_of

_TELLING = 21  # cells, from which a column is told to be text
_SLICE = re.compile(r"(-?\d+)?:(-?\d+)?")
_POSITION = re.compile(r"-?\d+")
_LABEL_NAME = re.compile(r"labels?|class", re.IGNORECASE)
_KEY_NAME = re.compile(r"(.*[\W_])?(id|key)", re.IGNORECASE)
_MOST_BYTES = 1 << 30  # of a list of labels or keys

log = logging.getLogger(__name__)


class Columns(NamedTuple):
    """Which of a table's columns were features, so that new tables are read alike."""

    places: list[int]
    total: int
    names: list[str] | None

    def without(self, features: Collection[int]) -> Self:
        def kept(values: list[Any]) -> list[Any]:
            return [value for number, value in enumerate(values) if number not in features]

        return self._replace(places=kept(self.places), names=self.names and kept(self.names))


def is_table(source: Any) -> bool:
    if isinstance(source, Path):
        return not source.is_dir() and table_suffix(source) in (*TEXTS, *PARQUET, *WORKBOOKS)
    return hasattr(source, "columns")


@dataclass(frozen=True)
class FeatureTable:
    table: Table
    names: list[str]
    is_named: bool
    """Not so without a header, nor with one that only counts the columns."""
    skip: int = 0
    """Rows at the start that are no data."""

    @classmethod
    def open(cls, locator: Locator) -> Self:
        if locator.transpose:
            raise DataError(f"{locator.title}: `transpose` is for arrays, and this is a table")
        table = open_table(locator.path, header=False)
        if not isinstance(table, TextTable):
            return cls(table, table.names, not _counts(table.names))
        columns = [table.first_cells(name) or [""] for name in table.names]
        above = len(list(takewhile(_is_title, list(zip(*columns, strict=False))[:-1])))
        columns = [cells[above:] for cells in columns]
        first = [cells[0].strip() for cells in columns]
        if locator.header is not False and _counts(first):
            return cls(table, first, False, skip=above + 1)
        if locator.header or (locator.header is None and _has_names(columns, locator.select)):
            table = open_table(locator.path, header=True)
            return cls(table, table.names, not _counts(table.names))
        return cls(table, table.names, False, skip=above)

    def select(self, selection: str) -> list[int]:
        """Names come before positions, which count from 0, or back from -1."""
        places, every = [], range(len(self.names))
        for word in [selection] if selection in self.names else selection.split(","):
            word = word.strip()
            if self.is_named and word in self.names:
                places.append(self.names.index(word))
            elif ends := _SLICE.fullmatch(word):
                start, stop = (int(end) if end else None for end in ends.groups())
                places += every[start:stop]
            elif _POSITION.fullmatch(word):
                places += [every[int(word)]] if -len(every) <= int(word) < len(every) else []
            elif matches := [n for n in every if fnmatchcase(self.names[n], word)]:
                places += matches
            else:
                places.append(self.table.names.index(self.table.require([word])[0]))
        if not places:
            raise DataError(f"{self.table.title} has {len(every)} columns, and none is {selection}")
        return places

    def label_place(self) -> int | None:
        return next((n for n, name in enumerate(self.names) if _LABEL_NAME.fullmatch(name)), None)

    def key_names(self) -> list[str]:
        return list(filter(_KEY_NAME.fullmatch, self.names))

    def key_place(self) -> int | None:
        """A column called `id` or the like; or else a first one of text, among several."""
        named = [self.names.index(name) for name in self.key_names()]
        is_text = len(self.names) > 1 and self.label_place() != 0 and self._is_text(0)
        return named[0] if named else 0 if is_text else None

    def feature_places(self, known: Columns | None, taken: Collection[int]) -> list[int]:
        """Those of `known`; or all that are numbers, and no key, label or index, nor `taken`."""
        if known and known.names and self.is_named:
            return [self.names.index(name) for name in self.table.require(known.names)]
        if known and len(self.names) in (known.total, len(known.places)):
            return known.places if len(self.names) == known.total else [*range(len(self.names))]
        places = [
            place
            for place, name in enumerate(self.names)
            if not (place in taken or _has_role(name) or self._is_margin(place))
        ]
        texts = [place for place in places if self._is_text(place)]
        if names := [self.names[place] for place in texts if place != self.key_place()]:
            self.table.note(f"Left out of {self.table.title}, as they hold text: {listed(names)}.")
        return [place for place in places if place not in texts]

    def columns(self, places: list[int]) -> Columns:
        names = [self.names[place] for place in places] if self.is_named else None
        return Columns(places, len(self.names), names)

    def features(self, places: Sequence[int]) -> Items:
        if not places:
            raise DataError(f"{self.table.title} has no columns of numbers: {listed(self.names)}")
        blocks = []
        for start, block in self.table.blocks([self.table.names[place] for place in places]):
            skip, first_row = (self.skip, 0) if start == 0 else (0, start - self.skip)
            pairs = zip(places, block, strict=True)
            blocks.append(np.stack([self._numbers(n, c[skip:], first_row) for n, c in pairs], 1))
        for note in self.table.notes:
            log.info("%s", note)
        return Items.of_vectors(self.table.title, (sum(map(len, blocks)), len(places)), blocks)

    def texts(self, place: int) -> NDArray[Any]:
        (cells,) = self.table.read([self.table.names[place]]).values()
        texts = pc.utf8_trim_whitespace(cells.cast(pa.string())).fill_null("")
        return np.array(texts.to_pylist()[self.skip :], str)

    def _numbers(self, place: int, cells: pa.Array, first_row: int) -> NDArray[Any]:
        mark = self.table.decimal_mark or "."
        try:
            if mark == "," and pa.types.is_string(cells.type):
                raise pa.ArrowInvalid
            numbers = np.asarray(cells.cast(pa.float64(), safe=False))
        except pa.ArrowException:
            numbers = read_amounts(pc.utf8_trim_whitespace(cells.cast(pa.string())), mark).values
        if (is_gap := np.isnan(numbers)).any():
            row = int(is_gap.argmax())
            raise DataError(
                f"{self.table.title}, row {first_row + row + 1}, column {self.names[place]!r}: "
                f"{cells[row].as_py()!r} is not a number. Correct it, or name the features' "
                "columns, as in table.csv:1:-1."
            )
        return numbers

    def _is_text(self, place: int) -> bool:
        cells = self._first_cells(place)
        return 2 * sum(map(_is_word, cells)) > len(cells)

    def _is_margin(self, place: int) -> bool:
        """The index that pandas writes, or what a separator at each line's end leaves."""
        is_nameless = self.names[place] in ("", f"Unnamed: {place}")
        is_empty = place == len(self.names) - 1 and not "".join(self._first_cells(place)).strip()
        return (place == 0 and is_nameless) or (is_empty and (is_nameless or not self.is_named))

    def _first_cells(self, place: int) -> list[str]:
        return self.table.first_cells(self.table.names[place])[self.skip : self.skip + _TELLING]


def _is_title(row: Sequence[str]) -> bool:
    """A word or two above the table, with separators to make up the row."""
    cells = [cell for cell in row if cell.strip()]
    return len(cells) <= min(2, len(row) - 2) and _is_word(row[0]) and not _is_number(cells[-1])


def _has_role(name: str) -> bool:
    return bool(_LABEL_NAME.fullmatch(name) or _KEY_NAME.fullmatch(name))


def _has_names(columns: list[list[str]], selection: str | None) -> bool:
    """Words above numbers; or, among words, a name that is asked for or that gives a role."""
    above_numbers = [not _is_number(cells[0]) for cells in columns if _is_number(cells[-1])]
    first = [cells[0].strip() for cells in columns]
    return (
        2 * sum(above_numbers) > len(above_numbers)
        or (selection in first and _is_word(selection))
        or any(map(_has_role, first))
    )


def _counts(names: list[str]) -> bool:
    """Whether a row is 0, 1, 2…, as pandas heads an array, with one other name at either end."""
    for start in (0, 1):
        middle = names[start : max(len(names) - 1, start + 3)]
        if len(middle) >= 3 and middle[0] in ("0", "1"):
            first = int(middle[0])
            if middle == [str(number) for number in range(first, first + len(middle))]:
                return True
    return False


def _is_number(cell: str) -> bool:
    return bool(marks_that_fit(cell))


def _is_word(cell: str) -> bool:
    """Gaps are not: a column of them is an error, and is not passed over."""
    return cell.strip() not in (*GAPS, "NA", "inf", "Inf") and not _is_number(cell)


class Values(NamedTuple):
    title: str
    cells: NDArray[Any]
    """Text, one a row; or a (rows, classes) matrix of 0 and 1."""
    keys: NDArray[Any] | None = None


class StoredView(NamedTuple):
    items: Items
    columns: Columns | None = None
    labels: Values | None = None
    """Those in a table's `label` column."""
    key_names: Sequence[str] = ()
    """A table's columns that may hold its keys. The first is taken."""


def read_view(
    locator: Locator, known: Columns | None, others: Iterable[Locator] = (), *, keep: bool = False
) -> StoredView:
    """Columns that `others` take as labels or keys are no features."""
    source = locator.path
    if isinstance(source, Path) and sentence_splits_of(source).is_file():
        return StoredView(read_paragraphs(locator, None, keep=keep))
    if not is_table(source):
        return StoredView(read_features(locator, keep=keep))
    sheet = FeatureTable.open(locator)
    if len(sheet.names) == 1 and " " in sheet.table.first_cells(sheet.table.names[0])[-1].strip():
        return StoredView(read_features(locator, keep=keep))  # with spaces, as NumPy saves text
    if locator.select is not None:
        places = sheet.select(locator.select)
    else:
        beside = [each.select for each in others if each.select and _is_same(each.path, source)]
        places = sheet.feature_places(known, [n for each in beside for n in sheet.select(each)])
    items, key, label = sheet.features(places), sheet.key_place(), sheet.label_place()
    keys = None if key is None or key in places else sheet.texts(key)
    labels = None if label is None or label in places else Values(items.title, sheet.texts(label))
    return StoredView(replace(items, keys=keys), sheet.columns(places), labels, sheet.key_names())


def read_values(locator: Locator, *, may_be_matrix: bool = False) -> Values:
    title, keys = locator.title, None
    if (phrases := _phrases(locator)) is not None:
        return Values(title, phrases)
    if is_table(locator.path):
        sheet = FeatureTable.open(locator)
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


def as_keys(cells: NDArray[Any], title: str, *others: NDArray[Any]) -> NDArray[Any]:
    """So that 2, 2.0 and "02" are one value, unless these or the `others` are codes."""
    distinct, places = np.unique(cells, return_inverse=True)
    as_code = any(are_codes(each.tolist()) for each in (distinct, *others))
    texts: NDArray[Any] = np.array([key_of(cell, as_code) for cell in distinct.tolist()], str)
    texts = texts[places]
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
    texts = as_keys(cells.reshape(-1), title).reshape(cells.shape) if may_be_matrix else None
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
