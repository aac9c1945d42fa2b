"""Reads just enough of a run's metric log, which may be long, damaged or still growing."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from stoker.errors import StorageError
from stoker.runs.folder import parse_json
from stoker.runs.listing import Run, as_scores

_TAIL_BYTES = 4096

log = logging.getLogger(__name__)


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
