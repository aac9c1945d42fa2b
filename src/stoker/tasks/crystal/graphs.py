"""From atoms in a cell to a graph that does not depend on how they were written down. No torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from stoker.errors import Unreadable
from stoker.family.data import Index

ANGLES = 6
_FADE = 0.2  # Å, over which a neighbour's weight falls from 1 to 0
_NEAREST = 0.4  # Å. The bond of H₂ has 0.74.
_STEP = 2.0**-12  # Values are multiples of it. Unlike 0.0001, it puts no typed number half-way.

Array = NDArray[Any]


def graph_of(atoms: Atoms, neighbours: int, cutoff: float) -> tuple[Array, Array]:
    """Sites, as (element, atoms), and edges, as (centre, neighbour, weight, distance, *angles).

    Atoms that no message could tell apart are one site, and equal edges are one edge with the sum
    of their weights. So a supercell has the graph of its unit cell, and symmetry saves work.
    """
    from vesin import NeighborList  # which imports torch

    search = NeighborList(cutoff=cutoff, full_list=True, sorted=True, n_threads=1)
    found = search.compute(atoms.positions, atoms.cell.complete().array, atoms.pbc, "ijdD")
    if found[2].min(initial=np.inf) < _NEAREST:
        i, j, distance = (each[found[2].argmin()] for each in found[:3])
        raise Unreadable(f"its atoms {i + 1} and {j + 1} are only {distance:.2f} Å apart")
    weights = _weights(found[0], _rounded(found[2]), neighbours, cutoff)
    centres, others, distances, vectors, weights = (x[weights > 0] for x in (*found, weights))
    angles = _angles(centres, vectors / distances[:, None], weights / distances**6)
    values = _rounded(np.column_stack([weights, distances, angles]))

    sites = _sites(atoms.numbers, centres, others, _ranks(values))
    _, firsts, counts = np.unique(sites, return_index=True, return_counts=True)
    edges = np.column_stack([sites[centres], sites[others], values])[np.isin(centres, firsts)]
    edges, repeats = np.unique(edges, axis=0, return_counts=True)
    edges[:, 2] *= repeats
    return np.column_stack([atoms.numbers[firsts], counts]), edges.astype(np.float32)


def _rounded(values: Array) -> Array:
    return np.rint(values / _STEP) * _STEP + 0.0  # which turns -0 into 0


def _ranks(rows: Array) -> Index:
    return np.unique(rows, axis=0, return_inverse=True)[1].reshape(-1)


def _weights(centres: Index, distances: Array, total: int, cutoff: float) -> Array:
    """They fade out at the radius, found by bisection, where each atom's add up to `total`.

    Neighbours that tie for the last places share them, and no weight jumps when an atom moves.
    """
    radii = np.zeros(centres.max(initial=0) + 1)
    for step in cutoff / 2.0 ** np.arange(1, 25):
        tried = ((radii[centres] + step - distances) / _FADE).clip(0, 1)
        radii += step * (np.bincount(centres, tried, len(radii)) <= total)
    return _rounded(((radii[centres] - distances) / _FADE).clip(0, 1))


def _padded(centres: Index, values: Array, count: int) -> tuple[Array, Index]:
    """(atoms, most edges, …) with zeros to fill, and each edge's place in its row."""
    places = np.arange(len(centres)) - np.searchsorted(centres, centres)
    rows = np.zeros((count, places.max(initial=0) + 1, *values.shape[1:]), values.dtype)
    rows[centres, places] = values
    return rows, places


def _angles(centres: Index, directions: Array, weights: Array) -> Array:
    """For each edge, the weighted mean of cos(nθ) over the edges of its centre."""
    both = np.column_stack([directions, weights])
    around = _padded(centres, both, centres.max(initial=0) + 1)[0][centres]
    cosines = np.einsum("ex,ekx->ek", directions, around[..., :3])
    waves = np.polynomial.chebyshev.chebvander(cosines, ANGLES)[..., 1:]
    shares = around[..., 3] / around[..., 3].sum(1, keepdims=True)
    return np.einsum("ek,ekn->en", shares, waves)  # type: ignore[no-any-return]


def _sites(elements: Index, centres: Index, others: Index, kinds: Index) -> Index:
    """Colour refinement: atoms stay together while their edges, and where those lead, agree."""
    sites = _ranks(elements)
    while True:
        around = _padded(centres, 1 + kinds * len(sites) + sites[others], len(sites))[0]
        finer = _ranks(np.column_stack([sites, np.sort(around, 1)]))
        if finer.max() == sites.max():
            return sites
        sites = finer


@dataclass(frozen=True)
class Graphs:
    """Of many structures, end to end."""

    sites: Array
    edges: Array
    sizes: Index
    """(structures, 2): how many sites and edges each has."""

    @classmethod
    def joined(cls, graphs: Sequence[tuple[Array, Array]]) -> "Graphs":
        sites, edges = map(np.concatenate, zip(*graphs, strict=True))
        return cls(sites, edges, np.array([list(map(len, each)) for each in graphs]))

    def __getitem__(self, place: int) -> tuple[Array, Array]:
        (site, edge), (sites, edges) = self._ends[place], self.sizes[place]
        return self.sites[site - sites : site], self.edges[edge - edges : edge]

    def take(self, places: Index) -> "Graphs":
        return self.joined([self[place] for place in places.tolist()])

    @cached_property
    def _ends(self) -> Index:
        return self.sizes.cumsum(0)

    @cached_property
    def hashes(self) -> NDArray[np.uint64]:
        """Equal for one crystal, whatever its file's format, its cell and its atoms' order."""
        graphs = map(self.__getitem__, range(len(self.sizes)))
        contents = ((s // [1, np.gcd.reduce(s[:, 1])]).tobytes() + e.tobytes() for s, e in graphs)
        return np.array(list(map(xxh3_64_intdigest, contents)), np.uint64)
