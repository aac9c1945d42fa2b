"""Reads and splits the images of a config. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass

from stoker.config.section import unknown
from stoker.data.cache import file_digests
from stoker.data.classes import lookalike_notes
from stoker.data.splits import identical_notes, split_rows
from stoker.errors import ConfigError, DataError
from stoker.io.tables import listed
from stoker.tasks.detection.annotations import Annotations
from stoker.tasks.detection.scenes import Classes, Scene, scenes_of
from stoker.tasks.detection.sources import read_annotations
from stoker.tasks.detection.spec import DetectionData


@dataclass(frozen=True)
class Parts:
    splits: dict[str, list[Scene]]
    classes: Classes
    notes: list[str]


def prepare(data: DetectionData, classes: Classes | None) -> Parts:
    read = {n: read_annotations(path, data.format, data.root) for n, path in data.sources().items()}
    train = read["train"]
    _check_renaming(data.labels, read)
    classes = classes or Classes.fit(train, data.labels)
    shared = split_rows(
        len(train.entries),
        valid=data.valid,
        test=data.test,
        seed=data.split_seed,
        classes=None,
        column=train.column,
    )
    scenes, digests, notes = {}, {}, []
    for name, annotations in read.items():
        scenes[name], remarks = scenes_of(annotations, classes)
        paths = [str(scene.path) for scene in scenes[name]]
        digests[name] = file_digests(paths, annotations.source)
        notes += remarks
    splits, hashes = {}, {}
    for name in ("train", "valid", "test"):
        if name in shared:
            splits[name] = [scenes["train"][row] for row in shared[name]]
            hashes[name] = digests["train"][shared[name]]
        elif name in read:
            splits[name], hashes[name] = scenes[name], digests[name]
    for name, part in splits.items():
        if not any(len(scene.boxes) for scene in part):
            raise DataError(f"None of the {len(part):,} images of data.{name} has a box.")
    notes += identical_notes(hashes, "image") + lookalike_notes(classes.names)
    counts = classes.counts(splits["train"])
    if absent := [name for name, count in counts.items() if not count]:
        notes.append(f"There is no box to train on for the classes {listed(absent, 10)}.")
    return Parts(splits, classes, notes)


def _check_renaming(renaming: Mapping[str, str], read: Mapping[str, Annotations]) -> None:
    known = {name for annotations in read.values() for name in annotations.categories}
    # YOLO's numbers are known only from the boxes, so a list may name one that has none.
    is_numbered = read["train"].are_shares and all(name.isdecimal() for name in known)
    for name in renaming:
        if name not in known and not (is_numbered and name.isdecimal()):
            raise ConfigError(f"data.labels: {unknown('class', name, sorted(known))}")
