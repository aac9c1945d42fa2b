"""A first look at a table, from which a starter config is written."""

import re
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import DataError
from stoker.io.tables import Header, Table, TextTable, open_table
from stoker.io.tables.numbers import marks_that_fit
from stoker.tasks.tabular.cells import Cells
from stoker.tasks.tabular.columns import Column, Conventions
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
    roles = _roles(table, table.names)
    candidates = [name for name, role in roles.items() if role in ("number", "category")]
    telling = [n for names in _TARGET_NAMES for n in candidates if re.fullmatch(names, n.lower())]
    target = telling[0] if telling else (candidates or table.names)[-1]
    identifier = next((name for name, role in roles.items() if role == "id"), None)
    return Survey(roles, target, identifier, isinstance(table, TextTable) and header is not True)


def looks_headerless(table: Table) -> bool:
    """Whether the names are data: some are numbers, and so are all above columns of numbers."""
    numeric = [name for name in table.names if marks_that_fit(name)]
    if not isinstance(table, TextTable) or not numeric:
        return False
    if len(numeric) > 2 and numeric == [str(place) for place in range(len(numeric))]:
        return False  # as pandas heads the columns of an array
    named = [n for n in table.names if n not in (*numeric, "?") and not n.startswith("Unnamed: ")]
    return not (named and {"number", "id"} & {*_roles(table, named).values()})


def _roles(table: Table, names: list[str]) -> dict[str, Role]:
    _, block = next(table.blocks(names))
    return {
        name: infer_role(Cells(Column(table, name, Conventions()), values, range(len(values)))).role
        for name, values in zip(names, block, strict=True)
    }


def _starts_with_numbers(table: Table) -> bool:
    _, block = next(table.blocks(table.names))
    return any(marks_that_fit(str(values[0])) for values in block)
