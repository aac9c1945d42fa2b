"""The names of tables' files, and delimited text that a spreadsheet opens without running it."""

import re
from pathlib import Path
from typing import IO, Any

TEXTS = {".csv": ",", ".data": ",", ".test": ",", ".txt": ",", ".tsv": "\t", ".tab": "\t"}
"""With the separator of a file that shows none."""
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")

# What starts a formula, unless it is all there is, or it is only the sign of a number.
_FORMULA = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?%?\Z)\s*[=+\-@].", re.DOTALL)


def split_sheet(path: Path) -> tuple[Path, str | None]:
    """`sales.xlsx:2024` as the workbook and its sheet. No sheet has a colon in its name."""
    name, _, sheet = path.name.rpartition(":")
    return (path.with_name(name), sheet) if name.lower().endswith(WORKBOOKS) else (path, None)


def table_suffix(path: Path) -> str:
    """In lower case, and without a sheet's name or `.gz`."""
    return Path(split_sheet(path)[0].name.lower().removesuffix(".gz")).suffix


def as_text(cell: Any) -> Any:
    """Text that would be taken for a formula gets a leading apostrophe. All else is unchanged."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_delimited(table: Any, target: Path | IO[str], separator: str = ",") -> None:
    """A DataFrame, without its index."""
    guarded = table.copy(deep=False)
    for place, dtype in enumerate(table.dtypes):
        if dtype.kind in "OUS":
            cells = table.iloc[:, place]
            if formulas := {c: text for c in cells.unique() if (text := as_text(c)) is not c}:
                guarded.isetitem(place, [formulas.get(cell, cell) for cell in cells])
    guarded.to_csv(target, index=False, sep=separator, header=list(map(as_text, table.columns)))
