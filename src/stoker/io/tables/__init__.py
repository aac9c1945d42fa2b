"""Tables from files and frames, read in blocks of Arrow columns and bound by name.

Nothing here interprets a cell: those of text files and workbooks stay text.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.io.keys import listed
from stoker.io.spreadsheets import PARQUET, TEXTS, WORKBOOKS, split_sheet, table_suffix
from stoker.io.tables.delimited import DelimitedTable
from stoker.io.tables.grids import Header, TextTable
from stoker.io.tables.sheets import SheetTable
from stoker.io.tables.table import Table
from stoker.io.tables.typed import LiveTable, ParquetTable

__all__ = ["Header", "Table", "TextTable", "listed", "open_table"]


def open_table(source: Any, header: Header = True) -> Table:
    """The table in a file, a pandas or polars frame, a dict of columns or a list of dicts.

    `header` concerns text files and workbooks: `False` names the columns "0", "1", …, and a list
    names them.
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


def _open_file(source: Path, header: Header) -> Table:
    path, sheet = split_sheet(source)
    if not path.is_file():
        raise DataError(f"{path} is {'a folder, not a table' if path.is_dir() else 'not there'}.")
    suffix = table_suffix(path)
    if suffix in PARQUET:
        return ParquetTable(path)
    if suffix in TEXTS:
        return DelimitedTable(path, header)
    if suffix in WORKBOOKS:
        return SheetTable(path, sheet, header)
    raise DataError(
        f"{path}: save the table as .csv, .tsv (either may end in .gz), .xlsx or .parquet."
    )
