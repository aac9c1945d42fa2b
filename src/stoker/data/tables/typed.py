"""Tables whose columns have names and types of their own: Parquet files and frames."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pyarrow as pa

from stoker.data.tables.numbers import as_written
from stoker.data.tables.table import BLOCK_ROWS, Table, block_bytes, explained
from stoker.errors import DataError


class ParquetTable(Table):
    """A Parquet file."""

    def __init__(self, path: Path) -> None:
        from pyarrow import parquet

        self._path = path
        with explained(path):
            names = parquet.read_schema(path).names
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


class LiveTable(Table):
    """Columns in memory: lists, arrays, or pandas or polars series."""

    def __init__(self, columns: Sequence[tuple[object, Any]]) -> None:
        super().__init__("The table", (name for name, _ in columns))
        self._columns = [column for _, column in columns]
        if not columns:
            raise DataError("The table is empty.")
        if len(lengths := {len(column) for column in self._columns}) > 1:
            raise DataError(f"The table's columns differ in length: {sorted(lengths)}.")

    def _read(self, places: list[int]) -> Iterator[list[pa.Array]]:
        columns = [_to_arrow(self._columns[place]) for place in places]
        for start in range(0, len(columns[0]), BLOCK_ROWS):
            yield [column.slice(start, BLOCK_ROWS).combine_chunks() for column in columns]


def _to_arrow(column: Any) -> pa.ChunkedArray:
    with suppress(pa.ArrowException, OverflowError):
        polars = hasattr(column, "to_arrow")
        array = column.to_arrow() if polars else pa.array(column, from_pandas=True)
        if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
            return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    # Mixed types, intervals and periods are read as a CSV file would hold them.
    texts = [None if cell is None else as_written(cell) for cell in column]
    return pa.chunked_array([texts], pa.string())
