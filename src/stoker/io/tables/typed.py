"""Tables whose columns have names and types of their own: Parquet files and frames."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.errors import DataError
from stoker.io.tables.numbers import as_written
from stoker.io.tables.table import BLOCK_ROWS, Table, block_bytes, explained
from stoker.io.tables.watch import LONG, SummaryWatch, looked_at
from stoker.io.text import check_growth, most_unpacked

_SHORT_TEXT = 256


class TypedTable(Table):
    """It is checked for rows that sum up others where whole columns are read, as labels are.

    So the batches that a program hands to `predict` cost nothing more.
    """

    _length: int

    def check_summaries(self, names: Sequence[str]) -> None:
        if not self._is_checked and self._length:
            places = looked_at(len(self.names), [self._places[n] for n in self.require(names)])
            watch = SummaryWatch(dict(zip(places, next(self._read(places)), strict=True)), None)
            if self._length > LONG:
                watch.narrow()
            for block in self._read(places) if (places := watch.places) else ():
                watch.add(dict(zip(places, block, strict=True)))
            watch.finish(self.title, self.names)
        self._is_checked = True


class ParquetTable(TypedTable):
    """A Parquet file."""

    def __init__(self, path: Path) -> None:
        from pyarrow import parquet

        self._path = path
        with explained(path):
            names = parquet.read_schema(path).names
            _check_size(path, metadata := parquet.read_metadata(path))
        self._length = metadata.num_rows
        self._fields = [name for name in names if not name.startswith("__index_level_")]
        super().__init__(str(path), self._fields)

    def _read(self, places: list[int]) -> Iterator[list[pa.Array]]:
        from pyarrow import parquet

        fields = [self._fields[place] for place in places]
        length = min(BLOCK_ROWS, max(1024, block_bytes(len(fields)) // (8 * len(fields))))
        # Buffered, or a whole row group, which may be the whole file, is loaded at once.
        with (
            explained(self._path),
            parquet.ParquetFile(self._path, buffer_size=1 << 16, pre_buffer=False) as file,
        ):
            for batch in file.iter_batches(length, columns=fields, use_threads=False):
                yield [batch.column(field) for field in fields]


def _check_size(path: Path, metadata: Any) -> None:
    """A run of equal cells takes a few bytes, however long it is, and however long its text."""
    packed, groups = path.stat().st_size, [*map(metadata.row_group, range(metadata.num_row_groups))]
    size = sum(group.total_byte_size for group in groups)
    for place in range(metadata.num_columns):
        column, chunks = metadata.schema.column(place), [group.column(place) for group in groups]
        # A cell counts for the least that CSV takes, which spares flags that are nearly all off.
        size += 2 * sum(chunk.num_values for chunk in chunks)
        check_growth(path, packed, size)
        if column.physical_type == "FIXED_LEN_BYTE_ARRAY":
            size += column.length * metadata.num_rows
        elif column.physical_type == "BYTE_ARRAY" and column.path == column.name:
            most = sum(chunk.total_uncompressed_size * chunk.num_values for chunk in chunks)
            is_doubtful = size + most > most_unpacked(packed)
            size += _repeated_bytes(path, metadata, place) if is_doubtful else 0
        check_growth(path, packed, size)


def _repeated_bytes(path: Path, metadata: Any, place: int) -> int:
    """Of a column's text, where it is spelled out from a dictionary that has any long entry."""
    from pyarrow import parquet

    name, size = metadata.schema.column(place).name, 0
    options = {"metadata": metadata, "read_dictionary": [name], "buffer_size": 1 << 16}
    with parquet.ParquetFile(path, pre_buffer=False, **options) as file:
        for group in range(metadata.num_row_groups):
            for batch in file.iter_batches(BLOCK_ROWS, [group], [name], use_threads=False):
                if not pa.types.is_dictionary((cells := batch.column(0)).type):
                    break
                lengths = pc.binary_length(cells.dictionary)
                if (pc.max(lengths).as_py() or 0) <= _SHORT_TEXT:
                    break  # the first block comes with the whole dictionary
                size += pc.sum(lengths.take(cells.indices)).as_py() or 0
    return size


class LiveTable(TypedTable):
    """Columns in memory: lists, arrays, or pandas or polars series."""

    def __init__(self, columns: Sequence[tuple[object, Any]]) -> None:
        super().__init__("The table", (name for name, _ in columns))
        self._columns = [column for _, column in columns]
        if not columns:
            raise DataError("The table is empty.")
        if len(lengths := {len(column) for column in self._columns}) > 1:
            raise DataError(f"The table's columns differ in length: {sorted(lengths)}.")
        (self._length,) = lengths

    def _read(self, places: list[int]) -> Iterator[list[pa.Array]]:
        columns = [_to_arrow(self._columns[place]) for place in places]
        for start in range(0, len(columns[0]), BLOCK_ROWS):
            yield [column.slice(start, BLOCK_ROWS).combine_chunks() for column in columns]


def _mixes_zones(column: Any) -> bool:
    """Whether some of its moments have an offset and some none. Arrow would give all one."""
    if getattr(column, "dtype", None) not in (None, np.dtype(object)):
        return False
    moments = (cell for cell in column if isinstance(cell, datetime) and cell == cell)
    return len({moment.tzinfo is None for moment in moments}) > 1


def _to_arrow(column: Any) -> pa.ChunkedArray:
    with suppress(pa.ArrowException, OverflowError):
        polars = hasattr(column, "to_arrow")
        array = column.to_arrow() if polars else pa.array(column, from_pandas=True)
        is_mixed = not polars and pa.types.is_timestamp(array.type) and _mixes_zones(column)
        kind = getattr(array.type, "value_type", array.type)
        if not (is_mixed or isinstance(kind, pa.BaseExtensionType)):
            return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    # Mixed types, intervals and periods are read as a CSV file would hold them.
    texts = [None if cell is None else as_written(cell) for cell in column]
    return pa.chunked_array([texts], pa.string())
