"""Reads one clip from NTU RGB+D's .skeleton format, or from an array with axes in any order.

A clip is (frame, body, joint, xyz), and a body that is absent from a frame is all zeros there.
No torch.
"""

import codecs
import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, pairwise, permutations, product
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError, Unreadable
from stoker.io.text import most_unpacked, read_bytes
from stoker.tasks.skeleton.patterns import Pattern

NAMES: Final = Pattern("S{setup:3d}C{camera:3d}P{subject:3d}R{repetition:3d}A{label:3d}*")

_MOST_BYTES = 64 << 20
_MOST_BODIES = 4
_MOST_EXTRAS = 3  # columns at either end
_SUBJECTS_60 = (1, 2, 4, 5, 8, 9, 13, 14, 15, 16, 17, 18, 19, 25, 27, 28, 31, 34, 35, 38)
_SUBJECTS_120 = (
    *(45, 46, 47, 49, 50, 52, 53, 54, 55, 56, 57, 58, 59, 70, 74, 78, 80, 81, 82, 83, 84, 85),
    *(86, 89, 91, 92, 93, 94, 95, 97, 98, 100, 103),
)


class Protocol(NamedTuple):
    actions: int
    column: str
    trained: Sequence[int]
    """The column's values on the training side. All others are for evaluation."""


PROTOCOLS: Final[Mapping[str, Protocol]] = {
    "xsub": Protocol(60, "subject", _SUBJECTS_60),
    "xview": Protocol(60, "camera", (2, 3)),
    "xsub120": Protocol(120, "subject", _SUBJECTS_60 + _SUBJECTS_120),
    "xset120": Protocol(120, "setup", range(2, 33, 2)),
}


def read_skeleton(path: str, joints: int) -> NDArray[np.float32]:
    """(frame, body, joint, xyz), with zeros where a frame has fewer bodies than others."""
    try:
        text = bytes(read_bytes(Path(path), _MOST_BYTES, "clip")).removeprefix(codecs.BOM_UTF8)
    except DataError as error:
        reason = str(error).removeprefix(f"cannot read the clip {Path(path)}: ")
        raise Unreadable(reason.replace(str(Path(path)), "it")) from None
    lines = _Lines(text)
    frames = lines.count("the number of frames") if lines.are_left() else 0
    places, rows = [], []
    for frame in range(frames):
        for body in range(lines.count("the number of bodies")):
            lines.take(1)  # the body's id, and the state of its hands
            if (count := lines.count("the number of joints")) not in (0, joints):
                raise lines.fault(f"a body has {count} joints, and the layout has {joints}")
            own = lines.take(count)
            if own and body < _MOST_BODIES:
                places.append((frame, body))
                rows += own
    if lines.are_left():
        lines.take(1)
        raise lines.fault(f"there is more than the {frames} frames that the first line announces")
    if not places:
        return np.zeros((0, 1, joints, 3), np.float32)
    at_frames, at_bodies = np.array(places).T
    shape = (frames, int(at_bodies.max()) + 1, joints, 3)
    if 4 * math.prod(shape) > most_unpacked(len(text)):
        raise Unreadable(f"nearly all of its {frames:,} frames are empty")
    clip = np.zeros(shape, np.float32)
    clip[at_frames, at_bodies] = _positions(rows, lines).reshape(-1, joints, 3)
    return clip


class _Lines:
    """Those that are not blank, taken in order."""

    def __init__(self, text: bytes) -> None:
        self._all = text.splitlines()
        self._lines, self._taken = list(filter(bytes.strip, self._all)), 0

    def are_left(self) -> bool:
        return self._taken < len(self._lines)

    def take(self, count: int) -> list[bytes]:
        self._taken += count
        if self._taken > len(self._lines):
            raise Unreadable(f"it is cut short, at line {len(self._all)}")
        return self._lines[self._taken - count : self._taken]

    def count(self, what: str) -> int:
        (line,) = self.take(1)
        if not line.strip().isdigit():
            raise self.fault(f"expected {what}, not {_shown(line)}")
        return int(line)

    def fault(self, reason: str, line: bytes | None = None) -> Unreadable:
        """In this line, or else in the last one taken."""
        place = self._taken - 1 if line is None else self._lines.index(line)
        numbers = [number for number, each in enumerate(self._all, 1) if each.strip()]
        return Unreadable(f"line {numbers[place]}: {reason}")


def _positions(rows: list[bytes], lines: _Lines) -> NDArray[np.float32]:
    """The first three of each row's twelve numbers. Arrow lets other threads run as it parses."""
    import pyarrow as pa
    from pyarrow import csv

    types = dict.fromkeys(("f0", "f1", "f2"), pa.float32())
    try:
        table = csv.read_csv(
            pa.BufferReader(b"\n".join([*rows, b""])),
            csv.ReadOptions(use_threads=False, autogenerate_column_names=True),
            csv.ParseOptions(delimiter=" ", quote_char=False),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        )
        return np.stack([column.to_numpy() for column in table.columns], axis=1)
    except pa.ArrowException:  # uneven spacing, or a fault whose line must be found
        return np.array([_position(row, lines) for row in rows], np.float32)


def _position(row: bytes, lines: _Lines) -> tuple[float, float, float]:
    try:
        x, y, z = map(float, row.split()[:3])
    except ValueError:
        raise lines.fault(f"expected a joint's x y z, not {_shown(row)}", row) from None
    return x, y, z


def _shown(line: bytes) -> str:
    return repr(line[:40].decode(errors="replace").strip())


USUAL_AXES = ("frame", "joint", "xyz")
ALL_AXES = ("frame", "body", "joint", "xyz")


class Axes(NamedTuple):
    """Tells the array of one clip from that of many."""

    names: Sequence[str]
    joints: int

    def holds_many(self, shape: Sequence[int]) -> bool:
        """Where neither reading fits, the count of axes says which error is of more use."""
        if any(_unmerged(shape, *self)):
            return False
        return any(_unmerged(shape[1:], *self)) or len(shape) > len(self.names)


def arranged(
    array: NDArray[Any], axes: Sequence[str], joints: int, drop: Sequence[int] = ()
) -> NDArray[np.float32]:
    """(frame, body, joint, xyz). Neighbouring axes may be merged, as in a row for each frame."""
    if array.dtype.kind not in "iuf":
        raise Unreadable(f"it holds {array.dtype}, not coordinates")
    if not array.size:
        return np.zeros((0, 1, joints, 3), np.float32)
    if drop:
        if not (array.ndim and all(-array.shape[-1] <= n < array.shape[-1] for n in drop)):
            raise Unreadable(f"its shape {array.shape} lacks a column that data.drop names")
        array = np.delete(array, drop, -1)
    if (points := _points(array, axes, joints)) is None:
        points = _without_extras(array, axes, joints)
    clip = np.zeros((*points.shape[:3], 3), np.float32)
    clip[..., : points.shape[3]] = points
    return clip


def _points(
    array: NDArray[Any], axes: Sequence[str], joints: int, extra: int = 0
) -> NDArray[Any] | None:
    """(frame, body, joint, value), if it fits with so many values after each joint's position."""
    if len(shapes := set(_unmerged(array.shape, axes, joints, extra))) != 1:
        return None
    names = ["xyz" if axis == "xy" else axis for axis in axes]
    array = array.reshape(shapes.pop())
    if "body" not in names:
        array, names = array[None], ["body", *names]
    return array.transpose([names.index(axis) for axis in ALL_AXES])


def _without_extras(array: NDArray[Any], axes: Sequence[str], joints: int) -> NDArray[Any]:
    """Less the columns at either end that number the rows, and each joint's confidence."""
    readings: list[tuple[int, NDArray[Any]]] = []  # with how many of the extras are fractions
    ends = range(_MOST_EXTRAS + 1 if array.ndim == 2 else 1)
    for before, after in product(ends, ends) if array.ndim else ():
        if (stop := array.shape[-1] - after) <= before:
            continue
        rest, extras = array[..., before:stop], [*array.T[:before], *array.T[stop:]]
        if not all(_numbers_rows(column, joints) for column in extras):
            continue
        fractions = sum(bool((column % 1).any()) for column in extras)
        if (points := _points(rest, axes, joints)) is not None:
            readings.append((fractions, points))
        elif (points := _points(rest, axes, joints, 1)) is not None:
            # Among merged joints, every fourth value may as well be a position, if all are alike.
            is_apart = points.shape[3] in rest.shape or not _are_confidences(points)
            if is_apart and _are_confidences(points[..., -1]):
                is_lost = ~points.any(3, keepdims=True)  # as OpenPose leaves such a joint
                readings.append((fractions, np.where(is_lost, np.nan, points[..., :-1])))
    if not readings:
        raise Unreadable(_mismatch(array.shape, axes, joints))
    fewest = min(fractions for fractions, _ in readings)
    first, *others = [points for fractions, points in readings if fractions == fewest]
    if any(not np.array_equal(np.nan_to_num(first), np.nan_to_num(each)) for each in others):
        raise Unreadable(
            f"its {array.shape[-1]} columns are more than the coordinates, and the first or the "
            "last could be the extra one. Set data.drop to 0 or to -1."
        )
    return first


def _numbers_rows(column: NDArray[Any], joints: int) -> bool:
    """As a frame's number or time does, which never falls, or a joint's number in each frame."""
    in_frame = np.arange(len(column)) % joints
    return bool((column[1:] >= column[:-1]).all() or (column - column[0] == in_frame).all())


def _are_confidences(values: NDArray[Any]) -> bool:
    """From 0 to 1, or the states 0, 1 and 2 that Kinect and COCO have."""
    return not ((values < 0) | ((values > 1) & (values != 2))).any()


def suitable_axes(shape: Sequence[int], joints: int) -> list[tuple[str, ...]]:
    """The orders in which an array of this shape could be one body, with no axes merged."""
    orders = [*permutations(USUAL_AXES), *permutations(("frame", "joint", "xy"))]
    return [axes for axes in orders if len(shape) == 3 and any(_unmerged(shape, axes, joints))]


def _unmerged(
    shape: Sequence[int], axes: Sequence[str], joints: int, extra: int = 0
) -> Iterator[tuple[int, ...]]:
    """Each shape with a size for every one of `axes`, from which merging gives `shape`."""
    known = {"joint": joints, "xyz": 3 + extra, "xy": 2 + extra}
    for cuts in combinations(range(1, len(axes)), max(len(shape) - 1, 0)):
        groups = [axes[start:stop] for start, stop in pairwise((0, *cuts, len(axes)))]
        sizes = dict(known)
        for size, group in zip(shape, groups, strict=False):
            rest, spare = divmod(size, math.prod(known.get(axis, 1) for axis in group))
            free = [axis for axis in group if axis not in known]
            if spare or len(free) > 1 or (rest > 1 and not free):
                break
            sizes |= dict.fromkeys(free, rest)
        else:
            if shape:
                yield tuple(sizes[axis] for axis in axes)


def _mismatch(shape: tuple[int, ...], axes: Sequence[str], joints: int) -> str:
    others = suitable_axes(shape, joints)
    remedy = (
        f"Try axes: [{', '.join(others[0])}]."
        if others
        else "Check data.axes and data.layout, and name any extra columns in data.drop."
    )
    return f"its shape {shape} does not fit [{', '.join(axes)}] with {joints} joints. {remedy}"
