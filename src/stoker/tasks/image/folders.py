"""Images in a folder, whose subfolders name their classes. No torch."""

import os
import unicodedata
from pathlib import Path

from stoker.errors import DataError
from stoker.io.folders import left_out, printable, refuse_split_folders, visible_files
from stoker.io.pictures import SUFFIXES
from stoker.tasks.image.images import Pictures


def folder_images(root: Path, *, labelled: bool) -> Pictures:
    found = visible_files(root)
    names = [name for name in found if name.lower().endswith(SUFFIXES)]
    if not names:
        other = f" It holds {found[0]} and the like." if found else ""
        raise DataError(f"{root} holds no images ({', '.join(SUFFIXES)}).{other}")
    others = [name for name in found if not name.lower().endswith(SUFFIXES)]
    notes, labels = left_out(others, f"in {root} that are not images"), None
    if labelled:
        notes += left_out([n for n in names if "/" not in n], f"in {root} outside class folders")
        names = [name for name in names if "/" in name]
        labels = [unicodedata.normalize("NFC", printable(n[: n.index("/")])) for n in names]
        _check_classes(root, set(labels))
    start = os.path.join(root, "")  # noqa: PTH118 (a Path for each file would be slow)
    paths = [start + name for name in names]
    shown = [printable(name) for name in names]
    return Pictures(title=str(root), pictures=paths, names=shown, labels=labels, notes=notes)


def _check_classes(root: Path, classes: set[str]) -> None:
    if not classes:
        raise DataError(
            f"the images in {root} have no labels. Put each class in a folder of its own, or "
            "list paths and labels in a table."
        )
    refuse_split_folders(root)
