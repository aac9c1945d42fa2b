"""Decodes many files on all cores, into blocks of rows for the cache. No torch."""

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.data.cache import Layout, Rows
from stoker.errors import DataError

_ROWS_PER_TASK = 16
_MOST_DECODERS = 16
_MOST_NAMED = 100

Block = tuple[NDArray[Any], list[str]]


class Earlier(NamedTuple):
    """What was decoded for another set with some of the same files."""

    rows: Rows
    places: NDArray[np.int64]
    """Each item's row, or -1."""


class Unreadable(Exception):
    """Says why."""


class UnreadableSamples(DataError):
    def __init__(self, noun: str, faults: Sequence[str]) -> None:
        self.noun, self.faults = noun, faults
        lead = f"1 {noun}" if len(faults) == 1 else f"{len(faults):,} {noun}s"
        lines = [f"{lead} cannot be read. Repair or remove:", *faults[:_MOST_NAMED]]
        more = [f"and {len(faults) - _MOST_NAMED:,} more"] if len(faults) > _MOST_NAMED else []
        super().__init__("\n  ".join([*lines, *more]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.noun, self.faults)


def decoded_blocks(
    items: Sequence[Any],
    decode: Callable[[Any], NDArray[Any]],
    layout: Layout,
    noun: str,
    earlier: Earlier | None = None,
) -> Iterator[NDArray[Any]]:
    """A row for each item, in order. At the end, one error names all that were `Unreadable`.

    Threads serve, as long as `decode` does its work without the interpreter's lock.
    """

    def block(start: int) -> Block:
        some, faults = items[start : start + _ROWS_PER_TASK], []
        rows = np.zeros((len(some), *layout.shape[1:]), layout.dtype)
        is_new = np.ones(len(some), bool)
        if earlier:
            held = np.flatnonzero((places := earlier.places[start : start + len(some)]) >= 0)
            rows[held], is_intact = earlier.rows.salvage(places[held])
            is_new[held] = ~is_intact
        for place in np.flatnonzero(is_new).tolist():
            try:
                rows[place] = decode(item := some[place])
            except Unreadable as error:
                name = item if isinstance(item, str) else f"{noun} {start + place}"
                faults.append(f"{name}: {error}")
        return rows, faults

    faults: list[str] = []
    for rows, found in _in_parallel(block, range(0, len(items), _ROWS_PER_TASK)):
        faults += found
        yield rows
    if faults:
        raise UnreadableSamples(noun, faults)


def _in_parallel(work: Callable[[int], Block], starts: range) -> Iterator[Block]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    threads = min(cores or 1, _MOST_DECODERS)
    waiting: deque[Future[Block]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for start in starts:
            waiting.append(pool.submit(work, start))
            if len(waiting) > 2 * threads:  # so that a slow disk does not fill the memory
                yield waiting.popleft().result()
        yield from (task.result() for task in waiting)
