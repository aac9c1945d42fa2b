"""Annotations, checked against their images and the model's classes. No torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from stoker.errors import DataError, Unreadable
from stoker.io.pictures import Picture, glance, orientation, upright
from stoker.io.tables import listed
from stoker.tasks.detection.annotations import Annotations, Boxes, Entry

_MIRRORED = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}
"""For each sideways EXIF orientation, whether x and y run backwards once they are swapped."""


@dataclass(frozen=True)
class Classes:
    ids: dict[str, Any]
    """The data's id for each name. A class's number is its place here."""
    renaming: Mapping[str, str]

    @classmethod
    def fit(cls, train: Annotations, renaming: Mapping[str, str]) -> Self:
        ids: dict[str, Any] = {}
        for name, category in train.categories.items():
            ids.setdefault(renaming.get(name, name), category)
        return cls(ids, renaming)

    @property
    def names(self) -> list[str]:
        return list(self.ids)

    def counts(self, scenes: "Sequence[Scene]") -> dict[str, int]:
        labels = np.concatenate([scene.labels[~scene.crowd] for scene in scenes])
        return dict(
            zip(self.ids, np.bincount(labels, minlength=len(self.ids)).tolist(), strict=True)
        )

    def numbers(self, annotations: Annotations) -> dict[str, int]:
        """Classes are bound by name, so another file may number them as it likes."""
        places = {name: number for number, name in enumerate(self.ids)}
        numbers: dict[str, int] = {}
        for entry in annotations.entries:
            for label in {mark.label for mark in entry.marks} - numbers.keys():
                if (name := self.renaming.get(label, label)) not in places:
                    raise DataError(
                        f"{entry.path} has a box of the class {label!r}, which the training data "
                        f"lacks. It has {listed(self.names, 10)}. `data.labels` can rename a class."
                    )
                numbers[label] = places[name]
        return numbers


@dataclass(frozen=True)
class Scene:
    """An image, and its boxes in the pixels of the upright image."""

    path: Picture
    name: str
    id: int | str
    size: tuple[int, int]
    """Height and width."""
    boxes: Boxes
    labels: NDArray[np.int64]
    crowd: NDArray[np.bool_]
    difficult: NDArray[np.bool_]
    areas: NDArray[np.float64]

    def picture(self, side: int) -> Any:
        """As a Pillow image in RGB, sharp enough to be shown with a shorter side of this length."""
        try:
            image = upright(self.path, side)
        except Unreadable as reason:
            raise DataError(f"cannot read {self.path}: {reason}") from None
        return image if image.mode == "RGB" else image.convert("RGB")


def scenes_of(annotations: Annotations, classes: Classes | None) -> tuple[list[Scene], list[str]]:
    """With notes for the user. Without `classes`, the boxes are not wanted."""
    numbers = classes.numbers(annotations) if classes else None
    scenes = [_scene(entry, numbers, annotations.are_shares) for entry in annotations.entries]
    if numbers is None:
        return scenes, []
    pairs = zip(annotations.entries, scenes, strict=True)
    lost = {e.name: n for e, scene in pairs if (n := len(e.marks) - len(scene.boxes))}
    note = f"Dropped {sum(lost.values()):,} box(es) with no area, in {listed(list(lost), 3)}."
    return scenes, annotations.notes + ([note] if lost else [])


def scenes_in_memory(source: Any) -> list[Scene]:
    """Of one or more Pillow images or arrays, which are named by their places. Else empty."""
    is_one = isinstance(source, Image.Image) or getattr(source, "ndim", 4) < 4
    pictures = [source] if is_one else source
    if not isinstance(pictures, list | tuple) and not hasattr(pictures, "ndim"):
        return []
    if all(isinstance(each, str | Path) for each in pictures):
        return []
    none: tuple[Any, ...]
    none = np.empty((0, 4)), np.empty(0, np.int64), *np.empty((2, 0), bool), np.empty(0)
    images = [upright(_as_image(each), 0) for each in pictures]
    return [Scene(image, str(n), n, image.size[::-1], *none) for n, image in enumerate(images)]


def _as_image(picture: Any) -> Image.Image:
    if isinstance(picture, Image.Image):
        return picture
    pixels = np.asarray(picture)
    if pixels.dtype != np.uint8 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise DataError(
            "expected paths, Pillow images or uint8 arrays of (height, width, 3), not "
            f"{pixels.dtype} of shape {pixels.shape}"
        )
    return Image.fromarray(pixels)


def _scene(entry: Entry, numbers: dict[str, int] | None, are_shares: bool) -> Scene:
    if (seen := glance(str(entry.path))) is None:
        raise DataError(f"cannot read {entry.path}: it is empty, or not an image")
    height, width = size = seen[:2]
    marks, numbers = ([], {}) if numbers is None else (entry.marks, numbers)
    boxes = np.array([mark.corners for mark in marks], np.float64).reshape(-1, 4)
    if are_shares:
        boxes *= (width, height, width, height)
    elif marks and entry.stated_size not in (None, size):
        boxes = _turned_upright(boxes, entry, size)
    boxes = boxes.clip(0, (width, height, width, height))
    sides = boxes[:, 2:] - boxes[:, :2]
    kept = (sides > 0).all(1)
    marks = [marks[n] for n in np.flatnonzero(kept)]
    areas = [mark.area or area for mark, area in zip(marks, sides[kept].prod(1), strict=True)]
    return Scene(
        str(entry.path),
        entry.name,
        entry.id,
        size,
        boxes[kept],
        np.array([numbers[mark.label] for mark in marks], np.int64),
        np.array([mark.crowd for mark in marks], bool),
        np.array([mark.difficult for mark in marks], bool),
        np.array(areas, np.float64),
    )


def _turned_upright(boxes: Boxes, entry: Entry, size: tuple[int, int]) -> Boxes:
    """Some labelling tools show a photo as it is stored. The size that they state tells so."""
    assert entry.stated_size is not None
    height, width = entry.stated_size
    turn = orientation(str(entry.path))
    if turn not in _MIRRORED or (width, height) != size:
        raise DataError(
            f"{entry.path} is {size[1]}×{size[0]} pixels, but its boxes are for an image of "
            f"{width}×{height}. Was it resized or turned after it was labelled? If the boxes are "
            "right, correct the size in the annotation."
        )
    corners = boxes.reshape(-1, 2, 2)[..., ::-1]  # x and y change places
    corners = np.where(_MIRRORED[turn], (height, width) - corners[:, ::-1], corners)
    return corners.reshape(-1, 4)
