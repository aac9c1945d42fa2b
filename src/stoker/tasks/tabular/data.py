"""From a table's rows to a model's inputs, and from its outputs to a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from stoker.family.data import Index, Part
from stoker.family.training import Infer, amount_columns, class_columns
from stoker.io.tables import Table
from stoker.io.tables.cells import Cells, Column, Conventions, read_cells
from stoker.tasks.tabular.columns import Remarks
from stoker.tasks.tabular.inputs import Inputs
from stoker.tasks.tabular.means import held_out_means
from stoker.tasks.tabular.source import LabelledTable, open_like
from stoker.tasks.tabular.targets import (
    Label,
    TargetColumns,
)

UNFAMILIAR = "unfamiliar"
"""The last column of predictions, where any row has an input unlike those trained on."""


@dataclass(frozen=True)
class Encoded:
    """Rows of a table, ready for a model."""

    numbers: NDArray[np.float32]  # (rows, number_count), scaled and finite
    codes: NDArray[np.signedinteger[Any]]  # (rows, categories + the slots of texts), int8 or int16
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


def joined(given: dict[str, Any], predicted: dict[str, Any], index: Any) -> pd.DataFrame:
    """The rows' own columns, under other names where they clash, and then the predictions."""
    given = {f"input_{name}" if name in predicted else name: v for name, v in given.items()}
    table = pd.DataFrame(given | predicted)
    return table if index is None else table.set_axis(index)


@dataclass(frozen=True, kw_only=True)
class Encoder(Inputs):
    """All that training learned about the columns, and all that prediction needs."""

    target: TargetColumns
    id: str | None
    missing: list[str]
    decimal: str | None = None
    day_first: bool | None = None
    header: list[str] | None  # the columns of text files, where these have no header row
    training_rows: int
    class_counts: list[int]
    first_number_count: int = 0  # of the run that its weights began in, if that is another
    bags: int | None = None  # None in runs from before there were any
    is_varied: bool = False  # as the ensemble is not in those runs, nor in any that start from one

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

    def encode(self, source: Any, labelled: bool) -> Encoded:
        """Every row of a file or frame, in order; if `labelled`, those that have a target."""
        table = open_like(source, self.header, () if labelled else self.targets)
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
        table = open_like(source, self.header, self.targets)
        return dict(zip(names, read_cells(table, names, self.conventions), strict=True))

    def encode_rows(
        self, source: LabelledTable, indices: Mapping[str, Index]
    ) -> dict[str, Encoded]:
        """Several sorted selections of rows, in one pass and straight into their final arrays."""
        table, numbers, codes = source.table, {}, {}
        selections = {name: source.places[index] for name, index in indices.items()}
        for name, rows in selections.items():
            numbers[name], codes[name] = self.empty(len(rows))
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
        for category, part in self.means() if "train" in selections else ():
            if category.means and category.means.source_rows:
                continue
            (cells,) = read_cells(table, [category.name], self.conventions, selections["train"])
            levels = cells.levels(as_codes=category.as_codes)
            numbers["train"][:, part] = held_out_means(levels, source.truth[indices["train"]])
        pa.default_memory_pool().release_unused()
        encoded = {}
        for name, rows in selections.items():
            known = source.truth[indices[name]]
            target = self.target.standardise(known)
            row_ids = pa.chunked_array(ids[name]) if id_column else None
            encoded[name] = Encoded(numbers[name], codes[name], target, known, rows, row_ids)
        return encoded

    def frame(self, encoded: Encoded, infer: Infer, with_target: bool = False) -> pd.DataFrame:
        """Predictions in the original units and labels, after the rows' ids."""
        values = infer("probabilities" if self.classes else "prediction")
        values = np.asarray(values).reshape(len(encoded), len(self.classes or self.targets))
        if self.classes:
            predicted = class_columns(self.classes, values, infer.choose)
        else:
            predicted = amount_columns("prediction", values.astype(np.float64), self.targets)
        given = {}
        if encoded.ids is not None:
            given[str(self.id)] = encoded.ids.to_pandas(integer_object_nulls=True)
        if with_target and encoded.truth is not None:
            given |= self.target.true(encoded.truth)
        if encoded.unfamiliar is not None:
            predicted[UNFAMILIAR] = encoded.unfamiliar
        return joined(given, predicted, encoded.index)

    @property
    def _inputs(self) -> list[str]:
        return [column.name for column in self.columns]

    def _encode_all(self, table: Table) -> Encoded:
        """In one pass, without knowing the number of rows."""
        parts, ids = [], []
        columns, id_column = self._columns(table)
        for start, block in table.blocks([*self._inputs, *id_column]):
            parts.append((*self.empty(len(block[0])), np.full(len(block[0]), "", object)))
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

    def _fill(
        self,
        columns: list[Column],
        block: list[pa.Array],
        rows: range | Index,
        numbers: NDArray[Any],
        codes: NDArray[Any],
        remarks: Remarks | None = None,
    ) -> None:
        cells = {c.name: Cells(c, values, rows) for c, values in zip(columns, block, strict=False)}
        self.fill(cells, numbers, codes, remarks)
