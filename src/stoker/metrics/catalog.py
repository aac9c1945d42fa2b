"""The built-in metrics by name, and adapters for plain functions and torchmetrics."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from stoker.config.scoring import metric_kind, top_k
from stoker.data.batches import map_leaves
from stoker.data.joining import Joined, count_of
from stoker.errors import ConfigError
from stoker.metrics import classification, regression
from stoker.metrics.base import Direction, Metric

Convert = Callable[[Any, Any], tuple[Any, Any]]
"""From an output and its target to what a metric takes."""


class Adapted(Metric):
    """Converts each batch before a metric sees it."""

    def __init__(self, metric: Metric, convert: Convert) -> None:
        self.metric = metric
        self.convert = convert
        self.direction = metric.direction

    def update(self, output: Any, target: Any) -> None:
        self.metric.update(*self.convert(output, target))

    def merge(self, other: Self) -> None:
        self.metric.merge(other.metric)

    def compute(self) -> float | Mapping[str, float]:
        return self.metric.compute()


class FunctionMetric(Metric):
    """Calls `function(target, prediction)` once, on the whole set, with NumPy arrays for tensors.

    `convert` is first given the joined CPU tensors. Text and ragged data are lists by sample.
    """

    def __init__(
        self,
        function: Callable[[Any, Any], Any],
        convert: Convert,
        direction: Direction | None = None,
    ) -> None:
        self.function = function
        self.convert = convert
        self.direction = direction
        self._seen = Joined()

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # Copying a bound method would copy its owner too, which may hold a model or the data.
        twin = copy.copy(self)
        twin._seen = copy.deepcopy(self._seen, memo)
        return twin

    def update(self, output: Any, target: Any) -> None:
        # A copy, as a model may write its next output into the same memory.
        self._seen.add(map_leaves(_kept, (output, target)), count_of(target))

    def merge(self, other: Self) -> None:
        self._seen.merge(other._seen)

    def compute(self) -> float | Mapping[str, float]:
        if not self._seen:
            return math.nan
        converted = self.convert(*self._seen.whole())
        prediction, target = map_leaves(
            lambda x: x.numpy() if isinstance(x, Tensor) else x, converted
        )
        return _as_scores(self.function(target, prediction))


class TorchMetric(Metric):
    """Works on a copy of a torchmetrics metric. `names` label a result with a value per class."""

    def __init__(self, metric: Any, names: Sequence[str] | None = None) -> None:
        self.metric = copy.deepcopy(metric)
        self.metric.reset()
        for part in _stateful(self.metric):
            # States meet through `merge`; a collective here would wait for ranks that never come.
            part.sync_on_compute = part._to_sync = False
        self.names = tuple(names or ())
        higher = getattr(metric, "higher_is_better", None)
        self.direction = None if higher is None else "max" if higher else "min"
        self._device: torch.device | None = None  # set by the first batch
        self._merged: list[Any] = []

    def update(self, output: Any, target: Any) -> None:
        if self._device is None:
            tensors = (x for x in pytree.tree_leaves((output, target)) if isinstance(x, Tensor))
            self._device = next((x.device for x in tensors), torch.device("cpu"))
            self.metric.to(self._device)
        self.metric.update(output, target)

    def merge(self, other: Self) -> None:
        self._merged.extend(copy.deepcopy(other._shards()))

    def compute(self) -> float | Mapping[str, float]:
        shards = self._shards()
        if not shards:
            return math.nan
        whole = _pool(shards, self._device or torch.device("cpu")) if self._merged else self.metric
        return _as_scores(whole.compute(), self.names)

    def _shards(self) -> list[Any]:
        return self._merged if self._device is None else [self.metric, *self._merged]


def _stateful(metric: Any) -> list[Any]:
    """The metric, and those inside it if it is a wrapper or a collection."""
    return [module for module in metric.modules() if hasattr(module, "_reductions")]


def _pool(shards: Sequence[Any], device: torch.device) -> Any:
    """One metric that has seen what all the shards have.

    This reduces the states as torchmetrics does across processes, which all its metrics support.
    Its own `merge_state` refuses some of them, Pearson's correlation for one.
    """
    copies = [copy.deepcopy(shard).to(device) for shard in shards]
    for parts in zip(*map(_stateful, copies), strict=True):
        parts[0]._computed = None
        for name, reduce in parts[0]._reductions.items() if len(parts) > 1 else ():
            states = [getattr(part, name) for part in parts]
            if isinstance(states[0], list):
                setattr(parts[0], name, [item for state in states for item in state])
            else:
                stacked = torch.stack(states)
                setattr(parts[0], name, reduce(stacked) if reduce else stacked)
    return copies[0]


def _kept(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    is_narrow = leaf.dtype in (torch.bfloat16, torch.float16)
    return leaf.detach().to("cpu", torch.float32 if is_narrow else None, copy=True)


def _as_scores(result: Any, names: Sequence[str] = ()) -> float | Mapping[str, float]:
    scores = dict(_flatten(result, names))
    return scores[""] if scores.keys() == {""} else scores


def _flatten(value: Any, names: Sequence[str], path: str = "") -> Iterator[tuple[str, float]]:
    """Each number in a nested result, with the keys and indices that lead to it."""
    if isinstance(value, Tensor | np.ndarray):
        value = value.squeeze().tolist()
    if isinstance(value, list | tuple):
        value = dict(
            zip(names, value, strict=True) if len(names) == len(value) else enumerate(value)
        )
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, names, f"{path}/{key}" if path else str(key))
    else:
        yield path, float(value)


_BUILDERS: Mapping[str, Callable[..., Metric]] = MappingProxyType(
    {
        "mse": regression.MeanSquaredError,
        "rmse": regression.RootMeanSquaredError,
        "mae": regression.MeanAbsoluteError,
        "mape": regression.MeanAbsolutePercentageError,
        "r2": regression.R2,
        "pearson": regression.Pearson,
        "spearman": regression.Spearman,
        "accuracy": classification.Accuracy,
        "balanced_accuracy": classification.BalancedAccuracy,
        "precision": classification.Precision,
        "recall": classification.Recall,
        "f1": classification.F1,
        "iou": classification.IntersectionOverUnion,
        "dice": classification.Dice,
        "mcc": classification.MatthewsCorrelation,
        "auc": classification.AreaUnderRoc,
        "average_precision": classification.AveragePrecision,
        "log_loss": classification.LogLoss,
        "brier": classification.Brier,
    }
)
_MULTILABEL = (
    *("accuracy", "precision", "recall", "f1", "iou", "dice"),
    *("auc", "average_precision", "log_loss", "brier"),
)


def require_multilabel(name: str, metric: Metric) -> None:
    if type(metric) not in map(_BUILDERS.get, _MULTILABEL):
        raise ConfigError(f"{name} cannot score multi-label data. Use {', '.join(_MULTILABEL)}.")


def build_metric(
    name: str,
    *,
    targets: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    multilabel: bool = False,
    positive: int = 1,
    **options: Any,
) -> Metric:
    """For data with these named targets, or classes. `MetricSpec` has checked name and options."""
    if metric_kind(name) == "regression":
        return _BUILDERS[name](targets)
    if k := top_k(name):
        metric: Metric = classification.TopK(k)
    else:
        options |= {"classes": classes or (), "multilabel": multilabel, "positive": positive}
        metric = _BUILDERS[name](**options)
    if multilabel:
        require_multilabel(name, metric)
    return metric
