"""COOT's files: a meta JSON of videos and their segments, and features for both views. No torch."""

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from stoker.errors import DataError
from stoker.io.arrays import LazyArray
from stoker.io.tables import listed
from stoker.io.text import read_json
from stoker.tasks.retrieval.features import Members, of_members, open_features
from stoker.tasks.retrieval.items import Ints, Items, spans_of
from stoker.tasks.retrieval.locators import Locator, sentence_splits_of

Meta = dict[str, dict[str, Any]]

_YOUTUBE_ID = 11


def read_meta(path: Path, split: str | None) -> Meta:
    """The entries of one split, in the file's order."""
    meta = _entries(path)
    splits = splits_in(meta)
    if split is None and len(splits) <= 1:
        return meta
    if split not in splits:
        raise DataError(f"{path} has the splits {listed(splits)}. Set `split` to one of them.")
    return {key: entry for key, entry in meta.items() if entry.get("split") == split}


def splits_of(path: Path) -> list[str]:
    return splits_in(_entries(path))


def splits_in(meta: Meta) -> list[str]:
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
    items = of_members(locator, arrays, keep=keep)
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
