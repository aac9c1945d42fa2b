"""Keeps a few columns of a table as it is read, to refuse it if a row sums up others."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.errors import DataError
from stoker.io.keys import GAPS, listed
from stoker.io.tables.numbers import read_amounts, shown_mark
from stoker.io.tables.summaries import Flags, Floats, Marks, find_summary

LONG = 20_000
"""In a table of more rows, three columns are enough, and more would slow its reading."""
_NUMBERS, _TEXTS, _SAMPLE = 12, 6, 200
# Never enough by itself. It tips the scales where the rows are too few for the arithmetic.
_LABEL = (
    r"^((grand|sub|column) ?)?(totals?|totale|totaal|sum|summe|suma|somme|gesamt(summe|ergebnis)?"
    r"|average|mean|mittelwert|moyenne|итого|合计|合計|总计):?$"
)


def looked_at(count: int, wanted: Sequence[int]) -> list[int]:
    """Of so many columns, those to choose from."""
    return list(dict.fromkeys([*wanted[:1], *range(count)[:24], *range(count)[-8:]]))


class SummaryWatch:
    def __init__(self, first: Mapping[int, pa.Array], mark: str | None) -> None:
        """`first` has the start of some columns, by place, led by the one that was asked for."""
        self._marks: dict[int, str] = {}
        self._variety, texts = {}, []
        for place, cells in first.items():
            cells = cells[:_SAMPLE]
            if is_text := _is_text(cells):
                texts.append(place)
            elif not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
                continue
            own = mark or (is_text and shown_mark(filter(None, cells.to_pylist()))) or "."
            known = (values := _numbers(cells, own))[~np.isnan(values)]
            if 2 * len(known) >= len(cells):
                self._marks[place] = own
                self._variety[place] = len(np.unique(known)) * (known[1:] < known[:-1]).any()
        numeric = list(self._marks)
        numeric = list(dict.fromkeys([*numeric[: _NUMBERS - 4], *numeric[-4:]]))
        texts = [place for place in sorted(texts) if place < 2 or place not in self._marks]
        self._numbers: dict[int, list[Floats]] = {place: [] for place in numeric}
        self._texts: dict[int, list[pa.Array]] = {place: [] for place in texts[:_TEXTS]}
        self._asked, self._rows = next(iter(first)), 0

    @property
    def places(self) -> list[int]:
        return sorted({*self._numbers, *self._texts}) if self._numbers else []

    def narrow(self) -> None:
        kept = [self._asked, *sorted(self._numbers, key=lambda place: -self._variety[place])[:2]]
        self._numbers = {place: each for place, each in self._numbers.items() if place in kept}
        self._texts = {}

    def add(self, block: Mapping[int, pa.Array]) -> None:
        if not self._numbers:
            return
        self._rows += len(block[self.places[0]])
        if self._rows > LONG:
            self.narrow()
        for place, chunks in self._numbers.items():
            chunks.append(_numbers(block[place], self._marks[place]))
        for place, cells in self._texts.items():
            cells.append(pc.utf8_trim_whitespace(block[place].cast(pa.string())).fill_null(""))

    def finish(self, title: str, names: Sequence[str]) -> None:
        if self._rows < 3:
            return
        values = np.empty((self._rows, len(self._numbers)), order="F")
        for column, chunks in zip(values.T, self._numbers.values(), strict=True):
            np.concatenate(chunks, out=column)
            chunks.clear()
            pa.default_memory_pool().release_unused()
        values[np.isinf(values)] = np.nan
        texts = {place: pa.concat_arrays(chunks) for place, chunks in self._texts.items()}
        marks, gaps = _marks_of(values, texts, self._numbers)
        numeric = list(self._numbers)
        if found := find_summary(values, marks):
            row, columns = found.row, [names[n] for n in sorted(numeric[n] for n in found.columns)]
            why = f"has the {found.statistic} of {found.rows:,} other rows in {listed(columns, 5)}"
        elif len(last := np.flatnonzero((marks.is_worded & gaps)[-3:])):
            row, columns, why = self._rows - 3 + int(last[0]), [], "has gaps where no other row has"
        else:
            return
        labels = [
            f"column {names[place]!r}: {text!r} starts"
            for place, cells in texts.items()
            if re.fullmatch(r"\D+", text := cells[row].as_py())
            and pc.sum(pc.equal(cells, text)).as_py() == 1
        ]
        lead = labels[0] if labels else f"column {columns[0]!r}: this is"
        raise DataError(
            f"{title}, row {row + 1}, {lead} a row of totals or statistics, which is no sample. It "
            f"{why}. Remove it and any like it. If it is a sample whose gaps were filled in with "
            "such values, empty those cells."
        )


def _marks_of(
    values: Floats, texts: Mapping[int, pa.Array], numeric: Collection[int]
) -> tuple[Marks, Flags]:
    """And which rows have the only gap of some column."""
    gaps, traits, codes = [*np.isnan(values).T], [], []
    is_worded = np.zeros(len(values), bool)
    for place, cells in texts.items():
        encoded = cells.dictionary_encode()
        words, numbers = encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)
        is_gap, has_no_digit, is_label = (
            np.asarray(pc.match_substring_regex(words, pattern, ignore_case=True))[numbers]
            for pattern in ("^$", "^[^0-9]*$", _LABEL)
        )
        is_single = np.bincount(numbers)[numbers] == 1
        is_worded |= is_label & is_single
        if place in numeric:
            gaps[list(numeric).index(place)] = is_gap
        else:
            gaps.append(is_gap)
            codes.append(np.where(is_gap, -1, numbers))
        traits += [has_no_digit, is_single] if place not in numeric else [has_no_digit]
    traits = [trait for trait in (*gaps, *traits) if 0 < 2 * trait.sum() < len(values)]
    oddness = np.zeros(len(values), np.float32)
    for trait in traits:
        oddness[trait] = np.maximum(oddness[trait], -np.log(2 * trait.mean() * len(traits)))
    lone = [np.zeros_like(is_worded), *(gap for gap in gaps if gap.sum() == 1)]
    return Marks(oddness, is_worded, codes), np.any(lone, 0)


def _is_text(cells: pa.Array) -> bool:
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    return bool(pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _numbers(cells: pa.Array, mark: str) -> Floats:
    """NaN for what is no number. Plain ones take the quick ways."""
    if not _is_text(cells):
        return np.asarray(cells.cast(pa.float64(), safe=False))
    cells = cells.cast(pa.string())
    if mark == ".":
        with suppress(pa.ArrowInvalid):
            return np.asarray(cells.cast(pa.float64()))
    if mark == "." or not pc.any(pc.match_substring(cells, ".")).as_py():
        plain = pc.if_else(pc.is_in(cells, pa.array([*GAPS, "NA"])), None, cells)
        with suppress(pa.ArrowInvalid):
            plain = plain if mark == "." else pc.replace_substring(plain, ",", ".")
            return np.asarray(plain.cast(pa.float64()))
    return read_amounts(pc.utf8_trim_whitespace(cells), mark).values
