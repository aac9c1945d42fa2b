"""Contrastive losses, and COOT's clustering and cycle terms."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stoker.errors import ConfigError
from stoker.tasks.retrieval.packing import Packing
from stoker.tasks.retrieval.pairs import CLASSES, GROUP

Contrast = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The mean loss of two views' embeddings of length 1, given the (n, n) mask of what matches."""


class Level(NamedTuple):
    """Both views' embeddings, of length 1, with a row for each pair."""

    first: Tensor
    second: Tensor
    target: Tensor


class Encoded(NamedTuple):
    """A batch as the loss and the metrics take it. Only a hierarchy has more than pairs."""

    pairs: Level
    contexts: Level | None = None
    parts: Level | None = None
    cycle: Tensor | None = None
    """(pairs,)"""


def info_nce(first: Tensor, second: Tensor, matches: Tensor, *, temperature: float) -> Tensor:
    """The matches of a row share its probability evenly."""
    logits = first @ second.T / temperature
    wanted = matches / matches.sum(1, keepdim=True)
    return (wanted * (logits.log_softmax(1) + logits.T.log_softmax(1))).sum() / (-2 * len(first))


def max_margin(first: Tensor, second: Tensor, matches: Tensor, *, margin: float) -> Tensor:
    scores = first @ second.T
    slack = scores.diagonal() - margin
    return (((scores - slack[:, None]).relu() + (scores - slack).relu()) * ~matches).mean()


def cycle_errors(first: Tensor, second: Tensor, packing: Packing) -> Tensor:
    """For each story: how far from its start a part's walk to the other view and back ends.

    This is the mean over all the parts, of which COOT draws one, summed over both directions.
    """
    mask = packing.mask
    places = torch.arange(mask.shape[1], device=mask.device)

    def neighbours(queries: Tensor, items: Tensor) -> Tensor:
        # Minus the mean squared distance, without the query's own norm, which softmax ignores.
        nearness = (2 * queries @ items.mT - items.square().sum(2)[:, None]) / items.shape[2]
        return nearness.masked_fill(~mask[:, None], -math.inf).softmax(2)

    def errors(home: Tensor, away: Tensor) -> Tensor:
        arrivals = (neighbours(neighbours(home, away) @ away, home) * places).sum(2)
        return (arrivals - places).square()

    first, second = packing.pad(first), packing.pad(second)  # (stories, parts, width)
    return ((errors(first, second) + errors(second, first)) * mask).sum(1) / mask.sum(1)


def related(first: Any, second: Any, *, by_class: bool) -> Any:
    """Which of two targets' rows match, as tensors or arrays: (first, second)."""
    same = first[:, GROUP, None] == second[:, GROUP]
    if not by_class:
        return same
    own, others = first[:, CLASSES], second[:, CLASSES]
    if own.shape[1] == 1:
        return same | (own == others.T)
    return same | ((own * 1.0) @ (others * 1.0).T > 0)  # several labels, of which one is shared


class Objective(nn.Module):
    def __init__(
        self, contrast: Contrast, classes: float, cluster: float = 0.0, cycle: float = 0.0
    ) -> None:
        super().__init__()
        self.contrast = contrast
        self.classes, self.cluster, self.cycle = classes, cluster, cycle

    def forward(self, encoded: Encoded) -> tuple[Tensor, dict[str, Tensor]]:
        """The mean loss, and its weighted terms if it has several."""
        pairs, contexts, parts, cycle = encoded
        terms = {"alignment": self._over([pairs, contexts], parts)}
        if self.cluster:
            spreads = [
                self._over([_mirrored(pairs, side)], parts and _mirrored(parts, side))
                for side in (0, 1)
            ]
            terms["cluster"] = self.cluster / 2 * (spreads[0] + spreads[1])
        if self.cycle:
            if cycle is None:
                raise ConfigError("loss.cycle needs a model that embeds parts, such as coot")
            terms["cycle"] = self.cycle * cycle.mean()
        return _sum(list(terms.values())), terms if len(terms) > 1 else {}

    def _over(self, levels: Sequence[Level | None], parts: Level | None) -> Tensor:
        """A part matches only its counterpart, whatever its story's class."""
        losses = [] if parts is None else [self._contrast(parts, by_class=False)]
        for level in filter(None, levels):
            share = self.classes if level.target[:, CLASSES].shape[1] else 0.0
            shares = {False: 1 - share, True: share}
            losses += [w * self._contrast(level, by_class=by) for by, w in shares.items() if w]
        return _sum(losses)

    def _contrast(self, level: Level, *, by_class: bool) -> Tensor:
        matches = related(level.target, level.target, by_class=by_class)
        loss = self.contrast(level.first, level.second, matches)
        if not isinstance(loss, Tensor):
            raise ConfigError(f"the loss returned a {type(loss).__name__}, not a tensor")
        return loss.mean() if loss.ndim else loss


def _mirrored(level: Level, side: int) -> Level:
    return Level(level[side], level[side], level.target)


def _sum(losses: Sequence[Tensor]) -> Tensor:
    return sum(losses[1:], losses[0])
