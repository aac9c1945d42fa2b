"""What the scores of predicted classes share: reading a batch, and noticing what spoils it."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
from torch import Tensor

from stoker.errors import DataError
from stoker.metrics.accumulators import Floats, Tally
from stoker.metrics.base import Metric
from stoker.metrics.labels import IGNORED, many_labels_each, one_label_each


@dataclass(kw_only=True, eq=False)
class ClassificationMetric(Metric):
    """Scores logits against labels. A NaN logit makes the score NaN rather than a guess."""

    direction = "max"

    classes: Sequence[str] = ()
    multilabel: bool = False
    per_class: bool = False
    _census: Tally = field(default_factory=Tally, init=False, repr=False)

    @abstractmethod
    def _observe(self, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        """Take (rows, classes) logits; the rest are (rows,), or (rows, classes) if multi-label."""

    @abstractmethod
    def _score(self, count: float) -> float | Mapping[str, float]:
        """The result, given that `count` labels were scored and all was in order."""

    def update(self, output: Tensor, target: Tensor) -> None:
        if not target.numel():
            return
        if self.multilabel:
            logits, labels = many_labels_each(output, target)
            broken, highest = logits.isnan(), 1
        else:
            logits, labels = one_label_each(output, target)
            broken, highest = logits.amax(1).isnan(), logits.shape[1] - 1
        scored = labels != IGNORED
        # Raising here would wait for the device, so faults are counted and reported by `compute`.
        in_range = labels.clamp(0, highest) == labels
        self._census.add(torch.stack([scored, in_range, broken & scored]).flatten(1).sum(1))
        self._observe(logits, labels, scored)

    def merge(self, other: Self) -> None:
        self._census.merge(other._census)

    def compute(self) -> float | Mapping[str, float]:
        count, in_range, broken = self._census.fetch() if self._census else (0, 0, 0)
        if in_range < count:
            raise DataError(
                f"{count - in_range:.0f} of {count:.0f} labels name no class of the output. "
                f"Classes count from 0, and {IGNORED} marks a label to ignore."
            )
        if count and not broken:
            return self._score(count)
        return dict.fromkeys(("", *self.classes), math.nan) if self.per_class else math.nan

    def _report(self, overall: float, each: Floats) -> float | Mapping[str, float]:
        if not self.per_class:
            return float(overall)
        if self.classes and len(self.classes) != len(each):
            raise DataError(f"{len(self.classes)} classes are named, but there are {len(each)}.")
        names = self.classes or map(str, range(len(each)))
        return {"": float(overall), **dict(zip(names, each.tolist(), strict=True))}
