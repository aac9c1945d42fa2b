"""The built-in models. `model(view, features)` embeds the items of one view.

The steps of sequences lie end to end, so that no layer works on padding. Where attention needs
padding it is masked, so an item never depends on its batch.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.errors import ConfigError
from stoker.family.config import Auto
from stoker.tasks.retrieval.config import by_size
from stoker.tasks.retrieval.features import Ints, owners_and_places, spans_of

_REDUNDANT = 64  # features, below which none can be spared to dropout


class Packing(NamedTuple):
    """How steps that lie end to end make up sequences. It is worked out on the host."""

    mask: Tensor
    """(sequences, longest): where there is a step."""
    rows: Tensor
    """(sequences, longest): which step that is. Past its end a sequence repeats its last."""
    slots: Tensor
    """(steps,): each one's position in the flattened mask."""
    places: Tensor
    """(steps,): each one's position in its sequence."""

    @classmethod
    def of(cls, lengths: Ints) -> Self:
        (owners, places), spans = owners_and_places(lengths), spans_of(lengths)
        grid = np.arange(lengths.max())
        rows = np.minimum(spans[:, :1] + grid, spans[:, 1:] - 1)
        fields = grid < lengths[:, None], rows, owners * len(grid) + places, places
        return cls(*map(torch.from_numpy, fields))

    @classmethod
    def over(cls, mask: Tensor) -> Self:
        """For steps that include their padding, as those of an exported model do."""
        count, longest = mask.shape
        slots = torch.arange(count * longest)
        return cls(mask, slots.view(count, longest), slots, torch.arange(longest).repeat(count))

    def pad(self, steps: Tensor) -> Tensor:
        """(steps, width) -> (sequences, longest, width), with whatever `rows` has as padding."""
        return steps.index_select(0, self.rows.flatten()).view(*self.rows.shape, steps.shape[1])

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self.slots)


class Sequences(NamedTuple):
    steps: Tensor
    """(steps, features)"""
    packing: Packing

    @property
    def mask(self) -> Tensor:
        """(sequences, longest): where there is a step."""
        return self.packing.mask

    def padded(self) -> Tensor:
        """(sequences, longest, features), with zeros past each one's end."""
        return self.packing.pad(self.steps) * self.mask[..., None]

    def mean(self) -> Tensor:
        """(sequences, features)"""
        return self.padded().sum(1) / self.mask.sum(1, keepdim=True)


class Stories(NamedTuple):
    """Videos with their clips, or paragraphs with their sentences."""

    whole: Sequences
    parts: Sequences
    packing: Packing
    """Of the parts into stories."""


Features = Tensor | Sequences | Stories


class Norm(nn.Module):
    """COOT's layer norm, which divides by the sample's deviation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.correction = math.sqrt((width - 1) / width)

    def forward(self, values: Tensor) -> Tensor:
        return F.layer_norm(values, self.bias.shape, self.gain * self.correction, self.bias, 1e-12)


class TransformerLayer(nn.Module):
    """A post-norm transformer layer."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.memory = nn.Linear(width, width), nn.Linear(width, 2 * width)
        self.mix = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.feed = nn.Sequential(
            nn.Linear(width, width), nn.GELU(), nn.Linear(width, width), nn.Dropout(dropout)
        )
        self.after_mix, self.after_feed = Norm(width), Norm(width)

    def forward(self, steps: Tensor, packing: Packing, context: Tensor | None = None) -> Tensor:
        """The steps attend to their own sequence; or else one `context` for each sequence does."""
        if context is None:
            mixed = packing.unpad(self._attend(packing.pad(self.query(steps)), steps, packing))
        else:
            mixed = self._attend(self.query(context)[:, None], steps, packing)[:, 0]
        values = self.after_mix((steps if context is None else context) + self.mix(mixed))
        fed: Tensor = self.after_feed(values + self.feed(values))
        return fed

    def _attend(self, queries: Tensor, steps: Tensor, packing: Packing) -> Tensor:
        split = [  # (sequences, heads, longest, width / heads)
            each.unflatten(2, (self.heads, -1)).transpose(1, 2)
            for each in (queries, *packing.pad(self.memory(steps)).chunk(2, 2))
        ]
        mask = packing.mask[:, None, None].expand(-1, -1, queries.shape[1], -1)
        mixed = F.scaled_dot_product_attention(split[0], split[1], split[2], mask)
        return mixed.transpose(1, 2).flatten(2)


class Pooling(nn.Module):
    """A mean over time, with learned weights for each channel, from two heads."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.heads = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width // 2))
            for _ in range(2)
        )

    def forward(self, steps: Tensor, packing: Packing) -> Tensor:
        logits = packing.pad(torch.cat([head(steps) for head in self.heads], 1))
        weights = logits.masked_fill(~packing.mask[..., None], -math.inf).softmax(1)
        return (weights * packing.pad(steps)).sum(1)


class SequenceEncoder(nn.Module):
    """Sequences of any length -> (sequences, width)."""

    def __init__(self, features: int, width: int, heads: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(features, width), nn.GELU())
        self.layers = nn.ModuleList(TransformerLayer(width, heads, dropout) for _ in range(layers))
        self.pool = Pooling(width)

    def forward(self, sequences: Sequences) -> Tensor:
        packing = sequences.packing
        steps = with_positions(self.project(sequences.steps), packing)
        for layer in self.layers:
            steps = layer(steps, packing)
        pooled: Tensor = self.pool(steps, packing)
        return pooled


def with_positions(steps: Tensor, packing: Packing) -> Tensor:
    """Adds sines and cosines of each step's place, in turns."""
    width, device = steps.shape[1], steps.device
    rates = 1e-4 ** (torch.arange(0, width, 2, device=device) / width)
    angles = torch.arange(packing.mask.shape[1], device=device)[:, None] * rates
    table = torch.stack([angles.sin(), angles.cos()], 2).flatten(1)  # (longest, width)
    return steps + table.to(steps.dtype).index_select(0, packing.places)


class HierarchyOutput(NamedTuple):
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


class Encoders(nn.Module):
    """A module for each view, called `<view>_side`: a view may be named as torch's methods are."""

    def __init__(self, sides: Mapping[str, nn.Module]) -> None:
        super().__init__()
        for view, side in sides.items():
            self.add_module(f"{view}_side", side)

    def forward(self, view: str, features: Features) -> Tensor | HierarchyOutput:
        embedded: Tensor | HierarchyOutput = self.get_submodule(f"{view}_side")(features)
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
) -> Encoders:
    dropout = by_size(num_samples, 0.5, 0.1) if dropout == "auto" else dropout

    def tower(view: str, features: int) -> Tower:
        if view in sequences:
            summariser = SequenceEncoder(features, width, heads, layers, dropout / 5)
            return Tower(summariser, [width, *hidden, dim], dropout)
        usual = by_size(num_samples, 0.25, 0) if features >= _REDUNDANT else 0.0
        entry = nn.Dropout(usual if input_dropout == "auto" else input_dropout)
        return Tower(entry, [features, *hidden, dim], dropout)

    return Encoders({view: tower(view, features) for view, features in in_features.items()})


class Hierarchy(nn.Module):
    """One side of COOT: a local net over frames or tokens, and a global net over its results."""

    def __init__(self, features: int, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.step_norm = Norm(features)
        self.local = SequenceEncoder(features, width, heads, 1, dropout)
        self.part_norm = Norm(width)
        self.between_parts = TransformerLayer(width, heads, dropout)
        self.from_context = TransformerLayer(width, heads, dropout)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.trunc_normal_(module.weight, std=0.01, a=-0.02, b=0.02)
                nn.init.zeros_(module.bias)

    def forward(self, stories: Stories) -> HierarchyOutput:
        context, parts = (
            self.local(each._replace(steps=self.step_norm(each.steps)))
            for each in (stories.whole, stories.parts)
        )
        packing = stories.packing
        related = self.between_parts(with_positions(self.part_norm(parts), packing), packing)
        halves = Sequences(related, packing).mean(), self.from_context(related, packing, context)
        return HierarchyOutput(torch.cat(halves, 1), context, parts)


def coot(
    in_features: Mapping[str, int], has_parts: bool, *, width: int, heads: int, dropout: float
) -> Encoders:
    if not has_parts:
        raise ConfigError(
            "model: coot needs videos in clips and paragraphs in sentences, as COOT's `meta` file "
            "gives them. For plain vectors or sequences, use two_tower."
        )
    return Encoders({view: Hierarchy(n, width, heads, dropout) for view, n in in_features.items()})
