"""Classification scores that follow from counts of right and wrong decisions."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import torch
from torch import Tensor

from stoker.config.metric_names import Average
from stoker.errors import ConfigError
from stoker.metrics.accumulators import Floats, Tally
from stoker.metrics.classification import ClassificationMetric


@dataclass(eq=False)
class CountedMetric(ClassificationMetric):
    """Holds a few integers, however many samples there are."""

    _counts: Tally = field(default_factory=Tally, init=False, repr=False)

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._counts.merge(other._counts)


class Accuracy(CountedMetric):
    """The share of right labels; with `multilabel`, of right elements."""

    def _observe(self, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        predicted = logits > 0 if self.multilabel else logits.argmax(1)
        self._counts.add((predicted == labels).sum())

    def _score(self, count: float) -> float:
        return float(self._counts.fetch() / count)


class TopK(Accuracy):
    """The share of labels among the k highest logits. Ties go to the lower class, as in argmax."""

    def __init__(self, k: int) -> None:
        super().__init__()
        self.k = k

    def _observe(self, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        classes = torch.arange(logits.shape[1], device=logits.device)
        label = labels.clamp(0, len(classes) - 1)[:, None]
        own = logits.gather(1, label)
        ahead = torch.where(classes < label, logits >= own, logits > own)
        self._counts.add(((ahead.sum(1) < self.k) & scored).sum())


class ConfusionMetric(CountedMetric):
    """Counts how often each class was rightly predicted, predicted at all, and the truth."""

    def _observe(self, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        if self.multilabel:
            predicted, actual = (logits > 0) & scored, labels == 1
        else:
            # Unlike a scatter, a comparison is deterministic and safe for labels out of range.
            classes = torch.arange(logits.shape[1], device=logits.device)
            pair = torch.stack([logits.argmax(1).where(scored, -1), labels])
            predicted, actual = pair[..., None] == classes
        self._counts.add(
            torch.stack([(predicted & actual).sum(0), predicted.sum(0), actual.sum(0)])
        )


class BalancedAccuracy(ConfusionMetric):
    """The mean recall of the classes that occur."""

    def _score(self, count: float) -> float:
        right, _, actual = self._counts.fetch()
        return float((right[actual > 0] / actual[actual > 0]).mean())


class MatthewsCorrelation(ConfusionMetric):
    """NaN if only one class occurs, and 0 if only one is predicted."""

    def _score(self, count: float) -> float:
        right, predicted, actual = self._counts.fetch()
        if np.count_nonzero(actual) < 2:
            return math.nan
        spread = math.sqrt((predicted @ (count - predicted)) * (actual @ (count - actual)))
        return float((right.sum() * count - predicted @ actual) / spread) if spread else 0.0


@dataclass(kw_only=True, eq=False)
class AveragedRatio(ConfusionMetric):
    """A class's right predictions over some count of it, averaged as scikit-learn does.

    A ratio of 0/0 is NaN by itself. In an average it counts as 0, or else a model would gain by
    never predicting a hard class.
    """

    average: Average | None = None

    def __post_init__(self) -> None:
        if (
            self.classes or self.multilabel
        ):  # refuse an impossible choice before training, where we can
            self._average_for(len(self.classes))

    @abstractmethod
    def _denominator(self, predicted: Floats, actual: Floats) -> Floats: ...

    def _average_for(self, classes: int) -> Average:
        binary = classes == 2 and not self.multilabel
        if self.average == "binary" and not binary:
            raise ConfigError(
                "`average: binary` needs two classes and one label for each sample. "
                "Use macro, micro or weighted."
            )
        return self.average or ("binary" if binary else "macro")

    def _score(self, count: float) -> float | Mapping[str, float]:
        right, predicted, actual = self._counts.fetch()
        denominator = self._denominator(predicted, actual)
        with np.errstate(invalid="ignore"):
            each = right / denominator
            match self._average_for(len(each)):
                case "binary":
                    overall = each[1]
                case "micro":
                    overall = right.sum() / denominator.sum()
                case "weighted":
                    overall = np.nan_to_num(each) @ actual / actual.sum()
                case "macro":
                    occurs = (predicted + actual > 0) | self.multilabel
                    overall = np.nan_to_num(each)[occurs].mean()
        return self._report(overall, each)


class Precision(AveragedRatio):
    def _denominator(self, predicted: Floats, actual: Floats) -> Floats:
        return predicted


class Recall(AveragedRatio):
    def _denominator(self, predicted: Floats, actual: Floats) -> Floats:
        return actual


class F1(AveragedRatio):
    def _denominator(self, predicted: Floats, actual: Floats) -> Floats:
        return (predicted + actual) / 2
