"""From raw rows to a model's inputs, and from its outputs to a table of predictions."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pydantic import TypeAdapter

from stoker.data.splits import Rows
from stoker.io.tables import Table, TextTable, open_table
from stoker.tasks.tabular.cells import Cells, Floats, read_cells
from stoker.tasks.tabular.columns import Column, Conventions
from stoker.tasks.tabular.features import Category, Quantity
from stoker.tasks.tabular.targets import Kind, Label, Target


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


@dataclass(frozen=True)
class Encoder:
    """All that training learned about the columns, and all that prediction needs."""

    quantities: list[Quantity]
    categories: list[Category]
    target: Target
    id: str | None
    conventions: Conventions
    header: list[str] | None  # the columns of text files, where these have no header row

    @property
    def kind(self) -> Kind:
        return self.target.kind

    @property
    def targets(self) -> list[str]:
        return self.target.names

    @property
    def classes(self) -> list[Label]:
        return self.target.classes

    @property
    def target_mean(self) -> Floats:
        return np.array(self.target.mean)

    @property
    def target_scale(self) -> Floats:
        return np.array(self.target.scale)

    @property
    def number_count(self) -> int:
        return sum(quantity.width for quantity in self.quantities)

    @property
    def cardinalities(self) -> list[int]:
        """The number of codes of each category column, 0 included."""
        return [category.cardinality for category in self.categories]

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
        if self.kind == "regression":
            amounts = values.astype(np.float64) * self.target_scale + self.target_mean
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

    def to_json(self) -> dict[str, Any]:
        return {
            "quantities": [quantity.to_json() for quantity in self.quantities],
            "categories": [category.to_json() for category in self.categories],
            "target": asdict(self.target),
            "id": self.id,
            **vars(self.conventions),
            "header": self.header,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        """A value of the wrong type is a ValueError here, and not at the first prediction."""
        encoder = cls(
            [Quantity.from_json(quantity) for quantity in saved["quantities"]],
            [Category(**category) for category in saved["categories"]],
            Target(**saved["target"]),
            saved["id"],
            Conventions(saved["missing"], saved.get("decimal"), saved.get("day_first")),
            saved["header"],
        )
        TypeAdapter(cls).validate_json(json.dumps(asdict(encoder)), strict=True)
        scaled = len(encoder.targets) if encoder.kind == "regression" else 0
        if not (len(encoder.target.mean) == len(encoder.target.scale) == scaled):
            raise ValueError("each target needs a mean and a scale")
        return encoder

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
