"""CSV and its kin. chardet names the encoding, CleverCSV the separator, and Arrow reads."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv as arrow

from stoker.data.tables.grids import Header, TextTable
from stoker.data.tables.headers import MOST_ABOVE, Row, filled
from stoker.data.tables.numbers import shown_mark
from stoker.data.tables.table import FIRST_ROWS, explained
from stoker.errors import DataError
from stoker.spreadsheets import TEXTS, table_suffix
from stoker.texts import NOT_TEXT, encoding_of, is_packed, pieces_of

_SNIFFED_CHARACTERS = 16_000
_FIRST_CHARACTERS = 1 << 20
_LONGEST_LINE = 16 << 20


class DelimitedTable(TextTable):
    """A text file of separated cells, perhaps compressed."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        pieces = pieces_of(path, "table")
        self._encoding = encoding_of(next(pieces, b""))
        if is_packed(path):
            deque(pieces, maxlen=0)  # refuses a bomb before Arrow meets it
        lines = self._first_lines()
        self._separator = _separator(lines, TEXTS[table_suffix(path)])
        self._block_bytes = max(1 << 20, 8 * max(map(len, lines), default=0))
        rows, ends = self._split(lines, is_padded=False)
        # To Arrow, a quote is one only at the very start of a cell, and two spaces are two cells.
        self._is_padded = self._separator == " " or any(
            cell[:1] == " " and cell.lstrip()[:1] == '"' for row in rows for cell in row
        )
        if self._is_padded:
            rows, ends = self._split(lines, is_padded=True)
        if "\0" in "".join(rows[0] if rows else ""):
            raise DataError(f"{path} {NOT_TEXT}")
        super().__init__(str(path), rows, header)
        self._lines_above = ends[self._rows_above]
        marks = set(map(shown_mark, zip_longest(*self._first_rows, fillvalue=""))) - {None}
        self.doubts_points = self._separator == ";" or "," in marks
        # Between commas, "1,2" may be a list, and so speaks for its own column alone.
        self.decimal_mark = (
            marks.pop() if len(marks) == 1 and self._separator not in marks else None
        )
        if self._encoding == "cp1252":
            self.note(f"Read {path} as Windows-1252. If its letters look wrong, save it as UTF-8.")

    @contextmanager
    def _open(self) -> Iterator[pa.NativeFile]:
        packing = "gzip" if is_packed(self._path) else None
        try:
            with explained(self._path):
                yield pa.input_stream(self._path, packing)
        except UnicodeError:
            raise DataError(f"{self._path} {NOT_TEXT}") from None

    def _lines(self) -> Iterator[str]:
        with self._open() as stream, io.TextIOWrapper(stream, self._encoding, newline="") as text:
            while line := text.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise DataError(f"{self._path} has a line of over {_LONGEST_LINE >> 20} MB.")
                yield line

    def _first_lines(self) -> list[str]:
        lines, size = [], 0
        for line in self._lines():
            lines.append(line)
            size += len(line)
            if len(lines) >= MOST_ABOVE + FIRST_ROWS or (
                size > _FIRST_CHARACTERS and len(lines) > 4
            ):
                break
        return lines

    def _split(self, lines: list[str], is_padded: bool) -> tuple[list[Row], list[int]]:
        """The rows, and the number of lines before each and after the last."""
        rows, ends = list[Row](), [0]
        reader = csv.reader(lines, delimiter=self._separator, skipinitialspace=is_padded)
        with suppress(csv.Error):  # a cell too long for this reader is left to Arrow
            for row in reader:
                rows.append(row)
                ends.append(reader.line_num)
        return rows, ends

    def _batches(self) -> Iterator[pa.RecordBatch]:
        last_cell = ""
        for batch in self._batched(self._padded_rows()) if self._is_padded else self._parsed():
            last_cell = batch.column(batch.num_columns - 1)[-1].as_py()
            yield batch
        # Both readers let a quote that is never closed swallow the rest of the file.
        if last_cell.endswith(("\n", "\r")) and self._separator in "".join(
            last_cell.splitlines()[1:]
        ):
            raise DataError(f"{self._path}: the quote before {last_cell[:40]!r} is never closed.")

    def _parsed(self) -> Iterator[pa.RecordBatch]:
        ragged = []

        def on_ragged(row: Any) -> str:
            if not row.text.replace(self._separator, "").strip():
                return "skip"
            ragged.append(row)
            return "error"

        read = arrow.ReadOptions(
            use_threads=False,  # rows are numbered, and memory is bounded, only without them
            block_size=self._block_bytes,
            skip_rows=self._lines_above,
            column_names=self._fields,
            encoding=self._encoding.removesuffix("-sig"),  # Arrow drops the mark itself
        )
        parse = arrow.ParseOptions(
            delimiter=self._separator, newlines_in_values=True, invalid_row_handler=on_ragged
        )
        convert = arrow.ConvertOptions(column_types=dict.fromkeys(self._fields, pa.string()))
        with self._open() as stream:
            try:
                with arrow.open_csv(stream, read, parse, convert) as reader:
                    yield from filter(len, reader)
            except pa.ArrowInvalid as error:
                if ragged:
                    number = ragged[0].number - self._lines_above
                    raise self._ragged(number, ragged[0].actual_columns, ragged[0].text) from None
                if place := re.search(r"column #(\d+): Row #(\d+).*invalid UTF8", str(error)):
                    raise DataError(
                        f"{self._path}, row {int(place[2]) - self._lines_above}, column "
                        f"{self.names[int(place[1])]!r}: this cell is not UTF-8, as the file's "
                        "start is. Save the file as UTF-8."
                    ) from None
                if re.search("Empty CSV|Could not skip", str(error)):
                    return
                if "straddl" not in str(error):
                    raise
                raise DataError(
                    f"{self._path} has a quote that is never closed, or a row of over "
                    f"{self._block_bytes >> 20} MB."
                ) from None

    def _padded_rows(self) -> Iterator[Row]:
        reader = csv.reader(self._lines(), delimiter=self._separator, skipinitialspace=True)
        rows = (row for row in reader if reader.line_num > self._lines_above)
        rows = (row for row in rows if filled(row) or len(row) == len(self.names))
        try:
            for number, row in enumerate(rows, 1):
                if len(row) != len(self.names):
                    raise self._ragged(number, len(row), self._separator.join(row))
                yield row
        except csv.Error as error:
            raise DataError(
                f"{self._path}, line {reader.line_num}: {error}. Is a quote never closed?"
            ) from None

    def _ragged(self, number: int, count: int, text: str) -> DataError:
        remedy = (
            "Put quotes around cells that hold the separator, such as numbers with a comma."
            if count > len(self.names)
            else "Complete the row, or remove it if it is a remark."
        )
        return DataError(
            f"{self._path}, row {number}: {count} cell{'s' * (count > 1)}, where the table has "
            f"{len(self.names)} columns separated by {self._separator!r}: {text[:80]!r}. {remedy}"
        )


def _separator(lines: list[str], possible: str) -> str:
    from clevercsv import Detector

    # It is offered only what occurs down to the header, or cells such as a|b|c would outvote that.
    header = next(
        (n for n, line in enumerate(lines) if re.search(r"\S[,;\t|]\S", line)), len(lines)
    )
    top = "".join(lines[: header + 1])
    offered = [each for each in possible.strip(" ") if each in top] or list(possible)
    sample = "".join(lines)[:_SNIFFED_CHARACTERS].replace("\0", "")
    whole_lines = sample[: sample.rfind("\n") + 1] if len(sample) == _SNIFFED_CHARACTERS else ""
    dialect = Detector().detect(whole_lines or sample, delimiters=offered)
    return (dialect and dialect.delimiter) or offered[0]
