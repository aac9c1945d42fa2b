"""Batches of sequences. Their steps lie end to end, so that no layer works on padding."""

from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from stoker.tasks.retrieval.items import Ints, owners_and_places, spans_of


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
