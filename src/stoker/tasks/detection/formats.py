"""Reads annotations as COCO, Pascal VOC and YOLO write them, or images alone. No torch."""

import math
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from stoker.errors import ConfigError, DataError
from stoker.family.config import Origin, read_file
from stoker.io.folders import counting_order, left_out, visible_files
from stoker.io.keys import tidy
from stoker.io.pictures import SUFFIXES
from stoker.io.tables import listed
from stoker.io.text import read_json, read_text

Boxes = NDArray[np.float64]
"""(count, 4): left, top, right and bottom."""


class Mark(NamedTuple):
    """One box, as it is written. Its repr is in the digest, and so in the identity of runs."""

    label: str
    corners: tuple[float, float, float, float]
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    """That of the object's outline, by which COCO tells small from large."""


@dataclass(frozen=True)
class ImageRecord:
    """One image."""

    path: Path
    name: str
    id: int | str
    marks: list[Mark] = field(default_factory=list)
    stated_size: tuple[int, int] | None = None
    """The height and width that the annotation claims. YOLO's boxes are shares, and need none."""
    fields: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else is said of the image, to split by."""


@dataclass(frozen=True)
class Annotations:
    source: Path
    entries: list[ImageRecord]
    categories: dict[str, int] = field(default_factory=dict)
    """The id of each class, in the order of the ids."""
    are_shares: bool = False
    """Whether corners are shares of the image's sides, rather than pixels."""
    notes: list[str] = field(default_factory=list)


def id_of(name: str) -> int | str:
    """For an image that has no id: its name without the suffix, as a number where it is one."""
    stem = str(Path(name).with_suffix("").as_posix())
    return int(stem) if stem.isdecimal() else stem


def numbers(values: Iterable[Any], place: str) -> list[float]:
    values = list(values)
    try:
        found = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        found = [np.nan]
    if not all(map(math.isfinite, found)):
        raise DataError(f"{place}: expected numbers, not {' '.join(map(str, values))[:200]}")
    return found


_MOST_LIST_BYTES = 1 << 30


def files_under(folder: Path, suffixes: Collection[str]) -> list[Path]:
    paths = (folder / name for name in visible_files(folder)) if folder.is_dir() else ()
    return [path for path in paths if path.suffix.lower() in suffixes]


def images_under(folder: Path) -> list[Path]:
    return files_under(folder, SUFFIXES)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def first_existing(paths: Iterable[Path]) -> Path | None:
    return next((path for path in paths if path.exists()), None)


def lines_of(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path, _MOST_LIST_BYTES, "list").splitlines()), 1)
    return [(number, line) for number, line in lines if line]


def as_path(written: str) -> Path:
    return Path(written.strip().replace("\\", "/"))


def name_in(home: Path, path: Path) -> str:
    return path.relative_to(home).as_posix() if path.is_relative_to(home) else path.name


_LOOKED_FOR = 20  # images, to tell which folder is meant


def read_coco(source: Path, root: Path | None) -> Annotations:
    document = _loaded(source)
    try:
        return _coco_annotations(document, source, root)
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


def _coco_annotations(document: dict[str, Any], source: Path, root: Path | None) -> Annotations:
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
            _coco_mark(record, names[str(record["category_id"])], place)
        )
        used.add(str(record["category_id"]))
    paths = [as_path(image["file_name"]) for image in images]
    folder = _coco_image_folder(source, root, paths[:_LOOKED_FOR])
    entries = [
        ImageRecord(
            folder / path,
            path.as_posix(),
            image["id"],
            marks[str(image["id"])],
            _coco_size(image),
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


def _coco_mark(record: dict[str, Any], label: str, place: str) -> Mark:
    if len(box := numbers(record["bbox"], place)) != 4:
        raise DataError(f"{place}: expected a bbox of [x, y, width, height], not {record['bbox']}")
    x, y, width, height = box
    crowd, ignore, difficult = (
        str(record.get(flag)).lower() in ("1", "1.0", "true")
        for flag in ("iscrowd", "ignore", "difficult")
    )
    area = numbers([record["area"]], place)[0] if record.get("area") else None
    return Mark(label, (x, y, x + width, y + height), crowd, ignore or difficult, area)


def _coco_size(image: dict[str, Any]) -> tuple[int, int] | None:
    height, width = (round(float(image.get(side) or 0)) for side in ("height", "width"))
    return (height, width) if height and width else None


def _coco_image_folder(source: Path, root: Path | None, paths: list[Path]) -> Path:
    """annotations/instances_val2017.json has its images in val2017, and others keep them nearer."""
    split = source.name.partition(".")[0].rpartition("_")[2]
    homes = [root] if root else source.parents[:2]
    inner = (split, f"images/{split}", "", "images", "data")
    folders = [home / name for home in homes for name in inner]
    found = [sum((folder / path).is_file() for path in paths) for folder in folders]
    return folders[found.index(max(found))] if any(found) else homes[0]


_MOST_XML_BYTES = 16 << 20
_DECIMAL_COMMA = re.compile(r",(?!\d{3}\b)")  # 1,024 may be a thousand
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(source: Path, root: Path | None) -> Annotations:
    """`source` is a folder with XML files in it, or a list such as ImageSets/Main/train.txt."""
    folder = xml_folder(source)
    if folder is None:
        raise DataError(f"{source} is no part of a VOC data set: there is no Annotations folder.")
    files = files_under(folder, [".xml"]) if source.is_dir() else _listed_xml(source, folder)
    beside = (folder.parent / name for name in ("JPEGImages", "images"))
    pictures = root or (folder.name.lower() == "annotations" and first_existing(beside)) or folder
    pictures = first_existing([pictures / "JPEGImages"]) or pictures
    by_stem = {path.relative_to(pictures).with_suffix(""): path for path in images_under(pictures)}
    entries = []
    for file in files:
        tree, stem = _parsed_xml(file), file.relative_to(folder).with_suffix("")
        # Files get renamed in pairs, and <filename> keeps the old name, so it comes second.
        written = stem.with_name(
            as_path(tree.findtext("filename") or "").name or f"{stem.name}.jpg"
        )
        path = (
            by_stem.get(stem)
            or by_stem.get(written.with_suffix(""))
            or pictures / f"{stem}{written.suffix}"
        )
        name = path.relative_to(pictures).as_posix()
        marks = [
            _voc_mark(part, f"{file}, object {n}")
            for n, part in enumerate(tree.findall("object"), 1)
        ]
        entries.append(ImageRecord(path, name, id_of(name), marks, _voc_size(tree, file)))
    names = sorted({mark.label for entry in entries for mark in entry.marks})
    unmarked = set(by_stem.values()) - {entry.path for entry in entries} if source.is_dir() else ()
    notes = left_out(sorted(map(str, unmarked)), "that have no XML file")
    return Annotations(source, entries, {name: n for n, name in enumerate(names, 1)}, notes=notes)


def xml_folder(source: Path) -> Path | None:
    homes = [source] if source.is_dir() else source.parents[:3]
    named = (home / name for home in homes for name in ("Annotations", "annotations"))
    found = (folder for folder in (*named, *homes[:1]) if files_under(folder, [".xml"]))
    return next(found, None)


def _listed_xml(listing: Path, folder: Path) -> list[Path]:
    files = []
    for number, line in lines_of(listing):
        stem = as_path(line).with_suffix("") if is_image(as_path(line)) else as_path(line)
        if not (file := folder / f"{stem}.xml").is_file():
            raise DataError(f"{listing}, line {number}: there is no {file}")
        files.append(file)
    return files


def _parsed_xml(file: Path) -> ElementTree.Element:
    text = read_text(file, _MOST_XML_BYTES, "VOC file")
    if "<!ENTITY" in text:  # a few lines of them can stand for gigabytes
        raise DataError(f"{file} defines entities, which no VOC file needs. Remove its DOCTYPE.")
    try:
        tree = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"cannot read {file} as XML: {error}") from None
    if tree.tag != "annotation":
        raise DataError(f"{file} is not VOC's: it starts with <{tree.tag}>, not <annotation>.")
    return tree


def _voc_mark(part: ElementTree.Element, place: str) -> Mark:
    if not (name := tidy(part.findtext("name") or "")):
        raise DataError(f"{place} has no <name>")
    corners = (part.findtext(f"bndbox/{corner}", f"(no {corner})") for corner in _CORNERS)
    left, top, right, bottom = numbers((_DECIMAL_COMMA.sub(".", text) for text in corners), place)
    difficult = (part.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Mark(name, (left, top, right, bottom), difficult=difficult)


def _voc_size(tree: ElementTree.Element, file: Path) -> tuple[int, int] | None:
    sides = ((tree.findtext(f"size/{side}") or "").strip() or 0 for side in ("height", "width"))
    height, width = map(round, numbers(sides, f"{file}, size"))
    return (height, width) if height and width else None


_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_MOST_SHARE = 1.5  # boxes may stick out of the image, but a larger number is one of pixels


def read_yolo(source: Path, root: Path | None) -> Annotations:
    """`source` is a folder of images, or a text file that lists them."""
    home, paths = yolo_images(source, root)
    files = [_label_file(path) for path in paths]
    if paths and not any(file.is_file() for file in files):
        raise DataError(f"Found no boxes for the images of {source}. There is no {files[0]}.")
    names = _yolo_names(source, files[0].parent) if files else {}
    entries = []
    for path, file in zip(paths, files, strict=True):
        lines = lines_of(file) if file.is_file() else []  # by the format's rule, a background
        marks = [_yolo_mark(line, names, f"{file}, line {number}") for number, line in lines]
        name = name_in(home, path)
        entries.append(ImageRecord(path, name, id_of(name), marks))
    seen = {int(mark.label) for entry in entries for mark in entry.marks} if not names else ()
    categories = {name: n for n, name in sorted((names or {n: str(n) for n in seen}).items())}
    notes = _stray_label_notes(files) if source.is_dir() else []
    return Annotations(source, entries, categories, are_shares=True, notes=notes)


def yolo_images(source: Path, root: Path | None) -> tuple[Path, list[Path]]:
    """The folder from which their names start, and the images."""
    if not source.is_dir():
        home = root or source.parent
        return home, [home / as_path(line) for _, line in lines_of(source)]
    if root is not None:
        raise DataError(f"data.root has no effect, as {source} is itself the folder of images.")
    home = first_existing([source / "images"]) or source
    return home, images_under(home)


def yolo_description(file: Path) -> dict[str, Any]:
    """The content of a data.yaml, or nothing if it is some other YAML file."""
    try:
        document: dict[str, Any] = read_file(file, Origin("")).plain()
    except ConfigError as error:
        if file.stem in ("data", "dataset"):
            raise DataError(str(error)) from None
        return {}
    return document if isinstance(document.get("names"), list | dict) else {}


def _label_file(image: Path) -> Path:
    """In `labels` where the image is in `images`, or else beside it."""
    parts, beside = image.parts, image.with_suffix(".txt")
    if "images" not in parts:
        return beside
    last = len(parts) - 1 - parts[::-1].index("images")
    apart = Path(*parts[:last], "labels", *parts[last + 1 :]).with_suffix(".txt")
    return first_existing([apart, beside]) or apart


def _yolo_names(source: Path, labels: Path) -> dict[int, str]:
    for folder in (labels, *([source] if source.is_dir() else []), *source.parents[:2]):
        if file := first_existing(folder / name for name in _NAME_FILES):
            return dict(enumerate(tidy(line) for _, line in lines_of(file)))
        for file in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
            if names := yolo_description(file).get("names"):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                named = {str(number): tidy(str(name)) for number, name in pairs}
                if strays := [number for number in named if not number.isdecimal()]:
                    raise DataError(f"{file}: `names` needs class numbers, not {strays[0]!r}.")
                return {int(number): name for number, name in named.items()}
    return {}


def _yolo_mark(line: str, names: dict[int, str], place: str) -> Mark:
    # Some tools write shares as the machine's language does: 0,5.
    number, *values = numbers(re.sub(r"(?<=\s\d),(?=\d)", ".", line).split(), place)
    if len(values) == 4:
        x, y, width, height = values
        corners = (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    elif len(values) >= 6 and len(values) % 2 == 0:  # an outline
        corners = (min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2]))
    else:
        raise DataError(f"{place}: expected `class x y width height`, not {line!r}")
    if max(values) > _MOST_SHARE:
        raise DataError(f"{place}: {max(values):g} is too large. Give shares of the image's sides.")
    if number < 0 or not number.is_integer() or (names and number not in names):
        known = f" There are names for {min(names)} to {max(names)}." if names else ""
        raise DataError(f"{place}: {number:g} is not the number of a class.{known}")
    return Mark(names.get(int(number), str(int(number))), corners)


def _stray_label_notes(files: list[Path]) -> list[str]:
    folders = {file.parent for file in files}
    present = {file for folder in folders for file in files_under(folder, [".txt"])}
    strays = [str(file) for file in present - set(files) if file.name not in _NAME_FILES]
    return left_out(sorted(strays), "of boxes that have no image")


_READERS = {"coco": read_coco, "voc": read_voc, "yolo": read_yolo}


class MissingImages(DataError):
    """They may lie in another folder."""


def format_of(source: Path) -> str:
    if source.name.lower().endswith((".json", ".json.gz")) or _only_json(source):
        return "coco"
    if source.is_file() and any(path.is_file() for path in yolo_images(source, None)[1][:1]):
        return "yolo"  # a list of paths, though the data may have VOC's files as well
    return "voc" if xml_folder(source) else "yolo"


def read_annotations(source: Any, format: str, root: Path | None) -> Annotations:
    source = _existing(source)
    if is_image(source) or source.suffix in (".yaml", ".yml", ".xml", ".csv"):
        raise DataError(
            f"{source} is not a COCO file, a folder of VOC or YOLO data, or a list of images. "
            "For a YOLO data.yaml, `stoker init detection data.yaml` writes the config."
        )
    format = format_of(source) if format == "auto" else format
    found = _READERS[format]((format == "coco" and _only_json(source)) or source, root)
    return _complete(found)


def read_images(source: Any, root: Path | None) -> Annotations:
    """An image, a folder or a list of them, or the images that a COCO file or a list names."""
    if isinstance(source, list | tuple):
        home, paths = Path.cwd(), [_existing(each) for each in source]
    elif (source := _existing(source)).is_dir():
        if _only_json(source):
            return read_annotations(source, "coco", root)
        home, paths = source, images_under(source)
    elif is_image(source):
        home, paths = source.parent, [source]
    elif source.suffix == ".txt" and format_of(source) == "yolo":
        home, paths = yolo_images(source, root)
    else:
        return read_annotations(source, "auto", root)
    names = [name_in(home, path) for path in paths]
    entries = [
        ImageRecord(path, name, id_of(name)) for path, name in zip(paths, names, strict=True)
    ]
    return _complete(Annotations(home, entries))


def _existing(source: Any) -> Path:
    if not isinstance(source, str | Path):
        raise DataError(
            f"expected the path of images or annotations, not a {type(source).__name__}"
        )
    if not (path := Path(source).expanduser().absolute()).exists():
        raise DataError(f"there is no {source}")
    return path


def _only_json(folder: Path) -> Path | None:
    """Labelling tools export a split as a folder with a file such as _annotations.coco.json."""
    files = [file for file in folder.glob("*.json") if "annotations" in file.name.lower()]
    return files[0] if len(files) == 1 else None


def _complete(found: Annotations) -> Annotations:
    if not found.entries:
        raise DataError(f"{found.source} has no images")
    if missing := [str(entry.path) for entry in found.entries if not entry.path.is_file()]:
        raise MissingImages(
            f"{len(missing):,} of the {len(found.entries):,} images of {found.source} are missing: "
            f"{listed(missing, 3)}. If they lie elsewhere, set data.root to their folder."
        )
    return found
