"""The files in a folder, as a person would count them. No torch."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from stoker.errors import DataError

_LITTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")
_SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}

IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif"),
    *(".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
)


def visible_files(root: Path) -> list[str]:
    """Relative names, at any depth, in counting order."""
    try:
        return sorted(_walk(os.fspath(root), "", ()), key=counting_order)
    except OSError as error:
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from None


def counting_order(name: str) -> tuple[str, str]:
    """2 comes before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


def split_folders(root: Path) -> dict[str, Path]:
    """The subfolders of a folder that is divided into train, valid and test."""
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    found = {s: folders[n] for s, names in _SPLIT_FOLDERS.items() for n in names if n in folders}
    return found if "train" in found and len(found) > 1 else {}


def refuse_split_folders(root: Path) -> None:
    """Where subfolders are taken for classes. `train` alone may well be one, beside `car`."""
    if splits := split_folders(root):
        keys = ", ".join(f"{name}: {folder}" for name, folder in splits.items())
        raise DataError(f"the folders in {root} are splits, not classes. Name each: {keys}")


def printable(name: str) -> str:
    """A name that is not UTF-8 could not be written to a table."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def left_out(names: Sequence[str], which: str) -> list[str]:
    """A note on these files, if there are any."""
    return [f"Left out: {len(names):,} file(s) {which}, such as {names[0]!r}."] if names else []


def _walk(folder: str, prefix: str, above: tuple[str, ...]) -> Iterator[str]:
    """The relative names of the files not hidden. Links are followed, but not in circles."""
    if (real := os.path.realpath(folder)) in above:
        return
    with os.scandir(folder) as entries:
        visible = [e for e in entries if not (e.name.startswith(".") or e.name in _LITTER)]
    for entry in visible:
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", (*above, real))
        else:
            yield prefix + entry.name
