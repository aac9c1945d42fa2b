"""COCO's JSON, as it is published and as labelling tools export it."""

from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.io.folders import counting_order
from stoker.io.keys import listed, tidy
from stoker.io.text import pieces_of, read_json
from stoker.tasks.detection.formats.paths import as_path, located
from stoker.tasks.detection.formats.records import (
    Annotations,
    DoubtfulBoxes,
    ImageRecord,
    Mark,
    Reading,
    around,
    corners_of,
    numbers,
    rotated,
    stated_size,
)

_MOST_SEARCHED = 20  # more JSON files than this are one for each image


def coco_files(folder: Path) -> list[Path]:
    """Those in a folder or in its `annotations`, told by their content from other JSON files."""
    files = sorted([*folder.glob("*.json"), *folder.glob("annotations/*.json")])
    return list(filter(_lists_images, files)) if len(files) <= _MOST_SEARCHED else []


def own_coco_file(folder: Path) -> Path | None:
    """One whose name says that it is the folder's, as Roboflow's _annotations.coco.json does."""
    files = [file for file in folder.glob("*.json") if "annotations" in file.name.lower()]
    return files[0] if len(files) == 1 else None


def _lists_images(file: Path) -> bool:
    with suppress(DataError):
        return any(b'"images"' in piece for piece in pieces_of(file, "COCO file"))
    return False


def read_coco(source: Path, root: Path | None, reading: Reading) -> Annotations:
    if source.is_dir():
        files = [own] if (own := own_coco_file(source)) else coco_files(source)
        if len(files) != 1:
            names = listed([file.relative_to(source).as_posix() for file in files])
            found = f"several COCO files: {names}" if files else "no COCO file"
            raise DataError(f"{source} holds {found}. Name the one that is meant.")
        (source,) = files
    document = read_json(source, "COCO file", _without_outline)
    if not isinstance(document, dict):
        raise DataError(
            f"{source} holds no `images` and `annotations`. Is it a file of results, or in a "
            "labelling tool's own format? Export the data as COCO, VOC or YOLO."
        )
    try:
        return _annotations(document, source, root, reading)
    except KeyError as error:
        raise DataError(f"{source} is not in COCO's format: {error} is missing.") from None
    except (TypeError, AttributeError, ValueError, OverflowError, RecursionError) as error:
        if isinstance(error, DataError):
            raise
        raise DataError(f"{source} is not in COCO's format: {error}") from None


def _without_outline(record: dict[str, Any]) -> dict[str, Any]:
    """Where there is a box. Outlines would take most of the memory: gigabytes, for COCO itself."""
    if _has_box(record):
        record["segmentation"] = bool(record.get("segmentation"))
    return record


def _has_box(record: dict[str, Any]) -> bool:
    return record.get("bbox") not in (None, [], [0, 0, 0, 0])


def _annotations(
    document: dict[str, Any], source: Path, root: Path | None, reading: Reading
) -> Annotations:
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
        used.add(category := str(record["category_id"]))
        marks[str(record["image_id"])].append(_mark(record, names[category], reading, place))
    written = [as_path(image["file_name"]) for image in images]
    paths = located(written, _image_folders(source, root), told=root is not None)
    entries = [
        ImageRecord(
            path,
            name.as_posix(),
            image["id"],
            marks[str(image["id"])],
            stated_size(image.get("height"), image.get("width"), f"{source}, {name}"),
            image,
        )
        for image, name, path in zip(images, written, paths, strict=True)
    ]
    categories, headings = _categories(declared, names, used)
    # It states the size of a photo's stored pixels, though its boxes are drawn in a browser.
    frame = "upright" if "Label Studio" in str(document.get("info")) else "auto"
    return Annotations(source, entries, categories, "coco", headings=headings, frame=frame)


def _categories(
    declared: list[dict[str, Any]], names: dict[str, str], used: set[str]
) -> tuple[dict[str, Any], frozenset[str]]:
    """Roboflow heads the classes with one more category, which may have the name of a class."""
    parents = {str(category.get("supercategory")) for category in declared}
    ids: dict[str, Any] = {}
    headings = set()
    for category in sorted(declared, key=lambda each: counting_order(str(each["id"]))):
        name, is_used = names[str(category["id"])], str(category["id"]) in used
        if name not in ids or is_used or name in headings:
            ids[name] = category["id"]
            headings.discard(name)
            if category.get("supercategory") == "none" and name in parents and not is_used:
                headings.add(name)
    return ids, frozenset(headings)


def _mark(record: dict[str, Any], label: str, reading: Reading, place: str) -> Mark:
    crowd, ignore, difficult = (
        str(record.get(flag)).lower() in ("1", "1.0", "true")
        for flag in ("iscrowd", "ignore", "difficult")
    )
    if (mode := record.get("bbox_mode", 1)) not in (0, 1) and reading.format == "auto":
        raise DoubtfulBoxes(f"{place} has the bbox_mode {mode!r}. Set data.box_format.")
    box_format = reading.format_or("xyxy" if mode == 0 else "xywh")  # as Detectron2 numbers them
    is_usual = box_format == "xywh" and reading.unit in ("auto", "pixel")
    area = numbers([record["area"]], place)[0] if record.get("area") and is_usual else None
    outlines = record.get("segmentation")
    if outlines and isinstance(outlines, list):  # so it has no box
        parts = outlines if isinstance(outlines[0], list) else [outlines]
        corners = around(numbers((value for part in parts for value in part), place))
        return Mark(label, corners, crowd, ignore or difficult, area)
    if not record.get("bbox"):
        only = "keypoints" if record.get("keypoints") else "a mask" if outlines else None
        raise DataError(f"{place} has {f'{only} but ' if only else ''}no bbox, and no polygon.")
    if len(box := numbers(record["bbox"], place)) != 4:
        hint = ". If the last is a rotation, give the polygon instead." if len(box) == 5 else ""
        raise DataError(f"{place}: expected a bbox of [x, y, width, height], not {box}{hint}")
    corners = corners_of(box, box_format)
    if not outlines:  # or the box is already the one around the turned shape
        attributes = record.get("attributes")  # CVAT's
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
        corners = rotated(corners, *numbers([degrees or 0], f"{place}, rotation"))
        if reading.format == "auto" and (angle := record.get("rotation") or record.get("angle")):
            raise DoubtfulBoxes(
                f"{place} has a rotation of {angle!r}, in an unknown unit and about an unknown "
                "point. Give its polygon or, if the bbox already holds all of the object, set "
                "data.box_format: xywh."
            )
    return Mark(label, corners, crowd, ignore or difficult, area)


def _image_folders(source: Path, root: Path | None) -> list[Path]:
    """annotations/instances_val2017.json has its images in val2017, and others keep them nearer."""
    words = source.name.partition(".")[0].split("_")
    splits = ("_".join(words[start:]) for start in range(len(words)))
    inner = [
        *(name for split in splits for name in (split, f"images/{split}")),
        "",
        "images",
        "data",
    ]
    return [home / name for home in ([root] if root else source.parents[:2]) for name in inner]
