"""From a config's tables to encoded splits, with all preprocessing fitted on training rows."""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.data.splits import Rows, identical_notes, split_rows
from stoker.errors import DataError
from stoker.io.tables import Table, TextTable, listed, open_table
from stoker.tasks.tabular.cells import read_cells
from stoker.tasks.tabular.columns import Conventions
from stoker.tasks.tabular.dates import read_seconds
from stoker.tasks.tabular.encoder import Encoded, Encoder
from stoker.tasks.tabular.fitting import fit_inputs
from stoker.tasks.tabular.spec import TabularData
from stoker.tasks.tabular.survey import looks_headerless
from stoker.tasks.tabular.targets import Target, find_target, fit_scale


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
    undeclared = [name for name in table.names if name not in roles]
    inputs = fit_inputs(spec, table, undeclared, selections["train"])
    roles, notes = roles | inputs.roles, notes + inputs.notes
    pa.default_memory_pool().release_unused()

    header = None if spec.header is True else table.names
    is_new = encoder is None
    encoder = encoder or Encoder(
        inputs.quantities, inputs.categories, target, spec.id, Conventions.of(spec), header
    )
    splits = encoder.encode_rows(table, selections, truth)
    del truth
    # A run writes out only held-out rows. A loaded one may be asked for the training rows' ids.
    train = splits.pop("train")
    splits["train"] = train = replace(train, truth=None, ids=None if is_new else train.ids)
    pa.default_memory_pool().release_unused()
    for name, split in spec.held_out().items():
        if split.path is not None:
            splits[name] = encoder.encode(split.path, labelled=True)
            notes += splits[name].notes
            if skipped := splits[name].unlabelled:
                notes.append(f"Left out of {name}, for want of a target: {skipped:,} of its rows.")
    splits = {name: splits[name] for name in ("train", "valid", "test") if name in splits}
    notes += identical_notes({name: _row_hashes(rows) for name, rows in splits.items()}, "row")
    roles = {name: roles[name] for name in table.names}
    return PreparedTables(encoder, splits, [*table.notes, *notes], roles)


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
    columns = read_cells(table, spec.target, Conventions.of(spec))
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
    times = {split.latest for split in spec.held_out().values()}

    @cache
    def column(name: str) -> NDArray[Any]:
        (cells,) = read_cells(table, [name], Conventions.of(spec), usable)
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
