"""Classification scores over every threshold. They are exact, so every logit is kept."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.metrics.accumulators import Floats, Rows
from stoker.metrics.classification import ClassificationMetric
from stoker.metrics.labels import IGNORED
from stoker.metrics.ranks import area_under_roc, average_precision


class CurveMetric(ClassificationMetric):
    """Scores each class against the rest.

    The result is that of class 1 where there are two, and otherwise the mean over the classes that
    have both positives and negatives.
    """

    def __init__(
        self,
        *,
        classes: Sequence[str] | None = None,
        multilabel: bool = False,
        per_class: bool = False,
    ) -> None:
        super().__init__(classes=classes, multilabel=multilabel, per_class=per_class)
        self._logits, self._labels = Rows(), Rows()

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
        logits, labels = self._logits.join().double(), self._labels.join().numpy()
        scores = (logits if self.multilabel else _confidence(logits)).numpy()
        each = np.full(scores.shape[1], math.nan)
        for index, column in enumerate(scores.T):
            truth, wanted = (labels[:, index], 1) if self.multilabel else (labels, index)
            scored = truth != IGNORED
            positive = truth[scored] == wanted
            if positive.any() and not positive.all():
                each[index] = self._area(column[scored], positive)
        if len(each) == 2 and not self.multilabel:
            return self._report(each[1], each)
        return self._report(math.nan if np.isnan(each).all() else float(np.nanmean(each)), each)


def _confidence(logits: Tensor) -> Tensor:
    """Values in the order of the probabilities, which would round into ties at 0 and 1."""
    if logits.shape[1] == 2:
        return logits - logits.flip(1)
    return torch.log_softmax(logits, dim=1)


class AreaUnderRoc(CurveMetric):
    def _area(self, scores: Floats, positive: NDArray[np.bool]) -> float:
        return area_under_roc(scores, positive)


class AveragePrecision(CurveMetric):
    def _area(self, scores: Floats, positive: NDArray[np.bool]) -> float:
        return average_precision(scores, positive)
