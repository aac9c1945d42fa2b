"""The built-in models. `model(view, features)` embeds the items of one view."""

from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor, nn

from stoker.config.values import Auto
from stoker.errors import ConfigError
from stoker.tasks.retrieval.layers import Layer, Norm, Summariser, with_positions
from stoker.tasks.retrieval.packing import Features, Sequences, Stories
from stoker.tasks.retrieval.recipe import by_size

_REDUNDANT = 64  # features, below which none can be spared to dropout


class Levels(NamedTuple):
    """What a hierarchical model gives in place of one tensor."""

    whole: Tensor
    """(items, any width): the embeddings that are searched."""
    context: Tensor
    """(items, width)"""
    parts: Tensor
    """(parts, width): of all the items' clips or sentences, end to end."""


class Tower(nn.Module):
    def __init__(self, entry: nn.Module, widths: Sequence[int], dropout: float) -> None:
        super().__init__()
        self.entry, self.head = entry, nn.Sequential()
        for before, after in pairwise(widths[:-1]):
            self.head.extend([nn.Linear(before, after), nn.ReLU(), nn.Dropout(dropout)])
        self.head.append(nn.Linear(widths[-2], widths[-1]))

    def forward(self, features: Features) -> Tensor:
        whole = features.whole if isinstance(features, Stories) else features
        embeddings: Tensor = self.head(self.entry(whole))
        return embeddings


class Sides(nn.Module):
    """A module for each view, called `<view>_side`: a view may be named as torch's methods are."""

    def __init__(self, sides: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for view, side in sides.items():
            self.add_module(f"{view}_side", side)

    def forward(self, view: str, features: Features) -> Tensor | Levels:
        embedded: Tensor | Levels = self.get_submodule(f"{view}_side")(features)
        return embedded


def two_tower(
    in_features: Mapping[str, int],
    sequences: Collection[str],
    num_samples: int,
    *,
    hidden: Sequence[int],
    dim: int,
    dropout: float | Auto,
    input_dropout: float | Auto,
    width: int,
    heads: int,
    layers: int,
) -> Sides:
    dropout = by_size(num_samples, 0.5, 0.1) if dropout == "auto" else dropout

    def tower(view: str, features: int) -> Tower:
        if view in sequences:
            summariser = Summariser(features, width, heads, layers, dropout / 5)
            return Tower(summariser, [width, *hidden, dim], dropout)
        usual = by_size(num_samples, 0.25, 0) if features >= _REDUNDANT else 0.0
        entry = nn.Dropout(usual if input_dropout == "auto" else input_dropout)
        return Tower(entry, [features, *hidden, dim], dropout)

    return Sides({view: tower(view, features) for view, features in in_features.items()})


class Hierarchy(nn.Module):
    """One side of COOT: a local net over frames or tokens, and a global net over its results."""

    def __init__(self, features: int, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.step_norm = Norm(features)
        self.local = Summariser(features, width, heads, 1, dropout)
        self.part_norm = Norm(width)
        self.between_parts = Layer(width, heads, dropout)
        self.from_context = Layer(width, heads, dropout)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.01, a=-0.02, b=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, stories: Stories) -> Levels:
        context, parts = (
            self.local(each._replace(steps=self.step_norm(each.steps)))
            for each in (stories.whole, stories.parts)
        )
        packing = stories.packing
        related = self.between_parts(with_positions(self.part_norm(parts), packing), packing)
        halves = Sequences(related, packing).mean(), self.from_context(related, packing, context)
        return Levels(torch.cat(halves, 1), context, parts)


def coot(
    in_features: Mapping[str, int], has_parts: bool, *, width: int, heads: int, dropout: float
) -> Sides:
    if not has_parts:
        raise ConfigError(
            "model: coot needs videos in clips and paragraphs in sentences, as COOT's `meta` file "
            "gives them. For plain vectors or sequences, use two_tower."
        )
    return Sides({view: Hierarchy(n, width, heads, dropout) for view, n in in_features.items()})
