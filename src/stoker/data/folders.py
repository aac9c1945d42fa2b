"""The files in a folder, as a person would count them. No torch."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from stoker.errors import DataError

_LITTER = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini")


def visible_files(root: Path) -> list[str]:
    """Relative names, at any depth, in counting order."""
    try:
        return sorted(_walk(os.fspath(root), "", ()), key=counting_order)
    except OSError as error:
        raise DataError(f"cannot read {error.filename}: {error.strerror}") from None


def counting_order(name: str) -> tuple[str, str]:
    """2 comes before 10."""
    return re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), name), name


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
