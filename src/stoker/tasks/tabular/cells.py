"""The cells of one column, read as numbers or as levels, and what counts as a gap."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.data.keys import NUMBER, key_of
from stoker.errors import DataError

Floats = NDArray[np.float64]

_NUMERIC = rf"{NUMBER}|[+-]?inf(?:inity)?"

GAPS = ("", "?", "n/a", "N/A", "#N/A", "nan", "NaN", "<NA>", "NaT", "NULL", "#DIV/0!", "#VALUE!")
# Among numbers, dates and formulas these are gaps in any case. Among words they may be meant:
# "NA" is North America, and "None" a kind of garage.
GAP_WORDS = ("na", "n/a", "n.a.", "#n/a", "nan", "none", "null", "-", "--", "–", "—", ".")


@dataclass(frozen=True)
class Levels:
    """A column as its distinct values, sorted by key."""

    keys: list[str]
    spellings: list[str]  # each as it was first written
    codes: NDArray[np.int32]  # (rows,) places in `keys`; -1 for a gap

    @property
    def counts(self) -> NDArray[np.int64]:
        return np.bincount(self.codes + 1, minlength=len(self.keys) + 1)[1:]

    def first(self, level: int) -> int:
        """The first cell that holds this level."""
        return int((self.codes == level).argmax())


@dataclass(frozen=True)
class Cells:
    """Some rows of a column, which know where they came from."""

    source: str
    name: str
    values: pa.Array | pa.ChunkedArray
    rows: range | NDArray[np.int64]  # each cell's position in the source
    missing: Sequence[str] = ()

    def __len__(self) -> int:
        return len(self.values)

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
            "give the column another type under data.types.",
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

    def levels(self, gap_words: bool = False) -> Levels:
        encoded = self.text(gap_words).dictionary_encode()
        written = encoded.dictionary.to_pylist()
        spelled = [key_of(text) for text in written]
        keys = sorted(set(spelled) - {key_of(text) for text in self.missing})
        places = {key: place for place, key in enumerate(keys)}
        lookup = np.array([*(places.get(key, -1) for key in spelled), -1], dtype=np.int32)
        first = dict(zip(reversed(spelled), reversed(written), strict=True))
        return Levels(
            keys, [first[k] for k in keys], lookup[encoded.indices.fill_null(-1).to_numpy()]
        )

    def numbers(self) -> Floats:
        """Finite numbers, NaN for gaps. Anything else is an error."""
        values, words = self.parsed
        if words.any():
            cell = int(words.argmax())
            if re.search(r"\d[,'\s]\d", str(self.values[cell])):
                raise self.error(
                    cell,
                    "is not a plain number. Write a point for decimals and nothing between "
                    "thousands, or give the column another type under data.types.",
                )
            raise self.not_a(cell, "a number")
        if (infinite := np.isinf(values)).any():
            raise self.error(
                int(infinite.argmax()),
                "is infinite. Correct it, or list it under data.missing to treat it as a gap.",
            )
        return values

    @cached_property
    def parsed(self) -> tuple[Floats, NDArray[np.bool_]]:
        """The cells that are numbers (NaN elsewhere), and which are neither numbers nor gaps."""
        values, words = np.empty(len(self)), np.zeros(len(self), dtype=bool)
        start = 0
        for piece in self.pieces():
            part = slice(start, start := start + len(piece))
            values[part], words[part] = piece._parse()
        markers = [float(m) for m in self.missing if re.fullmatch(_NUMERIC, m.strip().lower())]
        if markers:
            values[np.isin(values, markers)] = np.nan
        return values, words

    def _parse(self) -> tuple[Floats, NDArray[np.bool_] | bool]:
        # Arrow's cast is quick when it succeeds and slow when it fails, so a few cells go first.
        try:
            self.values[:64].cast(pa.float64(), safe=False)
            return np.asarray(self.values.cast(pa.float64(), safe=False)), False
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            text = pc.utf8_lower(self.text(gap_words=True))
        text = pc.replace_substring(text, "−", "-")
        for word, digit in (("true", "1"), ("false", "0")):
            text = pc.if_else(pc.equal(text, word), digit, text)
        numeric = pc.match_substring_regex(text, f"^(?:{_NUMERIC})$")
        values = pc.if_else(numeric, text, None).cast(pa.float64())
        return np.asarray(values), ~np.asarray(numeric.fill_null(True))
