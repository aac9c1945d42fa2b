"""A labelled table, as it is opened before any split. No torch."""

import json
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.family.data import Hashes, Index, Source, TwoReadings
from stoker.io.tables import Table, TextTable, listed, open_table
from stoker.io.tables.cells import Cells, Conventions, read_cells
from stoker.io.tables.dates import read_moments
from stoker.tasks.tabular.leaks import are_names, find_counters
from stoker.tasks.tabular.roles import (
    first_roles,
    looks_headerless,
)
from stoker.tasks.tabular.signatures import InputHashes, RowHasher, read_and_hash
from stoker.tasks.tabular.spec import TabularData
from stoker.tasks.tabular.targets import (
    TargetColumns,
    doubt_about_kind,
    find_target,
    with_positive,
)

LEFT_OUT_AS = {
    "id": "an identifier",
    "counter": "a count of the rows (data.types makes it an input)",
    "text": "free text or names",
    "wordless": "text in which no word repeats",
    "empty": "empty in the training rows",
    "constant": "the same in the training rows",
    "group": "the groups that the split keeps apart",
}
_LEFT_OUT = {
    "train": "Left out, for want of a target: {0:,} of the {1:,} rows.",
    None: "Left out, for want of a target: {0:,} rows.",
}
_LEFT_OUT_OF = "Left out of {2}, for want of a target: {0:,} of its rows."
_MOST_NAMES = 200_000  # ids that never repeat, which are slow to hash


@dataclass(kw_only=True, eq=False)
class LabelledTable(Source):
    """The rows of a table that have a target. A large one is read again rather than held."""

    noun: ClassVar[str] = "row"

    table: Table
    conventions: Conventions
    target: TargetColumns  # not yet scaled, in a training table
    places: Index  # (rows,) in the table
    truth: NDArray[Any]  # (rows, targets) in the original units, or (rows,) class numbers
    times: Collection[str | None] = ()  # the columns by which the latest rows are held out
    spec: TabularData | None = None  # of the training table
    input_hashes: InputHashes | None = None  # likewise
    train: "LabelledTable | None" = None  # of a held-out one
    doubt: TwoReadings | None = None  # stops a new run. One that has been trained has settled it.
    _read: dict[str, NDArray[Any]] = field(default_factory=dict)
    _is_held: bool = False

    @classmethod
    def of(
        cls,
        table: Table,
        conventions: Conventions,
        target: TargetColumns,
        cells: list[Cells],
        split: str | None,
    ) -> Self:
        """`cells` are those of the target columns."""
        truth = target.read(cells)
        places = target.labelled_rows(truth, table.title)
        if skipped := len(truth) - len(places):
            table.note(_LEFT_OUT.get(split, _LEFT_OUT_OF).format(skipped, len(truth), split))
        places = places.astype(np.int32 if len(truth) < 2**31 else np.int64)  # kept for the run
        return cls(
            title=table.title,
            notes=table.notes,
            table=table,
            conventions=conventions,
            target=target,
            places=places,
            truth=truth[places],
        )

    def __len__(self) -> int:
        return len(self.places)

    def column(self, name: str) -> NDArray[Any]:
        if name not in self._read:
            (cells,) = read_cells(self.table, [name], self.conventions, self.places)
            self._read[name] = read_moments(cells) if name in self.times else _keys(cells)
        return self._read[name]

    @cached_property
    def counters(self) -> dict[str, bool]:
        """The columns that count the rows, each with whether that is all that it can be."""
        assert self.spec is not None
        vouched = self.table.require([*self.spec.types, *(self.spec.features or ())])
        names = [name for name in self.table.names if name not in (*self.declared_roles, *vouched)]
        return find_counters(self.table, names, self.conventions, self.places, self.truth)

    def strata(self) -> NDArray[Any] | None:
        return self.truth if self.target.classes else None

    def id_kinds(self) -> set[str]:
        return {json.dumps((self.train or self).id)}

    def groups(self) -> NDArray[Any] | None:
        """The ids. Most are unique, which is quick to see."""
        return self.column(*self.id) if self.spec and self._id_repeats else None

    def hashes(self) -> Hashes | None:
        kind, hashes, is_telling = (self.train or self)._signature
        if not is_telling:
            return None
        return self.signatures([kind]).get(kind) if self.train else hashes

    def signatures(self, kinds: Collection[str] | None = None) -> dict[str, Hashes]:
        if kinds is None and self.train:
            kinds = self.train.signatures()
        elif kinds is None:
            kinds = [self._signature[0], *(self.id_kinds() if self.has_telling_ids else ())]
        own = dict([self._signature[:2]]) if self.spec and self._signature[0] in kinds else {}
        return own | self._hasher.signatures([kind for kind in kinds if kind not in own])

    @cached_property
    def declared_roles(self) -> dict[str, str]:
        assert self.spec is not None
        return _declared_roles(self.spec, self.table)

    @property
    def _hasher(self) -> RowHasher:
        return RowHasher(self.table, self.conventions, self.places)

    @property
    def id(self) -> dict[str, str]:
        return {name: "category" for name, role in self.declared_roles.items() if role == "id"}

    @cached_property
    def has_telling_ids(self) -> bool:
        """Ids that repeat name something. Others may only number each file's rows."""
        is_short = bool(self.id) and len(self) <= _MOST_NAMES
        return self._id_repeats or (is_short and are_names(self._ids()))

    @cached_property
    def _id_repeats(self) -> bool:
        return bool(self.id) and len((ids := self._ids()).unique()) < len(ids)

    def _ids(self) -> pa.Array:
        (cells,) = read_cells(self.table, [*self.id], self.conventions, self.places)
        return cells.text(gap_words=False).drop_null()

    @cached_property
    def _signature(self) -> tuple[str, Hashes, bool]:
        assert self.input_hashes is not None
        counters = [name for name, is_sure in self.counters.items() if is_sure]
        targets = dict.fromkeys(self.target.names, "category" if self.target.classes else "number")
        chosen = self._hasher.choose(self.input_hashes, counters, targets, self.id)
        self.input_hashes = None
        return chosen

    def hold(self) -> None:
        if not self._is_held:
            self.table.hold()
        self._is_held = True


def open_training(spec: TabularData) -> LabelledTable:
    table = open_table(spec.train, spec.header)
    _check_header(spec, table)
    conventions = Conventions(list(spec.missing), spec.decimal, spec.day_first)
    cells, hashes = read_and_hash(table, conventions, spec.target, _input_roles(spec, table))
    kind = "classes" if spec.kind == "auto" and spec.positive is not None else spec.kind
    target, notes = find_target(cells, kind, spec.labels, isinstance(table, TextTable))
    table.notes += notes
    source = LabelledTable.of(table, conventions, target, cells, "train")
    source.spec, source.input_hashes = spec, hashes
    source.times = {split.ordered_by for split in spec.held_out().values()}
    source.target = with_positive(target, source.truth, spec.positive)
    if kind == "auto" and len(cells) == 1 and not spec.labels:
        source.doubt = doubt_about_kind(cells[0])
    del cells
    pa.default_memory_pool().release_unused()
    return source


def open_held_out(
    spec: TabularData, source: Any, split: str, train: LabelledTable
) -> LabelledTable:
    table = open_like(source, header_of(spec, train.table))
    cells = read_cells(table, train.target.names, train.conventions)
    held_out = LabelledTable.of(table, train.conventions, train.target, cells, split)
    held_out.train = train
    train.doubt = train.doubt or _shared_ids(train, held_out)
    return held_out


def _shared_ids(train: LabelledTable, held_out: LabelledTable) -> TwoReadings | None:
    if not (train.has_telling_ids and held_out.table.find(*train.id)):
        return None
    if not (shared := sorted({*train.column(*train.id)} & {*held_out.column(*train.id)} - {None})):
        return None
    return TwoReadings(
        f"{held_out.title} and {train.title} both have rows with the id {listed(shared, 3)}. If "
        "those are one thing measured several times, put all its rows in one file. If they may "
        "be parted, as in a forecast for known shops, name that column under data.drop, and not "
        "as data.id."
    )


def header_of(spec: TabularData, table: Table) -> list[str] | None:
    return None if spec.header is True else table.names


def open_like(source: Any, header: list[str] | None, optional: Sequence[str] = ()) -> Table:
    """With the training table's `header`, less the `optional` columns if the file is that short."""
    table = open_table(source, header=header is None)
    if header is None or not isinstance(table, TextTable):
        return table
    needed = [name for name in header if name not in optional]
    return open_table(source, needed if len(table.names) == len(needed) else header)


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


def _input_roles(spec: TabularData, table: Table) -> dict[str, str]:
    """As the first rows show them, since no split is known yet."""
    declared = _declared_roles(spec, table)
    types = dict(zip(table.require([*spec.types]), spec.types.values(), strict=True))
    names = [name for name in table.names if name not in declared]
    found = first_roles(table, [*spec.target[:1], *names])  # the first is watched for totals
    roles = {name: types.get(name, found[name]) for name in names}
    named = {*types, *(name for name in names if spec.features and found[name] == "text")}
    return {name: role for name, role in roles.items() if name in named or role not in LEFT_OUT_AS}


def _keys(cells: Cells) -> NDArray[Any]:
    levels = cells.levels()
    return np.array([*levels.keys, None], dtype=object)[levels.codes]
