"""Digests of many files' content, remembered so that an unchanged file is read once. No torch."""

import io
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_intdigest

from stoker.data.cache import cache_folder
from stoker.files import digest_text, replacing

UNREADABLE = 0

_SETTLED_NS = 2 * 10**9  # file times are this coarse, so a younger file could change unseen
_FILES_PER_TASK = 256
_READERS = 4


def file_digests(paths: Sequence[str], owner: str | Path) -> NDArray[np.uint64]:
    """A digest for each file, or UNREADABLE. They are remembered together, under `owner`.

    A file is read again when its size, or the time of its last modification or change, differs.
    """
    memory = cache_folder() / "digests" / f"{digest_text(os.fspath(owner))}.npy"
    known, settled = _recall(memory), time.time_ns() - _SETTLED_NS
    stamps = [_stamp(path, settled) for path in paths]
    digests = np.array([known.get(stamp, UNREADABLE) for stamp in stamps], np.uint64)
    if len(new := np.flatnonzero(digests == UNREADABLE)):
        parts = np.array_split(new, -(-len(new) // _FILES_PER_TASK))
        with ThreadPoolExecutor(_READERS) as pool:
            found = pool.map(lambda part: [_digest(paths[n]) for n in part], parts)
            digests[new] = np.array([digest for part in found for digest in part], np.uint64)
        pairs = np.stack([np.array(stamps, np.uint64), digests], axis=1)
        _remember(memory, pairs[pairs.all(axis=1)])
    return digests


def _stamp(path: str, settled: int) -> int:
    """Changes whenever the file does. It is 0 where that cannot be promised."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each file would treble the time)
    except (OSError, ValueError):
        return 0
    if status.st_ctime_ns > settled:
        return 0
    facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    return xxh3_64_intdigest(b"%b %d %d %d" % (os.fsencode(path), *facts))


def _digest(path: str) -> int:
    digest = xxh3_64()
    try:
        with open(path, "rb", buffering=0) as file:  # noqa: PTH123
            while chunk := file.read(1 << 16):
                digest.update(chunk)
    except (OSError, ValueError):
        return UNREADABLE
    return digest.intdigest()


def _recall(memory: Path) -> dict[int, int]:
    """The file is an array of pairs, and then its checksum. One that is damaged is forgotten."""
    try:
        content = memory.read_bytes()
    except OSError:
        return {}
    if xxh3_64_digest(content[:-8]) != content[-8:]:
        return {}
    return dict(zip(*np.load(io.BytesIO(content)).T.tolist(), strict=True))


def _remember(memory: Path, pairs: NDArray[np.uint64]) -> None:
    with suppress(OSError):  # forgetting costs only time
        memory.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(memory.with_suffix(".lock")), replacing(memory) as draft:
            np.save(saved := io.BytesIO(), pairs)
            draft.write_bytes(saved.getvalue() + xxh3_64_digest(saved.getvalue()))
