"""Annotated images: checked against their files, augmented, and made into samples."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor
from xxhash import xxh3_128

from stoker.errors import DataError, Unreadable
from stoker.family.data import (
    Decodable,
    Layout,
    Rows,
    cached_files,
    decoded_blocks,
    file_digests,
)
from stoker.family.training import Draws, Ragged, transforms
from stoker.io.levels import Curve, Levels, grey_levels
from stoker.io.pictures import Picture, as_image, glance, orientation, upright
from stoker.io.tables import listed
from stoker.tasks.detection.config import Augment
from stoker.tasks.detection.formats.records import (
    Annotations,
    Boxes,
    ImageRecord,
    Reading,
)
from stoker.tasks.detection.placing import Placement

_COPY = re.compile(r"(.+)\.rf\.\w+")  # Roboflow's name for each augmented copy of a photo
_ANY_LEVELS = (Curve((0, 1), (0, 255)),)  # images are checked before the run's are fitted


@dataclass(frozen=True)
class AnnotatedImage:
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
    levels: Levels | None = None

    def picture(self, side: int) -> Any:
        """As a Pillow image in RGB, sharp enough to be shown with a shorter side of this length."""
        try:
            picture = upright(self.path, side, self.levels)
        except Unreadable as reason:
            raise DataError(f"cannot read {self.path}: {reason}") from None
        return picture if picture.mode == "RGB" else picture.convert("RGB")


@dataclass(kw_only=True, eq=False)
class AnnotatedImages(Decodable):
    """Those of one file or folder. Their files are looked at only when they are first needed."""

    noun = "image"

    annotations: Annotations
    reading: Reading
    labelled: bool

    @classmethod
    def of(cls, found: Annotations, reading: Reading, labelled: bool) -> Self:
        if not labelled:
            found = replace(found, entries=[replace(e, marks=[]) for e in found.entries])
        title, notes = str(found.source), list(found.notes)
        return cls(title=title, notes=notes, annotations=found, reading=reading, labelled=labelled)

    def __len__(self) -> int:
        return len(self.annotations.entries)

    def digest(self) -> str:
        """Of the images' content and all that is said of them, wherever the files lie."""
        found = self.annotations
        digest = xxh3_128(repr((found.categories, found.are_shares)).encode())
        digest.update(self.hashes().tobytes())
        for entry in found.entries:
            said = (entry.name, entry.id, entry.marks, entry.stated_size, entry.fields)
            digest.update(repr(said).encode())
        return digest.hexdigest()

    def hashes(self) -> NDArray[np.uint64]:
        return self._digests

    def groups(self) -> NDArray[Any] | None:
        copies = [_COPY.fullmatch(entry.path.stem) for entry in self.annotations.entries]
        return np.array([each and each[1] for each in copies], object) if any(copies) else None

    def cached(self, form: Any) -> Rows:
        """Each image's shape. Only decoding shows that a file is whole, so that is done once."""
        layout = Layout((len(self), 4), "int32")

        def blocks(earlier: Any) -> Any:
            return decoded_blocks(self._paths, _checked_shape, layout, self.noun, earlier)

        return cached_files(form, self._digests, layout, blocks, "images to check them")

    def column(self, name: str) -> NDArray[Any]:
        rows = [
            {"file_name": entry.name, "folder": entry.path.parent.name, **entry.fields}
            for entry in self.annotations.entries
        ]
        if name not in (known := dict.fromkeys(key for row in rows for key in row)):
            raise DataError(f"The images have no {name!r} to split by, only {', '.join(known)}.")
        return np.array([row.get(name) for row in rows], dtype=object)

    def numbered(
        self,
        index: NDArray[np.int64],
        classes: Sequence[str],
        renaming: Mapping[str, str],
        levels: Levels | None,
    ) -> list[AnnotatedImage]:
        """Classes are bound by name, so another file may number them as it likes."""
        places = {name: number for number, name in enumerate(classes)}
        for label, path in self._labels.items():
            if renaming.get(label, label) not in places:
                is_number = self.annotations.are_shares and label.isdecimal()
                remedy = "A classes.txt can name" if is_number else "`data.labels` can rename"
                raise DataError(
                    f"{path} has a box of the class {label!r}, which the training data "
                    f"lacks. It has {listed(classes, 10)}. {remedy} a class."
                )
        numbers = np.array([places[renaming.get(each, each)] for each in self._labels], np.int64)
        images = [self.images[place] for place in index.tolist()]
        for image in () if levels else compress(images, self._shapes[index, 3]):
            image.picture(1)  # says why it cannot be read
        return [replace(image, labels=numbers[image.labels], levels=levels) for image in images]

    @cached_property
    def images(self) -> list[AnnotatedImage]:
        """With the labels numbered in the order in which this data first has them."""
        found, numbers = self.annotations, {label: n for n, label in enumerate(self._labels)}
        self.placement.refuse_doubts()
        self.notes += self.placement.notes
        rows = zip(found.entries, self._shapes.tolist(), self.placement.boxes, strict=True)
        images = [_annotated(entry, (h, w), boxes, numbers) for entry, (h, w, *_), boxes in rows]
        pairs = zip(found.entries, images, strict=True)
        if lost := {e.name: n for e, image in pairs if (n := len(e.marks) - len(image.boxes))}:
            where = listed(list(lost), 3)
            self.notes.append(f"Dropped {sum(lost.values()):,} box(es) with no area, in {where}.")
        return images

    @cached_property
    def placement(self) -> Placement:
        return Placement(self.annotations, self._shapes, self.reading)

    @cached_property
    def _shapes(self) -> NDArray[Any]:
        """(image, 4): the upright height and width, EXIF's turn, and whether it needs levels."""
        if self.labelled:
            return self.decoded("shapes of images").take(np.arange(len(self)))
        layout = Layout((len(self), 4), "int32")  # from the headers, as all are about to be decoded
        return np.concatenate([*decoded_blocks(self._paths, _shape, layout, self.noun)])

    @cached_property
    def _paths(self) -> list[str]:
        return [str(entry.path) for entry in self.annotations.entries]

    @cached_property
    def _labels(self) -> dict[str, Path]:
        """Each with the first image that has it."""
        first: dict[str, Path] = {}
        for entry in self.annotations.entries:
            for mark in entry.marks:
                first.setdefault(mark.label, entry.path)
        return first

    @cached_property
    def _digests(self) -> NDArray[np.uint64]:
        return file_digests(self._paths, self.title)


def pictures_in_memory(source: Any) -> list[Image.Image | NDArray[Any]]:
    """Of one or more Pillow images or arrays. Else empty."""
    is_one = isinstance(source, Image.Image) or getattr(source, "ndim", 4) < 4
    pictures = [source] if is_one else source
    if not isinstance(pictures, list | tuple) and not hasattr(pictures, "ndim"):
        return []
    if all(isinstance(each, str | Path) for each in pictures):
        return []
    return [each if isinstance(each, Image.Image) else np.asarray(each) for each in pictures]


def without_boxes(pictures: Sequence[Any], levels: Levels | None) -> list[AnnotatedImage]:
    """They are named by their places."""
    none: tuple[Any, ...]
    none = np.empty((0, 4)), np.empty(0, np.int64), *np.empty((2, 0), bool), np.empty(0)
    images = [upright(_as_image(each, levels), 0, levels) for each in pictures]
    return [
        AnnotatedImage(image, str(n), n, image.size[::-1], *none) for n, image in enumerate(images)
    ]


def _as_image(pixels: Image.Image | NDArray[Any], levels: Levels | None) -> Image.Image:
    if isinstance(pixels, Image.Image):
        return pixels
    is_picture = pixels.ndim > 1 and pixels.shape[2:] in ((), (3,), (4,))
    if is_picture and levels and pixels.dtype != np.uint8:
        return as_image(grey_levels(np.atleast_3d(pixels), levels))
    if pixels.dtype != np.uint8 or not is_picture:
        raise DataError(
            "expected paths, Pillow images or uint8 arrays of (height, width, 3), not "
            f"{pixels.dtype} of shape {pixels.shape}"
        )
    return Image.fromarray(pixels)


def _shape(path: str, turn: int = 1, needs_levels: bool = False) -> NDArray[Any]:
    if (seen := glance(path)) is None:
        raise Unreadable("empty, or not an image")
    return np.array([*seen[:2], turn if 1 <= turn <= 8 else 1, needs_levels])


def _checked_shape(path: str) -> NDArray[Any]:
    with suppress(Unreadable):
        upright(path, 1)
        return _shape(path, orientation(path))
    upright(path, 1, _ANY_LEVELS)
    return _shape(path, orientation(path), needs_levels=True)


def _annotated(
    entry: ImageRecord, size: tuple[int, int], boxes: Boxes, numbers: dict[str, int]
) -> AnnotatedImage:
    sides = boxes[:, 2:] - boxes[:, :2]
    kept = (sides > 0).all(1)
    marks = [entry.marks[n] for n in np.flatnonzero(kept)]
    areas = [mark.area or area for mark, area in zip(marks, sides[kept].prod(1), strict=True)]
    return AnnotatedImage(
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


# Zooming out and cropping only move a window over the image. So the window is chosen first, from
# the boxes alone, and the pixels are resampled once, straight to the size at which they are needed.
_LEAST_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, None)  # SSD's; None is no crop
_TRIALS = 40
_MOST_STRETCH = 2.0


class Window(NamedTuple):
    """What is shown of an image."""

    corners: NDArray[np.float64]
    """Left, top, right and bottom, in the image's pixels. It may reach beyond them."""
    flips: tuple[bool, bool] = (False, False)
    """Horizontal and vertical."""

    def place(self, boxes: Boxes, size: tuple[int, int]) -> tuple[Boxes, NDArray[np.bool_]]:
        """The boxes in a picture of this height and width, and which of them it still shows."""
        start, stop, sides = self.corners[:2], self.corners[2:], np.array(size[::-1])
        corners = ((boxes.reshape(-1, 2, 2) - start) / (stop - start)).clip(0, 1)
        corners = np.where(self.flips, 1 - corners[:, ::-1], corners) * sides
        is_seen = (corners[:, 1] - corners[:, 0] >= 1).all(1)
        return corners.reshape(-1, 4), is_seen & _hold_centres(self.corners[None], boxes)[0]


def whole(size: tuple[int, int]) -> Window:
    return Window(np.array([0.0, 0.0, size[1], size[0]]))


def random_window(
    size: tuple[int, int], boxes: Boxes, augment: Augment, random: np.random.Generator
) -> Window:
    window = whole(size).corners
    if random.random() < augment.zoom_out:
        sides = window[2:] * random.uniform(1, augment.max_zoom)
        start = (window[2:] - sides) * random.random(2)
        window = np.concatenate([start, start + sides])
    if random.random() < augment.crop:
        window = _crop(window, boxes, augment.min_crop, random)
    return Window(window, (random.random() < augment.flip, random.random() < augment.vertical_flip))


def _crop(
    window: NDArray[np.float64], boxes: Boxes, least: float, random: np.random.Generator
) -> NDArray[np.float64]:
    """SSD's crop: it holds the centre of a box, and overlaps one such by a share that is drawn."""
    while (overlap := _LEAST_OVERLAPS[random.integers(len(_LEAST_OVERLAPS))]) is not None:
        whole_sides = window[2:] - window[:2]
        shares = random.uniform(least, 1, (_TRIALS, 2))
        starts = window[:2] + whole_sides * (1 - shares) * random.random((_TRIALS, 2))
        crops = np.hstack([starts, starts + whole_sides * shares])
        is_fit = shares.max(1) <= _MOST_STRETCH * shares.min(1)
        if len(boxes):
            is_fit &= (_hold_centres(crops, boxes) & (_overlaps(crops, boxes) >= overlap)).any(1)
        if is_fit.any():
            return np.asarray(crops[is_fit.argmax()])
    return window


def _hold_centres(windows: Boxes, boxes: Boxes) -> NDArray[np.bool_]:
    """(window, box)."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return np.asarray(((windows[:, None, :2] < centres) & (centres < windows[:, None, 2:])).all(2))


def _overlaps(windows: Boxes, boxes: Boxes) -> NDArray[np.float64]:
    """Intersection over union, (window, box)."""
    one, other = windows[:, None], boxes[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(2)
    areas = [(each[..., 2:] - each[..., :2]).prod(2) for each in (one, other)]
    return np.asarray(shared / (areas[0] + areas[1] - shared))


_JITTER = {"brightness": 0.125, "contrast": 0.5, "saturation": 0.5, "hue": 0.05}  # SSD's


@dataclass(frozen=True)
class DetectionDataset:
    """Each sample is pixels (3, height, width) from 0 to 1, and a target."""

    is_self_contained: ClassVar[bool] = True
    """A worker needs none of the user's code to read it."""

    images: list[AnnotatedImage]
    size: tuple[int, int]
    augment: Augment | None = None
    labelled: bool = True
    category_ids: Mapping[str, Any] | None = None
    """Those of the file that the images came from, by the names of the run's classes."""

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        image = self.images[index]
        if self.augment is None:
            pixels = render(image, whole(image.size), self.size)
            return (pixels, target_of(image, index)) if self.labelled else (pixels,)
        # The engine has seeded torch's generator from the run's seed, the epoch and the index.
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        boxes, labels = image.boxes[~image.crowd], image.labels[~image.crowd]
        window = random_window(image.size, boxes, self.augment, random)
        draws = random.random((1, 4)) if random.random() < self.augment.colour else None
        boxes, shown = window.place(boxes, self.size)
        target = _arrays(boxes=boxes[shown], labels=labels[shown], size=self.size)
        return render(image, window, self.size, draws), target


def target_of(image: AnnotatedImage, index: int) -> Ragged:
    """With the keys that torchvision and torchmetrics use."""
    return _arrays(
        boxes=image.boxes,
        labels=image.labels,
        size=image.size,
        iscrowd=image.crowd.astype(np.int64),
        difficult=image.difficult,
        area=image.areas,
        index=index,
    )


def _arrays(**values: Any) -> Ragged:
    """Arrays stay on the host, where the task joins them before they go to the device."""
    return Ragged({key: np.array(value) for key, value in values.items()})


def render(
    image: AnnotatedImage, window: Window, size: tuple[int, int], draws: Draws | None = None
) -> Tensor:
    """What lies outside the image is black. `draws` change the colours."""
    extent, sides = np.array(image.size[::-1]), np.array(size[::-1])
    start, scale = window.corners[:2], sides / (window.corners[2:] - window.corners[:2])
    # The whole pixels of the canvas that the image covers, and the part of it that they show.
    covered = ((np.stack([0 * extent, extent]) - start) * scale).round().clip(0, sides)
    part = (covered / scale + start).clip(0, extent)
    (left, top), (right, bottom) = covered.astype(int).tolist()
    canvas = torch.zeros(3, *size)
    if left < right and top < bottom:
        # A whole image is decoded by the plain rule that an exported model's contract states.
        is_whole = np.array_equal(window.corners, [0, 0, *extent])
        picture = image.picture(max(size) if is_whole else math.ceil(min(extent) * max(scale)))
        box = (part * picture.size / extent).ravel().tolist()
        picture = picture.resize((right - left, bottom - top), Image.Resampling.BILINEAR, box)
        pixels = torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 255
        if draws is not None:
            pixels = transforms.colour(pixels[None], draws, **_JITTER)[0]
        canvas[:, top:bottom, left:right] = pixels
    axes = [axis for axis, flips in zip((2, 1), window.flips, strict=True) if flips]
    return canvas.flip(axes) if axes else canvas
