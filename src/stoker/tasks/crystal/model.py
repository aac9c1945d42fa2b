"""Graph networks for crystals, and what they are told of each element."""

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import one_hot, silu, softplus

from stoker.tasks.crystal.graphs import ANGLES

Elements = Mapping[str, list[float]]
"""For each property, its values by atomic number, from 1."""

# As CGCNN has them: the lowest value, the highest, and the number of bins.
_BINS = {
    "group": (0, 19, 19),
    "period": (1, 8, 7),
    "electronegativity": (0.5, 4, 10),
    "covalent_radius": (0.25, 2.5, 10),
    "valence_electrons": (1, 13, 12),
    "log_ionisation_energy": (1.3, 3.3, 10),
    "electron_affinity": (-3, 3.7, 10),
    "block": (0, 4, 4),
    "log_volume": (1.5, 4.3, 10),
}


class Crystals(NamedTuple):
    """A batch as one graph. A site stands for the atoms of a crystal that are alike."""

    atoms: Tensor
    """(crystals,) how many are in each cell."""
    elements: Tensor
    """(sites,) atomic numbers."""
    owners: Tensor
    """(sites,) the crystal of each."""
    shares: Tensor
    """(sites,) of their crystal's atoms."""
    centres: Tensor
    """(edges,) the site that each leads from."""
    neighbours: Tensor
    """(edges,) and to."""
    weights: Tensor
    """(edges,) how many neighbours each stands for."""
    distances: Tensor
    """(edges,) in Å."""
    angles: Tensor
    """(edges, 6) the means of cos θ … cos 6θ to the centre's edges, the shortest counting most."""

    def gathered(self, messages: Tensor) -> Tensor:
        """For each site, the sum over its neighbours."""
        return _sums(messages * self.weights[:, None], self.centres, len(self.elements))

    def mean(self, states: Tensor) -> Tensor:
        """For each crystal, over its atoms."""
        return _sums(states * self.shares[:, None], self.owners, len(self.atoms))

    def maximum(self, states: Tensor) -> Tensor:
        found = states.new_zeros(len(self.atoms), states.shape[1])
        owners = self.owners[:, None].expand_as(states)
        return found.scatter_reduce(0, owners, states, "amax", include_self=False)


def _sums(values: Tensor, index: Tensor, count: int) -> Tensor:
    return values.new_zeros(count, values.shape[1]).index_add(0, index, values)


def element_properties() -> dict[str, list[float]]:
    """What is unknown of an element, as of the heaviest, is taken from the one before it."""
    import pandas as pd
    from ase.data import covalent_radii
    from pymatgen.core import Element

    def properties(element: Any) -> dict[str, Any]:
        known, is_f = element.data, element.block == "f"
        group = 0 if is_f else element.group
        return {
            "group": group,
            "period": element.row,
            "block": "spdf".index(element.block),
            "valence_electrons": 3 if is_f else group - 10 * (group > 12),
            "electronegativity": known.get("X"),
            "covalent_radius": covalent_radii[element.Z],
            "electron_affinity": known.get("Electron affinity"),
            "mendeleev_number": known.get("Mendeleev no"),
            "log_mass": math.log(element.atomic_mass),
            "log_ionisation_energy": math.log(element.ionization_energy or math.nan),
            "log_volume": math.log(known.get("Molar volume") or math.nan),
            "log_melting_point": math.log(known.get("Melting point") or math.nan),
        }

    with warnings.catch_warnings(action="ignore"):
        table = pd.DataFrame([properties(Element.from_Z(z)) for z in range(1, 119)], dtype=float)
    return dict(table.ffill().round(4).to_dict("list"))


def _binned(elements: Elements) -> Tensor:
    """(118, 92) of 0 and 1."""
    columns = []
    for name, (low, high, count) in _BINS.items():
        bins = (torch.tensor(elements[name]) - low) * count / (high - low)
        columns.append(one_hot(bins.clamp(0, count - 1).long(), count))
    return torch.cat(columns, 1).float()


class _WeightedNorm(nn.Module):
    """Batch normalisation, where a row stands for several."""

    mean: Tensor
    variance: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.register_buffer("mean", torch.zeros(width))
        self.register_buffer("variance", torch.ones(width))

    def forward(self, rows: Tensor, counts: Tensor) -> Tensor:
        mean, variance = self.mean, self.variance
        if self.training:
            shares = (counts / counts.sum())[:, None]
            mean = (shares * rows).sum(0)
            variance = (shares * (rows - mean).square()).sum(0)
            self.mean.lerp_(mean.detach(), 0.1)
            self.variance.lerp_(variance.detach(), 0.1)
        return torch.addcmul(self.bias, rows - mean, self.weight * (variance + 1e-5).rsqrt())


class _Convolution(nn.Module):
    def __init__(self, width: int, edge_width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * width + edge_width, 2 * width)
        self.edge_norm, self.site_norm = _WeightedNorm(2 * width), _WeightedNorm(width)

    def forward(self, states: Tensor, edges: Tensor, graph: Crystals) -> Tensor:
        atoms = graph.shares * graph.atoms[graph.owners]
        ends = [states.index_select(0, each) for each in (graph.centres, graph.neighbours)]
        joined = self.linear(torch.cat([*ends, edges], 1))
        gate, core = self.edge_norm(joined, graph.weights * atoms[graph.centres]).chunk(2, 1)
        messages = graph.gathered(gate.sigmoid() * softplus(core))
        return softplus(states + self.site_norm(messages, atoms))


class CGCNN(nn.Module):
    """Xie and Grossman, Physical Review Letters 120, 145301 (2018)."""

    features: Tensor
    centres: Tensor

    def __init__(
        self, elements: Elements, cutoff: float, out_features: int, width: int, layers: int
    ) -> None:
        super().__init__()
        self.register_buffer("features", _binned(elements))
        self.register_buffer("centres", torch.arange(0, cutoff + 0.1, 0.2))
        self.embedding = nn.Linear(self.features.shape[1], width)
        self.layers = nn.ModuleList(_Convolution(width, len(self.centres)) for _ in range(layers))
        self.hidden = nn.Sequential(nn.Softplus(), nn.Linear(width, 2 * width), nn.Softplus())
        self.head = nn.Linear(2 * width, out_features)

    def forward(self, graph: Crystals) -> Any:
        states = self.embedding(self.features[graph.elements - 1])
        edges = _bells((graph.distances[:, None] - self.centres) / 0.2)
        for layer in self.layers:
            states = layer(states, edges, graph)
        return self.head(self.hidden(graph.mean(states)))


def _bells(offsets: Tensor) -> Tensor:
    """exp(−x²), kept clear of the subnormal numbers that slow a CPU tenfold."""
    return offsets.square().clamp(max=30).neg().exp()


class _Block(nn.Module):
    """Updates each edge from its two ends, and then each site from its edges."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.ends, self.edge = nn.Linear(width, 2 * width), nn.Linear(width, width, bias=False)
        self.message = nn.Linear(width, width)
        self.update = nn.Sequential(nn.Linear(2 * width, width), nn.SiLU(), nn.Linear(width, width))

    def forward(self, states: Tensor, edges: Tensor, gates: Tensor, graph: Crystals) -> Any:
        own, other = self.ends(normed := self.norm(states)).chunk(2, 1)
        ends = own.index_select(0, graph.centres) + other.index_select(0, graph.neighbours)
        messages = self.message(silu(ends + self.edge(edges)))
        heard = graph.gathered(messages * gates)
        return states + self.update(torch.cat([normed, heard], 1)), edges + messages


class MPNN(nn.Module):
    """Passes messages along edges that know their length and their angles.

    An element is its properties and nothing else, so one that was not in training has a meaning.
    """

    features: Tensor
    radii: Tensor
    centres: Tensor

    def __init__(self, elements: Elements, out_features: int, width: int, layers: int) -> None:
        super().__init__()
        table = torch.tensor(list(elements.values())).T
        self.register_buffer("features", (table - table[:94].mean(0)) / table[:94].std(0))
        self.register_buffer("radii", torch.tensor(elements["covalent_radius"]))
        self.register_buffer("centres", torch.linspace(0, 2, 11))  # of log Å
        self.embedding = _two_layers(table.shape[1], width)
        self.geometry = _two_layers(len(self.centres) + 3 + ANGLES, 2 * width)
        self.layers = nn.ModuleList(_Block(width) for _ in range(layers))
        self.hidden = nn.Sequential(nn.Linear(2 * width, 2 * width), nn.SiLU())
        self.head = nn.Linear(2 * width, out_features)

    def forward(self, graph: Crystals) -> Any:
        states = self.embedding(self.features[graph.elements - 1])
        radii, lengths = self.radii[graph.elements - 1], graph.distances[:, None].log()
        # How far an edge is stretched beyond a covalent bond, which says if it is one.
        stretch = lengths - (radii[graph.centres] + radii[graph.neighbours])[:, None].log()
        bells = _bells((lengths - self.centres) / 0.2)
        seen = [bells, 3 * (lengths - 1), 3 * stretch, _bells(3 * stretch), graph.angles]
        edges, gates = self.geometry(torch.cat(seen, 1)).chunk(2, 1)
        gates = gates.sigmoid() / 2
        for layer in self.layers:
            states, edges = layer(states, edges, gates, graph)
        # A mean suits a property of the bulk, and a maximum one that a few atoms decide.
        return self.head(self.hidden(torch.cat([graph.mean(states), graph.maximum(states)], 1)))


def _two_layers(inputs: int, width: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, width), nn.SiLU(), nn.Linear(width, width))
