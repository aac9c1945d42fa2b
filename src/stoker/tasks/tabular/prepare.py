"""From a config's tables to encoded splits, with all preprocessing fitted on training rows."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.config.splits import Split
from stoker.data.keys import lookalikes
from stoker.data.splits import Rows, count_identical, split_rows
from stoker.data.tables import Table, TextTable, listed, open_table
from stoker.errors import DataError
from stoker.state.seeds import derive_seed
from stoker.tasks.tabular.cells import Cells, read_cells
from stoker.tasks.tabular.columns import Conventions
from stoker.tasks.tabular.dates import read_seconds
from stoker.tasks.tabular.encoder import Encoded, Encoder
from stoker.tasks.tabular.features import MOST_LEVELS, Category, Quantity
from stoker.tasks.tabular.roles import infer_role
from stoker.tasks.tabular.spec import TabularData
from stoker.tasks.tabular.survey import looks_headerless
from stoker.tasks.tabular.targets import Target, find_target, fit_scale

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


@dataclass(frozen=True)
class PreparedTables:
    encoder: Encoder
    splits: dict[str, Encoded]  # "train", then "valid" and "test" where there are any
    notes: list[str]  # what the user should be told
    roles: dict[str, str]  # for each column of the training table, in its order


def prepare(spec: TabularData, encoder: Encoder | None = None) -> PreparedTables:
    """Read, split and encode the tables. A large one is read three times rather than held.

    A run that goes on passes the `encoder` that it began with.
    """
    table = open_table(spec.train, spec.header)
    _check_header(spec, table)
    roles = _declared_roles(spec, table)
    target, truth, notes = _read_target(spec, table)
    selections = _split(spec, table, target, truth, notes)
    if target.kind == "regression":
        target = fit_scale(target, truth[selections["train"]])
    quantities, categories = _fit_inputs(spec, table, selections["train"], roles, notes)
    pa.default_memory_pool().release_unused()

    header = None if spec.header is True else table.names
    is_new = encoder is None
    encoder = encoder or Encoder(
        quantities, categories, target, spec.id, conventions_of(spec), header
    )
    splits = encoder.encode_rows(table, selections, truth)
    del truth
    # A run writes out only held-out rows. A loaded one may be asked for the training rows' ids.
    train = splits.pop("train")
    splits["train"] = train = replace(train, truth=None, ids=None if is_new else train.ids)
    pa.default_memory_pool().release_unused()
    for name, split in _held_out(spec).items():
        if split.path is not None:
            splits[name] = encoder.encode(split.path, labelled=True)
            notes += splits[name].notes
            if skipped := splits[name].unlabelled:
                notes.append(f"Left out of {name}, for want of a target: {skipped:,} of its rows.")
    splits = {name: splits[name] for name in ("train", "valid", "test") if name in splits}
    identical = count_identical({name: _row_hashes(encoded) for name, encoded in splits.items()})
    notes += [
        f"Identical in inputs and target to a {earlier} row: {count:,} of the "
        f"{len(splits[later]):,} {later} rows."
        for (later, earlier), count in identical.items()
    ]
    roles = {name: roles[name] for name in table.names}
    return PreparedTables(encoder, splits, [*table.notes, *notes], roles)


def conventions_of(spec: TabularData) -> Conventions:
    return Conventions(list(spec.missing), spec.decimal, spec.day_first)


def _held_out(spec: TabularData) -> dict[str, Split]:
    return {name: s for name, s in (("valid", spec.valid), ("test", spec.test)) if s is not None}


def _check_header(spec: TabularData, table: Table) -> None:
    if spec.header is True and not all(map(table.find, spec.target)) and looks_headerless(table):
        raise DataError(
            f"{table.title} has no column {listed(spec.target)}, and its first row looks like "
            "data. Set data.header to false, to call the columns 0, 1, …, or to a list of names."
        )
    if not isinstance(spec.header, bool) and not all(map(table.find, spec.header)):
        raise DataError(
            f"data.header is for text files and workbooks. {table.title} names its own columns."
        )


def _declared_roles(spec: TabularData, table: Table) -> dict[str, str]:
    """The roles of the columns that the config keeps from being inputs."""
    roles = dict.fromkeys(table.require(spec.drop), "dropped")
    roles |= dict.fromkeys(table.require([] if spec.id is None else [spec.id]), "id")
    roles |= dict.fromkeys(table.require(spec.target), "target")
    features = table.require(spec.features or [])
    if clash := [name for name in features if name in roles]:
        raise DataError(f"data.features lists {listed(clash)}, but so does target, id or drop.")
    if typed := [name for name in table.require(list(spec.types)) if roles.get(name) == "target"]:
        raise DataError(f"data.types is for inputs. For the target {typed[0]!r}, set data.kind.")
    if spec.features is not None:
        roles = {name: "dropped" for name in table.names if name not in features} | roles
    return roles


def _read_target(spec: TabularData, table: Table) -> tuple[Target, NDArray[Any], list[str]]:
    columns = read_cells(table, spec.target, conventions_of(spec))
    target, notes = find_target(columns, spec.kind, spec.labels, isinstance(table, TextTable))
    truth = target.read(columns)
    del columns
    pa.default_memory_pool().release_unused()
    return target, truth, notes


def _split(
    spec: TabularData, table: Table, target: Target, truth: NDArray[Any], notes: list[str]
) -> dict[str, Rows]:
    """Each split's positions in the table, among the rows that have a target."""
    usable = target.labelled_rows(truth, table.title)
    if skipped := len(truth) - len(usable):
        notes.append(f"Left out, for want of a target: {skipped:,} of the {len(truth):,} rows.")
    times = {split.latest for split in _held_out(spec).values()}

    @cache
    def column(name: str) -> NDArray[Any]:
        (cells,) = read_cells(table, [name], conventions_of(spec), usable)
        if name not in times:
            levels = cells.levels()
            return np.array([*levels.keys, None], dtype=object)[levels.codes]
        values, words = cells.parsed
        return (
            read_seconds(cells, None)
            if words.sum() > np.isfinite(values).sum()
            else cells.numbers()
        )

    classes = truth[usable] if target.classes else None
    parts = split_rows(
        len(usable),
        valid=spec.valid,
        test=spec.test,
        seed=spec.split_seed,
        classes=classes,
        column=column,
    )
    if classes is not None:
        trained = np.bincount(classes[parts["train"]], minlength=len(target.classes))
        if unseen := [label for label, n in zip(target.classes, trained, strict=True) if n == 0]:
            notes.append(f"The split leaves no training row of the class {listed(unseen)}.")
    usable = usable.astype(np.int32 if len(truth) < 2**31 else np.int64)  # kept for the whole run
    return {name: usable[rows] for name, rows in parts.items()}


def _fit_inputs(
    spec: TabularData, table: Table, rows: Rows, roles: dict[str, str], notes: list[str]
) -> tuple[list[Quantity], list[Category]]:
    """Fit the columns that have no role yet, and record the role of each."""
    names = [name for name in table.names if name not in roles]
    types = dict(zip(table.require(list(spec.types)), spec.types.values(), strict=True))
    groups = table.require([split.groups for split in _held_out(spec).values() if split.groups])
    quantities, categories, left_out = [], [], defaultdict(list)
    sample = _sample(rows, len(names), spec.split_seed)
    columns = read_cells(table, names, conventions_of(spec), sample) if names else []
    while columns:
        cells = columns.pop(0)  # so that each is freed once it is fitted
        name = cells.name
        insisted = spec.features is not None or name in types
        role: str
        if name in types:
            role = types[name]
        elif name in groups and not insisted:
            role = "group"
        else:
            finding = infer_role(cells)
            role = finding.role
            if finding.remark:
                notes.append(f"Column {name!r} {finding.remark}. data.types changes that.")
            if insisted and role in ("id", "text"):
                role = "category" if cells.parsed[1].any() else "number"
        if role == "category":
            category = Category.fit(cells)
            if len(category.levels) > 1 or category.encode(cells).min() == 0:
                categories.append(category)
            else:
                role = "constant"
            notes += _on_spellings(cells, category)
            if len(category.levels) >= MOST_LEVELS:
                notes.append(f"Column {name!r} keeps its {MOST_LEVELS} commonest values apart.")
        elif role not in _REASONS:
            if (quantity := Quantity.fit(cells, role)).width:
                quantities.append(quantity)
            else:
                role = "constant"
        roles[name] = f"left out: {_REASONS[role]}" if role in _REASONS else role
        if (
            role == "number"
            and pa.types.is_string(cells.values.type)
            and cells.column.early_mark == ","
        ):
            table.note(f"The numbers of {table.title} are read with a decimal comma.")
        if role in _REASONS and not (role == "empty" and name.startswith("Unnamed: ")):
            left_out[_REASONS[role]].append(name)
    reasons = [f"Left out, as {why}: {listed(names)}." for why, names in left_out.items()]
    if not quantities and not categories:
        raise DataError(" ".join([f"{table.title} has no column to learn from.", *reasons]))
    notes += reasons
    return quantities, categories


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


def _row_hashes(encoded: Encoded) -> NDArray[np.uint64]:
    assert encoded.target is not None
    hashes = np.zeros(len(encoded), dtype=np.uint64)
    arrays = (encoded.numbers, encoded.codes, encoded.target.reshape(len(encoded), -1))
    for start in range(0, len(encoded), 16_384):  # a block's columns stay in the cache
        part = slice(start, start + 16_384)
        mixed = hashes[part]
        for array in arrays:
            for bits in array[part].view(f"u{array.itemsize}").T:
                mixed ^= bits
                mixed *= np.uint64(0x9E3779B97F4A7C15)
                mixed ^= mixed >> np.uint64(32)
    return hashes
