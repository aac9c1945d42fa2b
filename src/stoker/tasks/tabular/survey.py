"""A first look at a table, from which a starter config is written."""

import re
from dataclasses import dataclass
from pathlib import Path

from stoker.data.keys import NUMBER
from stoker.data.tables import Header, Table, TextTable, open_table
from stoker.errors import DataError
from stoker.tasks.tabular.cells import Cells
from stoker.tasks.tabular.roles import Role, infer_role

# The surest first.
_TARGET_NAMES = ("target|label", "class|outcome|y", "survived|churn|fraud", ".*(price|_value)")


@dataclass(frozen=True)
class Survey:
    roles: dict[str, Role]
    target: str  # a guess: a column with a telling name, or else the last that could be one
    id: str | None
    headerless: bool  # if so, the columns are named as under `header: false`


def survey(path: Path, header: Header = True) -> Survey:
    """The roles of a table's columns, judged on its first block of rows."""
    try:
        table = open_table(path, header)
    except DataError:
        table = open_table(path, header=False)  # a first row of data may repeat a value
        if header is not True or not _starts_with_numbers(table):
            raise
        header = False
    if header is True and looks_headerless(table):
        table, header = open_table(path, header=False), False
    _, block = next(table.blocks(table.names))
    roles = {
        name: infer_role(Cells(table.title, name, values, range(len(values)))).role
        for name, values in zip(table.names, block, strict=True)
    }
    candidates = [name for name, role in roles.items() if role in ("number", "category")]
    telling = [n for names in _TARGET_NAMES for n in candidates if re.fullmatch(names, n.lower())]
    target = telling[0] if telling else (candidates or table.names)[-1]
    identifier = next((name for name, role in roles.items() if role == "id"), None)
    return Survey(roles, target, identifier, isinstance(table, TextTable) and header is not True)


def looks_headerless(table: Table) -> bool:
    """Whether the names are data: some are numbers, and so are all above columns of numbers."""
    numeric = [name for name in table.names if re.fullmatch(NUMBER, name)]
    if not isinstance(table, TextTable) or not numeric:
        return False
    if len(numeric) > 2 and numeric == [str(place) for place in range(len(numeric))]:
        return False  # as pandas heads the columns of an array
    _, block = next(table.blocks(table.names))
    return not any(
        infer_role(Cells(table.title, name, values, range(len(values)))).role in ("number", "id")
        for name, values in zip(table.names, block, strict=True)
        if name not in numeric and name != "?" and not name.startswith("Unnamed: ")
    )


def _starts_with_numbers(table: Table) -> bool:
    _, block = next(table.blocks(table.names))
    return any(re.fullmatch(NUMBER, str(values[0]).strip()) for values in block)
