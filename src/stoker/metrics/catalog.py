"""The built-in metrics, by name."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

from stoker.config.metric_names import metric_kind, top_k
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
    """For data with these named targets, or classes. `MetricSpec` has checked name and options."""
    if metric_kind(name) == "regression":
        return _BUILDERS[name](targets)
    if multilabel and name not in _MULTILABEL:
        raise ConfigError(f"{name} cannot score multi-label data. Use {', '.join(_MULTILABEL)}.")
    if k := top_k(name):
        return counted.TopK(k)
    return _BUILDERS[name](classes=classes or (), multilabel=multilabel, **options)
