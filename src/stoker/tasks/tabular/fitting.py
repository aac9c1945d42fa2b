"""What is fitted on a table's training rows: which columns are inputs, and their encoding."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from stoker.errors import DataError
from stoker.family.data import Index, Part, derive_seed
from stoker.io.keys import lookalikes
from stoker.io.tables import listed
from stoker.io.tables.cells import Cells, read_cells
from stoker.tasks.tabular.columns import Category, Quantity, has_many_levels
from stoker.tasks.tabular.data import Encoder
from stoker.tasks.tabular.formulas import element_properties
from stoker.tasks.tabular.inputs import Fitted, by_kind
from stoker.tasks.tabular.leaks import copied_target
from stoker.tasks.tabular.means import Means
from stoker.tasks.tabular.roles import infer_role
from stoker.tasks.tabular.source import LEFT_OUT_AS, LabelledTable, header_of
from stoker.tasks.tabular.spec import TabularData
from stoker.tasks.tabular.targets import (
    fit_scale,
)
from stoker.tasks.tabular.words import Text

# Columns are fitted on a sample of a large table, whose raw cells would outweigh its encoding.
_SAMPLE_CELLS = 4_000_000
_SAMPLE_ROWS = (20_000, 200_000)

_PAIRS = {"h:mm": "hours and minutes", "m:ss": "minutes and seconds"}
_MOST_GROUPS = 3
_MOST_ODD_ROWS = 20  # of each block, that join the sample for a column that is constant in it


def fit_encoder(spec: TabularData, train: Part, known: Collection[str] = ()) -> Encoder:
    """`known` columns are inputs of the starting weights, and so of use even if constant."""
    source: LabelledTable = train.source
    if source.doubt is not None:
        raise source.doubt
    target, truth = source.target, source.truth[train.index]
    if target.kind == "regression":
        target, counts = fit_scale(target, truth), []
    else:
        counts = np.bincount(truth, minlength=len(target.classes)).tolist()
    if unseen := [label for label, n in zip(target.classes, counts, strict=True) if n == 0]:
        train.notes.append(f"The split leaves no training row of the class {listed(unseen)}.")
    inputs = _fit_inputs(spec, train, known)
    pa.default_memory_pool().release_unused()
    return Encoder(
        **by_kind(inputs),
        target=target,
        id=spec.id,
        **vars(source.conventions),
        header=header_of(spec, source.table),
        training_rows=len(train),
        class_counts=counts,
        bags=1 if train.bags is None else spec.bags,
        is_varied=True,
    )


def _fit_inputs(spec: TabularData, train: Part, known: Collection[str]) -> list[Fitted]:
    """Columns that have nothing to teach are left out. `train` is told each column's role."""
    source: LabelledTable = train.source
    table, roles = source.table, dict(source.declared_roles)
    names = [name for name in table.names if name not in roles]
    types = dict(zip(table.require(list(spec.types)), spec.types.values(), strict=True))
    groups = table.require([split.groups for split in spec.held_out().values() if split.groups])
    counters = {name: is_sure for name, is_sure in source.counters.items() if name not in types}
    inputs, left_out, copies = [], defaultdict(list), {}
    sample, columns = _sample(source, source.places[train.index], names, spec.split_seed)
    truth = source.truth[np.searchsorted(source.places, sample)]
    while columns:
        cells = columns.pop(0)  # so that each is freed once it is fitted
        name = cells.name
        role: str
        if name in types:
            role = types[name]
        elif name in groups and spec.features is None:
            role = "group"
        else:
            role = _inferred_role(cells, train.notes, is_wanted=spec.features is not None)
        if role == "number" and counters.get(name) and len(names) > 1:
            role = "counter"
        is_wanted = name in types or (role == "text" and spec.features is not None)
        if is_wanted or role not in LEFT_OUT_AS:
            if fitted := _fit_column(cells, role, train):
                inputs.append(fitted)
                if (place := copied_target(cells, role, truth)) is not None:
                    copies[name] = source.target.names[place]
            if fitted or name in known:
                roles[name] = role
                continue
            role = "wordless" if role == "text" else "constant"
        roles[name] = f"left out: {LEFT_OUT_AS[role]}"
        if not (role == "empty" and name.startswith("Unnamed: ")):
            left_out[LEFT_OUT_AS[role]].append(name)
    reasons = [f"Left out, as {why}: {listed(names)}." for why, names in left_out.items()]
    if texts := left_out[LEFT_OUT_AS["text"]]:
        reasons.append(f'To learn from the words, set data.types: {{"{texts[0]}": text}}.')
    if not (inputs or known):
        raise DataError(" ".join([f"{table.title} has no column to learn from.", *reasons]))
    doubtful = [name for name in counters if roles[name] == "number"]
    train.notes.extend(_on_leaks(source, doubtful, copies, is_alone=len(inputs) == 1))
    train.notes.extend(reasons)
    train.roles.update({name: roles[name] for name in table.names})
    return inputs


def _on_leaks(
    source: LabelledTable, counters: list[str], copies: dict[str, str], *, is_alone: bool
) -> list[str]:
    """Names each copy of the target. Stops at what may count the rows, unless it `is_alone`."""
    table, notes = source.table, []
    times = table.require([name for name in source.times if name is not None])
    for name in (name for name in counters if name not in times):
        if not is_alone:
            raise DataError(
                f"{table.title}: column {name!r} is evenly spaced and never repeats. If it counts "
                "the rows, it flatters the scores: list it under data.drop. If it is a "
                f'measurement, set data.types: {{"{name}": number}}.'
            )
        notes.append(f"The only input, {name!r}, may be no more than a count of the rows.")
    return notes + [
        f"Column {name!r} copies the target {target!r}, but for scale, rounding or spelling, so "
        "the scores say little. Unless it is known before the target is, list it under data.drop."
        for name, target in copies.items()
    ]


def _inferred_role(cells: Cells, notes: list[str], *, is_wanted: bool) -> str:
    finding = infer_role(cells)
    if finding.remark:
        notes.append(f"Column {cells.name!r} {finding.remark}. data.types changes that.")
    if is_wanted and finding.role in ("id", "text"):
        if not (cells.parsed[1].any() or finding.role == "text"):
            return "number"
        return "text" if _hardly_repeats(cells) else "category"
    return finding.role


def _hardly_repeats(cells: Cells) -> bool:
    counts = cells.levels().counts
    return bool(counts[counts > 1].sum() < 0.1 * counts.sum())


def _fit_column(cells: Cells, role: str, train: Part) -> Fitted | None:
    """None if the column does not vary."""
    if role == "category":
        return _fit_category(cells, train)
    if role == "text":
        return text if (text := Text.fit(cells)).terms else None
    properties = element_properties() if role == "composition" else None
    if not (quantity := Quantity.fit(cells, role, properties)).width:
        return None
    column = cells.column
    if role == "number" and pa.types.is_string(cells.values.type) and column.early_mark == ",":
        column.table.note(f"The numbers of {cells.source} are read with a decimal comma.")
    if quantity.unit in _PAIRS:
        column.table.note(f"In {cells.name!r}, 3:45 is read as {_PAIRS[quantity.unit]}.")
    return quantity


def _fit_category(cells: Cells, train: Part) -> Category | None:
    category = Category.fit(cells)
    train.notes.extend(_on_spellings(cells, category))
    if has_many_levels(cells.levels()):
        source: LabelledTable = train.source
        rows = source.places[train.index]  # all of them, as a sample has few of each value
        (cells,) = read_cells(source.table, [cells.name], source.conventions, rows)
        levels = cells.levels(as_codes=category.as_codes)
        train.notes.append(
            f"Column {cells.name!r} has {len(levels.keys):,} values. The model sees how common "
            "each is, and the target's mean over its other training rows."
        )
        return replace(category, means=Means.fit(levels, source.truth[train.index]))
    if _hardly_repeats(cells):
        train.notes.append(f"The values of {cells.name!r} hardly repeat, so they teach little.")
    return None if len(category.levels) <= 1 and category.encode(cells).all() else category


def _on_spellings(cells: Cells, category: Category) -> list[str]:
    """What became of values that differ only in case or typography."""
    notes = []
    for group in lookalikes(cells.levels().keys)[:_MOST_GROUPS]:
        if any(codes := {*map(category.code, group)}):
            fate = "one value" if len(codes) == 1 else "different values"
            notes.append(f"In column {cells.name!r}, {listed(group)} are read as {fate}.")
    return notes


def _sample(
    source: LabelledTable, rows: Index, names: list[str], seed: int
) -> tuple[Index, list[Cells]]:
    """The rows to fit on, and their cells. A column that varies at all varies in these."""
    if not names:
        return rows, []
    table, size = source.table, int(np.clip(_SAMPLE_CELLS // len(names), *_SAMPLE_ROWS))
    random = np.random.default_rng(derive_seed(seed, "tabular/sample"))
    sample = rows if len(rows) <= size else np.sort(random.choice(rows, size, replace=False))
    columns = read_cells(table, names, source.conventions, sample)
    flat = [] if sample is rows else [cells for cells in columns if _is_flat(cells.values)]
    odd: list[Index] = []
    for start, block in table.blocks([cells.name for cells in flat]) if flat else ():
        for cells, values in zip(flat, block, strict=True):
            differs = pc.invert(pc.is_in(values, cells.values[:1].combine_chunks()))
            found = start + np.flatnonzero(differs)
            odd.append(found[np.isin(found, rows)][:_MOST_ODD_ROWS])
    if not sum(map(len, odd)):
        return sample, columns
    sample = np.union1d(sample, np.concatenate(odd))
    return sample, read_cells(table, names, source.conventions, sample)


def _is_flat(values: pa.ChunkedArray) -> bool:
    return len(values[:100].unique()) == 1 and len(values.unique()) == 1
