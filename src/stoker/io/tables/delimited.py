"""CSV and its kin. Arrow reads the cells, and Python's csv the few layouts that Arrow cannot."""

import csv
import io
import re
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import zip_longest
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv as arrow

from stoker.errors import DataError
from stoker.io.spreadsheets import TEXTS, table_suffix
from stoker.io.tables.grids import MOST_ABOVE, Header, Row, TextTable, filled
from stoker.io.tables.numbers import marks_that_fit, shown_mark
from stoker.io.tables.table import FIRST_ROWS, block_bytes, explained
from stoker.io.text import NOT_TEXT, encoding_of, is_packed, pieces_of


def lines_if_quoted(content: Iterable[bytes]) -> int:
    """0 for content without quotes. Only more lines than rows call for the slow check."""
    has_quotes, lines, piece = False, 0, b""
    for piece in content:
        has_quotes = has_quotes or b'"' in piece
        lines += piece.count(b"\n") or piece.count(b"\r")
    return lines + (not piece.endswith((b"\n", b"\r"))) if has_quotes else 0


def refuse_stray_quotes(path: Path, lines: Iterable[str], separator: str) -> None:
    """A cell of several lines must end with its quote. Within one line, a slip loses no row."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    limit = csv.field_size_limit(2**31 - 1)
    try:
        while True:
            first = reader.line_num + 1
            try:
                if next(reader, None) is None:
                    return
            except csv.Error:
                if reader.line_num > first:
                    raise DataError(
                        f"{path}, line {first}: a cell starts with a quote that is never closed, "
                        f"and would swallow the lines down to {reader.line_num}. Remove the quote."
                    ) from None
    finally:
        csv.field_size_limit(limit)


_UNCLOSED = re.compile(r'(?:^|\t)"(?!(?:[^"\t]|"")*+" *(?:\t|\r*$))')


def quotes_are_text(lines: Callable[[], Iterable[str]]) -> bool:
    """Tabs are often written with no quoting at all. Then every line has as many, and some cell
    only begins with a quote."""
    if not any(map(_UNCLOSED.search, lines())):
        return False
    counts = {line.count("\t") for line in lines() if line.strip()}
    return len(counts) == 1 and 0 not in counts


_SNIFFED_CHARACTERS = 16_000


def find_separator(lines: list[str], possible: str, has_header: bool) -> str:
    if has_header and _is_one_number_column(lines):
        possible = possible.replace(",", "")
    # Offered them all, it would let cells such as a|b|c or [1, 2, 3] outvote the header.
    alike = {separator: _rows_split_alike(lines, separator) for separator in possible}
    offered = [separator for separator in possible if alike[separator] == max(alike.values())]
    if len(offered) == 1:
        return offered[0]
    from clevercsv import Detector

    sample = "".join(lines)[:_SNIFFED_CHARACTERS].replace("\0", "")
    whole_lines = sample[: sample.rfind("\n") + 1] if len(sample) == _SNIFFED_CHARACTERS else ""
    dialect = Detector().detect(whole_lines or sample, delimiters=offered)
    return (dialect and dialect.delimiter) or offered[0]


def split_lines(lines: list[str], separator: str, is_padded: bool) -> tuple[list[Row], list[int]]:
    """The rows, and the number of lines before each and after the last."""
    rows, ends = list[Row](), [0]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_padded)
    with suppress(csv.Error):  # a cell too long for this reader is left to Arrow
        for row in reader:
            rows.append(row)
            ends.append(reader.line_num)
    return rows, ends


def _is_one_number_column(lines: list[str]) -> bool:
    """Under a header without a comma, each line that has one is a number, such as 1,5."""
    with_commas = [line for line in lines if "," in line]
    return bool(with_commas) and "," not in lines[0] and all(map(marks_that_fit, with_commas))


def _rows_split_alike(lines: list[str], separator: str) -> int:
    widths = Counter(map(len, split_lines(lines, separator, is_padded=True)[0]))
    return max((rows for width, rows in widths.items() if width > 1), default=0)


_FIRST_CHARACTERS = 1 << 20
_LONGEST_LINE = 16 << 20


class DelimitedTable(TextTable):
    """A text file of separated cells, perhaps compressed."""

    def __init__(self, path: Path, header: Header) -> None:
        self._path = path
        self._encoding = encoding_of(next(pieces_of(path, "table"), b""))
        # This pass also refuses a packed bomb before Arrow meets it.
        self._unchecked_lines = lines_if_quoted(pieces_of(path, "table"))
        lines = self._first_lines()
        has_both = self._unchecked_lines and all("\t" in line for line in lines[:1])
        self._is_quoted = not (has_both and quotes_are_text(self._lines))
        possible = TEXTS[table_suffix(path)] if self._is_quoted else "\t"
        self._separator = find_separator(lines, possible, header is True)
        self._longest_line = max(map(len, lines), default=0)
        rows, ends = split_lines(lines, self._separator, is_padded=False)
        # To Arrow, a quote is one only at the very start of a cell, and two spaces are two cells.
        self._is_padded = self._separator == " " or any(
            cell[:1] == " " and cell.lstrip()[:1] == '"' for row in rows for cell in row
        )
        if not self._is_quoted:
            rows, ends = [x.rstrip("\r\n").split("\t") for x in lines], [*range(len(lines) + 1)]
            self._is_padded, self._unchecked_lines = False, 0
        elif self._is_padded:
            rows, ends = split_lines(lines, self._separator, is_padded=True)
        if "\0" in "".join(rows[0] if rows else ""):
            raise DataError(f"{path} {NOT_TEXT}")
        super().__init__(str(path), rows, header)
        self._lines_above = ends[self._rows_above]
        # With one column a gap is a blank line. So is what Python's csv may write on Windows.
        self._has_blank_gaps = len(self.names) == 1 and "\r\r\n" not in "".join(lines[:2])
        marks = Counter(filter(None, map(shown_mark, zip_longest(*self._first_rows, fillvalue=""))))
        self.doubts_points = (self._separator == ";" and len(self.names) > 1) or "," in marks
        # Between commas, "1,2" may be a list, and so takes a second column to speak for the file.
        if len(marks) == 1 and marks[self._separator] != 1:
            (self.decimal_mark,) = marks
        if self._encoding == "cp1252":
            self.note(f"Read {path} as Windows-1252. If its letters look wrong, save it as UTF-8.")

    @property
    def _block_bytes(self) -> int:
        """Of the file, parsed at once. Arrow reads many such blocks ahead."""
        return max(block_bytes(len(self.names)) // 8, 8 * self._longest_line)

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

    def _batches(self) -> Iterator[pa.RecordBatch]:
        is_plain = not (self._is_padded or self._has_blank_gaps)
        count = self._lines_above
        for batch in self._parsed() if is_plain else self._batched(self._rows()):
            count += len(batch)
            yield batch
        if self._unchecked_lines > count:
            refuse_stray_quotes(self._path, self._lines(), self._separator)
            self._unchecked_lines = 0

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
            delimiter=self._separator,
            quote_char='"' if self._is_quoted else False,
            newlines_in_values=True,
            invalid_row_handler=on_ragged,
        )
        convert = arrow.ConvertOptions(column_types=dict.fromkeys(self._fields, pa.string()))
        with self._open() as stream:
            try:
                with arrow.open_csv(stream, read, parse, convert) as reader:
                    yield from filter(len, reader)
            except pa.ArrowInvalid as error:
                # Arrow's thread lets go of the handler later, and aborts a Python that is exiting.
                weakref.finalize(on_ragged, (released := threading.Event()).set)
                on_ragged = parse = reader = None  # type: ignore[assignment]
                released.wait(1)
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

    def _rows(self) -> Iterator[Row]:
        """The slow way, for what Arrow would misread."""
        reader = csv.reader(self._lines(), delimiter=self._separator, skipinitialspace=True)
        rows: Iterator[Row] = (row for row in reader if reader.line_num > self._lines_above)
        rows = self._with_gaps(rows) if self._has_blank_gaps else rows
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

    def _with_gaps(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Blank lines are empty cells, but for those at the end."""
        blank = 0
        for row in rows:
            if blank and row:
                self.note(f"{self._path} has one column, so its blank lines are read as gaps.")
                yield from [[""]] * blank
            blank = 0 if row else blank + 1
            yield row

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
