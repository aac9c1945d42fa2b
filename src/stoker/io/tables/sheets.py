"""A sheet of an Excel or OpenDocument workbook, read by calamine."""

import zipfile
import zlib
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa

from stoker.errors import DataError
from stoker.io.keys import listed
from stoker.io.tables.grids import MOST_ABOVE, Header, TextTable
from stoker.io.tables.numbers import as_written
from stoker.io.tables.table import FIRST_ROWS
from stoker.io.text import check_archive

_MOST_UNPACKED_BYTES = 2 << 30


class SheetTable(TextTable):
    """The values that the cells hold, whatever they are formatted to show. Kept in memory."""

    def __init__(self, path: Path, name: str | None, header: Header) -> None:
        from python_calamine import CalamineError

        try:
            _check_packed_size(path)
            sheet, notes = _sheet(path, name)
        except (CalamineError, OSError, zipfile.BadZipFile, zlib.error, RuntimeError) as error:
            raise DataError(
                f"{path} cannot be read as a workbook: {error}. {_remedy(error)}"
            ) from None
        grid = sheet.to_python()
        first_rows = [[*map(_text, row)] for row in grid[: MOST_ABOVE + FIRST_ROWS]]
        super().__init__(f"{path}:{name}" if name else str(path), first_rows, header)
        if path.suffix.lower() != ".ods":
            _fill_merged(grid, sheet, self._rows_above)
        self._cells = list(self._batched([*map(_text, row)] for row in grid[self._rows_above :]))
        self.notes += notes
        for name, *cells in zip(self.names, *grid[self._rows_above :], strict=False):
            if {*map(type, cells)} - {str} == {timedelta}:
                self._durations.add(name)

    def _batches(self) -> Iterator[pa.RecordBatch]:
        return iter(self._cells)


def _fill_merged(grid: list[list[Any]], sheet: Any, rows_above: int) -> None:
    """A cell that is merged down over several rows of data is the value of each."""
    top, left = sheet.start
    for (first, column), (last, _) in sheet.merged_cell_ranges:
        first, column = first - top, column - left
        if rows_above <= first < len(grid) and 0 <= column < len(grid[first]):
            for below in range(first + 1, min(last - top + 1, len(grid))):
                if grid[below][column] != "" or grid[first][column] == "":
                    break
                grid[below][column] = grid[first][column]


def _check_packed_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):  # .xls is not packed
        return
    with zipfile.ZipFile(path) as archive:
        if check_archive(path, archive) > _MOST_UNPACKED_BYTES:
            raise DataError(
                f"{path} unpacks to over {_MOST_UNPACKED_BYTES >> 30} GB. Save it as CSV."
            )
        # This reads no further than the stated sizes, so one that is understated fails at once.
        if damaged := archive.testzip():
            raise zipfile.BadZipFile(f"its part {damaged} is damaged")


def _sheet(path: Path, name: str | None) -> tuple[Any, list[str]]:
    """The sheet of that name, or else the only visible one that holds a table; and notes."""
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with CalamineWorkbook.from_path(path) as book:
        known = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
        if name is None:
            names = [sheet.name for sheet in known if sheet.visible == SheetVisibleEnum.Visible]
        elif not (names := [s.name for s in known if s.name.casefold() == name.casefold()]):
            raise DataError(
                f"{path} has no sheet {name!r}, only {listed([s.name for s in known])}."
            )
        has_merges = path.suffix.lower() != ".ods"  # calamine does not read those
        sheets = [
            sheet
            for each in names
            if (sheet := book.get_sheet_by_name(each, load_merged_cells=has_merges)).height
        ]
    if not sheets:
        raise DataError(f"{path}{f':{name}' if name else ''} is empty: it has no rows.")
    tables = [sheet for sheet in sheets if min(sheet.height, sheet.width) > 1] or sheets
    if len(tables) > 1:
        raise DataError(
            f"{path} has a table on each of the sheets {listed([sheet.name for sheet in tables])}. "
            f"Name one after the file, as in '{path.name}:{tables[0].name}'."
        )
    notes = [f"Read the sheet {tables[0].name!r} of {path}, as no other holds a table."]
    return tables[0], notes if len(sheets) > 1 else []


def _text(cell: Any) -> str:
    if type(cell) is str:
        return cell
    return as_written(cell.total_seconds() if type(cell) is timedelta else cell)


def _remedy(error: Exception) -> str:
    if "Cell limit" in str(error):
        return "Delete any stray cell far from the table, or save the sheet as CSV."
    return "Save it again as .xlsx without a password, or as CSV."
