"""Networks for tables.

Each takes one float matrix (batch, in_features), scaled numbers first and one-hot categories after
them, and returns (batch, out_features): standardised targets or logits.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from stoker.family.training import in_full_precision, rebound, with_outputs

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
_MARKS = 193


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
            layers.append(ACTIVATIONS[activation]())
            if dropout:
                layers.append(nn.Dropout(dropout))
        super().__init__(*layers, nn.Linear(widths[-1], out_features))


class PeriodicEnsemble(nn.Module):
    """Several small MLPs that see each number through waves and ramps, and are averaged.

    The members share no weights, and run as one batched product per layer. In training, the rows of
    a batch are dealt out among them and each row is predicted by one member. So they learn apart
    under any loss, and a step costs about what one network's would.

    Member m is in bag m % `bags`. A row may come with the bag that holds it out: that bag learns
    nothing from it, and in evaluation alone predicts it. With `bags=None` this is the model of runs
    from before there were bags, which has no ramps, and one weighting of the columns for all.

    Both embeddings are after Gorishniy et al. (2022), "On Embeddings for Numerical Features in
    Tabular Deep Learning". Learned column weights and rates set by a layer's width follow RealMLP
    (Holzmüller et al., 2024); an ensemble inside one module follows TabM (Gorishniy et al., 2025).
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        num_numbers: int,
        num_samples: int,
        hidden: Sequence[int] = (128, 128, 128),
        members: int = 8,
        dropout: float = 0.0,
        activation: str = "relu",
        embedding_width: int | None = None,
        bags: int | None = 1,
    ) -> None:
        super().__init__()
        self.members, self.bags = members, bags or 1
        self.num_numbers = num_numbers
        self.pace = pace = _pace(num_samples)
        width = embedding_width or usual_embedding_width(num_numbers)

        self.relevance = _Relevance((members, in_features) if bags else (in_features,))
        self.embed = _Embedding(members, num_numbers, width, num_samples, has_ramps=bool(bags))
        widths = [in_features + num_numbers * self.embed.width, *hidden]
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise(widths):
            layers += [_Linears(members, fan_in, fan_out, pace), ACTIVATIONS[activation]()]
            if dropout:
                layers.append(nn.Dropout(dropout))
        self.body = nn.Sequential(*layers)
        self.head = _Linears(members, widths[-1], out_features, pace)

    def forward(self, x: Tensor, bag: Tensor | None = None) -> Tensor:
        if not self.training:
            outputs = self.each(x)
            if bag is None:
                return outputs.mean(0)
            is_held = self.holds_out(bag)
            return outputs.where(is_held, 0).sum(0) / is_held.sum(0)
        # Slots are drawn at random, so that unshuffled or tiny batches still reach every member.
        # Spare slots take a repeated row, whose output is dropped.
        rows = x.shape[0]
        slots = self.members * math.ceil(rows / self.members)
        row_of_slot = torch.rand(slots, device=x.device).argsort()
        dealt = (row_of_slot % rows).unflatten(0, (self.members, -1))
        outputs = self.each(x[dealt])
        if bag is not None:
            outputs = torch.where(self.holds_out(bag[dealt]), outputs.detach(), outputs)
        return outputs.flatten(0, 1)[row_of_slot.argsort()[:rows]]

    def each(self, x: Tensor) -> Tensor:
        """([members,] rows, in_features) -> (members, rows, out_features)"""
        outputs: Tensor = in_full_precision(self.head, self._hidden(x))
        return outputs

    def holds_out(self, bag: Tensor) -> Tensor:
        """([members,] rows) -> (members, rows, 1)"""
        own = torch.arange(self.members, device=bag.device) % self.bags
        return (bag == own[:, None])[..., None]

    def carried(
        self, weights: Mapping[str, Tensor], inputs: list[int], outputs: list[int], samples: int
    ) -> dict[str, Tensor]:
        """The weights of an ensemble that had this many training `samples`, as this one holds them.

        `inputs` and `outputs` say where each of this one's was in that one, or -1. Weights are
        stored at scales that follow from a table's size, so all of them are converted.
        """
        own, given = self.state_dict(), dict(weights)
        if "embed.bounds" not in given and "embed.phase" in given:  # from before there were bags
            given["embed.bounds"] = _unbounded(given["embed.phase"])
            given["relevance.offset"] = given["relevance.offset"].expand(
                len(given["head.bias"]), -1
            )
        if given.keys() != own.keys() or self.members % len(given["head.bias"]):
            return given
        for name, _ in self.named_parameters():  # copies of each member leave the mean as it was
            given[name] = torch.cat([given[name]] * (self.members // len(given[name])))
        slower = _pace(samples) / self.pace
        for name, layer in self.named_modules():
            if isinstance(layer, _Linears):
                fan_in, own_fan_in = given[f"{name}.weight"].shape[1], layer.weight.shape[1]
                for key in (f"{name}.weight", f"{name}.bias"):
                    given[key] = given[key] * (slower * math.sqrt(own_fan_in / fan_in))
        given["embed.gain"] = given["embed.gain"] * slower

        numbers, width = inputs[: self.num_numbers], self.embed.width
        for key in (key for key in own if key.startswith("embed.")):
            given[key] = rebound(given[key], own[key], numbers, axis=own[key].ndim - 2)
        offset = given["relevance.offset"]
        given["relevance.offset"], louder = self.relevance.carried(offset, inputs)
        start = offset.shape[1]  # of the embeddings, among the first layer's inputs
        embedded = [start + n * width + d if n >= 0 else -1 for n in numbers for d in range(width)]
        first = next(key for key in own if key.startswith(("body.", "head.")))
        if max(rows := inputs + embedded) < given[first].shape[1]:
            silent = given[first].new_zeros(len(given[first]), len(rows), given[first].shape[2])
            given[first] = rebound(given[first] / louder[..., None], silent, rows, axis=1)

        for key in ("head.weight", "head.bias"):
            head = given.pop(key)
            if 0 <= max(outputs) < head.shape[2]:
                given[key] = with_outputs(head, outputs, axis=2)
        return given

    def extract_features(self, x: Tensor, bag: Tensor | None = None) -> Tensor:
        """The members' last hidden layers, side by side: (rows, members × width)."""
        return self._hidden(x).transpose(0, 1).flatten(1)

    def _hidden(self, x: Tensor) -> Tensor:
        """([members,] rows, in_features) -> (members, rows, width)"""
        relevance = self.relevance()[..., None, :]  # ([members,] 1, in_features)
        plain = (x * relevance).expand(self.members, -1, -1)
        embedded = self.embed(x[..., : self.num_numbers], relevance[..., : self.num_numbers])
        hidden: Tensor = self.body(torch.cat([plain, embedded], dim=2))
        return hidden


def usual_embedding_width(num_numbers: int) -> int:
    """Narrower for wide tables, to stay quick."""
    return min(max(512 // max(num_numbers, 1), 2), 8)


def _pace(num_samples: int) -> float:
    """Large steps find better minima, given rows enough to keep the gradient steady."""
    return min(max(math.sqrt(num_samples / 1000), 1.0), 4.0)


class _Relevance(nn.Module):
    """A learned factor for each column, with a mean square of 1.

    The factors learn fast and compete, so useful columns drown out the others before the layers
    have memorised the noise in them.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.pace = 5 * math.sqrt(shape[-1])  # the more columns, the further a useful one must rise
        self.offset = nn.Parameter(torch.zeros(shape))  # from 1, where weight decay pulls it

    def forward(self) -> Tensor:
        factor = 1 + self.pace * self.offset
        return factor * _normaliser(factor)

    def carried(self, offset: Tensor, places: list[int]) -> tuple[Tensor, Tensor]:
        """Another's offsets at these places, and by how much that raises each column's factor."""
        before = 1 + self.pace * math.sqrt(offset.shape[1] / len(places)) * offset
        factor = rebound(before, (1 / _normaliser(before)).expand(-1, len(places)), places, axis=1)
        return (factor - 1) / self.pace, _normaliser(factor) / _normaliser(before)


def _normaliser(factor: Tensor) -> Tensor:
    return (factor.square().mean(-1, keepdim=True) + 1e-6).rsqrt()


class _Embedding(nn.Module):
    """A few learned functions of each number, each a weighted sum of fixed cosine waves.

    An MLP alone is slow to learn the sharp steps that trees find at once. Short waves supply fine
    detail. Every second wave is cut to half a period, which makes a ramp for a threshold.
    """

    frequency: Tensor
    phase: Tensor
    amplitude: Tensor
    bounds: Tensor | None

    def __init__(
        self, members: int, columns: int, width: int, num_samples: int, *, has_ramps: bool
    ) -> None:
        super().__init__()
        waves, pace = 6 * width, _pace(num_samples)
        self.width = width
        self.gain_pace = 5 * pace

        # Fine detail takes many rows to tell from noise, and many waves to cover without holes.
        highest = min(1.25 * math.sqrt(num_samples), 4 * waves)
        jitter = 1 + 0.1 * torch.randn(columns, waves)
        frequency = torch.logspace(0, math.log10(highest), waves) * jitter
        self.register_buffer("frequency", frequency)
        self.register_buffer("phase", 2 * math.pi * torch.rand_like(frequency))
        # Short waves are fainter, so the smooth shape of a function is learned before its detail.
        self.register_buffer("amplitude", 1.4 * pace / (1 + 7.5 * frequency / highest))
        self.register_buffer("bounds", _unbounded(frequency) if has_ramps else None)
        if self.bounds is not None:
            self.amplitude[:, 1::2] = 0.7 * pace
            self.bounds[0, :, 1::2], self.bounds[1, :, 1::2] = 0, math.pi
            self.place_ramps(torch.linspace(-2, 2, waves + 1)[:, None].expand(-1, columns))

        spread = 0.1 / (pace * math.sqrt(waves))
        self.weight = nn.Parameter(spread * torch.randn(members, width, columns, waves))
        # How much a column's embedding counts beside its plain value, as an offset from 1.
        self.gain = nn.Parameter(torch.zeros(members, 1, columns, 1))

    def place_ramps(self, ordered: Tensor) -> None:
        """So that each spans as many of these values: (values, columns), each column sorted."""
        places = torch.linspace(0, len(ordered) - 1, 6 * self.width + 1).round().long()
        marks = ordered[places].T  # (columns, 2 × ramps + 1): an edge, a centre, an edge…
        span = 1.6 * (marks[:, 2::2] - marks[:, :-2:2]).clamp(min=0.05)  # neighbours overlap
        self.frequency[:, 1::2] = math.pi / span
        self.phase[:, 1::2] = math.pi * (0.5 - marks[:, 1::2] / span)

    def forward(self, x: Tensor, relevance: Tensor) -> Tensor:
        """([members,] rows, columns) -> (members, rows, columns * width)"""
        x = x.transpose(-1, -2).contiguous()[..., None]  # ([members,] columns, rows, 1)
        angles = torch.addcmul(self.phase[:, None], x, self.frequency[:, None])
        if self.bounds is not None:
            angles = angles.maximum(self.bounds[0, :, None]).minimum(self.bounds[1, :, None])
        waves = angles.cos()
        gain = relevance[..., None] * (1 + self.gain_pace * self.gain)
        weight = gain * self.amplitude * self.weight  # (members, width, columns, waves)
        # Rows that all members share are turned into waves only once.
        equation = "crw,mdcw->mrcd" if waves.ndim == 3 else "mcrw,mdcw->mrcd"
        return torch.einsum(equation, waves, weight).flatten(2)


def _unbounded(waves: Tensor) -> Tensor:
    """The lowest and highest angle of each: (2, columns, waves)."""
    highest = torch.full_like(waves, torch.finfo(torch.float32).max)
    return torch.stack([-highest, highest])


def quantiles(numbers: Tensor) -> Tensor:
    """(rows, columns) -> (marks, columns). A value that fills a column counts for little, so that
    the ramps go where it varies."""
    sample = numbers[:: len(numbers) // 16384 + 1]
    marks = sample.new_empty(_MARKS, sample.shape[1])
    for place, column in enumerate(sample.T):
        values, counts = column.unique(return_counts=True)
        ends = counts.clamp(max=len(sample) // 100 + 1).cumsum(0)
        marks[:, place] = values[
            torch.searchsorted(ends, torch.arange(_MARKS) * ends[-1] // (_MARKS - 1))
        ]
    return marks


class _Linears(nn.Module):
    """One linear layer per member: (members, rows, fan_in) -> (members, rows, fan_out).

    Adam's step does not depend on a parameter's scale, so weights that are stored divided by
    `scale` learn `scale` times as fast. Each layer gets its own rate without parameter groups.
    """

    def __init__(self, members: int, fan_in: int, fan_out: int, pace: float) -> None:
        super().__init__()
        self.scale = pace * math.sqrt(128 / fan_in)
        bound = 1 / math.sqrt(fan_in) / self.scale  # so it starts as `nn.Linear` does
        self.weight = nn.Parameter(torch.empty(members, fan_in, fan_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, fan_out).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight, beta=self.scale, alpha=self.scale)


MODELS: Mapping[str, Callable[..., nn.Module]] = {"ensemble": PeriodicEnsemble, "mlp": MLP}
