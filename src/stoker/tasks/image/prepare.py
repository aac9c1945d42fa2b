"""Reads, decodes and splits the images of a config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.data.cache import Layout, Rows, cached_rows
from stoker.data.splits import count_identical, split_rows
from stoker.data.tables import listed
from stoker.errors import ConfigError
from stoker.files import digest_text
from stoker.tasks.image.classes import ClassMap, check_renaming
from stoker.tasks.image.decoding import VERSION, Frame
from stoker.tasks.image.images import Images, UnreadableImages
from stoker.tasks.image.sources import is_table, open_images
from stoker.tasks.image.spec import ImageData
from stoker.tasks.image.view import View


@dataclass(frozen=True)
class Part:
    """Some of a collection's images."""

    images: Images
    rows: Rows
    index: NDArray[np.int64]
    labels: NDArray[np.int64] | None
    """The class number of each of those in `index`."""


@dataclass(frozen=True)
class Parts:
    splits: dict[str, Part]
    view: View
    class_map: ClassMap
    notes: list[str]


def prepare(data: ImageData, view: View | None, class_map: ClassMap | None) -> Parts:
    """What is cheap to check comes before the decoding."""
    sources = data.sources()
    if not any(map(is_table, sources.values())):
        for key in ("path", "target", "root"):
            if getattr(data, key) is not None:
                raise ConfigError(f"data.{key} is for a table of paths and labels. Remove it.")
    opened = {name: open_images(source, data.columns(), name) for name, source in sources.items()}
    train = opened["train"]
    check_renaming(data.labels, opened.values())
    class_map = class_map or ClassMap.fit(train, data.labels)
    labels = {name: class_map.numbers(images) for name, images in opened.items()}
    shared = split_rows(
        len(train),
        valid=data.valid,
        test=data.test,
        seed=data.split_seed,
        classes=labels["train"],
        column=train.column,
    )
    view = view or View.choose(data, train.looks())
    rows = _decoded(opened, view.frame)
    splits: dict[str, Part] = {}
    for name in ("train", "valid", "test"):
        if name in shared or name in opened:
            home = "train" if name in shared else name
            index = shared[name] if name in shared else np.arange(len(opened[name]))
            splits[name] = Part(opened[home], rows[home], index, labels[home][index])
    notes = [note for images in opened.values() for note in images.notes]
    notes += _remarks(splits, class_map)
    return Parts(splits, view.measured(rows["train"], shared["train"]), class_map, notes)


def _decoded(opened: Mapping[str, Images], frame: Frame) -> dict[str, Rows]:
    """One error names the unreadable images of all the splits."""
    rows, faults = {}, list[str]()
    for name, images in opened.items():
        key = digest_text(f"image {VERSION} {images.content} {frame}")
        layout = Layout((len(images), *frame[:3]))
        try:
            rows[name] = cached_rows(key, layout, images.blocks(frame), "images")
        except UnreadableImages as error:
            faults += error.faults
    if faults:
        raise UnreadableImages(list(dict.fromkeys(faults)))
    return rows


def _remarks(splits: Mapping[str, Part], class_map: ClassMap) -> list[str]:
    hashes = {name: part.rows.hashes[part.index] for name, part in splits.items()}
    remarks = [
        f"{count:,} image(s) of {later} are also in {earlier}, which flatters the scores."
        for (later, earlier), count in count_identical(hashes).items()
    ]
    remarks += [
        f"{listed(group)} count as different classes. If they are one, rename with data.labels."
        for group in class_map.lookalikes()
    ]
    trained: Any = splits["train"].labels
    counts = np.bincount(trained, minlength=len(class_map.classes))
    if absent := [name for name, count in zip(class_map.classes, counts, strict=True) if not count]:
        remarks.append(f"No image is left to train on for the classes {listed(absent)}.")
    return remarks
