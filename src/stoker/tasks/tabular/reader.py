"""From raw rows to predictions, by an exported model. Export copies it out, with all it uses."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from stoker.errors import DataError
from stoker.family.training import amount_columns, class_columns
from stoker.io.tables.cells import Cells, Column, Conventions
from stoker.tasks.tabular.data import UNFAMILIAR, joined
from stoker.tasks.tabular.feed import Feed
from stoker.tasks.tabular.source import open_like

_ROWS_AT_ONCE = 1024


@dataclass
class TableReader:
    """An exported model, with the columns as its runs fitted them."""

    path: str | Path
    feed: Feed
    conventions: Conventions

    def __post_init__(self) -> None:
        import onnxruntime

        self.session = onnxruntime.InferenceSession(self.path)
        self.contract = json.loads(self.session.get_modelmeta().custom_metadata_map["stoker"])
        self.notes: list[str] = []  # on how the last table was read
        if self.contract.get("columns") != self.feed.digest:
            raise DataError(f"{self.path} is another model. Use the reader that was made with it.")

    def predict(self, source: Any) -> pd.DataFrame:
        """For a file, a frame, a dict of columns or a list of dicts: as `stoker predict`."""
        contract, names = self.contract, self.feed.names
        table = open_like(source, contract["cells"]["header"], contract["targets"])
        id_column = [name] if (name := contract["id"]) is not None and table.find(name) else []
        columns = [Column(table, name, self.conventions) for name in names]
        outputs, remarks, ids = [], [], []
        for start, block in table.blocks([*names, *id_column]):
            rows = range(start, start + len(block[0]))
            cells = {c.name: Cells(c, each, rows) for c, each in zip(columns, block, strict=False)}
            remarks.append(self._remarks(cells, len(rows)))
            outputs += self._run(self.feed.arrays(cells), len(rows))
            ids += block[len(names) :]
        self.notes = table.notes
        predicted = self._columns({k: np.concatenate([o[k] for o in outputs]) for k in outputs[0]})
        if any(unfamiliar := np.concatenate(remarks)):
            predicted[UNFAMILIAR] = unfamiliar
        given = {k: pa.chunked_array(ids).to_pandas(integer_object_nulls=True) for k in id_column}
        return joined(given, predicted, source.index if isinstance(source, pd.DataFrame) else None)

    def _run(self, arrays: dict[str, Any], rows: int) -> list[dict[str, Any]]:
        names = [*self.contract["outputs"]]
        batches = (
            {name: array[start : start + _ROWS_AT_ONCE] for name, array in arrays.items()}
            for start in range(0, rows, _ROWS_AT_ONCE)
        )
        return [dict(zip(names, self.session.run(names, each), strict=True)) for each in batches]

    def _columns(self, outputs: dict[str, Any]) -> dict[str, Any]:
        if not (classes := self.contract.get("classes")):
            return amount_columns("prediction", outputs["prediction"], self.contract["targets"])
        return class_columns(classes, outputs["probabilities"], lambda _: outputs["prediction"])

    def _remarks(self, cells: dict[str, Cells], rows: int) -> Any:
        """Folds saw different rows, so a row is remarked on where at least half of the runs do."""
        runs = self.feed.runs
        texts = np.full((len(runs), rows), "", object)
        for place, run in enumerate(runs):
            if (first := runs.index(run)) < place:
                texts[place] = texts[first]
            else:
                run.fill(cells, *run.empty(rows), texts[place])
        firsts = texts[(texts != "").argmax(axis=0), np.arange(rows)]
        is_odd = 2 * (texts != "").sum(axis=0) >= len(runs)
        return np.array([text.removesuffix("; ") for text in np.where(is_odd, firsts, "")], object)
