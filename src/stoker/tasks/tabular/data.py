"""From a table's rows to a model's inputs: the source, and its encoder."""

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.family.data import Hashes, Index, Part, Source, TwoReadings
from stoker.io.tables import Table, TextTable, listed, open_table
from stoker.tasks.tabular.cells import Cells, Column, Conventions, read_cells
from stoker.tasks.tabular.columns import (
    Category,
    Quantity,
    Remarks,
    first_roles,
    looks_headerless,
)
from stoker.tasks.tabular.config import TabularData
from stoker.tasks.tabular.dates import read_seconds, shared_offset
from stoker.tasks.tabular.leaks import find_counters
from stoker.tasks.tabular.signatures import RowHasher
from stoker.tasks.tabular.targets import (
    Label,
    TargetColumns,
    doubt_about_kind,
    find_target,
    with_positive,
)

UNFAMILIAR = "unfamiliar"
"""The last column of predictions, where any row has an input unlike those trained on."""

LEFT_OUT_AS = {
    "id": "an identifier",
    "counter": "a count of the rows (data.types makes it an input)",
    "text": "free text or names",
    "empty": "empty in the training rows",
    "constant": "the same in the training rows",
    "group": "the groups that the split keeps apart",
}
_LEFT_OUT = {
    "train": "Left out, for want of a target: {0:,} of the {1:,} rows.",
    None: "Left out, for want of a target: {0:,} rows.",
}
_LEFT_OUT_OF = "Left out of {2}, for want of a target: {0:,} of its rows."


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
    train: "LabelledTable | None" = None  # of a held-out one
    doubt: TwoReadings | None = None  # about the target's kind, which a trained run has settled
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
            self._read[name] = _moments(cells) if name in self.times else _keys(cells)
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

    def groups(self) -> NDArray[Any] | None:
        """The ids. Most are unique, which is quick to see."""
        return self.column(*self._id) if self._id_repeats else None

    def hashes(self) -> Hashes | None:
        _, hashes, is_telling = self._signature
        return hashes if is_telling else None

    def signatures(self, kinds: Collection[str] | None = None) -> dict[str, Hashes]:
        if kinds is not None:
            return self._hasher.signatures(kinds)
        if self.train:
            return self._hasher.signatures(self.train.signatures())
        kind, hashes, _ = self._signature
        return {kind: hashes} | self._hasher.signatures([json.dumps(self._id)] * self._id_repeats)

    @cached_property
    def comparable(self) -> dict[str, Hashes]:
        """What should not be in two splits, by what to call it."""
        train = self.train or self
        nouns = {train._signature[0]: "row"} if train.hashes() is not None else {}
        nouns[json.dumps(train._id)] = "id"
        return {nouns[kind]: each for kind, each in self.signatures().items() if kind in nouns}

    @cached_property
    def declared_roles(self) -> dict[str, str]:
        assert self.spec is not None
        return _declared_roles(self.spec, self.table)

    @property
    def _hasher(self) -> RowHasher:
        return RowHasher(self.table, self.conventions, self.places)

    @property
    def _id(self) -> dict[str, str]:
        return {name: "category" for name, role in self.declared_roles.items() if role == "id"}

    @cached_property
    def _id_repeats(self) -> bool:
        if not self._id:
            return False
        (cells,) = read_cells(self.table, [*self._id], self.conventions, self.places)
        ids = cells.text(gap_words=False).drop_null()
        return len(ids.unique()) < len(ids)

    @cached_property
    def _signature(self) -> tuple[str, Hashes, bool]:
        assert self.spec is not None
        names = [name for name in self.table.names if name not in self.declared_roles]
        roles: dict[str, str] = {**first_roles(self.table, names)} if names else {}
        types = zip(self.table.require([*self.spec.types]), self.spec.types.values(), strict=True)
        roles |= {name: role for name, role in types if name in roles}
        counters = {name for name, is_sure in self.counters.items() if is_sure}
        roles |= {name: "counter" for name in counters if roles[name] == "number"}
        inputs = {name: role for name, role in roles.items() if role not in LEFT_OUT_AS}
        targets = dict.fromkeys(self.target.names, "category" if self.target.classes else "number")
        return self._hasher.choose(inputs, targets, self._id)

    def hold(self) -> None:
        if not self._is_held:
            self.table.hold()
        self._is_held = True


def open_training(spec: TabularData) -> LabelledTable:
    table = open_table(spec.train, spec.header)
    _check_header(spec, table)
    _declared_roles(spec, table)  # a mistake in the config is told before any cell is read
    conventions = Conventions(list(spec.missing), spec.decimal, spec.day_first)
    cells = read_cells(table, spec.target, conventions)
    kind = "classes" if spec.kind == "auto" and spec.positive is not None else spec.kind
    target, notes = find_target(cells, kind, spec.labels, isinstance(table, TextTable))
    table.notes += notes
    source = LabelledTable.of(table, conventions, target, cells, "train")
    source.spec = spec
    source.times = {split.latest for split in spec.held_out().values()}
    source.target = with_positive(target, source.truth, spec.positive)
    if kind == "auto" and len(cells) == 1 and not spec.labels:
        source.doubt = doubt_about_kind(cells[0])
    del cells
    pa.default_memory_pool().release_unused()
    return source


def open_held_out(
    spec: TabularData, source: Any, split: str, train: LabelledTable
) -> LabelledTable:
    table = _open_like(source, header_of(spec, train.table))
    cells = read_cells(table, train.target.names, train.conventions)
    held_out = LabelledTable.of(table, train.conventions, train.target, cells, split)
    held_out.train = train
    return held_out


def header_of(spec: TabularData, table: Table) -> list[str] | None:
    return None if spec.header is True else table.names


def _open_like(source: Any, header: list[str] | None, optional: Sequence[str] = ()) -> Table:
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


def _keys(cells: Cells) -> NDArray[Any]:
    levels = cells.levels()
    return np.array([*levels.keys, None], dtype=object)[levels.codes]


def _moments(cells: Cells) -> NDArray[Any]:
    values, words = cells.parsed
    if words.sum() <= np.isfinite(values).sum():
        return cells.numbers()
    shared_offset(cells)
    return read_seconds(cells, None)


@dataclass(frozen=True)
class Encoded:
    """Rows of a table, ready for a model."""

    numbers: NDArray[np.float32]  # (rows, number_count), scaled and finite
    codes: NDArray[np.signedinteger[Any]]  # (rows, categories), int8 or int16
    target: NDArray[Any] | None  # (rows, targets) standardised float32, or (rows,) class numbers
    truth: NDArray[Any] | None  # as `target`, but in the original units; not kept for training rows
    rows: Index  # (rows,) positions in the source
    ids: pa.ChunkedArray | None  # (rows,) as the source has them
    index: pd.Index | None = None  # a pandas source's, so that predictions line up with its rows
    notes: Sequence[str] = ()  # on how `Encoder.encode` read the source
    part: Part | None = None  # where it read a labelled one
    unfamiliar: Remarks | None = None  # of rows to predict, if there is any to remark on

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True, kw_only=True)
class Encoder:
    """All that training learned about the columns, and all that prediction needs."""

    quantities: list[Quantity]
    categories: list[Category]
    target: TargetColumns
    id: str | None
    missing: list[str]
    decimal: str | None = None
    day_first: bool | None = None
    header: list[str] | None  # the columns of text files, where these have no header row
    training_rows: int
    class_counts: list[int]
    first_number_count: int = 0  # of the run that its weights began in, if that is another

    def __post_init__(self) -> None:
        scaled = len(self.targets) if self.target.kind == "regression" else 0
        if not (len(self.target.mean) == len(self.target.scale) == scaled):
            raise ValueError("each target needs a mean and a scale")

    @property
    def conventions(self) -> Conventions:
        return Conventions(self.missing, self.decimal, self.day_first)

    @property
    def targets(self) -> list[str]:
        return self.target.names

    @property
    def classes(self) -> list[Label]:
        return self.target.classes

    @property
    def columns(self) -> list[Quantity | Category]:
        return [*self.quantities, *self.categories]

    @property
    def number_count(self) -> int:
        return sum(quantity.width for quantity in self.quantities)

    @property
    def cardinalities(self) -> list[int]:
        """The number of codes of each category column, 0 included."""
        return [category.cardinality for category in self.categories]

    @property
    def width(self) -> int:
        """The model's `in_features`."""
        return self.number_count + sum(self.cardinalities)

    def encode(self, source: Any, labelled: bool) -> Encoded:
        """Every row of a file or frame, in order; if `labelled`, those that have a target."""
        table = _open_like(source, self.header, () if labelled else self.targets)
        table.require([*self._inputs, *(self.targets if labelled else ())])
        if not labelled:
            index = source.index if isinstance(source, pd.DataFrame) else None
            return replace(self._encode_all(table), index=index, notes=table.notes)
        cells = read_cells(table, self.targets, self.conventions)
        opened = LabelledTable.of(table, self.conventions, self.target, cells, None)
        del cells
        part = Part(opened, opened.usable())
        encoded = self.encode_rows(opened, {"new": part.index})["new"]
        return replace(encoded, notes=table.notes, part=part)

    def cells(self, source: Any, names: Sequence[str]) -> dict[str, Cells]:
        """Whole columns of a file or frame of inputs, as they are written."""
        table = _open_like(source, self.header, self.targets)
        return dict(zip(names, read_cells(table, names, self.conventions), strict=True))

    def encode_rows(
        self, source: LabelledTable, indices: Mapping[str, Index]
    ) -> dict[str, Encoded]:
        """Several sorted selections of rows, in one pass and straight into their final arrays."""
        table, numbers, codes = source.table, {}, {}
        selections = {name: source.places[index] for name, index in indices.items()}
        for name, rows in selections.items():
            numbers[name], codes[name] = self._empty(len(rows))
        ids: dict[str, list[pa.Array]] = {name: [] for name in selections}
        columns, id_column = self._columns(table)
        for start, block in table.blocks([*self._inputs, *id_column]):
            for name, rows in selections.items():
                part = slice(*np.searchsorted(rows, [start, start + len(block[0])]))
                if part.start == part.stop:
                    continue
                picks = pa.array(rows[part] - start)
                picked = [values.take(picks) for values in block]
                self._fill(columns, picked, rows[part], numbers[name][part], codes[name][part])
                ids[name] += picked[len(columns) :]
        pa.default_memory_pool().release_unused()
        encoded = {}
        for name, rows in selections.items():
            known = source.truth[indices[name]]
            target = self.target.standardise(known)
            row_ids = pa.chunked_array(ids[name]) if id_column else None
            encoded[name] = Encoded(numbers[name], codes[name], target, known, rows, row_ids)
        return encoded

    def frame(
        self, encoded: Encoded, values: NDArray[Any], with_target: bool = False
    ) -> pd.DataFrame:
        """Predictions in the original units and labels, after the rows' ids.

        `values` holds standardised outputs (rows, targets) or probabilities (rows, classes).
        """
        values = np.asarray(values).reshape(len(encoded), len(self.classes or self.targets))
        predicted, given = self.target.predicted(values), {}
        if encoded.ids is not None:
            given[str(self.id)] = encoded.ids.to_pandas(integer_object_nulls=True)
        if with_target and encoded.truth is not None:
            given |= self.target.true(encoded.truth)
        if encoded.unfamiliar is not None:
            predicted[UNFAMILIAR] = encoded.unfamiliar
        given = {f"input_{name}" if name in predicted else name: v for name, v in given.items()}
        table = pd.DataFrame(given | predicted)
        return table if encoded.index is None else table.set_axis(encoded.index)

    @property
    def _inputs(self) -> list[str]:
        return [column.name for column in self.columns]

    def _encode_all(self, table: Table) -> Encoded:
        """In one pass, without knowing the number of rows."""
        parts, ids = [], []
        columns, id_column = self._columns(table)
        for start, block in table.blocks([*self._inputs, *id_column]):
            parts.append((*self._empty(len(block[0])), np.full(len(block[0]), "", object)))
            self._fill(columns, block, range(start, start + len(block[0])), *parts[-1])
            ids += block[len(columns) :]
        numbers, codes, remarks = map(np.concatenate, zip(*parts, strict=True))
        row_ids = pa.chunked_array(ids) if id_column else None
        encoded = Encoded(numbers, codes, None, None, np.arange(len(numbers)), row_ids)
        if not (flagged := remarks != "").any():
            return encoded
        remarks[flagged] = [text.removesuffix("; ") for text in remarks[flagged]]
        return replace(encoded, unfamiliar=remarks)

    def _columns(self, table: Table) -> tuple[list[Column], list[str]]:
        """Those of the inputs, and the name of the id if the table has it."""
        id_column = [self.id] if self.id is not None and table.find(self.id) else []
        return [Column(table, name, self.conventions) for name in self._inputs], id_column

    def _empty(self, rows: int) -> tuple[NDArray[Any], NDArray[Any]]:
        code_type = np.int8 if max(self.cardinalities, default=0) <= 128 else np.int16
        numbers = np.empty((rows, self.number_count), np.float32)
        return numbers, np.empty((rows, len(self.categories)), code_type)

    def _fill(
        self,
        columns: list[Column],
        block: list[pa.Array],
        rows: range | Index,
        numbers: NDArray[Any],
        codes: NDArray[Any],
        remarks: Remarks | None = None,
    ) -> None:
        cells = (Cells(*pair, rows) for pair in zip(columns, block, strict=False))
        place = 0
        for quantity in self.quantities:
            numbers[:, place : place + quantity.width] = quantity.encode(next(cells), remarks)
            place += quantity.width
        for place, category in enumerate(self.categories):
            codes[:, place] = category.encode(next(cells), remarks)
