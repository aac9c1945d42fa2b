"""The items of one view: vectors, sequences, or sequences that are cut into parts. No torch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stoker.data.cache import Layout, Rows, cached_rows, passing_rows
from stoker.errors import DataError
from stoker.io.arrays import rows_per_block

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Kind = Literal["vectors", "sequences", "stories"]

MEMORY_BYTES = 32 << 20  # of one view's features. More than that stay on the disk.


@dataclass(frozen=True)
class Items:
    title: str
    steps: Floats
    """(steps, features): all the items end to end. If they are many, it is mapped from the disk."""
    hashes: NDArray[np.uint64]
    """Equal for equal items."""
    spans: Ints | None = None
    """(items, 2): each sequence's first step and the one after its last. Vectors have none."""
    parts: Sequence[Ints] | None = None
    """For each item, the (parts, 2) spans of its clips or sentences."""
    keys: NDArray[Any] | None = None
    store: Rows | None = None
    """Behind `steps`. What is fetched through it is verified, and does not stay in memory."""
    has_order: bool = True
    """Not so for files with names of their own: only their keys tell what goes with them."""

    @classmethod
    def of_vectors(cls, title: str, shape: Sequence[int], blocks: Iterable[NDArray[Any]]) -> Self:
        layout = Layout(_filled(shape, title), "float32")
        rows = passing_rows(layout, all_as_features(blocks, title), MEMORY_BYTES)
        return cls(title, rows.array, rows.hashes, store=rows)

    @classmethod
    def of_sequences(
        cls,
        title: str,
        lengths: Sequence[int],
        width: int,
        blocks: Iterable[Floats],
        cache_key: str | None,
        *,
        are_padded: bool = False,
    ) -> Self:
        """`blocks` are the steps in order. Under a known `cache_key` they are not read again."""
        layout = Layout(_filled((sum(lengths), width), title), "float32")
        rows = (
            cached_rows(cache_key, layout, blocks, "steps")
            if cache_key
            else passing_rows(layout, blocks, MEMORY_BYTES)
        )
        spans = spans_of(lengths)
        if are_padded:
            is_used = rows.hashes.reshape(len(spans), -1) != _hashes([np.zeros(width, "f4")])
            spans[:, 1] = spans[:, 0] + (is_used * np.arange(is_used.shape[1])).max(1) + 1
        hashes = _hashes(rows.hashes[start:stop] for start, stop in spans.tolist())
        return cls(title, rows.array, hashes, spans, store=rows)

    def __len__(self) -> int:
        return len(self.hashes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self.without_store())  # a worker that is not forked gets a copy of `steps`

    def without_store(self) -> Self:
        """With steps that are verified, and stay in memory once they are read."""
        return replace(self, steps=self.store.whole(), store=None) if self.store else self

    @property
    def width(self) -> int:
        return int(self.steps.shape[1])

    @property
    def kind(self) -> Kind:
        return "vectors" if self.spans is None else "sequences" if self.parts is None else "stories"

    def take(self, index: Ints) -> Self:
        if np.array_equal(index, np.arange(len(self))):
            return self
        keys = None if self.keys is None else self.keys[index]
        if self.spans is None:
            taken = self.of_vectors(self.title, (len(index), self.width), self.blocks(index))
            return replace(taken, keys=keys)
        parts = None if self.parts is None else [self.parts[n] for n in index]
        spans, hashes = self.spans[index], self.hashes[index]
        return replace(self, hashes=hashes, spans=spans, parts=parts, keys=keys)

    def fetch(self, rows: Ints) -> Floats:
        """A copy of these steps."""
        return self.steps[rows] if self.store is None else self.store.take(rows)

    def blocks(self, rows: Ints) -> Iterator[Floats]:
        size = rows_per_block(self.steps.shape, self.steps.dtype)
        return (self.fetch(rows[start : start + size]) for start in range(0, len(rows), size))

    def cut(self, parts: Sequence[Ints]) -> Self:
        """Into these parts, which count from each item's own start."""
        assert self.spans is not None
        placed = [own + start for own, start in zip(parts, self.spans[:, 0], strict=True)]
        return replace(self, parts=placed, hashes=self.hashes ^ _hashes(parts))

    def as_kind(self, kind: Kind) -> Self:
        """The rows of a matrix may be one sequence, and a sequence may be a story of one part."""
        if kind == self.kind:
            return self
        if kind == "vectors":
            raise DataError(f"{self.title} holds sequences, where vectors are expected")
        if self.spans is None:
            spans, hashes = spans_of([len(self)]), _hashes([self.hashes])
            return replace(self, hashes=hashes, spans=spans, keys=None).as_kind(kind)
        return replace(self, parts=list(self.spans[:, None]) if kind == "stories" else None)


def as_features(block: NDArray[Any], title: str, first_row: int = 0) -> Floats:
    if block.dtype.kind not in "biuf":
        raise DataError(f"{title} holds {block.dtype.name}, and features are real numbers")
    with np.errstate(over="ignore"):
        features: Floats = np.add(block, 0, dtype=np.float32)  # which makes -0 the same as 0
    if not (is_finite := np.isfinite(features)).all():
        place = np.unravel_index(is_finite.argmin(), block.shape)
        raise DataError(
            f"{title}, row {first_row + place[0] + 1}: {block[place]} is not a finite 32-bit "
            "number. Fill in or remove such rows, and pad sequences with zeros."
        )
    return features


def all_as_features(blocks: Iterable[NDArray[Any]], title: str) -> Iterator[Floats]:
    start = 0
    for block in filter(len, blocks):
        yield as_features(block, title, start)
        start += len(block)


def spans_of(lengths: Sequence[int] | Ints) -> Ints:
    stops = np.cumsum(lengths, dtype=np.int64)
    return np.stack([stops - lengths, stops], axis=1)


def thinned(spans: Ints, most: int) -> tuple[Ints, Ints]:
    """The spans' steps, end to end, and how many each has: the middles of at most `most` bins."""
    starts, sizes = spans[:, 0], spans[:, 1] - spans[:, 0]
    lengths = np.minimum(sizes, most)
    owners, places = owners_and_places(lengths)
    return starts[owners] + (2 * places + 1) * sizes[owners] // (2 * lengths[owners]), lengths


def owners_and_places(lengths: Ints) -> tuple[Ints, Ints]:
    """For each step of sequences that lie end to end: its sequence, and its place in that."""
    owners = np.repeat(np.arange(len(lengths)), lengths)
    return owners, np.arange(len(owners)) - spans_of(lengths)[owners, 0]


def _hashes(arrays: Iterable[NDArray[Any]]) -> NDArray[np.uint64]:
    return np.fromiter((xxh3_64_intdigest(each.tobytes()) for each in arrays), np.uint64)


def _filled(shape: Sequence[int], title: str) -> tuple[int, ...]:
    if 0 in shape:
        raise DataError(f"{title} is empty")
    return tuple(shape)
