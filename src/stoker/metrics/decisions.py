"""Calibrations and thresholds, and how they are fitted to held-out samples. No torch."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.config.scoring import AtLeast, Calibration
from stoker.errors import ConfigError
from stoker.metrics.formulas import Floats

_SUREST = 14.0  # log-odds, beyond which float32 cannot tell a probability from 1
_FLATTEST = 0.02  # a scale of 0 or less would lose the order of the samples
_MOST_TRIES = 100

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Decision:
    """From logits to probabilities, and from those to a class, as the config's keys say it."""

    calibration: Calibration | None = None
    threshold: float | list[float] | None = None
    positive: int = 1
    """Of two classes, the one that a single threshold is about."""

    def __bool__(self) -> bool:
        return self.calibration is not None or self.threshold is not None

    @classmethod
    def of(cls, settings: Mapping[str, Any], positive: int = 1) -> Self:
        """The numbers in a config or a run's record. What is still to be fitted is left out."""
        calibration, threshold = settings.get("calibration"), settings.get("threshold")
        is_fitted = isinstance(calibration, Calibration | dict)
        return cls(
            Calibration.model_validate(calibration) if is_fitted else None,
            threshold if isinstance(threshold, float | list) else None,
            positive,
        )

    def written(self) -> dict[str, Any]:
        numbers = {"calibration": self.calibration and self.calibration.written()}
        return {k: v for k, v in (numbers | {"threshold": self.threshold}).items() if v}

    @classmethod
    def mean(cls, members: Sequence[Self]) -> Self:
        """The mean probability passes the mean threshold where the members' margins sum above 0."""
        if all(each == members[0] for each in members):
            return members[0]
        calibration = threshold = None
        if any(each.calibration for each in members):
            own = [each.calibration or Calibration() for each in members]
            scales, offsets = [each.scale for each in own], [each.offset for each in own]
            calibration = Calibration(scale=_mean(scales), offset=_mean(offsets))
        if given := [each.threshold for each in members if each.threshold is not None]:
            threshold = _mean(given + [0.5] * (len(members) - len(given)))
        return cls(calibration, threshold, members[0].positive)

    def thresholds(self, count: int, *, exclusive: bool) -> Floats:
        """For each of `count` probabilities. Of exclusive classes, the most times above wins."""
        given = np.atleast_1d(np.asarray(self.threshold or 0.5, float))
        if len(given) == 1 and (count == 2 or not exclusive):
            second = given[0] if self.positive or (count > 1 and not exclusive) else 1 - given[0]
            return np.array([1 - second, second]) if exclusive else np.full(count, second)
        if self.threshold is not None and len(given) != count:
            raise unsuited_threshold(count)
        return np.resize(given, count)

    def choose(self, probabilities: Floats, *, exclusive: bool) -> NDArray[np.int64]:
        """From (rows, classes): class numbers, or else a 0 or a 1 for each class."""
        thresholds = self.thresholds(probabilities.shape[1], exclusive=exclusive)
        chosen = (probabilities / thresholds).argmax(1) if exclusive else probabilities > thresholds
        return np.asarray(chosen, np.int64)

    def keeping_choices(self, *, exclusive: bool) -> Self:
        """With the thresholds at which the classes are those from before the calibration."""
        if not (self.calibration and any(offset := self.calibration.offset)):
            return self
        if exclusive and len(offset) > 2:
            shares = np.exp(np.subtract(offset, max(offset)).clip(-2 * _SUREST)) / 2
            return replace(self, threshold=shares.tolist())
        if not exclusive and len(offset) > 1:
            return replace(self, threshold=[_probability(each) for each in offset])
        odds = offset[-1] - (offset[0] if exclusive else 0)
        return replace(self, threshold=_probability(odds if self.positive else -odds))


def unsuited_threshold(count: int) -> ConfigError:
    return ConfigError(
        f"threshold: there are {count} classes. One number or a rule is for two classes, or for "
        "tags, and a list needs a number for each class."
    )


def _mean(values: Sequence[Any]) -> Any:
    return np.mean(np.broadcast_arrays(*values), axis=0).tolist()


def _probability(odds: float) -> float:
    return 1 / (1 + math.exp(-min(max(odds, -_SUREST), _SUREST)))


def fit_calibration(
    logits: Floats, labels: NDArray[Any], weights: Floats | None, *, may_shift: bool
) -> tuple[float, Floats]:
    """The scale and the offsets for logits (rows, classes) that were trained with these weights.

    Weights add their logarithm to the logits of a model that fits as far as it can, and less to
    those of one that has memorised its samples. So there are several candidates. Each number that
    one fits must pay for itself in likelihood, and chance pays for one about once in 70 times.
    """
    rows, count = logits.shape
    logits = np.maximum(logits - logits.max(1, keepdims=True), -1e4)
    none = np.zeros(count)
    undoing = none if weights is None else -np.log(weights.clip(min=1e-6))
    undoing = undoing - undoing[0]
    fixed = np.zeros((count, 0))
    candidates = [(1.0, none, 0), (*_likeliest(logits, labels, none, fixed), 1)]
    if undoing.any():
        candidates.append((1.0, undoing, 0))
        candidates.append((*_likeliest(logits, labels, undoing, undoing[:, None]), 2))
    if (may_shift or undoing.any()) and rows >= 10 * count:
        candidates.append((*_likeliest(logits, labels, undoing, 2 * np.eye(count)[:, 1:]), count))
    costs = [
        _surprise(scale * logits + offset, labels)[0] + (fitted and 2 + fitted)
        for scale, offset, fitted in candidates
    ]
    return candidates[int(np.argmin(costs))][:2]


def _surprise(logits: Floats, labels: NDArray[Any]) -> tuple[float, Floats]:
    """The summed cross-entropy, and the probabilities."""
    logs = logits - logits.max(1, keepdims=True)
    logs -= np.log(np.exp(logs).sum(1, keepdims=True))
    return float(-logs[np.arange(len(labels)), labels].sum()), np.exp(logs)


def _likeliest(
    logits: Floats, labels: NDArray[Any], offset: Floats, directions: Floats
) -> tuple[float, Floats]:
    """Newton's method, from a scale of 1 and an offset that may move in `directions` (classes, n).

    A prior with a deviation of a half keeps a few samples that are all right from making it sure.
    """
    precision, counts = 4.0, np.bincount(labels, minlength=logits.shape[1])
    own = logits[np.arange(len(labels)), labels].sum()

    def at(moves: Floats) -> tuple[float, Floats]:
        cost, chances = _surprise((1 + moves[0]) * logits + offset + directions @ moves[1:], labels)
        return cost + precision / 2 * float(moves @ moves), chances

    moves = np.zeros(1 + directions.shape[1])
    cost, chances = at(moves)
    for _ in range(_MOST_TRIES):
        expected = (chances * logits).sum(1)
        centred, totals, along = logits - expected[:, None], chances.sum(0), chances @ directions
        slope = np.append(expected.sum() - own, (totals - counts) @ directions)
        curvature = precision * np.eye(len(moves))
        curvature[0, 0] += (chances * centred**2).sum()
        curvature[0, 1:] = curvature[1:, 0] = (chances * centred).sum(0) @ directions
        curvature[1:, 1:] += (directions.T * totals) @ directions - along.T @ along
        step, before = np.linalg.solve(curvature, slope + precision * moves), cost
        for halvings in range(30):
            tried = moves - step / 2**halvings
            if tried[0] >= _FLATTEST - 1 and (found := at(tried))[0] <= cost:
                moves, (cost, chances) = tried, found
                break
        if before - cost < 1e-6:
            break
    return float(1 + moves[0]), offset + directions @ moves[1:]


def fit_threshold(
    odds: Floats, is_positive: NDArray[np.bool], rule: str | AtLeast, name: str
) -> float | None:
    """From the log-odds of the class called `name`. None where the samples are all of one kind."""
    positives, rows = int(is_positive.sum()), len(odds)
    if not 0 < positives < rows:
        return None
    cuts = _cuts(odds)  # from that which nothing passes, to that which all do
    said = rows - np.sort(odds).searchsorted(cuts).astype(float)
    hits = positives - np.sort(odds[is_positive]).searchsorted(cuts).astype(float)
    negatives, rejected = rows - positives, rows - positives - (said - hits)
    with np.errstate(all="ignore"):
        spread = np.sqrt(said * (rows - said) * positives * negatives)
        scores = {
            "accuracy": hits + rejected,
            "balanced_accuracy": hits / positives + rejected / negatives,
            "f1": hits / (said + positives),
            "mcc": np.nan_to_num((hits * rows - said * positives) / spread),
        }
    if isinstance(rule, str):  # dice and iou rise with f1
        return _best(cuts, scores.get(rule, scores["f1"]))
    metric, least = rule.demand
    right, tried, gain = {
        "recall": (hits, positives, rejected),
        "specificity": (rejected, negatives, hits),
        "precision": (hits, said, hits),
    }[metric]
    # As if the next sample went wrong, or else new data would fall short more often than not.
    shares = right / (tried + 1)
    if shares.max() < least:
        log.warning(
            "The validation data cannot show a %s of %g for %s, so the threshold is the nearest.",
            *(metric, least, name),
        )
    is_enough = shares >= min(least, shares.max())
    return _best(cuts, np.where(is_enough, gain + shares / 2, -1))


def best_threshold(odds: Floats, score: Callable[[float], float]) -> float:
    """For any function of a threshold. It is tried evenly over the samples and over the odds."""
    cuts = _cuts(odds)
    by_rank = np.linspace(0, len(cuts) - 1, _MOST_TRIES).round().astype(int)
    by_odds = (-cuts).searchsorted(np.linspace(-cuts[0], -cuts[-1], _MOST_TRIES))
    cuts = cuts[np.union1d(by_rank, by_odds)]
    return _best(cuts, np.nan_to_num([score(_probability(cut)) for cut in cuts], nan=-np.inf))


def _cuts(odds: Floats) -> Floats:
    """Halfway between the samples, so that rounding moves none across. The highest comes first."""
    levels = np.unique(odds.clip(0.5 - _SUREST, _SUREST - 0.5))
    levels = np.concatenate([[levels[0] - 1], levels, [levels[-1] + 1]])
    cuts: Floats = ((levels[1:] + levels[:-1]) / 2)[np.diff(levels) > 1e-4]
    return cuts[::-1]


def _best(cuts: Floats, scores: Floats) -> float:
    """Of equals, the nearest to a half."""
    return _probability(float(min(cuts[scores == scores.max()], key=abs)))
