"""What the name of a table's file says: its format, and its sheet."""

from pathlib import Path

TEXTS = {
    **dict.fromkeys((".csv", ".data", ".test"), ",;\t|"),
    **dict.fromkeys((".tsv", ".tab"), "\t,;|"),
    **dict.fromkeys((".txt", ".dat", ".list", ".lst"), ",;\t| "),
}
"""With the separators that each may have."""
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
PARQUET = (".parquet", ".pq")


def split_sheet(path: Path) -> tuple[Path, str | None]:
    """`sales.xlsx:2024` as the workbook and its sheet. No sheet has a colon in its name."""
    name, _, sheet = path.name.rpartition(":")
    return (path.with_name(name), sheet) if name.lower().endswith(WORKBOOKS) else (path, None)


def table_suffix(path: Path) -> str:
    """In lower case, and without a sheet's name or `.gz`."""
    return Path(split_sheet(path)[0].name.lower().removesuffix(".gz")).suffix
