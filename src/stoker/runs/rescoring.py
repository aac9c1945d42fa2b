"""Scores tables of predictions, as training would have scored them. No torch."""

import inspect
import math
import pkgutil
import runpy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stoker.config.components import is_reference
from stoker.config.scoring import metric_kind, top_k
from stoker.errors import ConfigError
from stoker.metrics import formulas
from stoker.metrics.formulas import Direction, Floats
from stoker.runs.listing import Run
from stoker.runs.predictions import Predictions, is_table_of_predictions

_ERRORS = ("mse", "rmse", "mae", "mape", "log_loss", "brier")
_CURVES = {"auc": formulas.area_under_roc, "average_precision": formulas.average_precision}


@dataclass(frozen=True)
class Outcomes:
    """A table of predictions as numbers. Classes are one-hot, so all arrays have one shape."""

    true: NDArray[Any]  # (rows, targets or classes)
    predicted: NDArray[Any]
    """Classes as they were decided, which a threshold may have had a say in."""
    probabilities: Floats | None
    names: list[str]
    has_tags: bool = False
    positive: int = 1

    @classmethod
    def of(cls, predictions: Predictions, positive: str | None = None) -> Self:
        table, classes = predictions.table, predictions.classes
        roles = (predictions.targets, predictions.predicted)
        if not classes:
            true, predicted = (table[columns].to_numpy(float) for columns in roles)
            names = [name.removeprefix("prediction_") for name in predictions.predicted]
            return cls(true, predicted, None, names)
        probabilities = table[predictions.probabilities].to_numpy(float)
        if predictions.has_tags:
            true, predicted = (table[columns].to_numpy(float) == 1 for columns in roles)
            return cls(true, predicted, probabilities, classes, has_tags=True)
        places = (pd.Index(classes).get_indexer(table[name].astype(str)) for (name,) in roles)
        true, predicted = (each[:, None] == np.arange(len(classes)) for each in places)
        place = classes.index(positive) if positive in classes else 1
        return cls(true, predicted, probabilities, classes, positive=place)

    def __len__(self) -> int:
        return len(self.true)

    def __getitem__(self, rows: Any) -> Self:
        chances = None if self.probabilities is None else self.probabilities[rows]
        return replace(
            self, true=self.true[rows], predicted=self.predicted[rows], probabilities=chances
        )

    @property
    def is_binary(self) -> bool:
        return self.probabilities is not None and len(self.names) == 2 and not self.has_tags


Scorer = Callable[[Outcomes], float]


class Unsuited(ConfigError):
    """The metric is for another kind of target."""


def can_compute(metric: str) -> bool:
    return is_reference(metric) or metric_kind(metric.partition("/")[0]) is not None


def direction(metric: str) -> Direction | None:
    if is_reference(metric):
        return formulas.direction_by_name(metric)
    return "min" if metric.partition("/")[0] in _ERRORS else "max"


def scorer(metric: str) -> Scorer:
    """For a built-in metric, a part of one such as `f1/cat`, or `module:function`."""
    if is_reference(metric):
        return partial(_by_function, metric, _function(metric))
    name, _, part = metric.partition("/")
    return partial(_built_in, name, part)


def with_score(run: Run, metric: str, score: Scorer) -> Run:
    """With this metric for each split that lacks it, and has predictions that it suits."""
    scores = dict(run.scores)
    for split, known in run.scores.items():
        if metric not in known and is_table_of_predictions(run, split):
            try:
                value = score(Outcomes.of(Predictions.read(run, split), run.positive))
            except Unsuited:
                return run
            scores[split] = {**known, metric: value}
    directions = {metric: direction(metric), **run.section("directions")}
    return replace(run, scores=scores, record=run.record | {"directions": directions})


def _built_in(name: str, part: str, outcomes: Outcomes) -> float:
    is_regression = outcomes.probabilities is None
    if is_regression != (metric_kind(name) == "regression"):
        raise Unsuited(f"{name} cannot score {'amounts' if is_regression else 'classes'}")
    with np.errstate(all="ignore"):
        overall, each = (
            _of_amounts(name, outcomes) if is_regression else _of_classes(name, outcomes)
        )
    if part and (each is None or part not in outcomes.names):
        raise Unsuited(f"{name} has no part {part!r}")
    return float(each[outcomes.names.index(part)] if part and each is not None else overall)


def _of_amounts(name: str, outcomes: Outcomes) -> tuple[float, Floats]:
    """Each target by itself, less its gaps."""
    known = ~np.isnan(outcomes.true)
    columns = zip(outcomes.true.T, outcomes.predicted.T, known.T, strict=True)
    each = np.array([_of_one(name, y[k], x[k]) if k.any() else math.nan for y, x, k in columns])
    return each[known.any(0)].mean(), each


def _of_one(name: str, true: Floats, predicted: Floats) -> Any:
    errors = predicted - true
    match name:
        case "mse" | "rmse":
            return np.mean(errors**2) ** (0.5 if name == "rmse" else 1)
        case "mae":
            return np.mean(abs(errors))
        case "mape":
            return np.mean(abs(errors) / abs(true).clip(min=np.finfo(float).eps))
    if not np.ptp(true) or np.isnan(errors).any():
        return math.nan
    if name == "r2":
        return 1 - np.mean(errors**2) / true.var()
    if name == "pearson":
        return np.corrcoef(true, predicted)[0, 1] if np.ptp(predicted) else math.nan
    return formulas.rank_correlation(true, predicted)


def _of_classes(name: str, outcomes: Outcomes) -> tuple[float, Floats | None]:
    true, predicted, chances = outcomes.true, outcomes.predicted, outcomes.probabilities
    has_tags, k = outcomes.has_tags, top_k(name)
    assert chances is not None
    if has_tags and (k or name in ("balanced_accuracy", "mcc")):
        raise Unsuited(f"{name} cannot score multi-label data")
    if np.isnan(chances).any():
        return math.nan, np.full(len(outcomes.names), math.nan)
    if k:  # ties go to the lower class
        likeliest = (-chances).argsort(1, "stable")[:, :k]
        return np.take_along_axis(true, likeliest, 1).any(1).mean(), None
    if name in _CURVES:
        each = np.full(len(outcomes.names), math.nan)
        for place in np.flatnonzero(true.any(0) & ~true.all(0)).tolist():
            each[place] = _CURVES[name](_confidence(outcomes, place), true[:, place])
        overall = (
            each[outcomes.positive] if outcomes.is_binary else formulas.mean_over_classes(each)
        )
        return overall, each
    counts = np.array([(true & predicted).sum(0), predicted.sum(0), true.sum(0)], float)
    match name:
        case "accuracy":
            return (true == predicted).mean() if has_tags else counts[0].sum() / len(true), None
        case "balanced_accuracy":
            return formulas.balanced_accuracy(counts), None
        case "mcc":
            return formulas.matthews_correlation(counts), None
        case "log_loss":
            own = np.where(true, chances, 1 - chances) if has_tags else chances[true]
            return -np.log(own.clip(min=formulas.LEAST_PROBABILITY)).mean(), None
        case "brier":
            terms = true.shape[1] if has_tags or outcomes.is_binary else 1
            return ((chances - true) ** 2).sum(1).mean() / terms, None
    average = "binary" if outcomes.is_binary else "macro"
    return formulas.averaged_ratio(name, counts, average, outcomes.positive, multilabel=has_tags)


def _confidence(outcomes: Outcomes, place: int) -> Floats:
    """Probabilities near 1 have been rounded into ties, which those of the others still break."""
    assert outcomes.probabilities is not None
    own = outcomes.probabilities[:, place]
    return own if outcomes.has_tags else own / np.delete(outcomes.probabilities, place, 1).sum(1)


def _function(metric: str) -> Any:
    place, _, name = metric.rpartition(":")
    try:
        return (
            runpy.run_path(place)[name] if place.endswith(".py") else pkgutil.resolve_name(metric)
        )
    except (AttributeError, ImportError, KeyError, OSError) as error:
        raise ConfigError(f"cannot find the metric {metric}: {error!r}") from None


def _by_function(metric: str, function: Any, outcomes: Outcomes) -> float:
    """As scikit-learn's take it. Classes are numbers, and of two the positive one is 1."""
    true, predicted, chances = outcomes.true, outcomes.predicted, outcomes.probabilities
    wants_chances, options = formulas.wants_probabilities(function), {}
    if chances is None:
        known = ~np.isnan(true).any(1)
        true, predicted = (
            each[known, 0 if each.shape[1] == 1 else ...] for each in (true, predicted)
        )
    elif outcomes.is_binary or outcomes.has_tags:
        column = outcomes.positive if outcomes.is_binary else ...
        true, predicted = true[:, column].astype(int), predicted[:, column].astype(int)
        predicted = chances[:, column] if wants_chances else predicted
    else:
        true, predicted = true.argmax(1), chances if wants_chances else predicted.argmax(1)
        if wants_chances and "labels" in inspect.signature(function).parameters:
            options = {"labels": np.arange(chances.shape[1])}  # a split may lack a class
    try:
        return float(function(true, predicted, **options))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{metric} cannot score these predictions: {error}") from None
