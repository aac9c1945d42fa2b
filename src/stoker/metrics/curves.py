"""Classification scores over every threshold. They are exact, so every logit is kept."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.metrics.accumulators import Floats, Rows
from stoker.metrics.classification import ClassificationMetric
from stoker.metrics.labels import IGNORED
from stoker.metrics.ranks import area_under_roc, average_precision

Scores = Callable[[int], Tensor]
"""Those of one class. All of them at once, in float64, would take several times the memory."""

_BLOCK_CELLS = 1 << 18


@dataclass(eq=False)
class CurveMetric(ClassificationMetric):
    """Scores each class against the rest.

    The result is that of class 1 where there are two, and otherwise the mean over the classes that
    have both positives and negatives.
    """

    _logits: Rows = field(default_factory=Rows, init=False, repr=False)
    _labels: Rows = field(default_factory=Rows, init=False, repr=False)

    @abstractmethod
    def _area(self, scores: Floats, positive: NDArray[np.bool]) -> float: ...

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._logits.merge(other._logits)
        self._labels.merge(other._labels)

    def _observe(self, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        self._logits.add(logits)
        self._labels.add(labels)

    def _score(self, count: float) -> float | Mapping[str, float]:
        logits, labels = self._logits.held().cpu(), self._labels.held().cpu().numpy()
        each = np.full(logits.shape[1], math.nan)
        is_binary = len(each) == 2 and not self.multilabel
        scores = _raw(logits) if self.multilabel else _confidence(logits)
        for index in [1] if is_binary and not self.per_class else range(len(each)):
            truth, wanted = (labels[:, index], 1) if self.multilabel else (labels, index)
            scored = truth != IGNORED
            positive = truth[scored] == wanted
            if positive.any() and not positive.all():
                each[index] = self._area(scores(index).numpy()[scored], positive)
        if is_binary:
            return self._report(each[1], each)
        return self._report(math.nan if np.isnan(each).all() else float(np.nanmean(each)), each)


def _raw(logits: Tensor) -> Scores:
    return lambda index: logits[:, index].double()


def _confidence(logits: Tensor) -> Scores:
    """Values in the order of the probabilities, which would round into ties at 0 and 1."""
    raw = _raw(logits)
    if logits.shape[1] == 2:
        return lambda index: raw(index) - raw(1 - index)
    blocks = logits.split(_BLOCK_CELLS // logits.shape[1] + 1)
    surest = torch.cat([block.double().log_softmax(1).amax(1) for block in blocks])
    highest = logits.amax(1).double()
    return lambda index: raw(index) - highest + surest  # its log_softmax


class AreaUnderRoc(CurveMetric):
    def _area(self, scores: Floats, positive: NDArray[np.bool]) -> float:
        return area_under_roc(scores, positive)


class AveragePrecision(CurveMetric):
    def _area(self, scores: Floats, positive: NDArray[np.bool]) -> float:
        return average_precision(scores, positive)
