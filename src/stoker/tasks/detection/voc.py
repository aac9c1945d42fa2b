"""Pascal VOC: an XML file for each image. No torch."""

import re
from pathlib import Path
from xml.etree import ElementTree

from stoker.errors import DataError
from stoker.io.folders import left_out
from stoker.io.keys import tidy
from stoker.io.text import read_text
from stoker.tasks.detection.annotations import Annotations, Entry, Mark, id_of, numbers
from stoker.tasks.detection.files import (
    as_path,
    files_under,
    first_existing,
    images_under,
    is_image,
    lines_of,
)

_MOST_BYTES = 16 << 20
_DECIMAL_COMMA = re.compile(r",(?!\d{3}\b)")  # 1,024 may be a thousand
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


def read_voc(source: Path, root: Path | None) -> Annotations:
    """`source` is a folder with XML files in it, or a list such as ImageSets/Main/train.txt."""
    folder = xml_folder(source)
    if folder is None:
        raise DataError(f"{source} is no part of a VOC data set: there is no Annotations folder.")
    files = files_under(folder, [".xml"]) if source.is_dir() else _listed(source, folder)
    beside = (folder.parent / name for name in ("JPEGImages", "images"))
    pictures = root or (folder.name.lower() == "annotations" and first_existing(beside)) or folder
    pictures = first_existing([pictures / "JPEGImages"]) or pictures
    by_stem = {path.relative_to(pictures).with_suffix(""): path for path in images_under(pictures)}
    entries = []
    for file in files:
        tree, stem = _parsed(file), file.relative_to(folder).with_suffix("")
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
            _mark(part, f"{file}, object {n}") for n, part in enumerate(tree.findall("object"), 1)
        ]
        entries.append(Entry(path, name, id_of(name), marks, _size(tree, file)))
    names = sorted({mark.label for entry in entries for mark in entry.marks})
    unmarked = set(by_stem.values()) - {entry.path for entry in entries} if source.is_dir() else ()
    notes = left_out(sorted(map(str, unmarked)), "that have no XML file")
    return Annotations(source, entries, {name: n for n, name in enumerate(names, 1)}, notes=notes)


def xml_folder(source: Path) -> Path | None:
    homes = [source] if source.is_dir() else source.parents[:3]
    named = (home / name for home in homes for name in ("Annotations", "annotations"))
    found = (folder for folder in (*named, *homes[:1]) if files_under(folder, [".xml"]))
    return next(found, None)


def _listed(listing: Path, folder: Path) -> list[Path]:
    files = []
    for number, line in lines_of(listing):
        stem = as_path(line).with_suffix("") if is_image(as_path(line)) else as_path(line)
        if not (file := folder / f"{stem}.xml").is_file():
            raise DataError(f"{listing}, line {number}: there is no {file}")
        files.append(file)
    return files


def _parsed(file: Path) -> ElementTree.Element:
    text = read_text(file, _MOST_BYTES, "VOC file")
    if "<!ENTITY" in text:  # a few lines of them can stand for gigabytes
        raise DataError(f"{file} defines entities, which no VOC file needs. Remove its DOCTYPE.")
    try:
        tree = ElementTree.fromstring(text.lstrip())
    except (ElementTree.ParseError, ValueError) as error:
        raise DataError(f"cannot read {file} as XML: {error}") from None
    if tree.tag != "annotation":
        raise DataError(f"{file} is not VOC's: it starts with <{tree.tag}>, not <annotation>.")
    return tree


def _mark(part: ElementTree.Element, place: str) -> Mark:
    if not (name := tidy(part.findtext("name") or "")):
        raise DataError(f"{place} has no <name>")
    corners = (part.findtext(f"bndbox/{corner}", f"(no {corner})") for corner in _CORNERS)
    left, top, right, bottom = numbers((_DECIMAL_COMMA.sub(".", text) for text in corners), place)
    difficult = (part.findtext("difficult") or "").strip().lower() in ("1", "true")
    return Mark(name, (left, top, right, bottom), difficult=difficult)


def _size(tree: ElementTree.Element, file: Path) -> tuple[int, int] | None:
    sides = ((tree.findtext(f"size/{side}") or "").strip() or 0 for side in ("height", "width"))
    height, width = map(round, numbers(sides, f"{file}, size"))
    return (height, width) if height and width else None
