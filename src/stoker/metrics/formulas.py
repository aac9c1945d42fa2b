"""What metrics compute once their batches are summed up. No torch, so `compare` shares it."""

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Direction = Literal["min", "max"]
Floats = NDArray[np.float64]

LEAST_PROBABILITY = float(np.finfo(np.float32).eps)
"""Where scikit-learn's log loss stops, so that one sure mistake does not make it infinite."""

# scikit-learn's names for an argument that holds scores rather than labels.
_PROBABILITY_ARGUMENTS = ("y_score", "y_prob", "y_proba")


def midranks(values: Floats) -> Floats:
    """Ranks from 1, where equal values share the mean of theirs."""
    _, level, ties = np.unique(values, return_inverse=True, return_counts=True)
    ranks: Floats = ties.cumsum() - (ties - 1) / 2
    return ranks[level]


def rank_correlation(first: Floats, second: Floats) -> float:
    """Spearman's coefficient."""
    middle = (len(first) + 1) / 2
    x, y = midranks(first) - middle, midranks(second) - middle
    spread = math.sqrt((x * x).sum() * (y * y).sum())
    return float((x * y).sum() / spread) if spread else math.nan


def area_under_roc(scores: Floats, positive: NDArray[np.bool]) -> float:
    """The chance that a positive outscores a negative, where a tie counts as half."""
    # Sorting values is several times as fast as ranking them.
    positives, negatives = np.sort(scores[positive]), np.sort(scores[~positive])
    below, not_above = negatives.searchsorted(positives), negatives.searchsorted(positives, "right")
    return float((below.sum() + not_above.sum()) / (2 * len(positives) * len(negatives)))


def average_precision(scores: Floats, positive: NDArray[np.bool]) -> float:
    """The mean over the positives of the precision with their own score as the threshold."""
    thresholds, found = np.unique(-scores[positive], return_counts=True)
    predicted = np.sort(-scores).searchsorted(thresholds, "right")
    return float((found * found.cumsum() / predicted).sum() / found.sum())


def mean_over_classes(each: Floats) -> float:
    """Of those that have a score."""
    return math.nan if np.isnan(each).all() else float(np.nanmean(each))


# `counts` is (3, classes): how often each was rightly predicted, predicted at all, and the truth.


def balanced_accuracy(counts: Floats) -> float:
    """The mean recall of the classes that occur."""
    right, _, actual = counts
    return float((right[actual > 0] / actual[actual > 0]).mean())


def matthews_correlation(counts: Floats) -> float:
    """NaN if only one class occurs, and 0 if only one is predicted."""
    right, predicted, actual = counts
    if np.count_nonzero(actual) < 2:
        return math.nan
    count = actual.sum()
    spread = math.sqrt((predicted @ (count - predicted)) * (actual @ (count - actual)))
    return float((right.sum() * count - predicted @ actual) / spread) if spread else 0.0


def averaged_ratio(
    name: str, counts: Floats, average: str, positive: int, *, multilabel: bool
) -> tuple[float, Floats]:
    """Each class's right predictions over some count of it, and first their average.

    A ratio of 0/0 is NaN by itself. In an average it counts as 0, as in scikit-learn, or else a
    model would gain by never predicting a hard class. `dice` and `iou` leave out a label that is
    neither there nor predicted.
    """
    right, predicted, actual = counts
    denominator = {
        "precision": predicted,
        "recall": actual,
        "f1": (predicted + actual) / 2,
        "dice": (predicted + actual) / 2,
        "iou": predicted + actual - right,
    }[name]
    with np.errstate(invalid="ignore"):
        each = right / denominator
        match average:
            case "binary":
                overall = each[positive]
            case "micro":
                overall = right.sum() / denominator.sum()
            case "weighted":
                overall = np.nan_to_num(each) @ actual / actual.sum()
            case _:
                occurs = (predicted + actual > 0) | (multilabel and name not in ("dice", "iou"))
                overall = np.nan_to_num(each)[occurs].sum() / occurs.sum()
    return float(overall), each


# A function of (target, prediction) follows scikit-learn's conventions.


def wants_probabilities(function: Callable[..., Any]) -> bool:
    second = list(inspect.signature(function).parameters)[1:2]
    is_log_loss = getattr(function, "__name__", None) == "log_loss"
    return is_log_loss or not set(second).isdisjoint(_PROBABILITY_ARGUMENTS)


def direction_by_name(name: str) -> Direction | None:
    """`brier_score_loss` is a loss, and `max_error` an error."""
    if name.endswith(("_error", "_loss")):
        return "min"
    return "max" if name.endswith("_score") else None
