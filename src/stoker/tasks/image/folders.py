"""Images in a folder, whose subfolders name their classes. No torch."""

import os
import unicodedata
from pathlib import Path

from stoker.data.folders import visible_files
from stoker.data.pictures import SUFFIXES
from stoker.errors import DataError
from stoker.tasks.image.images import Pictures

SPLIT_FOLDERS = {
    "train": ("train", "training"),
    "valid": ("valid", "val", "validation"),
    "test": ("test", "testing"),
}


def folder_images(root: Path, *, labelled: bool) -> Pictures:
    found = visible_files(root)
    names = [name for name in found if name.lower().endswith(SUFFIXES)]
    if not names:
        other = f" It holds {found[0]} and the like." if found else ""
        raise DataError(f"{root} holds no images ({', '.join(SUFFIXES)}).{other}")
    others = [name for name in found if not name.lower().endswith(SUFFIXES)]
    notes, labels = _left_out(others, f"in {root} that are not images"), None
    if labelled:
        notes += _left_out([n for n in names if "/" not in n], f"in {root} outside class folders")
        names = [name for name in names if "/" in name]
        labels = [unicodedata.normalize("NFC", _printable(n[: n.index("/")])) for n in names]
        _check_classes(root, set(labels))
    start = os.path.join(root, "")  # noqa: PTH118 (a Path for each file would be slow)
    paths = [start + name for name in names]
    shown = [_printable(name) for name in names]
    return Pictures(title=str(root), pictures=paths, names=shown, labels=labels, notes=notes)


def split_folders(root: Path) -> dict[str, Path]:
    """The subfolders of a folder that is divided into train, valid and test."""
    folders = {path.name.lower(): path for path in root.iterdir() if path.is_dir()}
    found = {s: folders[n] for s, names in SPLIT_FOLDERS.items() for n in names if n in folders}
    return found if "train" in found and len(found) > 1 else {}


def _check_classes(root: Path, classes: set[str]) -> None:
    if not classes:
        raise DataError(
            f"the images in {root} have no labels. Put each class in a folder of its own, or "
            "list paths and labels in a table."
        )
    # `train` alone may well be a class, beside `car` and `boat`.
    if splits := split_folders(root):
        keys = ", ".join(f"{name}: {folder}" for name, folder in splits.items())
        raise DataError(f"the folders in {root} are splits, not classes. Name each: {keys}")


def _printable(name: str) -> str:
    """A name that is not UTF-8 could not be written to a table."""
    return name if name.isascii() else os.fsencode(name).decode(errors="backslashreplace")


def _left_out(names: list[str], which: str) -> list[str]:
    return [f"Left out: {len(names):,} file(s) {which}, such as {names[0]!r}."] if names else []
