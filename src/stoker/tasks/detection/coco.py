"""COCO: one JSON file for all the images. No torch."""

from collections import Counter
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.io.folders import counting_order
from stoker.io.keys import tidy
from stoker.io.text import read_json
from stoker.tasks.detection.annotations import Annotations, Entry, Mark, numbers
from stoker.tasks.detection.files import as_path

_LOOKED_FOR = 20  # images, to tell which folder is meant


def read_coco(source: Path, root: Path | None) -> Annotations:
    document = _loaded(source)
    try:
        return _read(document, source, root)
    except KeyError as error:
        raise DataError(f"{source} is not in COCO's format: {error} is missing.") from None
    except (TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"{source} is not in COCO's format: {error}") from None


def _loaded(source: Path) -> dict[str, Any]:
    document = read_json(source, "COCO file", _without_outline)
    if not isinstance(document, dict):
        raise DataError(f"{source} holds no `images` and `annotations`. Is it a file of results?")
    return document


def _without_outline(record: dict[str, Any]) -> dict[str, Any]:
    """Outlines are never used, and would take most of the memory: gigabytes, for COCO itself."""
    if "bbox" in record:
        record.pop("segmentation", None)
    return record


def _read(document: dict[str, Any], source: Path, root: Path | None) -> Annotations:
    images, declared = document["images"], document.get("categories", [])
    for record in (*images, *declared, *document.get("annotations", [])):
        for key in ("id", "image_id", "category_id"):  # a data frame gives back 7.0 for 7
            if type(number := record.get(key)) is float and number.is_integer():
                record[key] = int(number)
    for noun, records in (("images", images), ("categories", declared)):
        counts = Counter(str(record["id"]) for record in records)
        if len(counts) < len(records):
            raise DataError(f"{source}: two {noun} have the id {counts.most_common(1)[0][0]}")
    if "annotations" not in document and (other := [k for k in document if "annot" in k.lower()]):
        raise DataError(f"{source} has no `annotations`, but {other[0]!r}. Rename it.")
    names = {str(category["id"]): tidy(str(category["name"])) for category in declared}
    if unnamed := [c["id"] for c in declared if c["name"] is None or not names[str(c["id"])]]:
        raise DataError(f"{source}: the category {unnamed[0]!r} has no name")
    marks: dict[str, list[Mark]] = {str(image["id"]): [] for image in images}
    used = set()
    for number, record in enumerate(document.get("annotations", []), 1):
        place = f"{source}, annotation {number}"
        for key, known in (("image_id", marks), ("category_id", names)):
            if str(record[key]) not in known:
                raise DataError(f"{place}: its {key}, {record[key]!r}, is not declared")
        marks[str(record["image_id"])].append(
            _mark(record, names[str(record["category_id"])], place)
        )
        used.add(str(record["category_id"]))
    paths = [as_path(image["file_name"]) for image in images]
    folder = _image_folder(source, root, paths[:_LOOKED_FOR])
    entries = [
        Entry(
            folder / path,
            path.as_posix(),
            image["id"],
            marks[str(image["id"])],
            _size(image),
            image,
        )
        for image, path in zip(images, paths, strict=True)
    ]
    categories: dict[str, Any] = {}
    for category in sorted(declared, key=lambda c: counting_order(str(c["id"]))):
        # Some tools declare a name twice, the first time as the heading of all classes.
        if (name := names[str(category["id"])]) not in categories or str(category["id"]) in used:
            categories[name] = category["id"]
    return Annotations(source, entries, categories)


def _mark(record: dict[str, Any], label: str, place: str) -> Mark:
    if len(box := numbers(record["bbox"], place)) != 4:
        raise DataError(f"{place}: expected a bbox of [x, y, width, height], not {record['bbox']}")
    x, y, width, height = box
    crowd, ignore, difficult = (
        str(record.get(flag)).lower() in ("1", "1.0", "true")
        for flag in ("iscrowd", "ignore", "difficult")
    )
    area = numbers([record["area"]], place)[0] if record.get("area") else None
    return Mark(label, (x, y, x + width, y + height), crowd, ignore or difficult, area)


def _size(image: dict[str, Any]) -> tuple[int, int] | None:
    height, width = (round(float(image.get(side) or 0)) for side in ("height", "width"))
    return (height, width) if height and width else None


def _image_folder(source: Path, root: Path | None, paths: list[Path]) -> Path:
    """annotations/instances_val2017.json has its images in val2017, and others keep them nearer."""
    split = source.name.partition(".")[0].rpartition("_")[2]
    homes = [root] if root else source.parents[:2]
    inner = (split, f"images/{split}", "", "images", "data")
    folders = [home / name for home in homes for name in inner]
    found = [sum((folder / path).is_file() for path in paths) for folder in folders]
    return folders[found.index(max(found))] if any(found) else homes[0]
