"""Recall, ranks and class mAP, in both directions over the whole gallery."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from stoker.metrics.base import Direction, Metric, Rows
from stoker.metrics.retrieval import Scores, average_precisions, first_ranks, judge_all
from stoker.tasks.retrieval.losses import Encoded, Level, Objective, related
from stoker.tasks.retrieval.pairs import CLASSES, GROUP, IS_NEW, POSITION

_PART_NAMES = {"video": "clip", "text": "sentence"}
_RANKS, _PRECISIONS = 0, 1


class Scoring(NamedTuple):
    views: tuple[str, ...]
    by_class: bool
    batch_size: int
    depths: Sequence[int] = ()
    """Of recall, besides the usual four."""


class Gallery:
    """All that one evaluation has embedded. The figures share one, and its ranking."""

    def __init__(self, scoring: Scoring) -> None:
        self.scoring = scoring
        self._rows: Any = None  # an `Encoded` with `Rows` for its tensors

    def add(self, batch: Encoded) -> None:
        self._rows = self._rows or tree_map_only(Tensor, lambda _: Rows(), batch)
        for rows, tensor in zip(tree_leaves(self._rows), tree_leaves(batch), strict=True):
            if tensor is not None:
                rows.add(tensor)

    def merge(self, other: Self) -> None:
        if other._rows:
            self.add(tree_map_only(Rows, Rows.held, other._rows))

    @cached_property
    def encoded(self) -> Encoded:
        """In the data's order, however the batches were shared out."""
        held: Encoded = tree_map_only(Rows, Rows.held, self._rows)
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


class Figure(Metric):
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


def figures(scoring: Scoring, objective: Objective) -> dict[str, Metric]:
    gallery = Gallery(scoring)

    def recalls(*depths: int) -> dict[str, Metric]:
        return {f"r@{k}": Figure(gallery, _RANKS, partial(_recall, k), "max") for k in depths}

    return {  # in the order in which a progress line shows as many as fit
        "loss": BatchLoss(gallery, objective),
        **recalls(1, 5, 10),
        "map": Figure(gallery, _PRECISIONS, np.mean, "max"),
        **recalls(50, *scoring.depths),
        "median_rank": Figure(gallery, _RANKS, _median, "min"),
        "mean_rank": Figure(gallery, _RANKS, np.mean, "min"),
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
