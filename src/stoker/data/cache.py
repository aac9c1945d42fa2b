"""Samples that are costly to decode, kept on disk as rows of one shape. No torch."""

import logging
import math
import mmap
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from platformdirs import user_cache_path
from xxhash import xxh3_64_intdigest

from stoker.errors import StorageError
from stoker.files import replacing

FILE_DIGESTS = ".files"
"""The suffix of a list, beside some rows, of the files that they came from."""

_UNUSED_SECONDS = 30 * 24 * 3600
_IN_MEMORY_BYTES = 256 << 20  # of rows that are not kept
_BLOCK_BYTES = 8 << 20
_CAN_ADVISE = hasattr(mmap, "MADV_DONTNEED")  # not on Windows

log = logging.getLogger(__name__)


def cache_folder() -> Path:
    return Path(os.environ.get("STOKER_CACHE") or user_cache_path("stoker")).expanduser()


@dataclass(frozen=True)
class Layout:
    """A file holds the rows, end to end, then a 64-bit hash of each, then one of those hashes."""

    shape: tuple[int, ...]
    """The number of rows comes first."""
    dtype: str = "uint8"

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * np.dtype(self.dtype).itemsize

    @property
    def file_bytes(self) -> int:
        return self.shape[0] * (self.row_bytes + 8) + 8


class Rows:
    """A memory-mapped array, which processes share and which is never read as a whole.

    A row that an earlier process wrote is compared with its hash when it is first taken.
    """

    def __init__(self, memory: mmap.mmap, layout: Layout, *, is_file: bool) -> None:
        self._memory, self._row_bytes = memory, layout.row_bytes
        self._advises = is_file and _CAN_ADVISE
        count = layout.shape[0]
        self.array = np.ndarray(layout.shape, layout.dtype, memory)
        """For its shape and size. Values come from `take` or `whole`, which verify them."""
        hashes = np.ndarray(count + 1, np.uint64, memory, count * layout.row_bytes).copy()
        self.hashes = hashes[:-1]
        """Equal for equal rows."""
        self.has_whole_hashes = xxh3_64_intdigest(self.hashes.data) == int(hashes[-1])
        self._doubted: NDArray[np.bool_] | None = None
        self._renew: Callable[[], Rows] | None = None

    def doubt(self, renew: Callable[[], "Rows"]) -> None:
        """From now on rows are verified. At the first that fails, `renew` gives them all again."""
        self._doubted, self._renew = np.ones(len(self.hashes), bool), renew

    def take(self, index: NDArray[np.int64], *, keep_pages: bool = False) -> NDArray[Any]:
        """A copy of these rows. By default, the pages that they came from leave this process."""
        taken = self.array[index] if keep_pages else self._copied(index)
        if self._doubted is not None and len(new := np.flatnonzero(self._doubted[index])):
            found = _hashes(taken if len(new) == len(index) else taken[new])
            if (found != self.hashes[index[new]]).any():
                assert self._renew is not None
                vars(self).update(vars(self._renew()))
                return self.take(index, keep_pages=keep_pages)
            self._doubted[index[new]] = False
        return taken

    def whole(self) -> NDArray[Any]:
        """Still mapped, with every row verified."""
        for index in self._blocks() if self._doubted is not None else ():
            self.take(index, keep_pages=True)
        self._doubted = None
        return self.array

    def salvage(self, index: NDArray[np.int64]) -> tuple[NDArray[Any], NDArray[np.bool_]]:
        """A copy of these rows, and which of them are as they were written."""
        taken = self._copied(index)
        return taken, _hashes(taken) == self.hashes[index]

    def is_intact(self) -> bool:
        return all(self.salvage(index)[1].all() for index in self._blocks())

    def _blocks(self) -> Iterator[NDArray[np.int64]]:
        count, step = len(self.hashes), max(_BLOCK_BYTES // self._row_bytes, 1)
        return (np.arange(start, min(start + step, count)) for start in range(0, count, step))

    def _copied(self, index: NDArray[np.int64]) -> NDArray[Any]:
        if not self._advises:
            return self.array[index]
        for start in (index * self._row_bytes).tolist():  # so that the disk works on all at once
            spare = start % mmap.PAGESIZE
            self._memory.madvise(mmap.MADV_WILLNEED, start - spare, self._row_bytes + spare)
        taken = np.empty((len(index), *self.array.shape[1:]), self.array.dtype)
        # The kernel may map megabytes around each row, so they are given back every few rows.
        for start in range(0, len(index), 16):
            taken[start : start + 16] = self.array[index[start : start + 16]]
            self._memory.madvise(mmap.MADV_DONTNEED)
        return taken


def cached_rows(key: str, layout: Layout, blocks: Iterable[NDArray[Any]], noun: str) -> Rows:
    """The rows under this key, which must cover all that decides them.

    `blocks` is read only if they are not there yet, and by one process however many ask; or
    later, if a row turns out to be damaged.
    """
    path, unread = rows_path(key), [blocks]

    def decoded() -> Rows:
        if not unread:  # an attempt has failed already
            raise StorageError("it could not be decoded again")
        count, size = layout.shape[0], layout.file_bytes / 1e6
        log.info("Decoding %s %s, once: %.0f MB in %s", f"{count:,}", noun, size, path)
        with replacing(path) as draft, draft.open("wb") as file:
            _write(file, layout, unread.pop())
        with path.open("rb") as file:
            return _mapped(file, layout)

    try:
        if (rows := open_rows(path, layout)) is None:
            path.parent.mkdir(parents=True, exist_ok=True)
            _remove_unused(path.parent)
            with FileLock(path.with_suffix(".lock")):
                if (rows := open_rows(path, layout)) is None:
                    return decoded()
        with suppress(OSError):  # a shared cache may be read-only
            os.utime(path)
    except OSError as error:
        raise _no_room(error, layout) from error
    rows.doubt(partial(_renewed, path, layout, rows.hashes, decoded))
    return rows


def _renewed(
    path: Path, layout: Layout, hashes: NDArray[np.uint64], decoded: Callable[[], Rows]
) -> Rows:
    log.warning("The cache %s is damaged, so it is made again.", path)
    try:
        with FileLock(path.with_suffix(".lock")):
            rows = open_rows(path, layout)  # another process may have been quicker
            if rows is None or not rows.is_intact():
                rows = decoded()
    except OSError as error:
        cause = error.__cause__ or error
        raise StorageError(
            f"the cache {path} is damaged, and cannot be replaced: "
            f"{getattr(cause, 'strerror', None) or cause}. Delete it, or set STOKER_CACHE to "
            "another folder, and run the same command again."
        ) from error
    if not np.array_equal(rows.hashes, hashes):
        path.unlink()
        raise StorageError(
            f"the cache {path} was damaged, and its data has changed since the run started. Run "
            "the same command again."
        )
    return rows


def rows_path(key: str) -> Path:
    return cache_folder() / "decoded" / f"{key}.rows"


def open_rows(path: Path, layout: Layout) -> Rows | None:
    """None unless the file has the right size, and its hashes are whole. No row is read."""
    if not (path.is_file() and path.stat().st_size == layout.file_bytes):
        return None
    with path.open("rb") as file:
        rows = _mapped(file, layout)
    return rows if rows.has_whole_hashes else None


def passing_rows(
    layout: Layout, blocks: Iterable[NDArray[Any]], memory_bytes: int = _IN_MEMORY_BYTES
) -> Rows:
    """Rows that are needed once, and leave nothing behind."""
    if layout.file_bytes <= memory_bytes:
        _write(memory := mmap.mmap(-1, layout.file_bytes), layout, blocks)
        return Rows(memory, layout, is_file=False)
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)  # the usual temporary folder may be RAM
        with tempfile.TemporaryFile(dir=cache_folder()) as file:
            _write(file, layout, blocks)
            file.flush()
            return _mapped(file, layout)
    except OSError as error:
        raise _no_room(error, layout) from error


def _mapped(file: IO[bytes], layout: Layout) -> Rows:
    return Rows(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), layout, is_file=True)


def _write(file: IO[bytes] | mmap.mmap, layout: Layout, blocks: Iterable[NDArray[Any]]) -> None:
    hashes = []
    for block in _with_progress(blocks, layout.shape[0]):
        assert block.shape[1:] == layout.shape[1:] and block.dtype == layout.dtype
        block = np.ascontiguousarray(block)
        file.write(block.reshape(-1).view(np.uint8).data)
        hashes.append(_hashes(block))
    joined = np.concatenate(hashes)
    file.write(np.append(joined, np.uint64(xxh3_64_intdigest(joined.data))).data)


def _hashes(rows: NDArray[Any]) -> NDArray[np.uint64]:
    flat: Any = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return np.fromiter(map(xxh3_64_intdigest, flat), np.uint64, len(rows))


def _with_progress(blocks: Iterable[NDArray[Any]], total: int) -> Iterator[NDArray[Any]]:
    is_heard = any(each.level == logging.INFO for each in logging.getLogger("stoker").handlers)
    if not (is_heard and sys.stderr.isatty()):
        yield from blocks
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("Decoding", total=total)
        for block in blocks:
            yield block
            bar.advance(task, len(block))


def _remove_unused(folder: Path) -> None:
    for path in folder.glob("*.rows"):  # with the drafts that killed runs have left
        with suppress(OSError):  # it is another user's, or another run was quicker
            if time.time() - path.stat().st_mtime > _UNUSED_SECONDS:
                path.unlink()
                path.with_suffix(FILE_DIGESTS).unlink()


def _no_room(error: OSError, layout: Layout) -> StorageError:
    cause = error.__cause__ if isinstance(error, StorageError) else error
    return StorageError(
        f"cannot keep {layout.file_bytes / 1e6:,.0f} MB of decoded data in {cache_folder()}: "
        f"{getattr(cause, 'strerror', None) or cause}. Set STOKER_CACHE to a folder with room."
    )
