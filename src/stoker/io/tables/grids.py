"""Tables that are a grid of text, as people keep them: with a title, blank rows and totals."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from stoker.errors import DataError
from stoker.io.keys import listed
from stoker.io.tables.numbers import marks_that_fit
from stoker.io.tables.table import Table, block_bytes, loosely
from stoker.io.tables.watch import SummaryWatch, looked_at

Row = Sequence[str]

MOST_ABOVE = 100


def filled(row: Row) -> list[str]:
    return [text for cell in row if (text := cell.strip())]


def find_start(rows: Sequence[Row], has_header: bool) -> int | None:
    """The place of the header, or else of the first row of data. None if all rows are blank.

    In any doubt this is the first row: a missing column is then reported, and no data is skipped.
    """
    rows = rows[: 2 * MOST_ABOVE]
    counts = [len(filled(row)) for row in rows]
    written = [place for place, count in enumerate(counts) if count]
    if not written:
        return None
    lengths = Counter(len(rows[place]) for place in written)
    length = max((n for n, times in lengths.items() if times > 1), default=len(rows[written[-1]]))
    full = min(length, max(counts))

    def is_aside(place: int) -> bool:
        row, count = rows[place], counts[place]
        if row[0].strip().lower() in ("sep=", "sep=;", "sep=,"):
            return True
        if not has_header:  # a thin row may be data, but not a line without any separator
            return len(row) == 1 and length > 2
        if row[0].startswith("#") and len(row) != length:
            return True
        if count >= full or (count == full - 1 and len(row) == length and not row[0].strip()):
            return False  # pandas gives its index no name
        is_set_apart = counts[place + 1 : place + 2] == [0]
        return count <= max(2, full / 2) or len(row) < length or is_set_apart

    start = next((place for place in written if not is_aside(place)), written[0])
    if not has_header or start == written[0]:
        return start
    names = filled(rows[start])
    if not any(map(marks_that_fit, names)):
        return start
    # Years may head columns, but only under a bare title is that likelier than a row of data.
    is_titled = max(counts[:start]) == 1 and full > 2 and not marks_that_fit(names[0])
    return start if is_titled else written[0]


Header = bool | Sequence[str]

_BATCH_CELLS = 200_000
_BLANK = " \t\r\n\xa0-"  # a row of dashes is a rule under the header, or its units


class TextTable(Table):
    """A table whose cells are all text, and whose header is one of its rows or none."""

    def __init__(self, title: str, first_rows: Sequence[Row], header: Header) -> None:
        start = find_start(first_rows, has_header=header is True)
        if start is None:
            raise DataError(f"{title} is empty: it has no rows.")
        self._rows_above = start + (header is True)
        self._first_rows = [
            row for row in first_rows[self._rows_above :] if any(map(str.strip, row))
        ]
        if header is True:
            names = self._fitted(first_rows[start])
        else:
            width = len(first_rows[start])
            names = [str(place) for place in range(width)] if header is False else list(header)
            if len(names := self._fitted(names)) != width:
                raise DataError(
                    f"{title} has {width} columns, but {len(names)} are expected: {listed(names)}."
                )
        super().__init__(title, names)
        self._may_have_blanks = True
        if above := [" ".join(cells)[:40] for row in first_rows[:start] if (cells := filled(row))]:
            self.note(f"Skipped above the table in {title}: {listed(above, 3)}.")

    def first_cells(self, name: str) -> list[str]:
        place = self._places[self.require([name])[0]]
        return [row[place] for row in self._first_rows if place < len(row)]

    @abstractmethod
    def _batches(self) -> Iterator[pa.RecordBatch]:
        """All the cells below the header."""

    def _read(self, places: list[int]) -> Iterator[list[pa.Array]]:
        waiting, size = [], 0
        for batch in self._written_rows(places):
            waiting.append(batch.select(places))
            size += waiting[-1].get_total_buffer_size()
            if size >= block_bytes(len(places)):
                yield _concatenated(waiting)
                size = 0
        if waiting:
            yield _concatenated(waiting)

    def _written_rows(self, wanted: list[int]) -> Iterator[pa.RecordBatch]:
        """The first pass to its end also looks for rows that sum up others."""
        if not self._may_have_blanks:
            yield from self._batches()
            return
        count, blank, before_blank, watch = 0, 0, 0, None
        for batch in self._batches():
            written, first_blank = _without_blank_rows(batch)
            before_blank = before_blank if blank else count + first_blank
            count, blank = count + len(written), blank + len(batch) - len(written)
            if len(written) and not self._is_checked:
                if watch is None:
                    first = {n: written.column(n) for n in looked_at(len(self.names), wanted)}
                    watch = SummaryWatch(first, self.decimal_mark)
                watch.add({place: written.column(place) for place in watch.places})
            if len(written):
                yield written
        if blank:
            self.note(
                f"Skipped in {self.title}, as they hold no value: {blank:,} of its rows, of which "
                f"row {before_blank + 1:,} is the first."
            )
        if watch:
            watch.finish(self.title, self.names)
        self._is_checked, self._may_have_blanks = True, blank > 0

    def _fitted(self, names: Row) -> list[str]:
        """The names, with or without the empty last cells that stray separators make."""
        row = self._first_rows[0] if self._first_rows else names
        if filled(row[len(names) :]) or filled(names[len(row) :]):
            return list(names)
        return [*names[: len(row)], *[""] * (len(row) - len(names))]

    def _whereabouts(self, name: str) -> str:
        for number, row in enumerate(self._first_rows[:MOST_ABOVE], 1):
            if loosely(name) in map(loosely, row):
                return f" That name is in row {number} below those: remove what stands above it."
        if len(self.names) == 1:
            return " Columns are separated by commas, semicolons, tabs or bars."
        return ""

    @cached_property
    def _fields(self) -> list[str]:
        return [str(place) for place in range(len(self.names))]

    def _batched(self, rows: Iterable[Row]) -> Iterator[pa.RecordBatch]:
        """Rows of the table's width, turned into columns."""
        rest = iter(rows)
        while some := list(islice(rest, max(_BATCH_CELLS // len(self.names), 100))):
            columns = [pa.array(cells, pa.string()) for cells in zip(*some, strict=True)]
            yield pa.record_batch(columns, self._fields)


def _without_blank_rows(batch: pa.RecordBatch) -> tuple[pa.RecordBatch, int]:
    """And the place of the first that was blank."""
    if batch.num_columns == 1:  # there, an empty cell is a gap
        return batch, 0
    blank = pa.scalar(True)
    for place in range(batch.num_columns):
        blank = pc.and_(blank, pc.equal(pc.utf8_trim(batch.column(place), _BLANK), ""))
        if not blank.true_count:
            return batch, 0
    return batch.filter(pc.invert(blank)), pc.index(blank, True).as_py()


def _concatenated(batches: list[pa.RecordBatch]) -> list[pa.Array]:
    """Empties the list, so that a block is not held twice."""
    columns = [column.combine_chunks() for column in pa.Table.from_batches(batches).columns]
    batches.clear()
    return columns
