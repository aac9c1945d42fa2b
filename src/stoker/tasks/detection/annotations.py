"""Images and their boxes, as every reader gives them. No torch."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from stoker.data.cache import file_digests
from stoker.errors import DataError

Boxes = NDArray[np.float64]
"""(count, 4): left, top, right and bottom."""


class Mark(NamedTuple):
    """One box, as it is written."""

    label: str
    corners: tuple[float, float, float, float]
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    """That of the object's outline, by which COCO tells small from large."""


@dataclass(frozen=True)
class Entry:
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
    entries: list[Entry]
    categories: dict[str, int] = field(default_factory=dict)
    """The id of each class, in the order of the ids."""
    are_shares: bool = False
    """Whether corners are shares of the image's sides, rather than pixels."""
    notes: list[str] = field(default_factory=list)

    def digest(self) -> str:
        """Of the images' content and all that is said of them, wherever the files lie."""
        digest = xxh3_128(repr((self.categories, self.are_shares)).encode())
        digest.update(file_digests([str(e.path) for e in self.entries], self.source).tobytes())
        for entry in self.entries:
            said = (entry.name, entry.id, entry.marks, entry.stated_size, entry.fields)
            digest.update(repr(said).encode())
        return digest.hexdigest()

    def column(self, name: str) -> NDArray[Any]:
        rows = [
            {"file_name": entry.name, "folder": entry.path.parent.name, **entry.fields}
            for entry in self.entries
        ]
        if name not in (known := dict.fromkeys(key for row in rows for key in row)):
            raise DataError(f"The images have no {name!r} to split by, only {', '.join(known)}.")
        return np.array([row.get(name) for row in rows], dtype=object)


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
