"""Reads annotations as COCO, Pascal VOC and YOLO write them, or images alone. No torch."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.io.keys import listed
from stoker.tasks.detection.formats.coco import coco_files, own_coco_file, read_coco
from stoker.tasks.detection.formats.descriptions import is_description
from stoker.tasks.detection.formats.paths import (
    as_path,
    identified,
    images_under,
    is_image,
    lines_of,
)
from stoker.tasks.detection.formats.records import UNSTATED, Annotations, ImageRecord, Reading
from stoker.tasks.detection.formats.voc import read_voc, xml_folder
from stoker.tasks.detection.formats.yolo import read_yolo, yolo_files

_NOT_READ = (".xml", ".csv", ".zip")


class MissingImages(DataError):
    """They may lie in another folder."""


def format_of(source: Path) -> str:
    if source.name.lower().endswith((".json", ".json.gz")) or own_coco_file(source):
        return "coco"
    if is_description(source):
        return "yolo"
    first = lines_of(source)[:1] if source.is_file() else []
    if any((source.parent / as_path(line)).is_file() for _, line in first):
        return "yolo"  # a list of paths, though the data may have VOC's files as well
    if xml_folder(source):
        return "voc"
    is_coco = coco_files(source) and not yolo_files(source, None).has_labels()
    return "coco" if is_coco else "yolo"


def read_annotations(
    source: Any,
    format: str,
    root: Path | None,
    reading: Reading = UNSTATED,
    split: str | None = None,
) -> Annotations:
    """`split` says which images of a data.yaml are meant."""
    source = _existing(source)
    if is_image(source) or source.suffix in _NOT_READ:
        raise DataError(
            f"{source} is not a COCO file, a data.yaml, a folder of VOC or YOLO data, or a list "
            "of images."
        )
    format = format_of(source) if format == "auto" or is_description(source) else format
    if format == "yolo":
        return _complete(read_yolo(source, root, reading, split))
    return _complete((read_coco if format == "coco" else read_voc)(source, root, reading))


def read_images(
    source: Any, format: str | None, root: Path | None, reading: Reading
) -> Annotations:
    """An image, a folder or a list of them, or those that a file names, with the ids it has.

    `format` is that of the training data.
    """
    if isinstance(source, list | tuple):
        return _images(Path.cwd(), [_existing(each) for each in source])
    if is_image(source := _existing(source)) and source.is_file():
        return _images(source.parent, [source])
    if source.is_dir() and not own_coco_file(source):
        return _with_ids(_images(source, images_under(source)), format, reading)
    if source.suffix not in _NOT_READ and format_of(source) == "yolo":
        return _complete(read_yolo(source, root, None))
    return read_annotations(source, "auto", root, reading)


def _images(home: Path, paths: list[Path]) -> Annotations:
    return _complete(Annotations(home, [ImageRecord(*each) for each in identified(home, paths)]))


def _with_ids(folder: Annotations, format: str | None, reading: Reading) -> Annotations:
    """A folder may be an export, whose ids then hold. All its images are predicted either way."""
    with suppress(DataError):
        if (own := format_of(folder.source)) == format == "yolo":
            names = read_yolo(folder.source, None, None).categories
            return replace(folder, categories=names, format=format)
        if own == "coco":
            found = read_coco(folder.source, None, reading)
            if {each.path for each in found.entries} == {each.path for each in folder.entries}:
                return found
    return folder


def _existing(source: Any) -> Path:
    if not isinstance(source, str | Path):
        raise DataError(
            f"expected the path of images or annotations, not a {type(source).__name__}"
        )
    if not (path := Path(source).expanduser().absolute()).exists():
        raise DataError(f"there is no {source}")
    return path


def _complete(found: Annotations) -> Annotations:
    advice = "If they lie elsewhere, set data.root to their folder."
    if not found.entries:
        raise MissingImages(f"{found.source} has no images. {advice}")
    if missing := [str(entry.path) for entry in found.entries if not entry.path.is_file()]:
        raise MissingImages(
            f"{len(missing):,} of the {len(found.entries):,} images of {found.source} are missing: "
            f"{listed(missing, 3)}. {advice}"
        )
    return found
