"""Embeds both views of a batch, and pulls its pairs together."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.data.batches import Batch, map_leaves
from stoker.engine.task import Loss, Task
from stoker.errors import ConfigError
from stoker.metrics.base import Metric
from stoker.tasks.retrieval.losses import Encoded, Level, Objective, cycle_errors
from stoker.tasks.retrieval.models import Levels
from stoker.tasks.retrieval.packing import Features, Packing
from stoker.tasks.retrieval.pairs import POSITION
from stoker.tasks.retrieval.scores import Scoring, figures

_MOST_PARTS = 1 << 20  # of one story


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
            if isinstance(first, Levels) and isinstance(second, Levels):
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
            if isinstance(embedded, Levels):
                found[f"{view}_context"] = unit(embedded.context)
                found[f"{view}_parts"] = unit(embedded.parts)
                found[f"{view}_part_counts"] = features.packing.mask.sum(1)
        return found

    def metrics(self) -> Mapping[str, Metric]:
        return figures(self.scoring, self.objective)

    def outcome(self, output: Encoded, batch: Batch) -> tuple[Any, Any]:
        return output, output.pairs.target

    def _given(self, batch: Batch) -> list[tuple[str, Any]]:
        return [pair for pair in zip(self.views, batch, strict=True) if pair[1] is not None]


def unit(embeddings: Tensor) -> Tensor:
    return F.normalize(_wide(embeddings), dim=1)


def _embed(model: nn.Module, view: str, features: Features) -> Tensor | Levels:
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


def _whole(embedded: Tensor | Levels) -> Tensor:
    return embedded.whole if isinstance(embedded, Levels) else embedded


def _wide(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _level(first: Tensor, second: Tensor, target: Tensor) -> Level:
    if first.shape != second.shape:
        shapes = f"{tuple(first.shape)} and {tuple(second.shape)}"
        raise ConfigError(f"the two views' embeddings should be alike in shape, not {shapes}")
    return Level(unit(first), unit(second), target)


def _levels(first: Levels, second: Levels, target: Tensor, packing: Packing) -> Encoded:
    """A part's target has its story's position, and a group of its own."""
    owners = target[:, POSITION].index_select(0, packing.slots // packing.mask.shape[1])
    groups, is_new = owners * _MOST_PARTS + packing.places, torch.ones_like(owners)
    return Encoded(
        _level(first.whole, second.whole, target),
        _level(first.context, second.context, target),
        _level(first.parts, second.parts, torch.stack([owners, groups, is_new, is_new], 1)),
        cycle_errors(_wide(first.parts), _wide(second.parts), packing),
    )
