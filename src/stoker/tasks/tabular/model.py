"""Networks for tables.

Each takes one float matrix (batch, in_features), scaled numbers first and one-hot categories after
them, and returns (batch, out_features): standardised targets or logits.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from stoker.family.training import in_full_precision, rebound, with_outputs
from stoker.tasks.tabular.trees import Trees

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
    nothing from it, and in evaluation alone predicts it. `bags=None` is for runs from before
    there were bags, whose members share one weighting of the columns. Nor are those `is_varied`:
    they have no ramps, and all their members are alike.

    Every second four members are more guarded than the others, as unlike members make a better
    mean: for classes they see fewer of their inputs, and for amounts they normalise their layers.

    Once it is trained it may be given `trees`, which its predictions are then blended with.

    Both embeddings are after Gorishniy et al. (2022), "On Embeddings for Numerical Features in
    Tabular Deep Learning". Learned column weights and rates set by a layer's width follow RealMLP
    (Holzmüller et al., 2024); an ensemble inside one module follows TabM (Gorishniy et al., 2025).
    """

    input_dropout: Tensor | None
    normalised: Tensor | None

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
        is_varied: bool = True,
        num_classes: int = 0,
    ) -> None:
        super().__init__()
        self.members, self.bags = members, bags or 1
        self.num_numbers = num_numbers
        self.trees: Trees | None = None
        self.pace = pace = _pace(num_samples)
        width = embedding_width or usual_embedding_width(num_numbers)

        self.relevance = _Relevance((members, in_features) if bags else (in_features,))
        self.embed = _Embedding(members, num_numbers, width, num_samples, has_ramps=is_varied)
        widths = [in_features + num_numbers * self.embed.width, *hidden]
        layers: list[nn.Module] = []
        for fan_in, fan_out in pairwise(widths):
            layers += [_Linears(members, fan_in, fan_out, pace), ACTIVATIONS[activation]()]
            if dropout:
                layers.append(nn.Dropout(dropout))
        self.body = nn.Sequential(*layers)
        self.head = _Linears(members, widths[-1], out_features, pace)

        guarded = (torch.arange(members) // 4 % 2 * is_varied).float()[:, None, None]
        # Among a few inputs each may be indispensable, and among many they stand in for each other.
        chance = (min(in_features / 400, 0.3) - 0.2 * (1 - guarded)).clamp(min=0)
        drops = is_varied and num_classes
        self.register_buffer("input_dropout", chance if drops else None, persistent=False)
        normalises = guarded.any() and not num_classes
        self.register_buffer("normalised", guarded if normalises else None, persistent=False)
        if normalises:  # their features start large, so their head starts small
            self.head.weight.data.mul_(1 - 0.99 * guarded)

    def forward(self, x: Tensor, bag: Tensor | None = None) -> Tensor:
        if not self.training:
            mean = self._run_members(x).mean(0) if bag is None else self._run_bags(x, bag)
            return mean if self.trees is None else self.trees(x, mean, bag)
        # Slots are drawn at random, so that unshuffled or tiny batches still reach every member.
        # Spare slots take a repeated row, whose output is dropped.
        rows = x.shape[0]
        slots = self.members * math.ceil(rows / self.members)
        row_of_slot = torch.rand(slots, device=x.device).argsort()
        dealt = (row_of_slot % rows).unflatten(0, (self.members, -1))
        outputs = self._run_members(x[dealt])
        if bag is not None:
            own = torch.arange(self.members, device=x.device) % self.bags
            outputs = torch.where(
                (bag[dealt] == own[:, None])[..., None], outputs.detach(), outputs
            )
        return outputs.flatten(0, 1)[row_of_slot.argsort()[:rows]]

    def carried(
        self, weights: Mapping[str, Tensor], inputs: list[int], outputs: list[int], samples: int
    ) -> dict[str, Tensor]:
        """The weights of an ensemble that had this many training `samples`, as this one holds them.

        `inputs` and `outputs` say where each of this one's was in that one, or -1. Weights are
        stored at scales that follow from a table's size, so all of them are converted. Trees are
        left behind, as they cannot be trained further.
        """
        own = self.state_dict()
        given = {key: value for key, value in weights.items() if not key.startswith("trees.")}
        if given.keys() != own.keys():
            return given
        if given["relevance.offset"].ndim == 1:  # of a run from before there were bags
            count = len(given["head.bias"])
            given["relevance.offset"] = given["relevance.offset"].expand(count, -1)
            for name, _ in self.named_parameters():  # copies of each leave the mean as it was
                given[name] = torch.cat([given[name]] * max(self.members // count, 1))
        if len(given["head.bias"]) != self.members:
            return given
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

    def _run_bags(self, x: Tensor, bag: Tensor) -> Tensor:
        means = [
            self._run_members(x[bag == each], slice(each, None, self.bags)).mean(0)
            for each in sorted(set(bag.long().tolist()))
        ]
        return torch.cat(means)[bag.argsort(stable=True).argsort()]

    def _run_members(self, x: Tensor, members: slice | None = None) -> Tensor:
        head = partial(self.head, members=members)
        outputs: Tensor = in_full_precision(head, self._hidden(x, members))
        return outputs  # (members, rows, out_features)

    def _hidden(self, x: Tensor, members: slice | None = None) -> Tensor:
        """([members,] rows, in_features) -> (members, rows, width)"""
        x, relevance = x.mT, _of(members, self.relevance())[..., None]  # with the rows last
        numbers = slice(self.num_numbers)
        embedded = self.embed(x[..., numbers, :], relevance[..., numbers, :], members)
        plain = (x * relevance).expand(embedded.shape[0], -1, -1)
        hidden = torch.cat([plain, embedded], dim=1)
        if self.training and self.input_dropout is not None:
            draws = torch.rand(hidden.shape[1:], device=x.device)  # the members' rows differ anyway
            hidden = hidden * ((draws >= self.input_dropout) / (1 - self.input_dropout))
        hidden = hidden.mT
        for layer in self.body:
            is_linear = isinstance(layer, _Linears)
            hidden = layer(hidden, members) if is_linear else layer(hidden)
            if is_linear and self.normalised is not None:
                normal = F.layer_norm(hidden, hidden.shape[-1:])
                hidden = hidden.lerp(normal.to(hidden), _of(members, self.normalised).to(hidden))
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
    """A few learned functions of each number, each a weighted sum of fixed waves and ramps.

    An MLP alone is slow to learn the sharp steps that trees find at once. Short waves supply fine
    detail, and ramps supply thresholds.
    """

    frequency: Tensor
    phase: Tensor
    amplitude: Tensor

    def __init__(
        self, members: int, columns: int, width: int, num_samples: int, *, has_ramps: bool
    ) -> None:
        super().__init__()
        terms, pace = 6 * width, _pace(num_samples)
        self.width, self.waves = width, terms // 2 if has_ramps else terms
        self.gain_pace = 5 * pace

        # Fine detail takes many rows to tell from noise, and many waves to cover without holes.
        highest = min(1.25 * math.sqrt(num_samples), 4 * terms)
        jitter = 1 + 0.1 * torch.randn(columns, self.waves)
        frequency = torch.logspace(0, math.log10(highest), self.waves) * jitter
        # Short waves are fainter, so the smooth shape of a function is learned before its detail.
        amplitude = 1.4 * pace / (1 + 7.5 * frequency / highest)
        ramps = (0, terms - self.waves)  # which follow the waves
        self.register_buffer("frequency", F.pad(frequency, ramps))
        self.register_buffer("phase", 2 * math.pi * torch.rand_like(self.frequency))
        self.register_buffer("amplitude", F.pad(amplitude, ramps, value=0.7 * pace))
        self.place_ramps(torch.linspace(-2, 2, _MARKS)[:, None].expand(-1, columns))

        spread = 0.1 / (pace * math.sqrt(terms))
        self.weight = nn.Parameter(spread * torch.randn(members, width, columns, terms))
        # How much a column's embedding counts beside its plain value, as an offset from 1.
        self.gain = nn.Parameter(torch.zeros(members, 1, columns, 1))

    def place_ramps(self, ordered: Tensor) -> None:
        """So that each spans as many of these values: (values, columns), each column sorted."""
        ramps = self.frequency.shape[1] - self.waves
        places = torch.linspace(0, len(ordered) - 1, 2 * ramps + 1).round().long()
        marks = ordered[places].T  # (columns, 2 × ramps + 1): an edge, a centre, an edge…
        reach = 0.6 * (marks[:, 2::2] - marks[:, :-2:2]).clamp(min=0.05)  # neighbours overlap
        self.frequency[:, self.waves :] = 1 / reach
        self.phase[:, self.waves :] = -marks[:, 1::2] / reach

    def forward(self, x: Tensor, relevance: Tensor, members: slice | None) -> Tensor:
        """([members,] columns, rows) -> (members, columns × width, rows)

        With the rows last, the products are three times as quick.
        """
        x = x.contiguous()[..., None, :]
        angles = torch.addcmul(self.phase[..., None], x, self.frequency[..., None])
        waves, ramps = angles[..., : self.waves, :], angles[..., self.waves :, :]
        terms = torch.cat(
            [waves.cos(), ramps.clamp(-1, 1)], -2
        )  # ([members,] columns, terms, rows)
        gain = relevance[..., None, :, :] * (1 + self.gain_pace * _of(members, self.gain))
        weight = gain * self.amplitude * _of(members, self.weight)
        # Rows that all members share are turned into waves only once.
        equation = "mdct,ctr->mcdr" if terms.ndim == 3 else "mdct,mctr->mcdr"
        return torch.einsum(equation, weight, terms).flatten(1, 2)


def quantiles(numbers: Tensor) -> Tensor:
    """Enough of each column, in order, for `place_ramps`."""
    ordered = numbers[:: len(numbers) // 8192 + 1].sort(0).values
    return ordered[torch.linspace(0, len(ordered) - 1, _MARKS).round().long()]


def _of(members: slice | None, weights: Tensor) -> Tensor:
    return weights if members is None else weights[members]


class _Linears(nn.Module):
    """One linear layer per member: (members, rows, fan_in) -> (members, rows, fan_out).

    Adam's step does not depend on a parameter's scale, so weights that are stored divided by
    `scale` learn `scale` times as fast. Each layer gets its own rate without parameter groups.
    """

    is_dealt_linear = True  # to the rule that chooses kernels, as each row meets one matrix

    def __init__(self, members: int, fan_in: int, fan_out: int, pace: float) -> None:
        super().__init__()
        self.in_features, self.out_features = fan_in, fan_out
        self.scale = pace * math.sqrt(128 / fan_in)
        bound = 1 / math.sqrt(fan_in) / self.scale  # so it starts as `nn.Linear` does
        self.weight = nn.Parameter(torch.empty(members, fan_in, fan_out).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, fan_out).uniform_(-bound, bound))

    def forward(self, x: Tensor, members: slice | None = None) -> Tensor:
        bias, weight = _of(members, self.bias), _of(members, self.weight)
        return torch.baddbmm(bias, x, weight, beta=self.scale, alpha=self.scale)


MODELS: Mapping[str, Callable[..., nn.Module]] = {"ensemble": PeriodicEnsemble, "mlp": MLP}
