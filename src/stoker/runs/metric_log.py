"""metrics.jsonl: one row for each log and each evaluation."""

import json
import logging
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.files import writing
from stoker.runs.folder import as_json

if TYPE_CHECKING:
    import pandas as pd

Row = Mapping[str, Any]

log = logging.getLogger(__name__)


class MetricLog:
    """Its state is its length, so a resumed run cuts off the rows that it is about to repeat."""

    def __init__(self, path: Path) -> None:
        self._path, self._synced = path, 0
        with writing(path):
            self._file = path.open("ab", buffering=0)

    def append(self, row: Row) -> None:
        line = json.dumps(as_json(row)).encode() + b"\n"
        with writing(self._path):
            while line:  # a disk that fills up takes part of a line before it complains
                line = line[self._file.write(line) :]

    def state_dict(self) -> int:
        if (length := self._path.stat().st_size) != self._synced:
            with writing(self._path):
                os.fsync(self._file.fileno())
            self._synced = length
        return length

    def load_state_dict(self, length: int) -> None:
        if length > self._path.stat().st_size:
            log.warning("%s has lost rows, which cannot be logged again.", self._path)
            length = self._path.read_bytes().rfind(b"\n") + 1
        with writing(self._path):
            self._file.truncate(length)
        self._synced = 0

    def close(self) -> None:
        self._file.close()


class MemoryLog:
    def __init__(self) -> None:
        self.rows: list[Row] = []

    def append(self, row: Row) -> None:
        self.rows.append(row)

    def state_dict(self) -> int:
        return len(self.rows)

    def load_state_dict(self, length: int) -> None:
        del self.rows[length:]


def read_rows(path: Path) -> list[Row]:
    """A line that a kill cut short is passed over."""
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        with suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def history(rows: Iterable[Row]) -> "pd.DataFrame":
    import pandas as pd

    values = [
        (row["step"], row["epoch"], row["split"], metric, value)
        for row in rows
        for metric, value in row["metrics"].items()
    ]
    table = pd.DataFrame(values, columns=["step", "epoch", "split", "metric", "value"])
    return table.astype({"value": float})
