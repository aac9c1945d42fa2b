"""Networks for tables.

Each takes one float matrix (batch, in_features), scaled numbers first and one-hot categories after
them, and returns (batch, out_features): standardised targets or logits.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn import functional as F

ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": nn.GELU,
    "silu": nn.SiLU,
    "tanh": nn.Tanh,
    "elu": nn.ELU,
    "selu": nn.SELU,
    "mish": nn.Mish,
    "leaky_relu": nn.LeakyReLU,
}


class MLP(nn.Sequential):
    """A plain multilayer perceptron. With no `hidden` widths it is a linear model."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.0,
        batch_norm: bool = False,
        activation: str = "relu",
    ) -> None:
        widths = [in_features, *hidden]
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise(widths):
            layers.append(nn.Linear(fan_in, fan_out, bias=not batch_norm))
            if batch_norm:
                layers.append(nn.BatchNorm1d(fan_out))
            layers.append(_activation(activation))
            if dropout:
                layers.append(nn.Dropout(dropout))
        super().__init__(*layers, nn.Linear(widths[-1], out_features))


class PeriodicEnsemble(nn.Module):
    """Several small MLPs with periodic embeddings of the numbers, trained side by side."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_numbers: int,
        num_samples: int,
        hidden: Sequence[int] = (128, 128, 128),
        members: int = 4,
        activation: str = "gelu",
    ) -> None:
        super().__init__()
        self.members = members
        self.num_numbers = num_numbers
        self.embed = _PeriodicEmbedding(members, num_numbers, 48, 8, num_samples / 750)
        widths = [in_features + num_numbers * 8, *hidden]
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise(widths):
            layers += [_Linears(members, fan_in, fan_out), _activation(activation)]
        self.body = nn.Sequential(*layers)
        self.head = _Linears(members, widths[-1], out_features)

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return self._each(x[None]).mean(0)
        rows = x.shape[0]
        dealt = F.pad(x, (0, 0, 0, -rows % self.members)).unflatten(0, (self.members, -1))
        return self._each(dealt).flatten(0, 1)[:rows]

    def _each(self, x: Tensor) -> Tensor:
        embedded = self.embed(x[..., : self.num_numbers])
        y: Tensor = self.head(self.body(torch.cat([x.expand(self.members, -1, -1), embedded], 2)))
        return y


class _PeriodicEmbedding(nn.Module):
    frequency: Tensor
    phase: Tensor
    amplitude: Tensor

    def __init__(self, members: int, columns: int, waves: int, width: int, cutoff: float) -> None:
        super().__init__()
        jitter = 1 + 0.1 * torch.randn(columns, 1, 1, waves)
        frequency = torch.logspace(0, math.log10(150), waves) * jitter
        self.register_buffer("frequency", frequency)
        self.register_buffer("phase", 2 * math.pi * torch.rand_like(frequency))
        self.register_buffer("amplitude", 1 / (1 + frequency.mT / cutoff))
        self.weight = nn.Parameter(0.1 * torch.randn(columns, members, waves, width) / waves**0.5)
        self.gain = nn.Parameter(torch.zeros(columns, members, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        x = x.permute(2, 0, 1).contiguous()[..., None]
        waves = torch.addcmul(self.phase, x, self.frequency).cos()
        embedded = waves @ (self.weight * self.amplitude * (1 + 5 * self.gain))
        return embedded.permute(1, 2, 0, 3).flatten(2)


class _Linears(nn.Module):
    def __init__(self, members: int, fan_in: int, fan_out: int) -> None:
        super().__init__()
        bound = fan_in**-0.5
        self.weight = nn.Parameter(torch.empty(members, fan_in, fan_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, fan_out).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


def _activation(name: str) -> nn.Module:
    if name not in ACTIVATIONS:
        raise ValueError(f"unknown activation {name!r}; choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]()
