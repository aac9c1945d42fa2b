"""The cells of one column, read as numbers or as levels, and what counts as a gap."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.io.keys import GAPS, NUMBER, TRUTHS, are_codes, key_of
from stoker.io.tables import Table
from stoker.io.tables.numbers import (
    are_doubtful,
    are_plain_decimals,
    has_marked_number,
    marks_that_fit,
    read_amounts,
    shown_mark,
    telling_cells,
)
from stoker.io.tables.table import FIRST_ROWS

T = TypeVar("T")


@dataclass(frozen=True)
class Conventions:
    """What the config says of all tables' cells."""

    missing: Sequence[str] = ()
    decimal: str | None = None
    day_first: bool | None = None


class Column:
    """Its blocks are read one at a time, and must all be read alike."""

    def __init__(self, table: Table, name: str, conventions: Conventions) -> None:
        self.table, self.name, self.conventions = table, name, conventions
        self._verdicts: dict[object, Any] = {}

    @cached_property
    def proven_mark(self) -> str | None:
        """The decimal mark, where the first rows show it."""
        return self.table.decimal_mark or shown_mark(self.table.first_cells(self.name))

    @cached_property
    def early_mark(self) -> str | None:
        """The decimal mark, where the first rows show it or give no cause to doubt a point."""
        return self.proven_mark or self._usual_mark(self.table.first_cells(self.name))

    @property
    def decimal_mark(self) -> str | None:
        """None if no cell settles it, nor the config. It may take a pass over the table."""
        return self.early_mark or self.settled(self._mark_in) or self.conventions.decimal

    def settled(self, judge: Callable[[pa.Array], T | None]) -> T | None:
        """The first verdict that the judge reaches on a block of the column's text."""
        if judge not in self._verdicts:
            blocks = (cells for _, (cells,) in self.table.blocks([self.name]))
            verdicts = (each for each in map(judge, blocks) if each is not None)
            self._verdicts[judge] = next(verdicts, None)
        verdict: T | None = self._verdicts[judge]
        return verdict

    def _mark_in(self, cells: pa.Array) -> str | None:
        shown = shown_mark(telling_cells(cells))
        return shown or self._usual_mark(cells.drop_null().unique().to_pylist())

    def _usual_mark(self, cells: list[str]) -> str | None:
        is_doubted = self.table.doubts_points or self.conventions.decimal == ","
        return "." if not is_doubted and are_plain_decimals(cells) else None


Floats = NDArray[np.float64]
_Marked = NDArray[np.bool_] | bool

_NUMERIC = rf"{NUMBER}|[+-]?inf(?:inity)?"

_COMMA_DECIMAL = re.compile(r"^([+-]?[0-9]+),([0-9]+)$")
_NAMED = {word: float(truth) for word, truth in TRUTHS.items()} | {
    word: float(word) for end in ("inf", "infinity") for word in (end, f"+{end}", f"-{end}")
}
_MARKS = {".": "point", ",": "comma"}

# Among numbers, dates and formulas these are gaps in any case. Among words they may be meant:
# "NA" is North America, and "None" a kind of garage.
GAP_WORDS = (
    *("na", "n/a", "n.a.", "#n/a", "nan", "none", "null", "missing", "k.a.", "\\n"),
    *("-", "--", "–", "—", "."),
)


@dataclass(frozen=True)
class Levels:
    """A column as its distinct values, sorted by key."""

    keys: list[str]
    spellings: list[str]  # each as it was first written
    codes: NDArray[np.int32]  # (rows,) places in `keys`; -1 for a gap
    as_codes: bool  # whether numbers are kept as they are written, so that 0117 is not 117

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes + 1, minlength=len(self.keys) + 1)[1:]

    def first(self, level: int) -> int:
        """The first cell that holds this level."""
        return int((self.codes == level).argmax())

    @property
    def tally(self) -> dict[str, int]:
        return dict(zip(self.keys, self.counts.tolist(), strict=True))


class _Reading(NamedTuple):
    values: Floats
    words: NDArray[np.bool_]
    units: Mapping[str, int]  # the first cell that is in each: "%", a currency, or "" for none


@dataclass(frozen=True)
class Cells:
    """Some rows of a column, which know where they came from."""

    column: Column
    values: pa.Array | pa.ChunkedArray
    rows: range | NDArray[np.int64]  # each cell's position in the source

    def __len__(self) -> int:
        return len(self.values)

    @property
    def source(self) -> str:
        return self.column.table.title

    @property
    def name(self) -> str:
        return self.column.name

    @property
    def missing(self) -> Sequence[str]:
        return self.column.conventions.missing

    def error(self, cell: int, problem: str) -> DataError:
        """An error about one cell. Rows are counted from 1, below the header."""
        value = self.values[cell].as_py()
        shown = repr(value.strip()[:60]) if isinstance(value, str) else value
        place = f"{self.source}, row {self.rows[cell] + 1}, column {self.name!r}"
        return DataError(f"{place}: {shown} {problem}")

    def not_a(self, cell: int, what: str) -> DataError:
        return self.error(
            cell,
            f"is not {what}. Correct it; or list it under data.missing, if it marks a gap; or "
            "give the column another type under data.types."
            + (" Remove any row of units or second header." if self.rows[cell] == 0 else ""),
        )

    def pieces(self, length: int = 65_536) -> Iterator[Self]:
        for start in range(0, len(self), length):
            part = slice(start, start + length)
            yield replace(self, values=self.values[part], rows=self.rows[part])

    def text(self, gap_words: bool) -> pa.Array:
        """Trimmed text, null for gaps, which include `GAP_WORDS` when asked."""
        text = pc.utf8_trim_whitespace(self.values.cast(pa.string()))
        gap = pc.is_in(text, pa.array([*GAPS, *(word.strip() for word in self.missing)]))
        if gap_words:
            gap = pc.or_(gap, pc.is_in(pc.utf8_lower(text), pa.array(GAP_WORDS)))
        text = pc.if_else(gap, None, text)
        return text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text

    def levels(self, gap_words: bool = False, as_codes: bool | None = None) -> Levels:
        """`as_codes` is what training found. Without it, these cells decide."""
        encoded = self.text(gap_words).dictionary_encode()
        written = encoded.dictionary.to_pylist()
        if (
            any(_COMMA_DECIMAL.fullmatch(text) for text in written)
            and self.column.decimal_mark == ","
        ):
            written = [_COMMA_DECIMAL.sub(r"\1.\2", text) for text in written]
        as_codes = are_codes(written) if as_codes is None else as_codes
        spelled = [key_of(text, as_codes) for text in written]
        keys = sorted(set(spelled) - {key_of(text, as_codes) for text in self.missing})
        places = {key: place for place, key in enumerate(keys)}
        lookup = np.array([*(places.get(key, -1) for key in spelled), -1], dtype=np.int32)
        first = dict(zip(reversed(spelled), reversed(written), strict=True))
        codes = lookup[encoded.indices.fill_null(-1).to_numpy()]
        return Levels(keys, [first[key] for key in keys], codes, as_codes)

    def numbers(self, unit: str | None = None) -> Floats:
        """Finite numbers, NaN for gaps. All else is an error, as is a unit unlike training's."""
        values, words, _ = self._reading
        if words.any():
            raise self._no_number(int(words.argmax()))
        if (infinite := np.isinf(values)).any():
            raise self.error(
                int(infinite.argmax()),
                "is infinite. Correct it, or list it under data.missing to treat it as a gap.",
            )
        self._require_unit(self.unit, "the column has")
        if unit is not None:
            self._require_unit(unit, "training had")
        return values

    def check_size(self, usual: float) -> None:
        """Refuses 1.234 where an assumed mark makes it far smaller, or larger, than `usual`."""
        if not pa.types.is_string(self.values.type) or self.column.proven_mark:
            return
        doubtful = np.flatnonzero(are_doubtful(self.values[:FIRST_ROWS]))
        if len(doubtful) and not telling_cells(self.values):
            ratio = np.median(np.abs(self.parsed[0][doubtful])) / usual
            has_point = "." in self.values[doubtful[0]].as_py()
            is_decimal = has_point == (self.column.decimal_mark == ".")
            if ratio < 0.01 if is_decimal else ratio > 100:
                raise self.error(
                    int(doubtful[0]),
                    f"is ambiguous: read {'with decimals' if is_decimal else 'in thousands'}, it "
                    "is far from training's values. Save the numbers without thousands separators, "
                    "or with a fourth decimal.",
                )

    @property
    def parsed(self) -> tuple[Floats, NDArray[np.bool_]]:
        """The cells that are numbers (NaN elsewhere), and which are neither numbers nor gaps."""
        return self._reading[:2]

    @property
    def unit(self) -> str:
        """The per cent or currency sign that the numbers have, if any."""
        return next(filter(None, self._reading.units), "")

    def _require_unit(self, expected: str, whose: str) -> None:
        """A currency sign may be left off. A bare 12 beside 12% may be 12% or 1,200%."""
        for unit, cell in self._reading.units.items():
            if unit != expected and ("%" in (unit, expected) or (unit and expected)):
                found, usual = (
                    {"": "no per cent sign", "%": "a per cent sign"}.get(
                        each, f"the currency {each}"
                    )
                    for each in (unit, expected)
                )
                raise self.error(cell, f"has {found}, where {whose} {usual}. Write all alike.")

    def _no_number(self, cell: int) -> DataError:
        fits = marks_that_fit(str(self.values[cell]))
        if not fits or (mark := self.column.decimal_mark) in fits:
            return self.not_a(cell, "a number")
        if mark is None:
            return self.error(
                cell,
                "is ambiguous: no other number shows whether that mark stands before decimals or "
                "between thousands. Save the numbers without thousands separators, or train with "
                "data.decimal set to '.' or ','.",
            )
        return self.error(
            cell,
            f"is written for a decimal {_MARKS[fits[0]]}, and other numbers for a decimal "
            f"{_MARKS[mark]}. Write all alike.",
        )

    @cached_property
    def _reading(self) -> _Reading:
        values, words, units = (
            np.empty(len(self)),
            np.zeros(len(self), dtype=bool),
            dict[str, int](),
        )
        markers = [float(m) for m in self.missing if re.fullmatch(_NUMERIC, m.strip().lower())]
        start = 0
        for piece in self.pieces():
            part = slice(start, start := start + len(piece))
            values[part], words[part], signs = piece._parse()
            if markers:
                values[part][np.isin(values[part], markers)] = np.nan
            telling = np.abs(values[part]) > 0  # nothing is nothing in any unit
            for sign, has_it in signs.items():
                if (found := telling & has_it).any():
                    units.setdefault(sign, part.start + int(found.argmax()))
        return _Reading(values, words, units)

    def _parse(self) -> tuple[Floats, _Marked, Mapping[str, _Marked]]:
        """The values, the words, and the cells in each unit. The quickest way that serves."""
        mark = self._decimal_mark()
        if mark == "." and (values := _cast(self.values)) is not None:
            return values, False, {"": True}
        text = self.text(gap_words=True)
        if mark == "." or (mark == "," and not pc.any(pc.match_substring(text, ".")).as_py()):
            pointed = text if mark == "." else pc.replace_substring(text, ",", ".")
            if (values := _cast(pointed)) is not None:
                return values, False, {"": True}
        distinct = text.dictionary_encode()
        spelled, codes = distinct.dictionary, distinct.indices.fill_null(-1).to_numpy()
        values, units = read_amounts(spelled, mark or ".")
        if mark is None:
            values[values != read_amounts(spelled, ",").values] = np.nan
        found = (
            pc.index_in(each, pa.array([*_NAMED])) for each in (spelled, pc.utf8_lower(spelled))
        )
        named = pc.coalesce(*found).fill_null(-1).to_numpy()
        values = np.where(named < 0, values, np.array([*_NAMED.values()])[named])
        signs = {unit: np.append(units == unit, False)[codes] for unit in sorted(set(units))}
        return np.append(values, np.nan)[codes], np.append(np.isnan(values), False)[codes], signs

    def _decimal_mark(self) -> str | None:
        if not pa.types.is_string(self.values.type):
            return "."
        if self.column.early_mark or has_marked_number(self.values):
            return self.column.decimal_mark
        return "."


def read_cells(
    table: Table,
    names: Sequence[str],
    conventions: Conventions,
    rows: NDArray[np.int64] | None = None,
) -> list[Cells]:
    """Whole columns, or these sorted `rows` of them."""
    return [
        Cells(
            Column(table, name, conventions), values, range(len(values)) if rows is None else rows
        )
        for name, values in table.read(names, rows).items()
    ]


def _cast(values: pa.Array) -> Floats | None:
    # Arrow's cast is quick when it succeeds and slow when it fails, so a few cells go first.
    try:
        values[:64].cast(pa.float64(), safe=False)
        return np.asarray(values.cast(pa.float64(), safe=False))
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
        return None
