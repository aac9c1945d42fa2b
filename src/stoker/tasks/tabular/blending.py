"""Gives a trained ensemble its trees. Held-out rows say how many, and how much they count."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.family.data import derive_seed
from stoker.family.training import Collect, Samples, Skewed, Supervised, Tensors
from stoker.tasks.tabular.model import PeriodicEnsemble
from stoker.tasks.tabular.trees import Rows, Tree, Trees, boost, leaf_of

FEWEST_HELD_OUT = 64
"""Fewer rows cannot tell which of two models is the better."""
_LEAST_SHARE = 0.1  # that is worth the time which trees take to predict
_ENOUGH_HELD_OUT = 1000  # further bags get forests until they have this many between them
_MOST_ROUNDS = 800
_MOST_TREES = 1200
_PATIENCE = 40
_PROGRESS = 0.999
_MOST_ROWS = 1 << 16
_MOST_CELLS = 1 << 23


@dataclass(frozen=True)
class Grown:
    """Forests whose leaves are in the link's units, with the rows that they did not learn from."""

    trees: Trees
    held_out: Rows
    bags: Tensor  # (held-out rows,)
    outputs: Tensor  # (held-out rows, outputs), each from its own bag's forest


def grow(
    splits: Mapping[str, Samples], task: Supervised, width: int, rounds: int | None, seed: int
) -> Grown:
    """Without `rounds`, until the held-out loss stops falling."""
    most = min(_MOST_ROWS, _MOST_CELLS // width)
    train, bags = _sampled(splits["train"].data, task, most, seed)
    count = 1
    if bags is not None:
        sizes = (bags + 1).bincount()[1:]
        count = min(int((sizes.cumsum(0) < _ENOUGH_HELD_OUT).sum()) + 1, len(sizes))
        owns = [train[bags != bag] for bag in range(count)]
        is_held = (bags >= 0) & (bags < count)
        held_out, bags = train[is_held], bags[is_held].long()
    else:
        owns, held_out = [train], train[torch.arange(0)]
        if "valid" in splits:
            held_out, _ = _sampled(splits["valid"].data, task, most // 4, seed)
        bags = torch.zeros(len(held_out), dtype=torch.int64)
    forests = (boost(own, derive_seed(seed, "trees", bag)) for bag, own in enumerate(owns))
    growing = _rounds(zip(*forests, strict=True), held_out, bags)

    found, lowest, kept = [], math.inf, 0
    for trees, latest in islice(growing, rounds or min(_MOST_ROUNDS, _MOST_TREES // count)):
        found.append(trees)
        loss = float(held_out.losses(latest).sum())
        if rounds or not (kept and len(held_out)) or loss < _PROGRESS * lowest:
            lowest, kept, outputs = loss, len(found), latest
        elif len(found) > kept + _PATIENCE:
            break
    return Grown(Trees.of([*zip(*found[:kept], strict=True)]), held_out, bags, outputs)


def _rounds(
    rounds: Iterator[tuple[Tree, ...]], held_out: Rows, bags: Tensor
) -> Iterator[tuple[tuple[Tree, ...], Tensor]]:
    """A further tree for each forest, and what the forests then say of the rows they hold out."""
    by_column, outputs = held_out.x.T.contiguous(), torch.zeros_like(held_out.truth)
    for trees in rounds:
        for bag, tree in enumerate(trees):
            found = tree.leaves[leaf_of(by_column, tree.columns, tree.thresholds)]
            outputs = outputs + found * (bags == bag)[:, None]
        yield trees, outputs


def blend(
    model: PeriodicEnsemble, grown: Grown, task: Supervised, share: float | None, collect: Collect
) -> float:
    """Gives the model the trees, unless they are of no use to it. Returns their share."""
    trees, paces = grown.trees, torch.tensor([link.pace for link in _log_links(task)] or [1.0])
    if share is None:
        held_out = Samples(Tensors((grown.held_out.x, grown.bags)))
        network = torch.from_numpy(collect(held_out, lambda model, inputs: model(*inputs)))
        if (share := _likeliest_share(grown, network * paces)) < _LEAST_SHARE:
            return 0.0
    own = Trees(trees.columns, trees.thresholds, trees.leaves / paces, torch.tensor(share))
    model.trees = own.to(model.embed.phase)
    return share


def _likeliest_share(grown: Grown, network: Tensor) -> float:
    """The mean of all shares, weighed by how well each explains the held-out rows.

    So it is near a half where they say little. They count half, as both models were chosen on them.
    """
    shares, rows = torch.linspace(0, 1, 21), grown.held_out
    losses = torch.stack([rows.losses(network.lerp(grown.outputs, s)).sum() for s in shares])
    if rows.link != "softmax":  # the noise's variance is not known
        losses = len(rows) / 2 * losses.log()
    return round(float((-losses / 2).softmax(0).dot(shares).nan_to_num(0)), 2)


def _log_links(task: Supervised) -> list[Any]:
    return [*task.links] if isinstance(task, Skewed) and task.output.link == "log" else []


def _sampled(data: Tensors, task: Supervised, most: int, seed: int) -> tuple[Rows, Tensor | None]:
    """At most so many rows, and the bag that holds each out if there are any."""
    fields = data.fields
    if len(data) > most:
        random = np.random.default_rng(derive_seed(seed, "trees"))
        drawn = torch.from_numpy(random.choice(len(data), most, replace=False))
        fields = tuple(field[drawn] for field in fields)
    x, *bags, target = data.expand(fields) if data.expand else fields
    x = x.to(torch.get_default_dtype())  # as the model gets it
    if task.classes:
        rows = Rows(x, torch.eye(len(task.classes))[target], "softmax")
    elif links := _log_links(task):
        ratios = target * torch.tensor([link.variation for link in links]) + 1
        rows = Rows(x, ratios.to(x).clamp(min=0), "log")
    else:
        rows = Rows(x, target.to(x), "identity")
    return rows, bags[0] if bags else None
