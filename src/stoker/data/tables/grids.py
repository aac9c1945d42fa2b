"""Tables that are a grid of text, as people keep them: with a title, blank rows and totals."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice

import pyarrow as pa
import pyarrow.compute as pc

from stoker.data.tables.headers import MOST_ABOVE, Row, filled, find_start
from stoker.data.tables.table import Table, block_bytes, listed, loosely
from stoker.data.tables.totals import LAST_ROWS, label_place, sums_up
from stoker.errors import DataError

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
        for batch in self._written_rows():
            waiting.append(batch.select(places))
            size += waiting[-1].get_total_buffer_size()
            if size >= block_bytes(len(places)):
                yield _joined(waiting)
                size = 0
        if waiting:
            yield _joined(waiting)

    def _written_rows(self) -> Iterator[pa.RecordBatch]:
        count, blank, before_blank, last = 0, 0, 0, list[pa.RecordBatch]()
        for batch in self._batches():
            written, first_blank = _without_blank_rows(batch)
            before_blank = before_blank if blank else count + first_blank
            count, blank = count + len(written), blank + len(batch) - len(written)
            if len(written):
                last = [*last[1 - LAST_ROWS :], written[-LAST_ROWS:]]
                yield written
        if blank:
            self.note(
                f"Skipped in {self.title}, as they hold no value: {blank:,} of its rows, of which "
                f"row {before_blank + 1:,} is the first."
            )
        rows = [list(row.values()) for batch in last for row in batch.to_pylist()][-LAST_ROWS:]
        for number, row in enumerate(rows, count - len(rows) + 1):
            self._refuse_totals(number, row)

    def _refuse_totals(self, number: int, row: Row) -> None:
        if (label := label_place(row)) is None:
            return
        if row[label] in self.first_cells(self.names[label])[: number - 1]:  # spares a pass
            return
        whole = pa.Table.from_batches(_without_blank_rows(batch)[0] for batch in self._batches())
        if sums_up(row, label, whole[: number - 1].columns):
            raise DataError(
                f"{self.title}, row {number}, column {self.names[label]!r}: "
                f"{row[label].strip()!r} starts a row of totals, which is no sample. Remove the "
                "row or, if it is data, move it further up."
            )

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


def _joined(batches: list[pa.RecordBatch]) -> list[pa.Array]:
    """Empties the list, so that a block is not held twice."""
    columns = [column.combine_chunks() for column in pa.Table.from_batches(batches).columns]
    batches.clear()
    return columns
