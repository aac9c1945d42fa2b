"""Tables from files and frames, read in blocks of Arrow columns and bound by name.

Nothing here interprets a cell: those of CSV and TSV files stay text, exactly as written.
"""

import difflib
import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import csv

from stoker.errors import DataError

Header = bool | Sequence[str]

_DELIMITERS = {".csv": ",", ".data": ",", ".test": ",", ".txt": ",", ".tsv": "\t", ".tab": "\t"}
# Blocks are long enough to hide Python's cost per column, and small beside a large table.
_BLOCK_ROWS = 65_536
_BLOCK_BYTES = 8 << 20
_HELD_BYTES = 128 << 20


class Table(ABC):
    """Named columns that can be read any number of times."""

    def __init__(self, title: str, names: Iterable[object]) -> None:
        self.title = title
        self._held: list[list[pa.Array]] = []
        # Nameless columns are called what pandas calls them, so that a file and its frame agree.
        self.names = [str(name).strip() or f"Unnamed: {i}" for i, name in enumerate(names)]
        if repeated := [name for name, count in Counter(self.names).items() if count > 1]:
            raise DataError(
                f"{title} has several columns named {repeated[0]!r}. Rename them or, if its first "
                "row holds data and not names, set data.header to false."
            )

    def find(self, name: str) -> str | None:
        """The column of that name or else the only one that differs in case or spacing."""
        if name in self.names:
            return name
        alike = [other for other in self.names if _loosely(other) == _loosely(name)]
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
            titled = len(self.names) == 1 or self.names[-1].startswith("Unnamed: ")
            raise DataError(
                f"{self.title} has no column {listed(absent)}. "
                + (f"Did you mean {nearest[0]!r}? " if nearest else "")
                + f"Its columns are {listed(self.names)}."
                + (" Remove any title or comment above the header." if titled else "")
            )
        return [bound[name] for name in names]

    def blocks(self, names: Sequence[str]) -> Iterator[tuple[int, list[pa.Array]]]:
        """Successive blocks of those columns, each with the position of its first row."""
        places = [self.names.index(name) for name in self.require(names)]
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
        chunks: list[list[pa.Array]] = []
        for start, block in self.blocks(names):
            if rows is not None:
                first, last = np.searchsorted(rows, [start, start + len(block[0])])
                block = [column.take(rows[first:last] - start) for column in block]
            chunks.append(block)
        return {name: pa.chunked_array([c[i] for c in chunks]) for i, name in enumerate(names)}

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

    def _plain(self, name: str, column: pa.Array) -> pa.Array:
        """The column as numbers, truth values, moments or plain text."""
        if pa.types.is_dictionary(column.type):
            return self._plain(name, column.dictionary).take(column.indices)
        kind = column.type
        if pa.types.is_duration(kind):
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


class TextTable(Table):
    """A CSV or TSV file in UTF-8, perhaps compressed."""

    def __init__(self, path: Path, delimiter: str, header: Header) -> None:
        self._path, self._delimiter, self._has_header = path, delimiter, header is True
        with _explained(path), self._open(lambda row: "skip", csv.ReadOptions()) as reader:
            first_row: list[str] = reader.schema.names
        if any("\0" in cell for cell in first_row):
            raise DataError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.")
        if len(first_row) == 1 and (other := re.search(r"[;\t|,]", first_row[0])):
            raise DataError(
                f"{path} seems to be separated by {other[0]!r}. Save it with commas as .csv or "
                "with tabs as .tsv, and with a point for decimals."
            )
        if not isinstance(header, bool) and len(header) != len(first_row):
            raise DataError(
                f"{path} has {len(first_row)} columns, but {len(header)} are expected: "
                f"{listed(header)}."
            )
        names = first_row if header is True else header or range(len(first_row))
        super().__init__(str(path), names)

    def _open(self, on_ragged: Any, read: Any, convert: Any = None) -> Any:
        parse = csv.ParseOptions(
            delimiter=self._delimiter, newlines_in_values=True, invalid_row_handler=on_ragged
        )
        read.use_threads = False  # rows are numbered, and memory is bounded, only without them
        return csv.open_csv(self._path, read, parse, convert)

    def _read(self, places: list[int]) -> Iterator[list[pa.Array]]:
        skip = int(self._has_header)
        for block in _gathered(self._batches(places)):
            yield [block.column(str(place)).combine_chunks()[skip:] for place in places]
            skip = 0

    def _batches(self, places: list[int]) -> Iterator[pa.RecordBatch]:
        ragged = []

        def on_ragged(row: Any) -> str:
            if not row.text.replace(self._delimiter, "").strip():
                return "skip"
            ragged.append(row)
            return "error"

        fields = [str(place) for place in range(len(self.names))]
        wanted = [fields[place] for place in sorted({*places, len(fields) - 1})]
        convert = csv.ConvertOptions(
            include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
        )
        last_cell = ""
        with _explained(self._path):
            try:
                with self._open(on_ragged, csv.ReadOptions(column_names=fields), convert) as reader:
                    for batch in filter(len, reader):
                        last_cell = batch.column(fields[-1])[-1].as_py()
                        yield batch
            except pa.ArrowInvalid:
                if not ragged:
                    raise
                row = ragged[0]
                raise DataError(
                    f"{self._path}, row {row.number - self._has_header}: {row.actual_columns} "
                    f"cells, where the first line has {row.expected_columns}: {row.text[:80]!r}. "
                    "Quote cells that hold the separator, and remove any title above the header."
                ) from None
        # Arrow lets a quote that is never closed swallow the rest of the file without a word.
        if last_cell.endswith("\n") and self._delimiter in last_cell.partition("\n")[2]:
            raise DataError(f"{self._path}: the quote before {last_cell[:40]!r} is never closed.")


class ParquetTable(Table):
    """A Parquet file."""

    def __init__(self, path: Path) -> None:
        from pyarrow import parquet

        self._path = path
        with _explained(path):
            names = parquet.read_schema(path).names
        self._fields = [name for name in names if not name.startswith("__index_level_")]
        super().__init__(str(path), self._fields)

    def _read(self, places: list[int]) -> Iterator[list[pa.Array]]:
        from pyarrow import parquet

        fields = [self._fields[place] for place in places]
        length = min(_BLOCK_ROWS, max(1024, _BLOCK_BYTES // (8 * len(fields))))
        # Buffered, or a whole row group, which may be the whole file, is loaded at once.
        with (
            _explained(self._path),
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
        for start in range(0, len(columns[0]), _BLOCK_ROWS):
            yield [column.slice(start, _BLOCK_ROWS).combine_chunks() for column in columns]


def open_table(source: Any, header: Header = True) -> Table:
    """The table in a file, a pandas or polars frame, a dict of columns or a list of dicts.

    `header` concerns text files: `False` names the columns "0", "1", …, and a list names them.
    """
    if isinstance(source, Table):
        return source
    if isinstance(source, str | os.PathLike):
        return _open_file(Path(source), header)
    if hasattr(source, "get_columns"):  # polars
        return LiveTable([(column.name, column) for column in source.get_columns()])
    if hasattr(source, "items"):
        columns = list(source.items())  # a pandas frame, or a mapping
        if all(isinstance(cell, str) or not hasattr(cell, "__len__") for _, cell in columns):
            columns = [(name, [cell]) for name, cell in columns]  # a single row
        if all(hasattr(column, "__len__") and not isinstance(column, str) for _, column in columns):
            return LiveTable(columns)
    if isinstance(source, Sequence) and all(isinstance(row, Mapping) for row in source):
        names = dict.fromkeys(name for row in source for name in row)
        return LiveTable([(name, [row.get(name) for row in source]) for name in names])
    raise DataError(
        f"A table is a path, a DataFrame, a dict of columns or a list of dicts; this "
        f"{type(source).__name__} is none of them."
    )


def listed(values: Sequence[object], most: int = 20) -> str:
    """Values as a message shows them, cut short where they are many."""
    more = f" and {len(values) - most:,} more" if len(values) > most else ""
    return ", ".join(map(repr, values[:most])) + more


def _open_file(path: Path, header: Header) -> Table:
    if not path.is_file():
        raise DataError(f"{path} is {'a folder, not a table' if path.is_dir() else 'not there'}.")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in (".parquet", ".pq"):
        return ParquetTable(path)
    if suffix in _DELIMITERS:
        return TextTable(path, _DELIMITERS[suffix], header)
    raise DataError(f"{path}: save the table as .csv, .tsv (either may end in .gz) or .parquet.")


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        if isinstance(error, UnicodeDecodeError) or "invalid UTF8" in str(error):
            cause = "is not UTF-8 text. Save it as CSV in UTF-8."
        elif "Empty CSV" in str(error):
            cause = "is empty: it has no rows."
        elif "straddl" in str(error):
            cause = "has a row of over 1 MB, or a quote that is never closed."
        else:
            cause = f"cannot be read: {error}"
        raise DataError(f"{path} {cause}") from None


def _gathered(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    waiting, size = [], 0
    for batch in batches:
        waiting.append(batch)
        size += batch.get_total_buffer_size()
        if size >= _BLOCK_BYTES:
            yield pa.Table.from_batches(waiting)
            waiting, size = [], 0
    if waiting:
        yield pa.Table.from_batches(waiting)


def _to_arrow(column: Any) -> pa.ChunkedArray:
    with suppress(pa.ArrowException, OverflowError):
        polars = hasattr(column, "to_arrow")
        array = column.to_arrow() if polars else pa.array(column, from_pandas=True)
        if not isinstance(getattr(array.type, "value_type", array.type), pa.BaseExtensionType):
            return array if isinstance(array, pa.ChunkedArray) else pa.chunked_array([array])
    # Mixed types, intervals and periods are read as a CSV file would hold them.
    return pa.chunked_array([[None if cell is None else str(cell) for cell in column]], pa.string())


def _loosely(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()
