"""The built-in metrics' names and options, kept apart so that they are checked without torch."""

import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Literal

from stoker.config.components import NoOptions
from stoker.config.section import Section

MetricKind = Literal["regression", "classification"]
Average = Literal["binary", "macro", "micro", "weighted"]

METRIC_KINDS: Mapping[str, MetricKind] = MappingProxyType(
    {
        "mse": "regression",
        "rmse": "regression",
        "mae": "regression",
        "mape": "regression",
        "r2": "regression",
        "pearson": "regression",
        "spearman": "regression",
        "accuracy": "classification",
        "balanced_accuracy": "classification",
        "top5": "classification",  # stands for every top<k>
        "precision": "classification",
        "recall": "classification",
        "f1": "classification",
        "mcc": "classification",
        "auc": "classification",
        "average_precision": "classification",
    }
)


class PerClassOptions(Section):
    per_class: bool = False
    """Also report each class, as in `f1/cat`."""


class AverageOptions(PerClassOptions):
    average: Average | None = None
    """How the classes make one score. By default `binary` for two classes, else `macro`."""


def top_k(name: str) -> int | None:
    """The k of a name such as `top5`."""
    match = re.fullmatch(r"top([1-9][0-9]*)", name)
    return int(match[1]) if match else None


def metric_kind(name: str) -> MetricKind | None:
    """What a built-in metric scores, or None for any other name."""
    return "classification" if top_k(name) else METRIC_KINDS.get(name)


def metric_options(name: str) -> type[Section]:
    """The schema of a built-in metric's options."""
    if name in ("precision", "recall", "f1"):
        return AverageOptions
    if name in ("auc", "average_precision"):
        return PerClassOptions
    return NoOptions
