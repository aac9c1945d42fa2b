"""One view's items, read from arrays or from COOT's files. No torch."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stoker.errors import DataError
from stoker.family.config import is_placeholder
from stoker.family.data import Layout, Rows, cached_rows, file_digests, passing_rows
from stoker.io.arrays import (
    Array,
    LazyArray,
    as_array,
    is_array_file,
    open_arrays,
    pick,
    rows_per_block,
)
from stoker.io.files import digest_text
from stoker.io.folders import counting_order, visible_files
from stoker.io.tables import listed
from stoker.io.text import read_json
from stoker.tasks.retrieval.locators import Locator, sentence_splits_of

Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Kind = Literal["vectors", "sequences", "stories"]
Members = dict[str, LazyArray]
"""An array for each item, by its key."""
Meta = dict[str, dict[str, Any]]
"""COOT's description of each video and its segments."""

MEMORY_BYTES = 32 << 20  # of one view's features. More than that stay on the disk.
_CACHE_VERSION = 1
_YOUTUBE_ID = 11  # characters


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
        rows = passing_rows(layout, _all_as_features(blocks, title), MEMORY_BYTES)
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


def _as_features(block: NDArray[Any], title: str, first_row: int = 0) -> Floats:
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


def _all_as_features(blocks: Iterable[NDArray[Any]], title: str) -> Iterator[Floats]:
    start = 0
    for block in filter(len, blocks):
        yield _as_features(block, title, start)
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


# Arrays, in files or in memory


def read_features(locator: Locator, *, keep: bool) -> Items:
    """With `keep`, sequences from files stay in the cache for the next run."""
    title, source = locator.title, locator.path
    if isinstance(source, list) and all(_is_list_of_matrices(item) for item in source):
        return _stories(title, source)
    found = open_features(locator)
    if isinstance(found, dict):
        items = _of_members(locator, found, keep=keep)
        if not isinstance(source, Path):
            return items
        are_numbered = len({re.sub(r"[0-9]+", "0", key) for key in found}) == 1
        has_order = are_numbered or _keeps_order(source)
        return replace(items, keys=np.array(list(found)), has_order=has_order)
    if locator.transpose:
        found = LazyArray.of(found.whole().T)
    shape = found.shape
    if len(shape) == 1:
        return Items.of_vectors(title, (1, *shape), [found.whole()[None]])
    if len(shape) != 3:
        flat = _as_matrix(found, title)
        return Items.of_vectors(title, flat.shape, flat.blocks())
    steps = (block.reshape(-1, shape[2]) for block in _all_as_features(found.blocks(), title))
    key = _cache_key(locator, ()) if keep else None
    return Items.of_sequences(title, [shape[1]] * shape[0], shape[2], steps, key, are_padded=True)


def open_features(locator: Locator) -> LazyArray | Members:
    """One array with a row for each item, or else an array for each."""
    source, name = locator.path, (locator.select or "").strip("/")
    if is_placeholder(source):
        raise DataError(f"this run's data was the live {source}. Pass it again from Python.")
    if isinstance(source, list):
        if all(isinstance(item, str | int | float | np.generic) for item in source):
            return LazyArray.of(source)
        return {str(number): LazyArray.of(item) for number, item in enumerate(source)}
    if not isinstance(source, Path):
        return LazyArray.of(source)
    if source.is_dir():
        return _in_folder(source, name)
    found = open_arrays(source, name)
    if name in found or list(found) == [""]:
        return pick(found, name, str(source))
    prefix = f"{name}/" if name else ""
    keys = [key for key in found if key.startswith(prefix)]
    keys = keys if _keeps_order(source) else sorted(keys, key=counting_order)
    members = {key.removeprefix(prefix): found[key] for key in keys}
    if members and (name or (len(members) > 1 and are_alike(members, locator.transpose))):
        return members
    return pick(found, name, str(source))


def are_alike(members: Mapping[str, LazyArray], transposed: bool = False) -> bool:
    """Whether these could be the items of one view."""
    shapes = [each.shape[::-1] if transposed else each.shape for each in members.values()]
    widths = {shape[1:] or shape for shape in shapes}
    return len(widths) == 1 and all(each.dtype.kind in "biuf" for each in members.values())


def _of_members(locator: Locator, members: Members, *, keep: bool) -> Items:
    title, first = locator.title, next(iter(members))
    if locator.transpose:
        members = {key: LazyArray.of(array.whole().T) for key, array in members.items()}
    are_vectors = all(len(array.shape) == 1 for array in members.values())
    arrays = {key: _as_matrix(array, f"{title}, item {key}") for key, array in members.items()}
    width = arrays[first].shape[1]
    for key, array in arrays.items():
        if array.shape[1] != width or not array.shape[0]:
            raise DataError(
                f"{title}: item {key} has the shape {members[key].shape}, and item {first} has "
                f"{members[first].shape}. Each needs one or more steps, and then as many features."
            )
    steps = (_as_features(array.whole(), f"{title}, item {key}") for key, array in arrays.items())
    if are_vectors:
        return Items.of_vectors(title, (len(arrays), width), steps)
    lengths = [array.shape[0] for array in arrays.values()]
    cache_key = _cache_key(locator, list(arrays)) if keep else None
    return Items.of_sequences(title, lengths, width, steps, cache_key)


def digest_of(path: Path, *companions: Path) -> str:
    """Of a file or folder, and of those companions that exist."""
    names = visible_files(path) if path.is_dir() else []
    files = [path / name for name in names] if path.is_dir() else [path]
    files += [companion for companion in companions if companion.is_file()]
    return digest_text(f"{names} {file_digests([str(file) for file in files], path).tolist()}")


def _keeps_order(path: Path) -> bool:
    """Whether its arrays lie as they were saved. HDF5 and folders sort theirs by name."""
    return path.suffix.lower() == ".npz"


def _cache_key(locator: Locator, keys: Sequence[str]) -> str | None:
    if not isinstance(locator.path, Path):
        return None
    choice = locator.select, locator.transpose, keys
    return digest_text(f"retrieval {_CACHE_VERSION} {digest_of(locator.path)} {choice}")


def _in_folder(folder: Path, name: str) -> Members:
    """Each file is opened again to be read, as there may be more than can be open at once."""

    def array_in(file: Path) -> LazyArray:
        arrays = open_arrays(file)
        usual = "frame_scores" if "frame_scores" in arrays else None  # ActivityNet's
        return pick(arrays, name or usual, str(file))

    def blocks(file: Path) -> Iterator[Array]:
        return array_in(file).blocks()

    members: Members = {}
    for file in filter(is_array_file, map(Path, visible_files(folder))):
        if (key := file.with_suffix("").as_posix()) in members:
            raise DataError(f"{folder} has several files for the item {key}")
        members[key] = replace(array_in(folder / file), blocks=partial(blocks, folder / file))
    if not members:
        raise DataError(f"{folder} holds no array files")
    return members


def _as_matrix(array: LazyArray, title: str) -> LazyArray:
    """(rows, features). Axes of length 1, as a convolution leaves them, do not count."""
    if len(array.shape) == 1:
        return replace(array, shape=(1, *array.shape), blocks=lambda: iter([array.whole()[None]]))
    if sum(side > 1 for side in array.shape[1:]) > 1:
        raise DataError(
            f"{title} has the shape {array.shape}. Features are (items, features), or (items, "
            "steps, features), or an array of (steps, features) for each item."
        )
    width = math.prod(array.shape[1:])
    return replace(
        array,
        shape=(array.shape[0], width),
        blocks=lambda: (block.reshape(len(block), width) for block in array.blocks()),
    )


def _stories(title: str, stories: list[Any]) -> Items:
    parts = [[as_array(part) for part in story] for story in stories]
    try:
        whole = Locator(path=[np.concatenate(story) for story in parts])
    except ValueError:
        raise DataError(f"the parts of an item in {title} differ in their features") from None
    if not all(len(part) for story in parts for part in story):
        raise DataError(f"an item in {title} has a part without steps")
    spans = [spans_of([len(part) for part in story]) for story in parts]
    return read_features(whole, keep=False).cut(spans)


def _is_list_of_matrices(item: Any) -> bool:
    return isinstance(item, list) and {getattr(part, "ndim", 0) for part in item} == {2}


# COOT's files: a meta JSON of videos and their segments, and features for both views


def read_meta(path: Path, split: str | None) -> Meta:
    """The entries of one split, in the file's order."""
    meta = _entries(path)
    splits = _splits_in(meta)
    if split is None and len(splits) <= 1:
        return meta
    if split not in splits:
        raise DataError(f"{path} has the splits {listed(splits)}. Set `split` to one of them.")
    return {key: entry for key, entry in meta.items() if entry.get("split") == split}


def splits_of(path: Path) -> list[str]:
    return _splits_in(_entries(path))


def _splits_in(meta: Meta) -> list[str]:
    return list(dict.fromkeys(entry["split"] for entry in meta.values() if "split" in entry))


def video_of(key: str, entry: Mapping[str, Any]) -> str:
    return str(entry.get("data_key", key))


def read_videos(locator: Locator, meta: Meta, add_stop_frame: int, *, keep: bool) -> Items:
    """Several entries may describe one video, which is then stored once."""
    found, names = _members(locator), [video_of(*pair) for pair in meta.items()]
    arrays = {name: _entry(found, name, locator.title) for name in names}
    places = {name: place for place, name in enumerate(arrays)}
    videos = _sequences(locator, arrays, keep).take(np.array([places[name] for name in names]))
    clips = [
        _clips(key, entry, arrays[name].shape[0], add_stop_frame)
        for name, (key, entry) in zip(names, meta.items(), strict=True)
    ]
    return replace(videos.cut(clips), keys=np.array(list(meta)))


def read_paragraphs(locator: Locator, meta: Meta | None, *, keep: bool) -> Items:
    """Without `meta`, all that the file holds."""
    found, file = _members(locator), sentence_splits_of(locator.path)
    arrays = {key: _entry(found, key, locator.title) for key in meta or found}
    splits, sentences = _mapping(file), []
    for key, array in arrays.items():
        lengths = _entry(splits, key, str(file))
        are_counts = isinstance(lengths, list) and all(type(n) is int and n > 0 for n in lengths)
        if not are_counts or sum(lengths) != array.shape[0]:
            raise DataError(
                f"{file} cuts {key} into sentences of {lengths} tokens, but it has "
                f"{array.shape[0]}. Each needs one or more, and they must add up."
            )
        if meta and len(lengths) != len(meta[key]["segments"]):
            raise DataError(
                f"{key} has {len(meta[key]['segments'])} segments, but {len(lengths)} sentences "
                f"in {file}. Were the features made from another meta file?"
            )
        sentences.append(spans_of(lengths))
    return replace(_sequences(locator, arrays, keep).cut(sentences), keys=np.array(list(arrays)))


def _clips(key: str, entry: Mapping[str, Any], frames: int, add_stop_frame: int) -> Ints:
    """A segment that is reversed is turned round, and one that is empty gets a frame."""
    try:
        rate = frames / float(entry["duration_sec"])
        times = np.array([[s["start_sec"], s["stop_sec"]] for s in entry["segments"]], float)
        if not (0 < rate < math.inf and np.isfinite(times).all()):
            raise ValueError
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        raise DataError(
            f"the meta entry {key} needs a `duration_sec` above 0, and a `start_sec` and "
            "`stop_sec` in each of its segments"
        ) from None
    starts = np.floor(rate * times.min(1)).clip(0, frames - 1)
    stops = (np.ceil(rate * times.max(1)) + add_stop_frame).clip(starts + 1, frames)
    return np.stack([starts, stops], axis=1).astype(np.int64)


def _sequences(locator: Locator, arrays: Members, keep: bool) -> Items:
    items = _of_members(locator, arrays, keep=keep)
    if items.spans is None:
        raise DataError(f"{locator.title} has one vector an item. COOT's are (steps, features).")
    return items


def _members(locator: Locator) -> Members:
    found = open_features(locator) if isinstance(locator.path, Path) else None
    if isinstance(found, LazyArray) and found.file and found.file[1] and not locator.select:
        found = {found.file[1]: found}  # the file's only one
    if not isinstance(found, dict) or locator.transpose:
        raise DataError(f"{locator.title} should hold a (steps, features) array for each key")
    return found


def _entry(found: Mapping[str, Any], key: str, title: str) -> Any:
    """ActivityNet's files call a video v_<id>, where its meta has <id> and then the split."""
    for name in (key, f"v_{key}", f"v_{key[:_YOUTUBE_ID]}"):
        if name in found:
            return found[name]
    raise DataError(f"{title} has nothing for {key!r}. Its keys are {listed(list(found), 5)}.")


def _entries(path: Path) -> Meta:
    meta = _mapping(path)
    for key, entry in meta.items():
        segments = entry.get("segments") if isinstance(entry, dict) else None
        if not (segments and isinstance(segments, list)):
            raise DataError(f"{path}: {key!r} has no `segments`, as each entry of COOT's meta has")
    return meta


def _mapping(path: Path) -> dict[str, Any]:
    content = read_json(path, "COOT file")
    if not (content and isinstance(content, dict)):
        raise DataError(f"{path} should hold a JSON object with an entry for each video")
    return content
