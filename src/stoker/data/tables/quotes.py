"""Stray quotes, as in `"5 inch`, with which any CSV reader makes one cell of several rows."""

import csv
from collections.abc import Iterable
from pathlib import Path

from stoker.errors import DataError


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
