"""metrics.jsonl: one row for each log and each evaluation."""

import json
import logging
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.io.files import writing
from stoker.runs.folder import RunFolder, as_json, parse_json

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
    """A last line that a kill cut short is passed over, and any other fault is named."""
    folder, rows, faults = RunFolder(path.parent), [], []
    lines = path.read_bytes().split(b"\n") if path.is_file() else []
    for number, line in enumerate(lines, 1):
        if (row := parse_row(line)) is not None:
            rows.append(row)
        elif number < len(lines):
            faults.append(number)
    if faults or (lines and not folder.is_intact(path, folder.peek() or {})):
        where = f" in line {faults[0]}" if faults else ""
        log.warning("%s is damaged%s, so rows may be missing or wrong.", path, where)
    return rows


def parse_row(line: bytes) -> Row | None:
    try:
        row: Row = parse_json(line)
        numbers = [row["step"], row.get("epoch"), *row.get("metrics", {}).values()]
        if all(each is None or math.isfinite(each) for each in numbers):
            return row
    except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
        pass
    return None


def history(rows: Iterable[Row]) -> "pd.DataFrame":
    import pandas as pd

    values = [
        (row["step"], row.get("epoch"), row.get("split"), metric, value)
        for row in rows
        for metric, value in row.get("metrics", {}).items()
    ]
    table = pd.DataFrame(values, columns=["step", "epoch", "split", "metric", "value"])
    return table.astype({"value": float})
