"""metrics.jsonl: one row for each log and each evaluation."""

import json
import logging
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.errors import StorageError
from stoker.io.files import writing
from stoker.runs.folder import RunFolder, as_json, parse_json
from stoker.runs.listing import Run, as_scores

if TYPE_CHECKING:
    import pandas as pd

Row = Mapping[str, Any]
_TAIL_BYTES = 4096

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


@dataclass(frozen=True)
class Entry:
    step: float
    epoch: float
    metrics: dict[str, float]
    system: dict[str, float]


Log = dict[str, list[Entry]]
"""By split."""


def at_last_epoch(run: Run) -> Run:
    """With the scores of its last weights. Test data is scored once, with the chosen weights."""
    if not run.is_finished or run.number("best_step") in (None, run.number("steps")):
        return run
    if _is_damaged(run) or (last := _last_validation(run)) is None:
        return replace(run, status="unreadable", scores={})
    return replace(run, scores={"valid": last.metrics})


def sample_log(run: Run, most: int) -> Log:
    """For train and valid, at most about so many rows, evenly spaced and with the last."""
    try:
        lines = [] if _is_damaged(run) else run.folder.metrics.read_bytes().splitlines()
    except OSError:
        lines = []
    entries = {}
    for split in ("train", "valid"):
        mark = f'"{split}"'.encode()
        own = [line for line in lines if mark in line]
        stride = 1 + len(own) // most
        entries[split] = list(_entries([*own[:-1:stride], *own[-1:]], split))
    return entries


def _is_damaged(run: Run) -> bool:
    with suppress(StorageError):  # then it cannot be read either
        if run.folder.metrics.exists() and not run.folder.is_intact(run.folder.metrics, run.record):
            log.warning("Passing over %s: it is damaged.", run.folder.metrics)
            return True
    return False


def _last_validation(run: Run) -> Entry | None:
    try:
        with run.folder.metrics.open("rb") as file:
            size, tail = file.seek(0, os.SEEK_END), _TAIL_BYTES
            while True:
                file.seek(max(0, size - tail))
                entry = next(_entries(reversed(file.read().splitlines()), "valid"), None)
                if entry or tail >= size:
                    return entry if entry and entry.step == run.number("steps") else None
                tail *= 8
    except OSError:
        return None


def _entries(lines: Iterable[bytes], split: str) -> Iterator[Entry]:
    for line in lines:
        try:
            row = parse_json(line)
            if row["split"] == split:
                numbers = as_scores(row["metrics"]), as_scores(row["system"])
                yield Entry(float(row["step"]), float(row["epoch"] or 0), *numbers)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            continue
