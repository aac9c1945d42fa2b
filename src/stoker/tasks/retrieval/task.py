"""Embeds both views of a batch, pulls its pairs together, and ranks the whole gallery."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves, tree_map_only

from stoker.errors import ConfigError
from stoker.family.training import Batch, Direction, Loss, Metric, RowBuffer, Task, map_leaves
from stoker.tasks.retrieval.model import Features, HierarchyOutput, Packing
from stoker.tasks.retrieval.pairs import CLASSES, GROUP, IS_NEW, POSITION
from stoker.tasks.retrieval.ranks import Scores, average_precisions, first_ranks, judge_all

Contrast = Callable[[Tensor, Tensor, Tensor], Tensor]
"""The mean loss of two views' embeddings of length 1, given the (n, n) mask of what matches."""

_PART_NAMES = {"video": "clip", "text": "sentence"}
_RANKS, _PRECISIONS = 0, 1
_MOST_PARTS = 1 << 20  # of one story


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


# Losses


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


# Recall, ranks and class mAP, in both directions over the whole gallery


class Scoring(NamedTuple):
    views: tuple[str, ...]
    by_class: bool
    batch_size: int
    depths: Sequence[int] = ()
    """Of recall, besides the usual four."""


class Gallery:
    """All that one evaluation has embedded. The metrics share one, and its ranking."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self._rows: Any = None  # an `Encoded` with `RowBuffer` for its tensors

    def add(self, batch: Encoded) -> None:
        self._rows = self._rows or tree_map_only(Tensor, lambda _: RowBuffer(), batch)
        for rows, tensor in zip(tree_leaves(self._rows), tree_leaves(batch), strict=True):
            if tensor is not None:
                rows.add(tensor)

    def merge(self, other: Self) -> None:
        if other._rows:
            self.add(tree_map_only(RowBuffer, RowBuffer.held, other._rows))

    @cached_property
    def encoded(self) -> Encoded:
        """In the data's order, however the batches were shared out."""
        held: Encoded = tree_map_only(RowBuffer, RowBuffer.held, self._rows)
        positions = held.pairs.target[:, POSITION]
        return held if (positions.diff() > 0).all() else _some(held, positions.argsort())

    @cached_property
    def results(self) -> dict[str, NDArray[Any]]:
        """By direction, a rank and an average precision for each query. The pairs' come first."""
        views, encoded = self.scoring.views, self.encoded
        results = _both_ways(encoded.pairs, views, self.scoring.by_class)
        if encoded.parts is not None:
            names = tuple(_PART_NAMES.get(view, f"{view}_part") for view in views)
            results |= _both_ways(encoded.parts, names, False)
        return results


class BatchLoss(Metric):
    """Over fixed, shuffled batches of the training size, so `eval_batch_size` cannot change it.

    It is also the one metric that fills the gallery.
    """

    direction = "min"

    def __init__(self, gallery: Gallery, objective: Objective) -> None:
        self._gallery, self._objective = gallery, objective

    def update(self, output: Encoded, target: Tensor) -> None:
        self._gallery.add(output)

    def merge(self, other: Self) -> None:
        self._gallery.merge(other._gallery)

    @torch.no_grad()
    def compute(self) -> Mapping[str, float]:
        encoded, sums = self._gallery.encoded, dict[str, float]()
        count = len(positions := encoded.pairs.target[:, POSITION])
        order = torch.from_numpy(np.random.RandomState(0).permutation(count)).to(positions.device)
        for rows in order.tensor_split(math.ceil(count / self._gallery.scoring.batch_size)):
            mean, terms = self._objective.eval()(_some(encoded, rows))
            for name, value in {"": mean, **terms}.items():
                sums[name] = sums.get(name, 0.0) + float(value) * len(rows)
        return {name: total / count for name, total in sums.items()}


class RankMetric(Metric):
    """The name alone is the mean of the pairs' two directions."""

    def __init__(
        self, gallery: Gallery, column: int, summary: Callable[[Any], Any], direction: Direction
    ) -> None:
        self._gallery, self._column, self._summary = gallery, column, summary
        self.direction = direction

    def update(self, output: Encoded, target: Tensor) -> None:
        pass

    def merge(self, other: Self) -> None:
        pass

    def compute(self) -> Mapping[str, float]:
        scores = {
            name: math.nan if np.isnan(found).any() else self._summary(found[:, self._column])
            for name, found in self._gallery.results.items()
            if self._column < found.shape[1]
        }
        return {"": float(np.mean(list(scores.values())[:2]))} | scores if scores else {}


def gallery_metrics(scoring: Scoring, objective: Objective) -> dict[str, Metric]:
    gallery = Gallery(scoring)

    def recalls(*depths: int) -> dict[str, Metric]:
        return {f"r@{k}": RankMetric(gallery, _RANKS, partial(_recall, k), "max") for k in depths}

    return {  # in the order in which a progress line shows as many as fit
        "loss": BatchLoss(gallery, objective),
        **recalls(1, 5, 10),
        "map": RankMetric(gallery, _PRECISIONS, np.mean, "max"),
        **recalls(50, *scoring.depths),
        "median_rank": RankMetric(gallery, _RANKS, _median, "min"),
        "mean_rank": RankMetric(gallery, _RANKS, np.mean, "min"),
    }


def _recall(k: int, ranks: NDArray[Any]) -> Any:
    return np.mean(ranks <= k)


def _median(ranks: NDArray[Any]) -> Any:
    return np.floor(np.median(ranks))


def _both_ways(level: Level, names: tuple[str, ...], by_class: bool) -> dict[str, NDArray[Any]]:
    """An item that stands in several pairs is one query, and is in the gallery once."""
    target = level.target.cpu().numpy().copy()
    target[:, GROUP] = np.unique(target[:, GROUP], return_inverse=True)[1]
    target = target.astype(np.int32)
    sides = []
    for embeddings, is_new in zip(level[:2], target[:, IS_NEW].T > 0, strict=True):
        kept = embeddings if is_new.all() else embeddings[torch.from_numpy(is_new)]
        sides.append((kept.float(), np.asfortranarray(target[is_new])))  # read by column
    return {
        f"{names[0]}_to_{names[1]}": _ranked(*sides[0], *sides[1], by_class),
        f"{names[1]}_to_{names[0]}": _ranked(*sides[1], *sides[0], by_class),
    }


def _ranked(
    queries: Tensor, own: NDArray[Any], items: Tensor, others: NDArray[Any], by_class: bool
) -> NDArray[Any]:
    """(queries, 1) ranks; or (queries, 2), with average precisions, where there are classes."""
    has_classes = own[:, CLASSES].shape[1] > 0
    if not (queries.sum() + items.sum()).isfinite():
        return np.full((len(queries), 1 + has_classes), math.nan)

    def judge(scores: Scores, rows: slice) -> Any:
        hits = related(own[rows], others, by_class=by_class)
        columns = [first_ranks(scores, hits)]
        if has_classes:
            kin = hits if by_class else related(own[rows], others, by_class=True)
            columns.append(average_precisions(scores, kin))
        return np.stack(columns, axis=1)

    return judge_all(queries, items, judge)


def _some(encoded: Encoded, rows: Tensor) -> Encoded:
    def take(level: Level, index: Tensor) -> Level:
        return Level(*(field[index] for field in level))

    pairs, contexts, parts, cycle = encoded
    if contexts is None or parts is None or cycle is None:
        return Encoded(take(pairs, rows))
    owners = parts.target[:, POSITION]
    theirs = torch.isin(owners, pairs.target[rows, POSITION]).nonzero()[:, 0]
    theirs = theirs[owners[theirs].argsort(stable=True)]
    return Encoded(take(pairs, rows), take(contexts, rows), take(parts, theirs), cycle[rows])


# The task


class Retrieval(Task):
    """A batch is (first view, second view, target). In prediction a view may be None."""

    compares_samples = True
    predicts_embeddings = True
    keeps_metrics = True

    def __init__(self, objective: Objective, scoring: Scoring) -> None:
        self.objective, self.scoring = objective, scoring
        self.views: Sequence[str] = scoring.views

    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        *features, target = batch
        first, second = (_embed(model, *each) for each in zip(self.views, features, strict=True))
        # Similarities are divided by a small temperature, so bf16 would blur them.
        with torch.autocast(target.device.type, enabled=False):
            if isinstance(first, HierarchyOutput) and isinstance(second, HierarchyOutput):
                encoded = _levels(first, second, target, features[0].packing)
            else:
                encoded = Encoded(_level(_whole(first), _whole(second), target))
            encoded = map_leaves(lambda rows: rows if rows is None else self.gather(rows), encoded)
            mean, terms = self.objective(encoded)
        count = len(encoded.pairs.target)
        sums = {name: term.detach() * count for name, term in terms.items()}
        return Loss(mean * count, count, sums, encoded)

    def raw(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """Each view's embeddings, of length 1."""
        return {view: unit(_whole(_embed(model, view, each))) for view, each in self._given(batch)}

    def predict(self, model: nn.Module, batch: Batch) -> dict[str, Tensor]:
        """As `raw`, with the other levels of a hierarchical model."""
        found = {}
        for view, features in self._given(batch):
            embedded = _embed(model, view, features)
            found[view] = unit(_whole(embedded))
            if isinstance(embedded, HierarchyOutput):
                found[f"{view}_context"] = unit(embedded.context)
                found[f"{view}_parts"] = unit(embedded.parts)
                found[f"{view}_part_counts"] = features.packing.mask.sum(1)
        return found

    def metrics(self) -> Mapping[str, Metric]:
        return gallery_metrics(self.scoring, self.objective)

    def outcome(self, output: Encoded, batch: Batch) -> tuple[Any, Any]:
        return output, output.pairs.target

    def _given(self, batch: Batch) -> list[tuple[str, Any]]:
        return [pair for pair in zip(self.views, batch, strict=True) if pair[1] is not None]


def unit(embeddings: Tensor) -> Tensor:
    return F.normalize(_wide(embeddings), dim=1)


def _embed(model: nn.Module, view: str, features: Features) -> Tensor | HierarchyOutput:
    try:
        embedded = model(view, features)
    except TypeError as error:
        error.add_note("A retrieval model is called as model(view, features), with a view's name.")
        raise
    whole = _whole(embedded)
    if not (isinstance(whole, Tensor) and whole.ndim == 2):
        found = tuple(whole.shape) if isinstance(whole, Tensor) else f"a {type(whole).__name__}"
        raise ConfigError(f"the model should embed {view} as (items, width), but gives {found}")
    return embedded  # type: ignore[no-any-return]


def _whole(embedded: Tensor | HierarchyOutput) -> Tensor:
    return embedded.whole if isinstance(embedded, HierarchyOutput) else embedded


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _level(first: Tensor, second: Tensor, target: Tensor) -> Level:
    if first.shape != second.shape:
        shapes = f"{tuple(first.shape)} and {tuple(second.shape)}"
        raise ConfigError(f"the two views' embeddings should be alike in shape, not {shapes}")
    return Level(unit(first), unit(second), target)


def _levels(
    first: HierarchyOutput, second: HierarchyOutput, target: Tensor, packing: Packing
) -> Encoded:
    """A part's target has its story's position, and a group of its own."""
    owners = target[:, POSITION].index_select(0, packing.slots // packing.mask.shape[1])
    groups, is_new = owners * _MOST_PARTS + packing.places, torch.ones_like(owners)
    return Encoded(
        _level(first.whole, second.whole, target),
        _level(first.context, second.context, target),
        _level(first.parts, second.parts, torch.stack([owners, groups, is_new, is_new], 1)),
        cycle_errors(_wide(first.parts), _wide(second.parts), packing),
    )
