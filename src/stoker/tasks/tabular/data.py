"""From raw rows to a model's inputs, with all preprocessing fitted on training rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator

from stoker.data.splits import Rows, identical_notes, split_rows
from stoker.errors import DataError
from stoker.io.tables import Table, TextTable, listed, open_table
from stoker.tasks.tabular.cells import Cells, Column, Conventions, read_cells
from stoker.tasks.tabular.columns import Category, Quantity, fit_inputs, looks_headerless
from stoker.tasks.tabular.dates import read_seconds
from stoker.tasks.tabular.spec import TabularData
from stoker.tasks.tabular.targets import Label, Target, find_target, fit_scale


@dataclass(frozen=True)
class Encoded:
    """Rows of a table, ready for a model."""

    numbers: NDArray[np.float32]  # (rows, number_count), scaled and finite
    codes: NDArray[np.signedinteger[Any]]  # (rows, categories), int8 or int16
    target: NDArray[Any] | None  # (rows, targets) standardised float32, or (rows,) class numbers
    truth: NDArray[Any] | None  # as `target`, but in the original units; not kept for training rows
    rows: Rows  # (rows,) positions in the source
    ids: pa.ChunkedArray | None  # (rows,) as the source has them
    unlabelled: int = 0  # rows of the source that `Encoder.encode` left out for want of a target
    index: pd.Index | None = None  # a pandas source's, so that predictions line up with its rows
    notes: Sequence[str] = ()  # on how `Encoder.encode` read the source

    def __len__(self) -> int:
        return len(self.rows)


class Encoder(BaseModel, frozen=True):
    """All that training learned about the columns, and all that prediction needs."""

    quantities: list[Quantity]
    categories: list[Category]
    target: Target
    id: str | None
    missing: list[str]
    decimal: str | None = None
    day_first: bool | None = None
    header: list[str] | None  # the columns of text files, where these have no header row
    training_rows: int
    class_counts: list[int]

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
        table = self._open(source, labelled)
        table.require([*self._inputs, *(self.targets if labelled else ())])
        if not labelled:
            index = source.index if isinstance(source, pd.DataFrame) else None
            return replace(self._encode_all(table), index=index, notes=table.notes)
        truth = self.target.read(read_cells(table, self.targets, self.conventions))
        rows = self.target.labelled_rows(truth, table.title)
        encoded = self.encode_rows(table, {"all": rows}, truth)["all"]
        return replace(encoded, unlabelled=len(truth) - len(rows), notes=table.notes)

    def cells(self, source: Any, names: Sequence[str]) -> dict[str, Cells]:
        """Whole columns of a file or frame of inputs, as they are written."""
        table = self._open(source, labelled=False)
        return dict(zip(names, read_cells(table, names, self.conventions), strict=True))

    def encode_rows(
        self, table: Table, selections: Mapping[str, Rows], truth: NDArray[Any] | None
    ) -> dict[str, Encoded]:
        """Several sorted selections of rows, in one pass and straight into their final arrays."""
        numbers, codes = {}, {}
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
            known = None if truth is None else truth[rows]
            target = None if known is None else self.target.standardise(known)
            row_ids = pa.chunked_array(ids[name]) if id_column else None
            encoded[name] = Encoded(numbers[name], codes[name], target, known, rows, row_ids)
        return encoded

    def frame(
        self, encoded: Encoded, values: NDArray[Any], with_target: bool = False
    ) -> pd.DataFrame:
        """Predictions in the original units and labels.

        `values` holds standardised outputs (rows, targets) or probabilities (rows, classes).
        """
        values = np.asarray(values).reshape(len(encoded), len(self.classes or self.targets))
        truth = encoded.truth if with_target else None
        predicted: dict[str, Any]
        if self.target.kind == "regression":
            amounts = values.astype(np.float64) * self.target.scale + self.target.mean
            suffixes = [f"_{name}" for name in self.targets] if len(self.targets) > 1 else [""]
            predicted = {f"prediction{s}": v for s, v in zip(suffixes, amounts.T, strict=True)}
            given = {} if truth is None else dict(zip(self.targets, truth.T, strict=True))
        else:
            labels = pd.Series(self.classes).to_numpy()
            predicted = {"prediction": labels[values.argmax(axis=1)]}
            predicted |= {
                f"probability_{c}": p for c, p in zip(self.classes, values.T, strict=True)
            }
            given = {} if truth is None else {self.targets[0]: labels[truth]}
        if encoded.ids is not None:
            given = {str(self.id): encoded.ids.to_pandas(integer_object_nulls=True), **given}
        given = {f"input_{name}" if name in predicted else name: v for name, v in given.items()}
        table = pd.DataFrame(given | predicted)
        return table if encoded.index is None else table.set_axis(encoded.index)

    @model_validator(mode="after")
    def _check_scales(self) -> Self:
        scaled = len(self.targets) if self.target.kind == "regression" else 0
        if not (len(self.target.mean) == len(self.target.scale) == scaled):
            raise ValueError("each target needs a mean and a scale")
        return self

    @property
    def _inputs(self) -> list[str]:
        return [quantity.name for quantity in self.quantities] + [c.name for c in self.categories]

    def _open(self, source: Any, labelled: bool) -> Table:
        table = open_table(source, header=self.header is None)
        if self.header is None or not isinstance(table, TextTable):
            return table
        inputs = [name for name in self.header if name not in self.targets]
        lacks_target = not labelled and len(table.names) == len(inputs)
        return open_table(source, inputs if lacks_target else self.header)

    def _encode_all(self, table: Table) -> Encoded:
        """In one pass, without knowing the number of rows."""
        parts, ids = [], []
        columns, id_column = self._columns(table)
        for start, block in table.blocks([*self._inputs, *id_column]):
            parts.append(self._empty(len(block[0])))
            self._fill(columns, block, range(start, start + len(block[0])), *parts[-1])
            ids += block[len(columns) :]
        numbers, codes = map(np.concatenate, zip(*parts, strict=True))
        row_ids = pa.chunked_array(ids) if id_column else None
        return Encoded(numbers, codes, None, None, np.arange(len(numbers)), row_ids)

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
        rows: range | Rows,
        numbers: NDArray[Any],
        codes: NDArray[Any],
    ) -> None:
        cells = (Cells(*pair, rows) for pair in zip(columns, block, strict=False))
        place = 0
        for quantity in self.quantities:
            numbers[:, place : place + quantity.width] = quantity.encode(next(cells))
            place += quantity.width
        for place, category in enumerate(self.categories):
            codes[:, place] = category.encode(next(cells))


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
        quantities=inputs.quantities,
        categories=inputs.categories,
        target=target,
        id=spec.id,
        **vars(Conventions.of(spec)),
        header=header,
        training_rows=len(selections["train"]),
        class_counts=np.bincount(truth[selections["train"]], minlength=len(target.classes)).tolist()
        if target.classes
        else [],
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
