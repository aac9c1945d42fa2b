"""From raw rows to predictions, by an exported model. Export copies it out, with all it uses."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from stoker.errors import ConfigError, DataError
from stoker.family.export import Errors, Margins
from stoker.family.training import amount_columns, class_columns
from stoker.io.tables.cells import Cells, Column, Conventions
from stoker.tasks.tabular.columns import Remarks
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
    errors: dict[str, Errors]  # on held-out rows, for intervals

    def __post_init__(self) -> None:
        import onnxruntime

        self.session = onnxruntime.InferenceSession(self.path)
        self.contract = json.loads(self.session.get_modelmeta().custom_metadata_map["stoker"])
        self.notes: list[str] = []  # on how the last table was read
        if self.contract.get("columns") != self.feed.digest:
            raise DataError(f"{self.path} is another model. Use the reader that was made with it.")

    def predict(self, source: Any, interval: float | None = None) -> pd.DataFrame:
        """For a file, a frame, a dict of columns or a list of dicts: as `stoker predict`."""
        if interval is not None and not self.errors:
            raise ConfigError("interval: this is for a regression that had held-out rows.")
        margins = None if interval is None else Margins.of(self.errors, interval)
        contract, names = self.contract, self.feed.names
        table = open_like(source, contract["cells"]["header"], contract["targets"])
        id_column = [name] if (name := contract["id"]) is not None and table.find(name) else []
        columns = [Column(table, name, self.conventions) for name in names]
        parts, ids = [], []
        for start, block in table.blocks([*names, *id_column]):
            rows = range(start, start + len(block[0]))
            cells = {c.name: Cells(c, each, rows) for c, each in zip(columns, block, strict=False)}
            parts.append(self._predict(cells, len(rows), margins))
            ids += block[len(names) :]
        self.notes = table.notes
        predicted = dict(pd.concat(parts, ignore_index=True).items())
        if not any(predicted[UNFAMILIAR]):
            del predicted[UNFAMILIAR]
        given = {k: pa.chunked_array(ids).to_pandas(integer_object_nulls=True) for k in id_column}
        return joined(given, predicted, source.index if isinstance(source, pd.DataFrame) else None)

    def _predict(self, cells: dict[str, Cells], rows: int, margins: Margins | None) -> pd.DataFrame:
        runs, outputs = self.feed.runs, self._run(self.feed.arrays(cells), rows)
        remarks, bounded = np.full((len(runs), rows), "", object), []
        for place, run in enumerate(runs):
            if not place or run != runs[place - 1]:  # seeds share their columns
                encoded, said = run.empty(rows), remarks[place]
                run.fill(cells, *encoded, said)
            remarks[place] = said
            if margins:
                own = outputs["runs"][:, place] if len(runs) > 1 else outputs["prediction"]
                bounded.append(margins.of_run(place).around(own, partial(run.named, *encoded)))
        if margins:
            table = margins.clipped(sum(bounded) / len(runs))
        elif classes := self.contract.get("classes"):
            chosen = outputs["prediction"]  # by the threshold, if there is one
            table = pd.DataFrame(class_columns(classes, outputs["probabilities"], lambda _: chosen))
        else:
            targets = self.contract["targets"]
            table = pd.DataFrame(amount_columns("prediction", outputs["prediction"], targets))
        return table.assign(**{UNFAMILIAR: _agreed(remarks)})

    def _run(self, arrays: dict[str, Any], rows: int) -> dict[str, Any]:
        names = [*self.contract["outputs"]]
        batches = (
            {name: array[start : start + _ROWS_AT_ONCE] for name, array in arrays.items()}
            for start in range(0, rows, _ROWS_AT_ONCE)
        )
        found = zip(*(self.session.run(names, batch) for batch in batches), strict=True)
        return dict(zip(names, map(np.concatenate, found), strict=True))


def _agreed(remarks: Remarks) -> Remarks:
    """From (runs, rows). Folds saw different rows, so it takes half of the runs to flag one."""
    is_given = remarks != ""
    firsts = remarks[is_given.argmax(axis=0), np.arange(remarks.shape[1])]
    texts = np.where(2 * is_given.sum(axis=0) >= len(remarks), firsts, "")
    return np.array([text.removesuffix("; ") for text in texts], object)
