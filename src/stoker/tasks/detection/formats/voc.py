"""Pascal VOC's XML files, one for each image."""

import math
import re
from collections.abc import Iterable
from pathlib import Path
from xml.etree import ElementTree

from stoker.errors import DataError
from stoker.io.folders import left_out
from stoker.io.keys import tidy
from stoker.io.text import read_text
from stoker.tasks.detection.formats.paths import (
    as_path,
    files_under,
    first_existing,
    identified,
    images_by_stem,
    is_image,
    lines_of,
)
from stoker.tasks.detection.formats.records import (
    Annotations,
    ImageRecord,
    Mark,
    Reading,
    around,
    corners_of,
    numbers,
    rotated,
    stated_size,
)

_MOST_XML_BYTES = 16 << 20
_DECIMAL_COMMA = re.compile(r",(?!\d{3}\b)")  # 1,024 may be a thousand


def read_voc(source: Path, root: Path | None, reading: Reading) -> Annotations:
    """`source` is a folder with XML files in it, or a list such as ImageSets/Main/train.txt."""
    folder = xml_folder(source)
    if folder is None:
        raise DataError(f"{source} is no part of a VOC data set: there is no Annotations folder.")
    files = files_under(folder, [".xml"]) if source.is_dir() else _listed_xml(source, folder)
    beside = (folder.parent / name for name in ("JPEGImages", "images"))
    pictures = root or (folder.name.lower() == "annotations" and first_existing(beside)) or folder
    pictures = first_existing([pictures / "JPEGImages"]) or pictures
    by_stem, paths, contents = images_by_stem(pictures), [], []
    for file in files:
        tree, stem = _parsed(file), file.relative_to(folder).with_suffix("")
        # Files get renamed in pairs, and <filename> keeps the old name, so it comes second.
        written = stem.with_name(
            as_path(tree.findtext("filename") or "").name or f"{stem.name}.jpg"
        )
        own = pictures / f"{stem}{written.suffix}"
        is_there = is_image(own) and own.is_file()
        paths.append(
            own if is_there else by_stem.get(stem) or by_stem.get(written.with_suffix("")) or own
        )
        parts = enumerate(tree.findall("object"), 1)
        marks = [_mark(part, reading, f"{file}, object {number}") for number, part in parts]
        sides = (tree.findtext("size/height"), tree.findtext("size/width"))
        contents.append((marks, stated_size(*sides, f"{file}, size")))
    images = zip(identified(pictures, paths), contents, strict=True)
    entries = [ImageRecord(*image, *content) for image, content in images]
    names = sorted({mark.label for entry in entries for mark in entry.marks})
    unmarked = {*by_stem.values()} - {*paths} if source.is_dir() else ()
    notes = left_out(sorted(map(str, unmarked)), "that have no XML file")
    return Annotations(source, entries, {name: n for n, name in enumerate(names, 1)}, "voc", notes)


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


def _parsed(file: Path) -> ElementTree.Element:
    text = read_text(file, _MOST_XML_BYTES, "VOC file")
    if "<!ENTITY" in text:  # a few lines of them can stand for gigabytes
        raise DataError(f"{file} defines entities, which no VOC file needs. Remove its DOCTYPE.")
    try:
        tree = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"cannot read {file} as XML: {error}") from None
    if tree.tag != "annotation":
        raise DataError(
            f"{file} is not VOC's: it starts with <{tree.tag}>, not <annotation>. If it is in a "
            "labelling tool's own format, export the data as COCO, VOC or YOLO."
        )
    return tree


def _mark(part: ElementTree.Element, reading: Reading, place: str) -> Mark:
    def values(tags: Iterable[str]) -> list[float]:
        texts = (part.findtext(tag, f"(no {tag.rpartition('/')[2]})") for tag in tags)
        return numbers((_DECIMAL_COMMA.sub(".", text) for text in texts), place)

    if not (name := tidy(part.findtext("name") or "")):
        raise DataError(f"{place} has no <name>")
    if part.find("robndbox") is not None:  # roLabelImg's
        *box, angle = values(f"robndbox/{tag}" for tag in ("cx", "cy", "w", "h", "angle"))
        corners = rotated(corners_of(box, "cxcywh"), math.degrees(angle))
    elif part.find("bndbox") is None and (count := len(part.findall("polygon/*")) // 2):
        corners = around(values(f"polygon/{axis}{n + 1}" for n in range(count) for axis in "xy"))
    else:
        box = values(f"bndbox/{tag}" for tag in ("xmin", "ymin", "xmax", "ymax"))
        corners = corners_of(box, reading.format_or("xyxy"))
        if part.findtext(rotation := "attributes/attribute[name='rotation']/value"):  # CVAT's
            corners = rotated(corners, *values([rotation]))
    difficult = (part.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Mark(name, corners, difficult=difficult)
