"""What the readers of all formats give, and the arithmetic of a box's numbers."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError

Boxes = NDArray[np.float64]
"""(count, 4): left, top, right and bottom."""
Corners = tuple[Any, Any, Any, Any]
"""The same, as four numbers or as four arrays."""

BOX_FORMATS = {
    "xywh": "a corner and the sides",
    "xyxy": "two corners",
    "cxcywh": "the centre and the sides",
}


class Reading(NamedTuple):
    """What the config says of the boxes: its `box_format`, `box_unit` and `box_frame`."""

    format: str = "auto"
    unit: str = "auto"
    frame: str = "auto"

    def format_or(self, usual: str) -> str:
        return self.format if self.format in BOX_FORMATS else usual


UNSTATED = Reading()


class DoubtfulBoxes(DataError):
    """They have another reading, and the message names the key that settles it."""


class Mark(NamedTuple):
    """One box, as it is written. Its repr is in the digest, and so in the identity of runs."""

    label: str
    corners: Corners
    crowd: bool = False
    difficult: bool = False
    area: float | None = None
    """That of the object's outline, by which COCO tells small from large."""


@dataclass(frozen=True)
class ImageRecord:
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
    entries: list[ImageRecord]
    categories: dict[str, Any] = field(default_factory=dict)
    """The id of each class, in the order of the ids."""
    format: str | None = None
    """None for images alone."""
    notes: list[str] = field(default_factory=list)
    headings: frozenset[str] = frozenset()
    """Categories that only stand above the others, and are no classes."""
    frame: str = "auto"
    """`upright`, if the tool that wrote them is known to show photos so."""

    @property
    def are_shares(self) -> bool:
        """Whether the format has shares of the image's sides, rather than pixels."""
        return self.format == "yolo"


def numbers(values: Iterable[Any], place: str) -> list[float]:
    values = list(values)
    try:
        found = [float(value) for value in values]
    except (TypeError, ValueError, OverflowError):
        found = [math.nan]
    if not all(map(math.isfinite, found)):
        raise DataError(f"{place}: expected numbers, not {' '.join(map(str, values))[:200]}")
    return found


def corners_of(values: Iterable[Any], box_format: str) -> Corners:
    x, y, third, fourth = values
    if box_format == "cxcywh":
        return x - third / 2, y - fourth / 2, x + third / 2, y + fourth / 2
    return (x, y, third, fourth) if box_format == "xyxy" else (x, y, x + third, y + fourth)


def as_written(corners: Iterable[Any], box_format: str) -> Corners:
    """Undoes `corners_of`."""
    left, top, right, bottom = corners
    if box_format == "xyxy":
        return left, top, right, bottom
    x, y = (left, top) if box_format == "xywh" else ((left + right) / 2, (top + bottom) / 2)
    return x, y, right - left, bottom - top


def around(points: Sequence[float]) -> Corners:
    """The box around an outline of x, y, x, y…"""
    return min(points[::2]), min(points[1::2]), max(points[::2]), max(points[1::2])


def rotated(corners: Corners, degrees: float) -> Corners:
    """The box around one that is turned about its centre."""
    if not degrees:
        return corners
    x, y, width, height = as_written(corners, "cxcywh")
    cos, sin = (round(abs(each(math.radians(degrees))), 12) for each in (math.cos, math.sin))
    return corners_of((x, y, width * cos + height * sin, width * sin + height * cos), "cxcywh")


def stated_size(height: Any, width: Any, place: str) -> tuple[int, int] | None:
    """Tools write nothing, or 0, for a size that they do not know."""
    sides = (str(side or "").strip() or 0 for side in (height, width))
    height, width = map(round, numbers(sides, place))
    return (height, width) if height and width else None
