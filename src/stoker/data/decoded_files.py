"""Cached rows of files, of which only the new and the changed are decoded. No torch."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from stoker.data.cache import FILE_DIGESTS, Layout, Rows, cached_rows, open_rows, rows_path
from stoker.data.decoding import Earlier
from stoker.data.digests import UNREADABLE
from stoker.files import digest_text, replacing


def cached_files(
    kind: str,
    digests: NDArray[np.uint64],
    layout: Layout,
    blocks: Callable[[Earlier | None], Iterable[NDArray[Any]]],
    noun: str,
) -> Rows:
    """A row for each file's digest. `kind` covers all else that decides a row."""
    prefix = digest_text(kind)
    path = rows_path(f"{prefix}-{xxh3_128(digests.data).hexdigest()}")

    def decoded() -> Iterator[NDArray[Any]]:
        lists = path.parent.glob(f"{prefix}-*{FILE_DIGESTS}")
        yield from blocks(_nearest(lists, digests, layout))
        with replacing(path.with_suffix(FILE_DIGESTS)) as draft:
            draft.write_bytes(digests.data)

    return cached_rows(path.stem, layout, decoded(), noun)


def _nearest(lists: Iterable[Path], digests: NDArray[np.uint64], layout: Layout) -> Earlier | None:
    """The cached set that holds the most of these files. A list's name ends in its checksum."""
    nearest, most = None, 0
    for path in lists:
        with suppress(OSError):  # its rows are gone
            held = np.fromfile(path, np.uint64)
            is_held = np.isin(digests, held) & (digests != UNREADABLE)
            theirs = replace(layout, shape=(len(held), *layout.shape[1:]))
            is_better = is_held.sum() > most and path.stem.endswith(xxh3_128(held.data).hexdigest())
            if is_better and (rows := open_rows(rows_path(path.stem), theirs)):
                order, places = held.argsort(), np.full(len(digests), -1)
                places[is_held] = order[np.searchsorted(held, digests[is_held], sorter=order)]
                nearest, most = Earlier(rows, places), is_held.sum()
    return nearest
