"""What all tables share: blocks of Arrow columns, bound by name."""

import difflib
import re
import unicodedata
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.io.keys import listed

# Blocks are long enough to hide Python's cost per column, and small beside a large table.
BLOCK_ROWS = 65_536
FIRST_ROWS = 500
_HELD_BYTES = 128 << 20


class Table(ABC):
    """Named columns that can be read any number of times."""

    decimal_mark: str | None = None
    """The mark that the file as a whole shows, if it has one writer for all its numbers."""
    doubts_points = False
    """Whether anything in the file suggests that 1.234 may be over a thousand."""

    def __init__(self, title: str, names: Iterable[object]) -> None:
        self.title = title
        self.notes: list[str] = []
        self._is_checked = False  # for rows that sum up others
        self._durations: set[str | None] = set()
        self._held: list[list[pa.Array]] = []
        # Nameless columns are called what pandas calls them, so that a file and its frame agree.
        self.names = [str(name).strip() or f"Unnamed: {i}" for i, name in enumerate(names)]
        self._places = {name: place for place, name in enumerate(self.names)}
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            places = [place for place, name in enumerate(self.names, 1) if name == repeated[0]]
            raise DataError(
                f"{title} has several columns named {repeated[0]!r}: columns {listed(places)}. "
                "Give each a name of its own, in one header row. If the first row holds data and "
                "not names, set data.header to false."
            )

    def note(self, note: str) -> None:
        """Keeps, once, something that the user should know of how the table was read."""
        if note not in self.notes:
            self.notes.append(note)

    def find(self, name: str) -> str | None:
        """The column of that name or else the only one that differs in case or spacing."""
        if name in self._places:
            return name
        alike = [other for other in self.names if loosely(other) == loosely(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, names: Sequence[str]) -> list[str]:
        """The table's own names for these columns. A missing one is an error."""
        found = {name: self.find(name) for name in names}
        claims = Counter(found.values())
        bound = {
            name: own for name, own in found.items() if own and (own == name or claims[own] == 1)
        }
        if absent := [name for name in found if name not in bound]:
            spare = [name for name in self.names if name not in claims]
            nearest = difflib.get_close_matches(absent[0], spare, n=1)
            raise DataError(
                f"{self.title} has no column {listed(absent)}. "
                + (f"Did you mean {nearest[0]!r}? " if nearest else "")
                + f"Its columns are {listed(self.names)}."
                + self._whereabouts(absent[0])
            )
        return [bound[name] for name in names]

    def blocks(self, names: Sequence[str]) -> Iterator[tuple[int, list[pa.Array]]]:
        """Successive blocks of those columns, each with the position of its first row."""
        places = [self._places[name] for name in self.require(names)]
        start = 0
        held = ([block[place] for place in places] for block in self._held)
        for block in held if self._held else self._read(places):
            if len(block[0]):
                yield start, [self._plain(*pair) for pair in zip(names, block, strict=True)]
                start += len(block[0])
        if start == 0:
            raise DataError(f"{self.title} is empty: it has column names but no rows.")

    def read(
        self, names: Sequence[str], rows: NDArray[np.int64] | None = None
    ) -> dict[str, pa.ChunkedArray]:
        """Whole columns, or only these sorted `rows` of them."""
        self.check_summaries(names)
        chunks: list[list[pa.Array]] = []
        for start, block in self.blocks(names):
            if rows is not None:
                first, last = np.searchsorted(rows, [start, start + len(block[0])])
                block = [column.take(rows[first:last] - start) for column in block]
            chunks.append(block)
        return {name: pa.chunked_array([c[i] for c in chunks]) for i, name in enumerate(names)}

    def check_summaries(self, names: Sequence[str]) -> None:  # noqa: B027 (optional)
        """Before these columns are read whole. A text table sees to it in its first pass."""

    def holds_durations(self, name: str) -> bool:
        """Whether the numbers that were read of a column stand for typed durations, in seconds."""
        return bool(self._durations) and self.find(name) in self._durations

    def first_cells(self, name: str) -> list[str]:
        """The start of a column, as text."""
        _, (cells,) = next(self.blocks([name]))
        return [cell or "" for cell in cells[:FIRST_ROWS].cast(pa.string()).to_pylist()]

    def hold(self) -> None:
        """Keeps the cells in memory for later reads, unless they are too many."""
        blocks, size = [], 0
        for block in self._read(list(range(len(self.names)))):
            blocks.append(block)
            if (size := size + sum(column.nbytes for column in block)) > _HELD_BYTES:
                return
        self._held = blocks

    @abstractmethod
    def _read(self, places: list[int]) -> Iterator[list[pa.Array]]: ...

    def _whereabouts(self, name: str) -> str:
        """A sentence on where a column that was not found may be."""
        return ""

    def _plain(self, name: str, column: pa.Array) -> pa.Array:
        """The column as numbers, truth values, moments or plain text."""
        if pa.types.is_dictionary(column.type):
            return self._plain(name, column.dictionary).take(column.indices)
        kind = column.type
        if pa.types.is_duration(kind):
            self._durations.add(self.find(name))
            return pa.array(column.to_numpy(False) / np.timedelta64(1, "s"), from_pandas=True)
        if pa.types.is_float16(kind):
            return column.cast(pa.float32())
        if pa.types.is_primitive(kind) and not pa.types.is_time(kind) and kind != pa.null():
            return column
        try:
            return column.cast(pa.string())
        except pa.ArrowException:
            raise DataError(
                f"{self.title}: column {name!r} holds {kind}, not one number, date or text a row. "
                "Spread it over several columns, or list it under data.drop."
            ) from None


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise DataError(f"{path} cannot be read: {error}") from None


def loosely(name: str) -> str:
    return re.sub(r"[\s_\-\u200b\ufeff]", "", unicodedata.normalize("NFKC", name)).casefold()


def block_bytes(columns: int) -> int:
    """Each column of each block has a fixed cost, so blocks of one size would cost columns²."""
    return min(max(columns << 15, 8 << 20), 128 << 20)
