"""Samples that are costly to decode, kept on disk as rows of one shape. No torch."""

import io
import logging
import math
import mmap
import os
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_intdigest, xxh3_128

from stoker.errors import DataError, StorageError, Unreadable
from stoker.io.files import cache_folder, digest_text, replacing

UNREADABLE = 0

_SETTLED_NS = 2 * 10**9  # file times are this coarse, so a younger file could change unseen
_FILES_PER_TASK = 256
_READERS = 4


def file_digests(paths: Sequence[str], owner: str | Path | None) -> NDArray[np.uint64]:
    """A digest for each file, or UNREADABLE. They are remembered under their `owner`, if any.

    A file is read again when its size, or the time of its last modification or change, differs.
    """
    memory = cache_folder() / "digests" / f"{digest_text(os.fspath(owner or ''))}.npy"
    known, settled = _recall(memory), time.time_ns() - _SETTLED_NS
    stamps = [_stamp(path, settled) for path in paths]
    digests = np.array([known.get(stamp, UNREADABLE) for stamp in stamps], np.uint64)
    if len(new := np.flatnonzero(digests == UNREADABLE)):
        parts = np.array_split(new, -(-len(new) // _FILES_PER_TASK))
        with ThreadPoolExecutor(_READERS) as pool:
            found = pool.map(lambda part: [_digest(paths[n]) for n in part], parts)
            digests[new] = np.array([digest for part in found for digest in part], np.uint64)
        pairs = np.stack([np.array(stamps, np.uint64), digests], axis=1)
        if owner:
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


FILE_DIGESTS = ".files"
"""The suffix of a list, beside some rows, of the files that they came from."""

_UNUSED_SECONDS = 30 * 24 * 3600
_IN_MEMORY_BYTES = 256 << 20  # of rows that are not kept
_BLOCK_BYTES = 8 << 20
_CAN_ADVISE = hasattr(mmap, "MADV_DONTNEED")  # not on Windows

Arrays = dict[str, NDArray[Any]]

log = logging.getLogger(__name__)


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


def cached_arrays(key: str, make: Callable[[], Arrays]) -> Arrays:
    """For samples that differ in size and fit in memory. The key covers all that decides them."""
    path = rows_path(key)
    with ExitStack() as turn:
        with suppress(OSError):  # a shared cache may be read-only
            path.parent.mkdir(parents=True, exist_ok=True)
            turn.enter_context(FileLock(path.with_suffix(".lock")))
            os.utime(path)
        with suppress(OSError):
            content = path.read_bytes()
            if xxh3_64_digest(content[:-8]) == content[-8:]:
                return dict(np.load(io.BytesIO(content[:-8])))
        arrays = make()
        with suppress(OSError), replacing(path) as draft:  # forgetting costs only time
            _remove_unused(path.parent)
            np.savez(saved := io.BytesIO(), **arrays)  # type: ignore[arg-type]
            draft.write_bytes(saved.getvalue() + xxh3_64_digest(saved.getvalue()))
        return arrays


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


_ROWS_PER_TASK = 16
_MOST_DECODERS = 16
_MOST_NAMED = 100

Block = tuple[NDArray[Any], list[str]]


class Earlier(NamedTuple):
    """What was decoded for another set with some of the same files."""

    rows: Rows
    places: NDArray[np.int64]
    """Each item's row, or -1."""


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
