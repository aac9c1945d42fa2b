"""The names of tables' files, and delimited text that a spreadsheet opens without running it."""

import re
from contextlib import nullcontext
from itertools import groupby
from pathlib import Path
from typing import IO, Any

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


_FLOATS = ("float32", "float64")
_BLOCK_CELLS = 1 << 19
# What starts a formula, unless it is all there is, or it is only the sign of a number.
_FORMULA = re.compile(r"(?![+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?%?\Z)\s*[=+\-@].", re.DOTALL)


def escape_formula(cell: Any) -> Any:
    """Text that would be taken for a formula gets a leading apostrophe. All else is unchanged."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def write_delimited(table: Any, target: Path | IO[str], separator: str = ",") -> None:
    """A DataFrame, without its index. Arrow joins the cells, several times as fast as pandas."""
    import pyarrow as pa
    import pyarrow.compute as pc

    opened = target.open("w", encoding="utf-8") if isinstance(target, Path) else nullcontext(target)
    with opened as file:
        file.write(separator.join(_quoted(str(name), separator) for name in table.columns) + "\n")
        step, spans = _BLOCK_CELLS // (table.shape[1] + 1) + 1, _spans(list(table.dtypes))
        for start in range(0, len(table), step):
            block = table.iloc[start : start + step]
            columns = [_texts(block.iloc[:, span], separator) for span in spans]
            lines = pc.binary_join_element_wise(*columns, separator)
            lines = pc.if_else(pc.equal(lines, ""), pa.scalar('""'), lines)  # not a blank line
            file.write(_joined(lines, len(lines), "\n")[0].as_py() + "\n")


def _spans(dtypes: list[Any]) -> list[slice]:
    """Neighbouring floats of one type, such as a thousand probabilities, are spelled at once."""
    kinds = [str(dtype) if str(dtype) in _FLOATS else place for place, dtype in enumerate(dtypes)]
    runs = [list(run) for _, run in groupby(range(len(kinds)), kinds.__getitem__)]
    return [slice(run[0], run[-1] + 1) for run in runs]


def _joined(texts: Any, count: int, separator: str) -> Any:
    """Each `count` texts as one."""
    import numpy as np
    import pyarrow as pa
    import pyarrow.compute as pc

    starts = np.arange(0, len(texts) + 1, count)
    whole = texts.combine_chunks() if isinstance(texts, pa.ChunkedArray) else texts
    return pc.binary_join(pa.ListArray.from_arrays(starts, whole), separator)


def _texts(columns: Any, separator: str) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    width = columns.shape[1]
    cells = columns.to_numpy().ravel() if width > 1 else columns.iloc[:, 0]
    if cells.dtype.kind in "iuf" and cells.dtype.itemsize > 2:
        numbers = pa.array(cells, from_pandas=True)
        texts = numbers.cast(pa.string())
        if cells.dtype.kind == "f" and pc.any(pc.equal(numbers, pc.trunc(numbers))).as_py():
            is_whole = pc.utf8_is_digit(pc.utf8_ltrim(texts, "-"))  # 3.0 stays a float
            texts = pc.if_else(is_whole, pc.binary_join_element_wise(texts, ".0", ""), texts)
        texts = texts.fill_null("")
        return _joined(texts, width, separator) if width > 1 else texts
    codes, distinct = cells.factorize()  # -1 for a gap
    spelled = [_quoted(text, separator) for text in distinct.astype(str).tolist()]
    return pa.array([*spelled, ""], pa.string()).take(codes % (len(spelled) + 1))


def _quoted(text: str, separator: str) -> str:
    text = str(escape_formula(text))
    is_plain = not (separator in text or '"' in text or "\n" in text or "\r" in text)
    return text if is_plain else '"' + text.replace('"', '""') + '"'
