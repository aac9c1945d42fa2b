"""A skeleton as a graph of joints. No torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Final, Self

import numpy as np
from numpy.typing import NDArray

Pair = tuple[int, int]

_HOPS = 2
_COUNTED_HOPS = 10


@dataclass(frozen=True)
class Topology:
    """Joints are numbered from 0."""

    edges: tuple[Pair, ...]
    centre: int
    """The joint that positions are relative to, and from which the bones point away."""
    spine: Pair | None = None
    """From the lower joint to the upper."""
    shoulders: Pair | None = None
    """From the left joint to the right."""

    @classmethod
    def numbered(
        cls,
        edges: Sequence[Sequence[int]],
        centre: int | None = None,
        spine: Sequence[int] | None = None,
        shoulders: Sequence[int] | None = None,
    ) -> Self:
        """From joints numbered as a user does: from 0 if an edge has a 0, and otherwise from 1."""
        joints = {joint for edge in edges for joint in edge}
        first = min(*joints, 1)
        named = {*([] if centre is None else [centre]), *(spine or ()), *(shoulders or ())}
        gap = next((n for n in range(first, max(joints)) if n not in joints), None)
        if strays := (named - joints) | ({gap} if gap is not None else set()):
            raise ValueError(f"no edge has the joint {min(strays)}")

        def pair(ends: Sequence[int]) -> Pair:
            return ends[0] - first, ends[1] - first

        pairs = tuple(map(pair, edges))
        middle = cls(pairs, 0)._middle() if centre is None else centre - first
        return cls(pairs, middle, *(pair(each) if each else None for each in (spine, shoulders)))

    @property
    def joints(self) -> int:
        return max(map(max, self.edges)) + 1

    @cached_property
    def hops(self) -> NDArray[np.float64]:
        """The length of the shortest path between each two joints, or infinity."""
        hops = np.full((self.joints, self.joints), np.inf)
        starts, ends = zip(*self.edges, strict=True)
        hops[starts, ends] = hops[ends, starts] = 1
        np.fill_diagonal(hops, 0)
        for via in range(self.joints):
            hops = np.minimum(hops, hops[:, via, None] + hops[via])
        return hops

    def adjacency(self) -> NDArray[np.float32]:
        """(hops, from, to). As published, the divisor counts the joints within ten hops."""
        rings = self.hops == np.arange(_HOPS + 1)[:, None, None]
        return np.asarray(rings / (self.hops <= _COUNTED_HOPS).sum(0), np.float32)

    def parents(self) -> list[int]:
        """Each joint's neighbour towards the centre. A separate piece leads to its first joint."""
        joined = np.isfinite(self.hops)
        roots = np.where(joined[self.centre], self.centre, joined.argmax(0))
        parents: list[int] = np.where(self.hops <= 1, self.hops[roots], np.inf).argmin(1).tolist()
        return parents

    def _middle(self) -> int:
        """The joint that is nearest to all the others."""
        return int(np.minimum(self.hops, self.joints).sum(0).argmin())


def _chains(*chains: Sequence[int]) -> list[Pair]:
    return [edge for chain in chains for edge in pairwise(chain)]


LAYOUTS: Final[Mapping[str, Topology]] = {
    "ntu25": Topology.numbered(
        _chains(
            (1, 2, 21, 3, 4),
            (21, 5, 6, 7, 8, 23, 22),
            (21, 9, 10, 11, 12, 25, 24),
            (1, 13, 14, 15, 16),
            (1, 17, 18, 19, 20),
        ),
        centre=2,
        spine=(1, 2),
        shoulders=(5, 9),
    ),
    "utd20": Topology.numbered(
        _chains(
            (4, 3, 2, 1),
            (2, 5, 6, 7, 8),
            (2, 9, 10, 11, 12),
            (4, 13, 14, 15, 16),
            (4, 17, 18, 19, 20),
        ),
        centre=3,
        spine=(4, 2),  # the short bone from 4 to 3 leans backwards
        shoulders=(5, 9),
    ),
}
