"""YOLO: a text file for each image, with a line for each box. No torch."""

import re
from pathlib import Path
from typing import Any

from stoker.config.document import Origin, read_file
from stoker.errors import ConfigError, DataError
from stoker.io.folders import left_out
from stoker.io.keys import tidy
from stoker.tasks.detection.annotations import Annotations, Entry, Mark, id_of, numbers
from stoker.tasks.detection.files import (
    as_path,
    files_under,
    first_existing,
    images_under,
    lines_of,
    name_in,
)

_NAME_FILES = ("classes.txt", "obj.names", "classes.names")
_MOST_SHARE = 1.5  # boxes may stick out of the image, but a larger number is one of pixels


def read_yolo(source: Path, root: Path | None) -> Annotations:
    """`source` is a folder of images, or a text file that lists them."""
    home, paths = yolo_images(source, root)
    files = [_label_file(path) for path in paths]
    if paths and not any(file.is_file() for file in files):
        raise DataError(f"Found no boxes for the images of {source}. There is no {files[0]}.")
    names = _names(source, files[0].parent) if files else {}
    entries = []
    for path, file in zip(paths, files, strict=True):
        lines = lines_of(file) if file.is_file() else []  # by the format's rule, a background
        marks = [_mark(line, names, f"{file}, line {number}") for number, line in lines]
        name = name_in(home, path)
        entries.append(Entry(path, name, id_of(name), marks))
    seen = {int(mark.label) for entry in entries for mark in entry.marks} if not names else ()
    categories = {name: n for n, name in sorted((names or {n: str(n) for n in seen}).items())}
    notes = _strays(files) if source.is_dir() else []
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


def description(file: Path) -> dict[str, Any]:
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


def _names(source: Path, labels: Path) -> dict[int, str]:
    for folder in (labels, *([source] if source.is_dir() else []), *source.parents[:2]):
        if file := first_existing(folder / name for name in _NAME_FILES):
            return dict(enumerate(tidy(line) for _, line in lines_of(file)))
        for file in sorted([*folder.glob("*.yaml"), *folder.glob("*.yml")]):
            if names := description(file).get("names"):
                pairs = names.items() if isinstance(names, dict) else enumerate(names)
                named = {str(number): tidy(str(name)) for number, name in pairs}
                if strays := [number for number in named if not number.isdecimal()]:
                    raise DataError(f"{file}: `names` needs class numbers, not {strays[0]!r}.")
                return {int(number): name for number, name in named.items()}
    return {}


def _mark(line: str, names: dict[int, str], place: str) -> Mark:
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


def _strays(files: list[Path]) -> list[str]:
    folders = {file.parent for file in files}
    present = {file for folder in folders for file in files_under(folder, [".txt"])}
    strays = [str(file) for file in present - set(files) if file.name not in _NAME_FILES]
    return left_out(sorted(strays), "of boxes that have no image")
