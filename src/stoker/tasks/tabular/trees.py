"""Boosted trees, which find the sharp thresholds that a network is slow to learn.

All nodes at one depth of a tree ask the same question, as in CatBoost (Prokhorenkova et al., 2018).
A tree is then a few comparisons and a table, and finding a split is one matrix product.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import torch
from torch import Tensor, nn

_DEPTH = 6
_RATE = 0.12
_LARGEST_STEP = 5
_MARKS = 254  # a column's possible thresholds, at most
_CANDIDATES = 128  # of all columns' thresholds, for one tree
_SEARCHED_ROWS = 8192
_SEARCHED_OUTPUTS = 3
_RECALL = 0.05  # the odds that a threshold on offer is one that was lately chosen


class Tree(NamedTuple):
    columns: Tensor  # (depth,)
    thresholds: Tensor  # (depth,)
    leaves: Tensor  # (2 ** depth, outputs)


class Trees(nn.Module):
    """Some forests, of which number n has not learned from the rows that bag n holds out."""

    columns: Tensor  # (forests, rounds, depth)
    thresholds: Tensor  # (forests, rounds, depth)
    leaves: Tensor  # (forests, rounds, 2 ** depth, outputs)
    share: Tensor

    def __init__(self, columns: Tensor, thresholds: Tensor, leaves: Tensor, share: Tensor) -> None:
        super().__init__()
        self.register_buffer("columns", columns)
        self.register_buffer("thresholds", thresholds)
        self.register_buffer("leaves", leaves)
        self.register_buffer("share", share)

    @classmethod
    def of(cls, forests: Sequence[Sequence[Tree]]) -> Self:
        each = ([*map(torch.stack, zip(*trees, strict=True))] for trees in forests)
        columns, thresholds, leaves = map(torch.stack, zip(*each, strict=True))
        return cls(columns, thresholds, leaves, torch.tensor(1.0))

    def forward(self, x: Tensor, network: Tensor, bag: Tensor | None = None) -> Tensor:
        """The network's outputs, moved by `share` of the way to those of the forests."""
        forests, rounds, depth = self.columns.shape
        x = x.T.contiguous()
        places = torch.arange(forests * rounds, dtype=torch.int32, device=x.device)[:, None]
        for level in range(depth):  # each answer is a further bit of a place among all the leaves
            asked = x.index_select(0, self.columns[..., level].flatten())
            places = 2 * places + (asked > self.thresholds[..., level].reshape(-1, 1))
        found = nn.functional.embedding(places, self.leaves.flatten(0, 2))  # (trees, rows, outputs)
        moves: Tensor = found.unflatten(0, (forests, rounds)).sum(1) - network
        if bag is None:
            return network + self.share * moves.mean(0)
        is_own = bag == torch.arange(forests, device=x.device)[:, None]
        return network + self.share * (moves * is_own[..., None]).sum(0)


@dataclass(frozen=True)
class Rows:
    """Each kind of target has its usual link, under which the gradient is the plain error."""

    x: Tensor  # (rows, columns)
    truth: Tensor  # (rows, outputs): amounts, ratios to the mean or one-hot classes. NaN for gaps
    link: Literal["identity", "log", "softmax"]

    def __len__(self) -> int:
        return len(self.x)

    def __getitem__(self, rows: Tensor) -> "Rows":
        return Rows(self.x[rows], self.truth[rows], self.link)

    def best_constant(self) -> Tensor:
        mean = self.truth.nanmean(0).nan_to_num()
        return mean if self.link == "identity" else mean.clamp(min=0.5 / len(self)).log()

    def slopes(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The errors, and the loss's curvature: (rows, outputs) each."""
        if self.link == "softmax":
            chance, classes = outputs.T.contiguous().softmax(0).T, outputs.shape[1]
            return self.truth - chance, chance * (1 - chance) * (classes / (classes - 1))
        mean = outputs.exp() if self.link == "log" else outputs
        is_known = ~self.truth.isnan()
        curvature = is_known * (mean if self.link == "log" else 1.0)
        return (self.truth - mean).where(is_known, 0), curvature

    def losses(self, outputs: Tensor) -> Tensor:
        """(rows,): the log loss, or the squared error or Poisson's deviance."""
        truth = self.truth
        if self.link == "softmax":
            return outputs.logsumexp(1) - (truth * outputs).sum(1)
        if self.link == "log":
            each = 2 * (truth.xlogy(truth) - truth * outputs - truth + outputs.exp())
        else:
            each = (truth - outputs).square()
        return each.where(~truth.isnan(), 0).sum(1)


def leaf_of(by_column: Tensor, columns: Tensor, thresholds: Tensor) -> Tensor:
    """(columns, rows) -> (rows,)"""
    answers = by_column[columns] > thresholds[:, None]
    return (2.0 ** torch.arange(_DEPTH - 1, -1, -1) @ answers.to(thresholds)).long()


def boost(rows: Rows, seed: int) -> Iterator[Tree]:
    """One tree after another, without end. Each takes a step of Newton's on what is left."""
    random, by_column = torch.Generator().manual_seed(seed), rows.x.T.contiguous()
    columns, thresholds, chances = _questions(by_column)
    start = rows.best_constant()
    outputs, recent = start.expand(len(rows), -1), torch.zeros(len(columns))
    # A leaf's value is shrunk as if it had some more rows, with no error.
    prior = math.sqrt(len(rows)) / 12 * float(rows.slopes(outputs)[1].mean().clamp(min=1e-3))
    while True:
        errors, curvature = rows.slopes(outputs)
        # Few and ever new thresholds make a smoother sum. Those of late trees come up again, as a
        # sharp edge would seldom be hit by chance.
        odds = chances + _RECALL * recent / recent.sum().clamp(min=1)
        offered = odds.multinomial(min(_CANDIDATES, len(odds)), generator=random)
        drawn, sums = _searched(errors, curvature, rows.link == "softmax", random)
        asked = by_column.index_select(1, drawn)[columns[offered]]
        answers = asked.gt_(thresholds[offered, None])
        chosen = offered[_best_questions(answers, sums, prior, random)]
        recent = 0.95 * recent
        recent[chosen] += 1

        leaf = leaf_of(by_column, columns[chosen], thresholds[chosen])
        places, zeros = leaf[:, None].expand_as(errors), torch.zeros(2**_DEPTH, errors.shape[1])
        step = zeros.scatter_add(0, places, errors)
        step /= zeros.scatter_add(0, places, curvature) + prior
        leaves = _RATE * step.clamp(-_LARGEST_STEP, _LARGEST_STEP)
        outputs = outputs + leaves.index_select(0, leaf)
        yield Tree(columns[chosen], thresholds[chosen], leaves + start)
        start = torch.zeros_like(start)  # the first tree holds it


def _questions(by_column: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """All that a tree may ask: each one's column, its threshold, and its chance to be offered."""
    marks = []
    for column in by_column:
        values, counts = column.unique(return_counts=True)
        between = _between(values) if len(values) > 1 else values
        if len(between) > _MARKS:  # at the quantiles, where a common value takes up only one
            below = counts[:-1].clamp(max=len(column) // _MARKS).cumsum(0)
            steps = torch.linspace(0, int(below[-1]), _MARKS + 2)[1:-1]
            between = between[torch.searchsorted(below.float(), steps).unique()]
        marks.append(between)
    sizes = torch.tensor([*map(len, marks)])
    columns = torch.repeat_interleave(sizes)
    chances = sizes[columns].rsqrt()  # or the flags of categories would be crowded out
    return columns, torch.cat(marks), chances / chances.sum()


def _between(values: Tensor) -> Tensor:
    """Halfway from each to the next, but above two that differ by rounding alone.

    An exported model rounds sin(0) and sin(π) in its own way, and must give the same answers.
    """
    lower, upper = values[:-1], values[1:]
    rounding = 1e-12 + 2e-7 * upper.abs()
    return torch.where(upper - lower > rounding, (lower + upper) / 2, upper + 4 * rounding)


def _searched(
    errors: Tensor, curvature: Tensor, has_classes: bool, random: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The rows that choose a tree's questions, and their curvature and errors: (1 + mixes, rows).

    Rows with large errors are likelier, and count for less (Ibragimov and Gusev, 2019). Random
    mixes of the outputs stand in for them all (Iosipoi and Vakhrushev, 2022).
    """
    (count, outputs), curvature = errors.shape, curvature.mean(1)
    sizes = errors.abs().sum(1)
    sizes += sizes.mean() * curvature / curvature.mean()
    chances = (sizes * (min(0.7 * count, _SEARCHED_ROWS) / sizes.sum())).clamp(max=1)
    drawn = (torch.rand(count, generator=random) < chances).nonzero()[:, 0]
    free = outputs - has_classes  # the errors of classes add up to 0
    mixes = torch.randn(min(free, _SEARCHED_OUTPUTS), outputs, generator=random)
    return drawn, torch.cat([curvature[None, drawn], mixes @ errors[drawn].T]) / chances[drawn]


def _best_questions(answers: Tensor, sums: Tensor, prior: float, random: torch.Generator) -> Tensor:
    """From `answers` (questions, rows) of 0 or 1: for each depth, the best of a random half."""
    is_open = torch.rand(_DEPTH, len(answers), generator=random) < 0.5
    leaf, chosen, sums = torch.zeros(answers.shape[1]), [], sums[:, None]
    for depth in range(_DEPTH):
        by_leaf = torch.zeros(len(sums), 2**depth, len(leaf))
        by_leaf.scatter_(1, leaf.long().expand_as(sums), sums)
        above = by_leaf @ answers.T  # (1 + mixes, leaves, questions)
        sides = torch.cat([above, by_leaf.sum(2, keepdim=True) - above], 1)
        gains = (sides[1:].square() / (sides[0].abs() + prior)).sum((0, 1))
        chosen.append(best := int((gains * is_open[depth]).argmax()))
        leaf = 2 * leaf + answers[best]
    return torch.tensor(chosen)
