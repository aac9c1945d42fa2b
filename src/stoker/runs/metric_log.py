"""metrics.jsonl: one row for each log, each evaluation, and each hook in which callbacks log."""

import json
import logging
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from stoker.errors import StorageError
from stoker.io.files import writing
from stoker.runs.folder import RunFolder, as_json, parse_json
from stoker.runs.listing import Run, as_scores
from stoker.runs.media import prune_media, write_media

if TYPE_CHECKING:
    import pandas as pd

Row = Mapping[str, Any]
_TAIL_BYTES = 4096
_LONGEST_TAIL = 1 << 24
_SPLIT = re.compile(rb'"split": ?"((?:[^"\\]|\\.)*)"')
_FIRST_NAME = re.compile(rb'"metrics": ?{"[^"]*')

log = logging.getLogger(__name__)


class MetricLog:
    """Its state is its length, so a resumed run cuts off the rows that it is about to repeat."""

    def __init__(self, path: Path) -> None:
        self._path, self._synced = path, 0
        with writing(path):
            self._file = path.open("ab", buffering=0)

    def append(self, row: Row) -> None:
        if media := row.get("media"):  # first, so that no row names a file that is not there
            folder = RunFolder(self._path.parent)
            files = {k: write_media(folder, k, row["step"], *file) for k, file in media.items()}
            row = {**row, "media": files}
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
            prune_media(RunFolder(self._path.parent))
        self._synced = 0

    def close(self) -> None:
        self._file.close()


class MemoryLog:
    def __init__(self) -> None:
        self.rows: list[Row] = []

    def append(self, row: Row) -> None:
        self.rows.append({key: value for key, value in row.items() if key != "media"})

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
    last = {} if _is_damaged(run) else last_entries(run.folder.metrics)
    scores = {
        split: entry.metrics
        for split, entry in last.items()
        if split in run.scores and split != "test" and entry.step == run.number("steps")
    }
    return replace(run, scores=scores) if scores else replace(run, status="unreadable", scores={})


def sample_log(run: Run, most: int) -> Log:
    """For each split, at most about so many rows of a kind, evenly spaced and with the last."""
    try:
        lines = [] if _is_damaged(run) else run.folder.metrics.read_bytes().splitlines()
    except OSError:
        lines = []
    kinds = defaultdict(list)
    for line in lines:
        if split := _SPLIT.search(line):  # callbacks log different names at different paces
            name = _FIRST_NAME.search(line) if split[1] == b"callback" else None
            kinds[split[1], name and name[0]].append(line)
    entries: Log = {"train": [], "valid": []}
    for own in kinds.values():
        for title, entry in _entries([*own[: -1 : 1 + len(own) // most], own[-1]]):
            entries.setdefault(title, []).append(entry)
    return {split: sorted(each, key=lambda entry: entry.step) for split, each in entries.items()}


def last_entries(path: Path) -> dict[str, Entry]:
    """The last of each split, from the end of the file. It looks back as far as a validation."""
    found: dict[bytes, tuple[str, Entry]] = {}
    with suppress(OSError), path.open("rb") as file:
        size, tail, is_enough = file.seek(0, os.SEEK_END), _TAIL_BYTES, False
        while not is_enough:
            file.seek(max(0, size - tail))
            found, is_enough, tail = {}, tail >= min(size, _LONGEST_TAIL), 16 * tail
            for line in reversed(file.read().splitlines()):
                split = mark[1] if (mark := _SPLIT.search(line)) else b""
                if split not in found and (entry := next(_entries([line]), None)):
                    found[split] = entry
                if split == b"train" and found.keys() - {b"train", b"callback", b"test"}:
                    is_enough = True
                    break
    return dict(reversed(found.values()))


def _is_damaged(run: Run) -> bool:
    with suppress(StorageError):  # then it cannot be read either
        if run.folder.metrics.exists() and not run.folder.is_intact(run.folder.metrics, run.record):
            log.warning("Passing over %s: it is damaged.", run.folder.metrics)
            return True
    return False


def _entries(lines: Iterable[bytes]) -> Iterator[tuple[str, Entry]]:
    for line in lines:
        try:
            row = parse_json(line)
            numbers = as_scores(row["metrics"]), as_scores(row["system"])
            yield str(row["split"]), Entry(float(row["step"]), float(row["epoch"] or 0), *numbers)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError):
            continue
