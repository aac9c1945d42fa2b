"""The crystal family: from structures to batches of graphs, and a model of their properties."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from ase.data import chemical_symbols

from stoker.errors import ConfigError
from stoker.family.data import Index, Part
from stoker.family.training import Amounts, Classes, Deferred, Family, Tags
from stoker.io.keys import listed
from stoker.tasks.crystal.config import LOSSES, CrystalConfig, CrystalData, sized_defaults
from stoker.tasks.crystal.graphs import Array, Graphs
from stoker.tasks.crystal.model import CGCNN, MPNN, Crystals, element_properties
from stoker.tasks.crystal.source import Structures, open_structures

_EXTENSIVE = 0.9  # the correlation with the number of atoms from which a target looks like a total


@dataclass(frozen=True)
class CrystalState:
    elements: dict[str, list[float]]
    """Their properties, which a newer library must not change under a trained model."""
    seen_elements: list[str]
    neighbours: int
    cutoff: float


@dataclass(frozen=True)
class GraphDataset:
    graphs: Graphs
    index: Index
    targets: Array | None

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Deferred:
        return Deferred(self.batch, position)

    def batch(self, positions: Index) -> tuple[Any, ...]:
        taken = self.graphs.take(self.index[positions])
        site_counts, edge_counts = taken.sizes.T
        owners = np.repeat(np.arange(len(positions)), site_counts)
        atoms = np.bincount(owners, taken.sites[:, 1])
        starts = np.repeat(site_counts.cumsum() - site_counts, edge_counts)
        ends, values = taken.edges[:, :2].T.astype(np.int64) + starts, taken.edges[:, 2:]
        sites = taken.sites[:, 0], owners, taken.sites[:, 1] / atoms[owners]
        fields = atoms, *sites, *ends, values[:, 0], values[:, 1], values[:, 2:]
        graph = Crystals(*(torch.from_numpy(np.ascontiguousarray(each)) for each in fields))
        return (graph,) if self.targets is None else (graph, torch.tensor(self.targets[positions]))


class CrystalFamily(Family[CrystalState]):
    Target = Classes, Tags, Amounts
    State = CrystalState
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {"mpnn": MPNN, "cgcnn": CGCNN}

    @classmethod
    def open(cls, data: CrystalData, source: Any, split: str | None, labelled: bool) -> Structures:
        return open_structures(data, source, data.kind if labelled else None, split is not None)

    @classmethod
    def open_all(cls, data: CrystalData) -> dict[str, Any]:
        """The training labels decide how the others are read."""
        train = cls.open(data, data.train, "train", True)
        others = {name: each for name, each in data.sources().items() if name != "train"}
        opened = {k: open_structures(data, v, train.kind, True) for k, v in others.items()}
        return {"train": train} | opened

    def open_new(self, source: Any, labelled: bool) -> Structures:
        return open_structures(self.data, source, self.target.kind if labelled else None, False)

    @classmethod
    def fit(cls, data: CrystalData, train: Part) -> CrystalState:
        train.roles["elements"] = " ".join(seen := _elements_of(train))
        if train.source.kind == "regression" and _grows_with_the_cell(train):
            train.notes.append(
                "A target grows with the number of atoms in the cell, and no prediction depends on "
                "the choice of cell. If it is a total, such as an energy, divide it by the atoms."
            )
        return CrystalState(element_properties(), seen, data.neighbours, data.cutoff)

    @classmethod
    def refit(cls, data: CrystalData, train: Part, source: Family[CrystalState]) -> CrystalState:
        for key in ("neighbours", "cutoff"):
            if (before := getattr(source.state, key)) != getattr(data, key):
                raise ConfigError(
                    f"weights: that run had other graphs. Set data.{key} to {before}."
                )
        seen = dict.fromkeys([*source.state.seen_elements, *_elements_of(train)])
        return replace(source.state, seen_elements=list(seen))

    def dataset(self, part: Part) -> GraphDataset:
        if unseen := [each for each in _elements_of(part) if each not in self.state.seen_elements]:
            part.notes.append(
                f"The {part.split or 'new'} structures have elements that were not in training: "
                f"{listed(unseen, 12)}. Their predictions rest on similar elements."
            )
        return GraphDataset(part.source.graphs, part.index, part.targets)

    def outputs(self) -> list[Any]:
        is_unnamed = isinstance(self.target, Amounts) and not self.target.target_names
        return (is_unnamed and self.data.target) or list(self.target.names())

    def facts(self, config: CrystalConfig) -> dict[str, Any]:
        return super().facts(config) | {"elements": self.state.elements, "cutoff": self.data.cutoff}

    def defaults(self, config: CrystalConfig) -> dict[str, Any]:
        found: dict[str, Any] = {"loss": LOSSES[self.target.kind]}
        return found | sized_defaults(self.target.facts()["num_samples"])

    def output_layers(self, model: Any) -> list[Any]:
        return [model.head]


def _elements_of(part: Part) -> list[str]:
    numbers = np.unique(part.source.graphs.take(part.index).sites[:, 0])
    return [chemical_symbols[number] for number in numbers]


def _grows_with_the_cell(part: Part) -> bool:
    import pandas as pd

    atoms = pd.Series([part.source.graphs[place][0][:, 1].sum() for place in part.index])
    with np.errstate(all="ignore"):  # all the cells may be of one size
        return bool(pd.DataFrame(part.targets).corrwith(atoms).abs().max() > _EXTENSIVE)
