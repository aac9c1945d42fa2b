"""A first config for a table, from a first look at it."""

import re
import textwrap
from dataclasses import dataclass
from pathlib import Path

from stoker.errors import DataError
from stoker.family.config import commented, path_from, scalar
from stoker.io.tables import Header, Table, TextTable, open_table
from stoker.io.tables.numbers import marks_that_fit
from stoker.tasks.tabular.columns import Role, first_roles, looks_headerless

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
    roles = first_roles(table, table.names)
    candidates = [name for name, role in roles.items() if role in ("number", "category")]
    telling = [n for names in _TARGET_NAMES for n in candidates if re.fullmatch(names, n.lower())]
    target = telling[0] if telling else (candidates or table.names)[-1]
    identifier = next((name for name, role in roles.items() if role == "id"), None)
    return Survey(roles, target, identifier, isinstance(table, TextTable) and header is not True)


def _starts_with_numbers(table: Table) -> bool:
    _, block = next(table.blocks(table.names))
    return any(marks_that_fit(str(values[0])) for values in block)


_MOST_NAMES = 40
_OPTIONS = """
# The defaults train a good model. To go further:
# model: {type: mlp, hidden: [256, 256], dropout: 0.1}
# optimizer: {type: adamw, lr: 1e-3}
# epochs: 30
"""


def starter(data: Path | None, folder: Path) -> str:
    found = survey(data) if data else None
    lines = [
        "task: tabular",
        "data:",
        commented(
            f"  train: {path_from(folder, data) if data else 'table.csv'}", "CSV, Excel or Parquet"
        ),
        commented(f"  target: {scalar(found.target) if found else 'price'}", "a guess: check it"),
        commented("  valid: 0.1", "picks the weights"),
        commented("  test: 0.1", "scored once, at the end; a file serves too"),
    ]
    if found is None:
        return "\n".join([*lines, _OPTIONS])
    if found.id is not None:
        lines.append(commented(f"  id: {scalar(found.id)}", "copied to the predictions"))
    if found.headerless:
        lines.append(commented("  header: false", "the columns are numbered from 0"))
    lines.append("  # The other columns, as found. `types` and `drop` change that.")
    inputs = {k: role for k, role in found.roles.items() if k not in (found.target, found.id)}
    for role in dict.fromkeys(inputs.values()):
        names = [scalar(name) for name in inputs if inputs[name] == role]
        fate = "" if role in ("number", "category", "date", "formula") else " (left out)"
        listing = ", ".join(names[:_MOST_NAMES]) + ", …" * (len(names) > _MOST_NAMES)
        lines += textwrap.wrap(
            f"{role}{fate}: {listing}", 96, initial_indent="  #   ", subsequent_indent="  #     "
        )
    return "\n".join([*lines, _OPTIONS])
