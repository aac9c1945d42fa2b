"""Each input column's role and encoding, from the training rows."""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from stoker.data.splits import Rows
from stoker.errors import DataError
from stoker.io.keys import lookalikes
from stoker.io.tables import Table, listed
from stoker.state.seeds import derive_seed
from stoker.tasks.tabular.cells import Cells, read_cells
from stoker.tasks.tabular.columns import Conventions
from stoker.tasks.tabular.features import MOST_LEVELS, Category, Quantity
from stoker.tasks.tabular.roles import infer_role
from stoker.tasks.tabular.spec import TabularData

# Columns are fitted on a sample of a large table, whose raw cells would outweigh its encoding.
_SAMPLE_CELLS = 4_000_000
_SAMPLE_ROWS = (20_000, 200_000)

_MOST_GROUPS = 3

_REASONS = {
    "id": "an identifier",
    "text": "free text or names",
    "empty": "empty in the training rows",
    "constant": "the same in the training rows",
    "group": "the groups that the split keeps apart",
}


@dataclass
class Inputs:
    quantities: list[Quantity] = field(default_factory=list)
    categories: list[Category] = field(default_factory=list)
    roles: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def fit_inputs(spec: TabularData, table: Table, names: list[str], rows: Rows) -> Inputs:
    """These columns, on these rows. Those that have nothing to teach are left out."""
    types = dict(zip(table.require(list(spec.types)), spec.types.values(), strict=True))
    groups = table.require([split.groups for split in spec.held_out().values() if split.groups])
    inputs, left_out = Inputs(), defaultdict(list)
    sample = _sample(rows, len(names), spec.split_seed)
    columns = read_cells(table, names, Conventions.of(spec), sample) if names else []
    while columns:
        cells = columns.pop(0)  # so that each is freed once it is fitted
        name = cells.name
        role: str
        if name in types:
            role = types[name]
        elif name in groups and spec.features is None:
            role = "group"
        else:
            role = _inferred_role(cells, inputs.notes, is_wanted=spec.features is not None)
        if role not in _REASONS and not _add(inputs, cells, role):
            role = "constant"
        inputs.roles[name] = f"left out: {_REASONS[role]}" if role in _REASONS else role
        if role in _REASONS and not (role == "empty" and name.startswith("Unnamed: ")):
            left_out[_REASONS[role]].append(name)
    reasons = [f"Left out, as {why}: {listed(names)}." for why, names in left_out.items()]
    if not inputs.quantities and not inputs.categories:
        raise DataError(" ".join([f"{table.title} has no column to learn from.", *reasons]))
    inputs.notes += reasons
    return inputs


def _inferred_role(cells: Cells, notes: list[str], *, is_wanted: bool) -> str:
    finding = infer_role(cells)
    if finding.remark:
        notes.append(f"Column {cells.name!r} {finding.remark}. data.types changes that.")
    if is_wanted and finding.role in ("id", "text"):
        return "category" if cells.parsed[1].any() else "number"
    return finding.role


def _add(inputs: Inputs, cells: Cells, role: str) -> bool:
    """Whether the column varies, and so is added."""
    if role == "category":
        category = Category.fit(cells)
        inputs.notes += _on_spellings(cells, category)
        if len(category.levels) >= MOST_LEVELS:
            note = f"Column {cells.name!r} keeps its {MOST_LEVELS} commonest values apart."
            inputs.notes.append(note)
        if len(category.levels) <= 1 and category.encode(cells).all():
            return False
        inputs.categories.append(category)
        return True
    if not (quantity := Quantity.fit(cells, role)).width:
        return False
    inputs.quantities.append(quantity)
    column = cells.column
    if role == "number" and pa.types.is_string(cells.values.type) and column.early_mark == ",":
        column.table.note(f"The numbers of {cells.source} are read with a decimal comma.")
    return True


def _on_spellings(cells: Cells, category: Category) -> list[str]:
    """What became of values that differ only in case or typography."""
    notes = []
    for group in lookalikes(cells.levels().keys)[:_MOST_GROUPS]:
        if any(codes := {*map(category.code, group)}):
            fate = "one value" if len(codes) == 1 else "different values"
            notes.append(f"In column {cells.name!r}, {listed(group)} are read as {fate}.")
    return notes


def _sample(rows: Rows, width: int, seed: int) -> Rows:
    size = int(np.clip(_SAMPLE_CELLS // max(width, 1), *_SAMPLE_ROWS))
    if len(rows) <= size:
        return rows
    random = np.random.default_rng(derive_seed(seed, "tabular/sample"))
    return np.sort(random.choice(rows, size, replace=False))
