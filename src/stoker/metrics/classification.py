"""Scores of predicted classes: from counts of decisions, and over every threshold."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.config.scoring import Average
from stoker.errors import ConfigError, DataError
from stoker.metrics import formulas
from stoker.metrics.base import Counts, Metric, RowBuffer
from stoker.metrics.formulas import Floats
from stoker.metrics.regression import widest_float

IGNORED = -100
"""The label of a position that is not scored, as in `cross_entropy`."""


def one_label_each(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Logits (rows, classes) and labels (rows,). A single logit becomes the second of two."""
    shapes = tuple(logits.shape), tuple(target.shape)
    logits = logits.detach()
    if logits.ndim < 2:
        logits = logits.reshape(-1, 1)
    classes, positions = logits.shape[1], (logits.shape[0], *logits.shape[2:])
    if classes > 1 and target.shape == logits.shape:  # one-hot or soft
        target = target.float().argmax(1)
    elif target.shape not in (positions, (positions[0], 1, *positions[1:])):
        raise DataError(
            f"A classification metric got logits of shape {shapes[0]} and a target of shape "
            f"{shapes[1]}. Expected (n, classes, ...) with (n, ...), or one logit for each target."
        )
    logits = logits.movedim(1, -1).reshape(-1, classes)
    if classes == 1:
        logits = torch.nn.functional.pad(logits, (1, 0))
    return logits, _as_labels(target).reshape(-1)


def many_labels_each(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Logits and 0/1 labels, both (rows, labels)."""
    if logits.ndim < 2 or logits.shape != target.shape:
        raise DataError(
            f"A multi-label metric got logits of shape {tuple(logits.shape)} and a target of shape "
            f"{tuple(target.shape)}. Expected (n, labels) for both."
        )
    logits, labels = logits.detach().movedim(1, -1), _as_labels(target).movedim(1, -1)
    return logits.flatten(end_dim=-2), labels.flatten(end_dim=-2)


def _as_labels(target: Tensor) -> Tensor:
    if target.is_floating_point():  # a gap is ignored, and a smoothed 0 or 1 is the nearer one
        target = target.nan_to_num(IGNORED).round()
    return target.long()


@dataclass(kw_only=True, eq=False)
class ClassificationMetric(Metric):
    """Scores logits against labels. A NaN logit makes the score NaN rather than a guess."""

    direction = "max"

    classes: Sequence[str] = ()
    multilabel: bool = False
    positive: int = 1
    """Of two classes, the one that a binary score is about."""
    per_class: bool = False
    _census: Counts = field(default_factory=Counts, init=False, repr=False)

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
                "Classes count from 0. To pass over a label, set it as in output: {ignore: 255}."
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


@dataclass(eq=False)
class CountedMetric(ClassificationMetric):
    """Holds a few integers, however many samples there are."""

    _counts: Counts = field(default_factory=Counts, init=False, repr=False)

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
    def _score(self, count: float) -> float:
        return formulas.balanced_accuracy(self._counts.fetch())


class MatthewsCorrelation(ConfusionMetric):
    def _score(self, count: float) -> float:
        return formulas.matthews_correlation(self._counts.fetch())


@dataclass(kw_only=True, eq=False)
class AveragedRatio(ConfusionMetric):
    average: Average | None = None
    ratio: ClassVar[str]

    def __post_init__(self) -> None:
        if self.classes or self.multilabel:  # an impossible choice is refused before training
            self._average_for(len(self.classes))

    def _average_for(self, classes: int) -> Average:
        binary = classes == 2 and not self.multilabel
        if self.average == "binary" and not binary:
            raise ConfigError(
                "`average: binary` needs two classes and one label for each sample. "
                "Use macro, micro or weighted."
            )
        return self.average or ("binary" if binary else "macro")

    def _score(self, count: float) -> float | Mapping[str, float]:
        counts = self._counts.fetch()
        average = self._average_for(counts.shape[1])
        return self._report(
            *formulas.averaged_ratio(
                self.ratio, counts, average, self.positive, multilabel=self.multilabel
            )
        )


class Precision(AveragedRatio):
    ratio = "precision"


class Recall(AveragedRatio):
    ratio = "recall"


class F1(AveragedRatio):
    ratio = "f1"


class Dice(AveragedRatio):
    ratio = "dice"


class IntersectionOverUnion(AveragedRatio):
    ratio = "iou"


@dataclass(eq=False)
class ProbabilityError(ClassificationMetric):
    """The mean, over the labels, of how far the probabilities are from them."""

    direction = "min"  # type: ignore[assignment]
    _sums: RowBuffer = field(default_factory=RowBuffer, init=False, repr=False)

    @abstractmethod
    def _error(self, probabilities: Tensor, truth: Tensor) -> Tensor:
        """Both are (..., classes), and the result is (...)."""

    def merge(self, other: Self) -> None:
        super().merge(other)
        self._sums.merge(other._sums)

    def _observe(self, logits: Tensor, labels: Tensor, scored: Tensor) -> None:
        logits = logits.to(widest_float(logits.device))
        if self.multilabel:  # each label is two classes
            logits = torch.nn.functional.pad(logits[..., None], (1, 0))
        truth = labels[..., None] == torch.arange(logits.shape[-1], device=logits.device)
        errors = self._error(logits.softmax(-1), truth.to(logits.dtype))
        self._sums.add(errors.where(scored, 0).sum()[None])

    def _score(self, count: float) -> float:
        return float(self._sums.fetch().sum() / count)


class LogLoss(ProbabilityError):
    """Plain cross-entropy, whatever weights or smoothing the run trains with."""

    def _error(self, probabilities: Tensor, truth: Tensor) -> Tensor:
        return -(probabilities * truth).sum(-1).clamp(min=formulas.LEAST_PROBABILITY).log()


class Brier(ProbabilityError):
    """Squared errors: one class's where there are two, and else their sum, as in scikit-learn."""

    def _error(self, probabilities: Tensor, truth: Tensor) -> Tensor:
        return (probabilities - truth).square().sum(-1) / (2 if truth.shape[-1] == 2 else 1)


Scores = Callable[[int], Tensor]
"""Those of one class. All of them at once, in float64, would take several times the memory."""

_BLOCK_CELLS = 1 << 18


@dataclass(eq=False)
class CurveMetric(ClassificationMetric):
    """Scores each class against the rest.

    The result is that of the positive class where there are two, and otherwise the mean over the
    classes that have both positives and negatives.
    """

    _logits: RowBuffer = field(default_factory=RowBuffer, init=False, repr=False)
    _labels: RowBuffer = field(default_factory=RowBuffer, init=False, repr=False)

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
        for index in [self.positive] if is_binary and not self.per_class else range(len(each)):
            truth, wanted = (labels[:, index], 1) if self.multilabel else (labels, index)
            scored = truth != IGNORED
            positive = truth[scored] == wanted
            if positive.any() and not positive.all():
                each[index] = self._area(scores(index).numpy()[scored], positive)
        if is_binary:
            return self._report(each[self.positive], each)
        return self._report(formulas.mean_over_classes(each), each)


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
        return formulas.area_under_roc(scores, positive)


class AveragePrecision(CurveMetric):
    def _area(self, scores: Floats, positive: NDArray[np.bool]) -> float:
        return formulas.average_precision(scores, positive)
