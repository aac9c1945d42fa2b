"""A clip from an array whose axes lie in any order. No torch."""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations, pairwise, permutations
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import Unreadable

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


def arranged(array: NDArray[Any], axes: Sequence[str], joints: int) -> NDArray[np.float32]:
    """(frame, body, joint, xyz). Neighbouring axes may be merged, as in a row for each frame."""
    if array.dtype.kind not in "iuf":
        raise Unreadable(f"it holds {array.dtype}, not coordinates")
    if not array.size:
        return np.zeros((0, 1, joints, 3), np.float32)
    shapes = set(_unmerged(array.shape, axes, joints))
    if len(shapes) != 1:
        raise Unreadable(_mismatch(array.shape, axes, joints))
    names = ["xyz" if axis == "xy" else axis for axis in axes]
    array = array.reshape(shapes.pop())
    if "body" not in names:
        array, names = array[None], ["body", *names]
    array = array.transpose([names.index(axis) for axis in ALL_AXES])
    clip = np.zeros((*array.shape[:3], 3), np.float32)
    clip[..., : array.shape[3]] = array
    return clip


def suitable_axes(shape: Sequence[int], joints: int) -> list[tuple[str, ...]]:
    """The orders in which an array of this shape could be one body, with no axes merged."""
    orders = [*permutations(USUAL_AXES), *permutations(("frame", "joint", "xy"))]
    return [axes for axes in orders if len(shape) == 3 and any(_unmerged(shape, axes, joints))]


def _unmerged(shape: Sequence[int], axes: Sequence[str], joints: int) -> Iterator[tuple[int, ...]]:
    """Each shape with a size for every one of `axes`, from which merging gives `shape`."""
    known = {"joint": joints, "xyz": 3, "xy": 2}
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
        f"Try axes: [{', '.join(others[0])}]." if others else "Check data.axes and data.layout."
    )
    return f"its shape {shape} does not fit [{', '.join(axes)}] with {joints} joints. {remedy}"
