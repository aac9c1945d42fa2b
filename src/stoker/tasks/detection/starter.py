"""A first config for boxes."""

from pathlib import Path

from stoker.errors import DataError
from stoker.family.config import commented, path_from
from stoker.io.tables import listed
from stoker.tasks.detection.formats import (
    first_existing,
    format_of,
    read_annotations,
    yolo_description,
)

_REMARKS = {
    "train": "a COCO file, a folder of VOC or YOLO data, or a list of images",
    "valid": "picks the weights",
    "test": "scored once, at the end",
}
_SPELLINGS = {"train": ("train",), "valid": ("val", "valid", "validation"), "test": ("test",)}
_LAYOUTS = (
    "ImageSets/Main/{}.txt",
    "*/ImageSets/Main/{}.txt",
    "annotations/instances_{}*.json",
    "annotations/{}.json",
    "{}.json",
    "images/{}",
    "{}",
)


def starter(data: Path | None, folder: Path) -> str:
    sources = {} if data is None else _sources(data)
    values = {"train": "annotations.json", "valid": "0.1"}
    values |= {name: path_from(folder, path) for name, path in sources.items()}
    lines = ["task: detection", "data:"]
    lines += [commented(f"  {name}: {value}", _REMARKS[name]) for name, value in values.items()]
    if train := sources.get("train"):
        found = read_annotations(train, "auto", None)
        boxes = sum(len(entry.marks) for entry in found.entries)
        lines += [
            f"  format: {format_of(train.absolute())}",
            f"  # {len(found.entries):,} images with {boxes:,} boxes",
            f"  # {len(found.categories):,} classes: {listed(list(found.categories), 8)}",
        ]
    return "\n".join(
        [
            *lines,
            commented("  # size: 320", "smaller is faster"),
            commented("  # augment: strong", "none, light, strong, or a mapping"),
            "",
            "# The defaults train a good model. To go further:",
            commented("# model: {type: rtdetr, backbone: resnet50}", "or a name on the hub"),
            "# epochs: 50\n",
        ]
    )


def _sources(data: Path) -> dict[str, Path]:
    """A folder may hold the splits, and YOLO's data.yaml names them."""
    if data.suffix in (".yaml", ".yml"):
        return _described(data)
    for layout in _LAYOUTS if data.is_dir() else ():
        found = {
            split: path
            for split, spellings in _SPELLINGS.items()
            for spelling in spellings
            for path in sorted(data.glob(layout.format(spelling)))[:1]
        }
        if "train" in found:
            return found
    return {"train": data}


def _described(file: Path) -> dict[str, Path]:
    document, found = yolo_description(file), {}
    for split, key in (("train", "train"), ("valid", "val"), ("test", "test")):
        if isinstance(written := document.get(key), str):
            home = file.parent / str(document.get("path") or "")
            # Exporters write ../train/images for a folder that lies beside the file.
            places = (home / written, file.parent / written.removeprefix("../"))
            if path := first_existing(places):
                found[split] = path
    if "train" not in found:
        raise DataError(f"{file} needs `names`, and a `train` that is one existing folder or list.")
    return found
