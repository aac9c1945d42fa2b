"""Attention over sequences. Padding is always masked, so an item never depends on its batch."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.tasks.retrieval.packing import Packing, Sequences


class Norm(nn.Module):
    """COOT's layer norm, which divides by the sample's deviation."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))
        self.correction = math.sqrt((width - 1) / width)

    def forward(self, values: Tensor) -> Tensor:
        return F.layer_norm(values, self.bias.shape, self.gain * self.correction, self.bias, 1e-12)


class Layer(nn.Module):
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


class Summariser(nn.Module):
    """Sequences of any length -> (sequences, width)."""

    def __init__(self, features: int, width: int, heads: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Linear(features, width), nn.GELU())
        self.layers = nn.ModuleList(Layer(width, heads, dropout) for _ in range(layers))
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
