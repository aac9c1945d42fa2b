"""Opens annotated data in any of the formats, or images alone. No torch."""

from pathlib import Path
from typing import Any

from stoker.errors import DataError
from stoker.io.tables import listed
from stoker.tasks.detection.annotations import Annotations, Entry, id_of
from stoker.tasks.detection.coco import read_coco
from stoker.tasks.detection.files import images_under, is_image, name_in
from stoker.tasks.detection.voc import read_voc, xml_folder
from stoker.tasks.detection.yolo import read_yolo, yolo_images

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
    entries = [Entry(path, name, id_of(name)) for path, name in zip(paths, names, strict=True)]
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
