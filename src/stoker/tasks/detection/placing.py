"""From boxes as written to the pixels of the upright image, unless they cannot be meant so."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.tasks.detection.formats.records import (
    BOX_FORMATS,
    Annotations,
    Boxes,
    DoubtfulBoxes,
    ImageRecord,
    Reading,
    as_written,
    corners_of,
)

Extents = NDArray[np.float64]
"""(box, 2): the width and height of each box's image."""
Mask = NDArray[np.bool_]

_USUAL = {"coco": "xywh", "voc": "xyxy", "yolo": "cxcywh"}
_SIDEWAYS = 5  # EXIF orientations from here on swap x and y
_BACKWARDS = np.array([(0, 0), *[(0, 0), (1, 0), (1, 1), (0, 1)] * 2], bool)
"""For each EXIF orientation, whether x and y run backwards, after any swap."""
_SLACK = 0.02  # of a side, by which a hand may overshoot the edge


class Placement:
    """All the boxes of one source together, as one image says little of how they are meant.

    `shapes` has each image's upright height and width, and its EXIF orientation.
    """

    def __init__(self, found: Annotations, shapes: NDArray[Any], reading: Reading) -> None:
        self.doubts: dict[str, str] = {}
        """Why the boxes may be meant otherwise, by the field of `Reading` that settles it."""
        self.notes: list[str] = []
        self._belied: set[str] = set()  # stated for all splits, and plainly not true of this one
        self._found, self._reading = found, reading
        self._usual_format = _USUAL.get(found.format or "", "xyxy")
        self._format = reading.format_or(self._usual_format)
        self._usual_unit = "fraction" if found.are_shares else "pixel"
        self._unit = self._usual_unit if reading.unit == "auto" else reading.unit
        counts = [len(entry.marks) for entry in found.entries]
        self._owners = owners = np.arange(len(counts)).repeat(counts)
        corners = [mark.corners for entry in found.entries for mark in entry.marks]
        boxes = np.array(corners, np.float64).reshape(-1, 4)
        extents, turns = shapes[owners, 1::-1].astype(np.float64), shapes[owners, 2]

        stated = np.array(list(map(_stated_frame, found.entries, shapes[:, :3].tolist())))[owners]
        are_stored = self._are_stored(boxes, extents, turns, stated)[:, None]
        are_swapped = are_stored & (turns[:, None] >= _SIDEWAYS)
        frames = np.where(are_swapped, extents[:, ::-1], extents)
        if self._unit != "pixel":
            boxes *= np.tile(frames, 2) / (100 if self._unit == "percent" else 1)
        if len(boxes):
            self._doubt_unit(boxes, frames)
            self._doubt_format(boxes, frames)

        points, limits = boxes.reshape(-1, 2, 2), extents[:, None]  # (box, corner, x and y)
        points = np.where(are_swapped[..., None], points[..., ::-1], points)
        points = np.where((_BACKWARDS[turns] & are_stored)[:, None], limits - points, points)
        # A box that was dragged from its far corner has its corners in the other order.
        boxes = np.sort(points, 1).clip(0, limits).reshape(-1, 4)
        self.boxes = np.split(boxes, np.cumsum(counts)[:-1])
        """For each image, cut to it."""

    def refuse_doubts(self) -> None:
        for key, doubt in self.doubts.items():
            if getattr(self._reading, key) == "auto":
                raise DoubtfulBoxes(doubt)
            if key in self._belied:
                raise DoubtfulBoxes(
                    f"{doubt} That key holds for all splits, so they must be alike."
                )

    def _are_stored(
        self, boxes: Boxes, extents: Extents, turns: NDArray[Any], stated: NDArray[Any]
    ) -> Mask:
        """Which boxes were drawn on a photo's stored pixels, by a tool that ignores EXIF."""
        frame = self._found.frame if self._reading.frame == "auto" else self._reading.frame
        if frame != "auto":
            return np.asarray((turns > 1) & (frame == "stored"))
        are_open, say_stored = (turns > 1) & (stated != "upright"), stated == "stored"
        can_tell = are_open & (turns >= _SIDEWAYS) & (self._unit == "pixel")
        upright, stored = (~_stick_out(boxes, sides) for sides in (extents, extents[:, ::-1]))
        only_stored, only_upright = can_tell & stored & ~upright, can_tell & upright & ~stored
        if say_stored.any() and only_stored.any() and not only_upright.any():
            self.notes.append(
                f"The boxes of {self._found.source} fit its sideways photos only as those are "
                "stored, so they were turned with the photos, as EXIF says."
            )
            return np.asarray(are_open)
        if only_stored.any() or (say_stored.any() and not only_upright.any()):
            self.doubts["frame"] = (
                f"EXIF turns {self._first(only_stored | say_stored)}. Its boxes may have been "
                "drawn on the upright photo, or on the pixels as they are stored. Set "
                "data.box_frame to upright or stored."
            )
        elif are_open.any() and not (only_upright.any() or (stated == "upright").any()):
            self.notes.append(
                f"EXIF turns photos such as {self._first(are_open)}. Their boxes are taken as "
                "drawn on the upright photos; data.box_frame can say otherwise."
            )
        return np.zeros(len(boxes), bool)

    def _doubt_unit(self, boxes: Boxes, frames: Extents) -> None:
        if self._unit != "pixel":
            return
        values = np.stack(as_written(boxes.T, self._format), 1)
        are_whole = (values.round(6) % 1 == 0).all(1)
        if (are_shares := (abs(values) <= 1.05).all(1) & ~are_whole).any():
            self._belied |= {"unit"} if are_shares.all() and self._found.are_shares else set()
            self.doubts["unit"] = (
                f"A box of {self._first(are_shares)} lies within its first pixel. If the boxes are "
                "shares of the image's sides, set data.box_unit to fraction, and else to pixel."
            )
        elif _may_be_percent(values, frames, self._format, are_whole=bool(are_whole.all())):
            self.doubts["unit"] = (
                f"No box of {self._found.source} reaches past 100, though its images are larger. "
                "If the boxes are in per cent, set data.box_unit to percent, and else to pixel."
            )

    def _doubt_format(self, boxes: Boxes, frames: Extents) -> None:
        """Real boxes lie in their images, so a reading is in doubt if another fits far better."""
        own, misfits = self._format, _stick_out(boxes, frames) | _are_inverted(boxes)
        count = len(np.unique(boxes[misfits], axis=0)) if misfits.mean() >= 0.05 else 0
        areas = [mark.area or np.nan for entry in self._found.entries for mark in entry.marks]
        has_area = np.isclose(_areas(boxes), areas, rtol=0.01)
        for other in (each for each in BOX_FORMATS if each != own):
            theirs = np.stack(corners_of(as_written(boxes.T, own), other), 1)
            if (_stick_out(theirs, frames) | _are_inverted(theirs)).sum() > misfits.sum() / 10:
                continue
            # Numbers seldom pass for two corners by chance. They often do for a centre.
            if count >= (1 if other == "xyxy" or _are_inverted(boxes).any() else 3):
                why = f"{misfits.sum():,} of {len(boxes):,} do not fit their images"
            elif (np.isclose(_areas(theirs), areas, rtol=0.01) & ~has_area).mean() > 0.5:
                why = "their `area` is wrong"
            else:
                continue
            self._belied |= {"format"} if other == self._usual_format else set()
            self.doubts["format"] = (
                f"If the boxes of {self._found.source} are {BOX_FORMATS[own]}, {why}. They make "
                f"sense as {BOX_FORMATS[other]}. Set data.box_format to {other}, or else to {own}."
            )
            return
        outside = _stick_out(np.tile((boxes[:, :2] + boxes[:, 2:]) / 2, 2), frames)
        if outside.mean() > (0.1 if outside.sum() > 2 else 0.5):
            self._belied |= {"unit"} if self._unit != self._usual_unit else set()
            self.doubts["unit"] = (
                f"{outside.sum():,} of {len(boxes):,} boxes lie mostly outside their images, as in "
                f"{self._first(outside)}. Were the images resized after they were labelled? To cut "
                f"the boxes to the images all the same, set data.box_unit to {self._usual_unit}."
            )

    def _first(self, boxes: Mask) -> str:
        """The image of the first of these."""
        return str(self._found.entries[self._owners[boxes.argmax()]].path)


def _stated_frame(entry: ImageRecord, shape: list[int]) -> str:
    """What the stated size is that of. Only that of an oblong, sideways photo can tell."""
    height, width, turn = shape
    frames = {(height, width): "upright"} | (
        {(width, height): "stored"} if turn >= _SIDEWAYS else {}
    )
    if not (entry.marks and entry.stated_size):
        return ""
    if entry.stated_size not in frames:
        raise DataError(
            f"{entry.path} is {width}×{height} pixels, but its boxes are for an image of "
            f"{entry.stated_size[1]}×{entry.stated_size[0]}. Was it resized or turned after it was "
            "labelled? If the boxes are right, correct the size in the annotation."
        )
    return frames[entry.stated_size] if len(frames) > 1 else ""


def _may_be_percent(values: Boxes, frames: Extents, own: str, *, are_whole: bool) -> bool:
    """Whether it is beyond chance that boxes of these sizes all lie so near the first corner.

    Per cent are seldom whole numbers, so those need more evidence.
    """
    least_side, least_chance = (250, 1e-6) if are_whole else (150, 1e-3)
    if values.max() > 101 or frames.max() < least_side:
        return False
    values, distinct = np.unique(values, axis=0, return_index=True)
    for box_format in dict.fromkeys([own, *BOX_FORMATS]):
        boxes = np.stack(corners_of(values.T, box_format), 1)
        if abs(boxes - 50).max() <= 51 and not _are_inverted(boxes).any():
            sides = (boxes[:, 2:] - boxes[:, :2]).clip(max=100)
            chances = (101 - sides) / (frames[distinct].clip(min=101) - sides)
            return bool(np.log(chances).sum() < math.log(least_chance))
    return False


def _stick_out(boxes: Boxes, extents: Extents) -> Mask:
    halves = np.tile(extents, 2) / 2
    return np.asarray((abs(boxes - halves) > halves * (1 + 2 * _SLACK) + 1).any(1))


def _are_inverted(boxes: Boxes) -> Mask:
    return np.asarray((boxes[:, 2:] < boxes[:, :2]).any(1))


def _areas(boxes: Boxes) -> NDArray[np.float64]:
    return np.asarray((boxes[:, 2:] - boxes[:, :2]).prod(1))
