"""From raw rows to a model's inputs, and from its outputs to a table of predictions."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from stoker.data.splits import Rows
from stoker.data.tables import Table, TextTable, open_table
from stoker.tasks.tabular.cells import Cells, Floats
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

    def __len__(self) -> int:
        return len(self.rows)


@dataclass(frozen=True)
class Encoder:
    """All that training learned about the columns, and all that prediction needs."""

    quantities: list[Quantity]
    categories: list[Category]
    target: Target
    id: str | None
    missing: list[str]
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
            count = sum(len(block[0]) for _, block in table.blocks(self._inputs[:1]))
            encoded = self.encode_rows(table, {"all": np.arange(count)}, None)["all"]
            is_pandas = isinstance(source, pd.DataFrame)
            return replace(encoded, index=source.index) if is_pandas else encoded
        truth = self.target.read(read_cells(table, self.targets, self.missing))
        rows = self.target.labelled_rows(truth, table.title)
        encoded = self.encode_rows(table, {"all": rows}, truth)["all"]
        return replace(encoded, unlabelled=len(truth) - len(rows))

    def cells(self, source: Any, names: Sequence[str]) -> dict[str, Cells]:
        """Whole columns of a file or frame of inputs, as they are written."""
        table = self._open(source, labelled=False)
        return dict(zip(names, read_cells(table, names, self.missing), strict=True))

    def encode_rows(
        self, table: Table, selections: Mapping[str, Rows], truth: NDArray[Any] | None
    ) -> dict[str, Encoded]:
        """Several sorted selections of rows, in one pass and straight into their final arrays."""
        code_type = np.int8 if max(self.cardinalities, default=0) <= 128 else np.int16
        numbers = {
            k: np.empty((len(v), self.number_count), np.float32) for k, v in selections.items()
        }
        codes = {
            k: np.empty((len(v), len(self.categories)), code_type) for k, v in selections.items()
        }
        ids: dict[str, list[pa.Array]] = {name: [] for name in selections}
        id_column = [self.id] if self.id is not None and table.find(self.id) else []
        for start, block in table.blocks([*self._inputs, *id_column]):
            for name, rows in selections.items():
                part = slice(*np.searchsorted(rows, [start, start + len(block[0])]))
                if part.start == part.stop:
                    continue
                picks = pa.array(rows[part] - start)
                columns = {
                    column: Cells(table.title, column, values.take(picks), rows[part], self.missing)
                    for column, values in zip(self._inputs, block, strict=False)
                }
                self._fill(columns, numbers[name][part], codes[name][part])
                if id_column:
                    ids[name].append(block[-1].take(picks))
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
            "missing": self.missing,
            "header": self.header,
        }

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        return cls(
            [Quantity.from_json(quantity) for quantity in saved["quantities"]],
            [Category(**category) for category in saved["categories"]],
            Target(**saved["target"]),
            saved["id"],
            saved["missing"],
            saved["header"],
        )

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

    def _fill(
        self, columns: Mapping[str, Cells], numbers: NDArray[Any], codes: NDArray[Any]
    ) -> None:
        place = 0
        for quantity in self.quantities:
            numbers[:, place : place + quantity.width] = quantity.encode(columns[quantity.name])
            place += quantity.width
        for place, category in enumerate(self.categories):
            codes[:, place] = category.encode(columns[category.name])


def read_cells(
    table: Table, names: Sequence[str], missing: Sequence[str], rows: Rows | None = None
) -> list[Cells]:
    """Whole columns, or these sorted `rows` of them."""
    return [
        Cells(table.title, name, values, range(len(values)) if rows is None else rows, missing)
        for name, values in table.read(names, rows).items()
    ]
