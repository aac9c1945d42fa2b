"""A first config for boxes."""

import re
from pathlib import Path

from stoker.errors import DataError
from stoker.family.config import commented, path_from
from stoker.io import pictures  # noqa: F401 (names a missing extra now, and not when training)
from stoker.io.folders import printable
from stoker.io.keys import listed
from stoker.tasks.detection.formats import read_annotations
from stoker.tasks.detection.formats.descriptions import Description, descriptions_in, is_description
from stoker.tasks.detection.formats.paths import SPLITS
from stoker.tasks.detection.formats.records import DoubtfulBoxes

_REMARKS = {
    "train": "a COCO file, a data.yaml, a folder of VOC or YOLO data, or a list of images",
    "valid": "picks the weights",
    "test": "scored once, at the end",
}
_LAYOUTS = (
    "ImageSets/Main/{}.txt",
    "*/ImageSets/Main/{}.txt",
    "annotations/instances_{}*.json",
    "annotations/{}.json",
    "{}.json",
    "images/{}",
    "{}",
    "{}.txt",
)


def starter(data: Path | None, folder: Path) -> str:
    sources, remarks = ({}, {}) if data is None else _sources(data.absolute())
    values = {"train": "annotations.json", "valid": "0.1"}
    values |= {name: path_from(folder, path) for name, path in sources.items()}
    remarks = _REMARKS | {name: " ".join(printable(text).split()) for name, text in remarks.items()}
    lines = ["task: detection", "data:"]
    lines += [commented(f"  {name}: {value}", remarks[name]) for name, value in values.items()]
    return "\n".join(
        [
            *lines,
            *(_summary(sources["train"]) if sources else []),
            commented("  # size: 320", "smaller is faster"),
            commented("  # augment: strong", "none, light, strong, or a mapping"),
            "",
            "# The defaults train a good model. To go further:",
            commented("# model: {type: rtdetr, backbone: resnet50}", "or a name on the hub"),
            "# epochs: 50\n",
        ]
    )


def _summary(train: Path) -> list[str]:
    try:
        found = read_annotations(train, "auto", None, split="train")
    except DoubtfulBoxes as doubt:  # which a key of this very config settles
        return [f"  # {' '.join(printable(str(doubt)).split())}"]
    boxes = sum(len(entry.marks) for entry in found.entries)
    classes = [name for name in found.categories if name not in found.headings]
    return [
        f"  format: {found.format}",
        f"  # {len(found.entries):,} images with {boxes:,} boxes",
        f"  # {len(classes):,} classes: {listed(classes, 8)}",
    ]


def _sources(data: Path) -> tuple[dict[str, Path], dict[str, str]]:
    """Each split's own data, and remarks on it. A folder may hold the splits, or a data.yaml."""
    if is_description(data):
        return _described(Description.read(data))
    if not data.is_dir():
        return {"train": data}, {}
    described = [each for each in descriptions_in(data) if each.has("train")]
    if len(described) > 1:
        names = listed([each.file.name for each in described])
        raise DataError(f"{data} is described by {names}. Name the one that is meant.")
    if described:
        return _described(*described)
    for layout in _LAYOUTS:
        found = {
            split: path
            for split, spellings in SPLITS.items()
            for spelling in spellings
            for path in sorted(data.glob(layout.format(_in_any_case(spelling))))[:1]
        }
        if "train" in found:
            return found, {}
    return {"train": data}, {}


def _in_any_case(word: str) -> str:
    return re.sub(".", lambda letter: f"[{letter[0]}{letter[0].upper()}]", word)


def _described(named: Description) -> tuple[dict[str, Path], dict[str, str]]:
    sources, remarks = {}, {}
    for split in SPLITS:
        remarks[split] = f"its `{named.key(split)}`: {', '.join(named.written(split))}"
        if split == "train" or named.holds_out(split):
            sources[split] = named.file
        elif named.key(split):
            why = "is its `train` again" if named.has(split) else "is not there"
            remarks[split] = f"drawn from train, as `{named.key(split)}` {why}"
        else:
            del remarks[split]
    return sources, remarks
