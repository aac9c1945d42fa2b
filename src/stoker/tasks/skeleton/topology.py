"""A skeleton as a graph of joints. No torch and no NumPy, as the spec imports it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Final, Self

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
    def hops(self) -> list[dict[int, int]]:
        """For each joint, the length of the shortest path to each of those that it is joined to."""
        neighbours: list[set[int]] = [set() for _ in range(self.joints)]
        for a, b in self.edges:
            neighbours[a].add(b)
            neighbours[b].add(a)
        return [_distances(start, neighbours) for start in range(self.joints)]

    def adjacency(self) -> list[list[list[float]]]:
        """(hops, from, to). As published, the divisor counts the joints within ten hops."""
        near = [sum(hops <= _COUNTED_HOPS for hops in each.values()) for each in self.hops]
        return [
            [
                [(each.get(to) == ring) / count for to, count in enumerate(near)]
                for each in self.hops
            ]
            for ring in range(_HOPS + 1)
        ]

    def parents(self) -> list[int]:
        """Each joint's neighbour towards the centre. A separate piece leads to its first joint."""
        parents = []
        for joined in self.hops:
            from_root = self.hops[self.centre if self.centre in joined else min(joined)]
            parents.append(min((from_root[n], n) for n, hops in joined.items() if hops <= 1)[1])
        return parents

    def _middle(self) -> int:
        """The joint that is nearest to all the others, in the largest piece."""
        return min((-len(each), sum(each.values()), n) for n, each in enumerate(self.hops))[2]


def _distances(start: int, neighbours: Sequence[set[int]]) -> dict[int, int]:
    hops, queue = {start: 0}, [start]
    for joint in queue:
        reached = neighbours[joint] - hops.keys()
        hops |= dict.fromkeys(reached, hops[joint] + 1)
        queue += reached
    return hops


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
