"""The built-in metrics, by name."""

from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from types import MappingProxyType
from typing import Any

from pydantic import ValidationError

from stoker.config.metric_names import METRIC_KINDS, metric_kind, metric_options, top_k
from stoker.errors import ConfigError
from stoker.metrics import counted, curves, regression
from stoker.metrics.base import Metric

_BUILDERS: Mapping[str, Callable[..., Metric]] = MappingProxyType(
    {
        "mse": regression.MeanSquaredError,
        "rmse": regression.RootMeanSquaredError,
        "mae": regression.MeanAbsoluteError,
        "mape": regression.MeanAbsolutePercentageError,
        "r2": regression.R2,
        "pearson": regression.Pearson,
        "spearman": regression.Spearman,
        "accuracy": counted.Accuracy,
        "balanced_accuracy": counted.BalancedAccuracy,
        "precision": counted.Precision,
        "recall": counted.Recall,
        "f1": counted.F1,
        "mcc": counted.MatthewsCorrelation,
        "auc": curves.AreaUnderRoc,
        "average_precision": curves.AveragePrecision,
    }
)
_MULTILABEL = ("accuracy", "precision", "recall", "f1", "auc", "average_precision")


def build_metric(
    name: str,
    *,
    targets: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    multilabel: bool = False,
    **options: Any,
) -> Metric:
    """Build a metric for data with these named targets, or classes (labels, if `multilabel`)."""
    kind = metric_kind(name)
    if kind is None:
        nearest = get_close_matches(name, METRIC_KINDS, n=1)
        hint = f"Did you mean {nearest[0]}?" if nearest else f"Use {', '.join(METRIC_KINDS)}."
        raise ConfigError(f"There is no metric named {name!r}. {hint}")
    checked = _check_options(name, options)
    if kind == "regression":
        return _BUILDERS[name](targets)
    if multilabel and name not in _MULTILABEL:
        raise ConfigError(f"{name} cannot score multi-label data. Use {', '.join(_MULTILABEL)}.")
    if k := top_k(name):
        return counted.TopK(k)
    return _BUILDERS[name](classes=classes, multilabel=multilabel, **checked)


def _check_options(name: str, options: Mapping[str, Any]) -> dict[str, Any]:
    try:
        return dict(metric_options(name).model_validate(options))
    except ValidationError as error:
        faults = (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
        raise ConfigError(f"Wrong options for the metric {name}: {'; '.join(faults)}") from None
