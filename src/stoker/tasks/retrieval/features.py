"""One view's items, from array files or from memory. No torch."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from stoker.config.values import is_placeholder
from stoker.data.cache import file_digests
from stoker.errors import DataError
from stoker.io.arrays import Array, LazyArray, as_array, is_array_file, open_arrays, pick
from stoker.io.files import digest_text
from stoker.io.folders import counting_order, visible_files
from stoker.tasks.retrieval.items import Items, all_as_features, as_features, spans_of
from stoker.tasks.retrieval.locators import Locator

Members = dict[str, LazyArray]
"""An array for each item, by its key."""

_VERSION = 1


def read_features(locator: Locator, *, keep: bool) -> Items:
    """With `keep`, sequences from files stay in the cache for the next run."""
    title, source = locator.title, locator.path
    if isinstance(source, list) and all(_is_list_of_matrices(item) for item in source):
        return _stories(title, source)
    found = open_features(locator)
    if isinstance(found, dict):
        items = of_members(locator, found, keep=keep)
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
    steps = (block.reshape(-1, shape[2]) for block in all_as_features(found.blocks(), title))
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


def of_members(locator: Locator, members: Members, *, keep: bool) -> Items:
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
    steps = (as_features(array.whole(), f"{title}, item {key}") for key, array in arrays.items())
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
    return digest_text(f"retrieval {_VERSION} {digest_of(locator.path)} {choice}")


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
