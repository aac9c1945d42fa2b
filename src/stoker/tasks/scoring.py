"""Builds a run's metrics, adapts them to its output, and finds the one that picks its weights."""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from stoker.config.components import is_function
from stoker.config.document import Origin, from_python
from stoker.config.problems import unknown
from stoker.config.schema import TrainingConfig, validate
from stoker.config.scoring import MetricSpec, Monitor, Output, metric_kind
from stoker.engine.selection import Goal
from stoker.engine.task import Task, aligned
from stoker.errors import ConfigError
from stoker.metrics.base import Metric
from stoker.metrics.catalog import (
    Adapted,
    Convert,
    FunctionMetric,
    TorchMetric,
    build_metric,
    require_multilabel,
)
from stoker.metrics.classification import IGNORED, Accuracy, ClassificationMetric, CountedMetric
from stoker.metrics.formulas import direction_by_name, wants_probabilities
from stoker.metrics.regression import RegressionMetric
from stoker.tasks.losses import TorchLoss
from stoker.tasks.outputs import OutputForm, class_axes
from stoker.tasks.supervised import Supervised

_SKLEARN_FOR_CLASSES = ("sklearn.metrics._classification", "sklearn.metrics._ranking")


def build_metrics(
    config: TrainingConfig, task: Task, facts: Mapping[str, Any], positive: int = 1
) -> dict[str, Metric]:
    """The config's metrics, or else the task's, and the monitored one in any case.

    They take what the task's `outcome` gives once `reading` has adapted them to it.
    """
    specs = config.metrics or []
    if config.metrics is None or task.keeps_metrics:
        own = from_python({"metrics": task.metrics()}, Origin(f"{type(task).__name__}.metrics"))
        specs = [*(validate(TrainingConfig, own).metrics or []), *specs]
    metrics: dict[str, Metric] = {}
    for spec in specs:
        if task.keeps_metrics and spec.is_built_in and spec.type in metrics and not spec.name:
            continue  # the config names one that the task has anyway
        name, metric = _build(spec, task, facts, positive)
        # A loss that compares samples depends on the batches, so its task may score it otherwise.
        if name in metrics or (name == "loss" and not task.compares_samples):
            raise ConfigError(f"metrics: two scores are called {name!r}. Give one a `name`.")
        metrics[name] = metric
    monitored = config.monitor.metric.partition("/")[0] if config.monitor else "loss"
    if monitored not in metrics and metric_kind(monitored):
        metrics[monitored] = _build(MetricSpec.model_validate(monitored), task, facts, positive)[1]
    return metrics


def find_goal(monitor: Monitor | None, metrics: Mapping[str, Metric]) -> Goal:
    if monitor is None:
        return Goal("loss", "min")
    name = monitor.metric if monitor.metric in metrics else monitor.metric.partition("/")[0]
    if name != "loss" and name not in metrics:
        raise ConfigError(f"monitor: {unknown('metric', name, ['loss', *metrics])}")
    mode = monitor.mode or ("min" if name == "loss" else metrics[name].direction)
    if mode is None:
        raise ConfigError(f"monitor: say which way is better, as in {{metric: {name}, mode: max}}")
    return Goal(monitor.metric, mode, monitor.split or "valid")


def wants_classes(config: TrainingConfig, metrics: Mapping[str, Metric]) -> bool:
    """Whether a metric needs to know how the output stands for classes."""
    asked = any(spec.output in ("prediction", "probabilities") for spec in config.metrics or ())
    return asked or any(map(_is_for_classes, metrics.values()))


def _is_for_classes(metric: Metric) -> bool:
    if isinstance(metric, FunctionMetric):
        return _home_of(metric.function).startswith(_SKLEARN_FOR_CLASSES)
    return isinstance(metric, ClassificationMetric) or bool(_torchmetrics_for_classes(metric))


def reading(
    metrics: Mapping[str, Metric], form: OutputForm, task: Task, positive: int
) -> dict[str, Metric]:
    """Each metric, adapted to an output of this form."""
    known = task if isinstance(task, Supervised) else None
    is_torchs = bool(known and isinstance(known.criterion, TorchLoss))
    adapted: dict[str, Metric] = {}
    for name, metric in metrics.items():
        convert: Convert | None = None
        if isinstance(metric, ClassificationMetric):
            metric = copy.copy(metric)
            if form.kind == "multilabel" and not metric.multilabel:
                require_multilabel(name, metric)
            metric.multilabel = form.kind == "multilabel"
            decides = isinstance(metric, CountedMetric) and getattr(metric, "k", 1) == 1
            convert = partial(as_logits, form, name, isinstance(metric, Accuracy), decides)
        elif isinstance(metric, RegressionMetric):
            convert = partial(_as_amounts, form)
        elif isinstance(metric, _Function):
            metric, convert = metric.reading(form, known, positive)
        elif form.has_classes and (parts := _torchmetrics_for_classes(metric)):
            is_binary = all(type(part).__name__.startswith("Binary") for part in parts)
            ignores = all(getattr(part, "ignore_index", None) == form.ignored for part in parts)
            which, decides = positive if is_binary else None, all(map(_counts_choices, parts))
            convert = partial(_as_probabilities, form, which, ignores, decides)
        elif is_torchs:
            convert = partial(_as_the_loss_takes, form)
        adapted[name] = Adapted(metric, convert) if convert else metric
    return adapted


def _build(
    spec: MetricSpec, task: Task, facts: Mapping[str, Any], positive: int
) -> tuple[str, Metric]:
    known = task if isinstance(task, Supervised) else None
    classes = [str(label) for label in known.classes] if known and known.classes else None
    built = _built_in(spec, known, classes, positive) if spec.is_built_in else spec.bind(facts)
    named = built.func if isinstance(built, partial) else built
    title = spec.type if spec.is_built_in else getattr(named, "__name__", type(named).__name__)
    name = spec.name or title.strip("<>").lower()
    if isinstance(built, Metric) or hasattr(built, "compute"):
        if spec.output:
            raise ConfigError(f"metrics: `output` is for functions, and {name} is not one")
        return name, built if isinstance(built, Metric) else TorchMetric(built, classes)
    if not callable(built):
        raise ConfigError(f"metrics: {built!r} is neither a Metric nor a function")
    metric = _Function(
        built, _as_they_are, direction_by_name(title) if is_function(built) else None
    )
    metric.asked = spec.output
    return name, metric


def _built_in(
    spec: MetricSpec, task: Supervised | None, classes: list[str] | None, positive: int
) -> Metric:
    kind = task.stated.kind if task else None
    if kind and (kind == "regression") != (metric_kind(spec.type) == "regression"):
        raise ConfigError(
            f"metrics: {spec.type} cannot score a {kind} target. The loss decides that: it is "
            "cross_entropy or bce for classes, and mse for amounts."
        )
    targets = task.targets if task else None
    return build_metric(
        spec.type,
        targets=targets,
        classes=classes or (targets if kind == "multilabel" else None),
        multilabel=kind == "multilabel" and bool(classes or targets),
        positive=positive,
        **spec.arguments,
    )


class _Function(FunctionMetric):
    asked: Output | None = None

    def reading(
        self, form: OutputForm, task: Supervised | None, positive: int
    ) -> tuple[Metric, Convert | None]:
        """As scikit-learn's functions take it: original labels, and one column for two classes."""
        function: Callable[..., Any] = self.function
        is_sklearns = _home_of(function).startswith("sklearn.")
        if task is None and not (self.asked or (is_sklearns and form.has_classes)):
            return self, None
        wanted = self.asked or ("probabilities" if wants_probabilities(function) else "prediction")
        classes = task and task.classes
        if form.kind == "multilabel":
            classes = None
        labels = list(classes or (0, 1))
        # Without `pos_label`, scikit-learn takes one column for that of the greater label.
        column = int(len(labels) != 2 or labels[1] > labels[0])
        parameters = inspect.signature(function).parameters
        if "pos_label" in parameters and form.kind in ("binary", "multiclass") and len(labels) == 2:
            given = getattr(function, "keywords", {})
            if given.get("pos_label") in labels:
                column = labels.index(given["pos_label"])
            elif wanted != "prediction" or given.get("average", "binary") == "binary":
                function, column = partial(function, pos_label=labels[positive]), positive
        # The user's own function, beside their own loss, takes an output with parts whole.
        is_torchs = task is not None and isinstance(task.criterion, TorchLoss)
        whole = not (self.asked or is_sklearns or is_torchs)
        convert = partial(_for_function, form, wanted, column, whole, is_sklearns)
        named = partial(_with_labels, classes, wanted) if classes else _as_they_are
        return FunctionMetric(function, named, self.direction), convert


def _home_of(function: Any) -> str:
    return getattr(getattr(function, "func", function), "__module__", None) or ""


def _torchmetrics_for_classes(metric: Metric) -> list[Any]:
    parts = metric.metric.modules() if isinstance(metric, TorchMetric) else ()
    return [part for part in parts if type(part).__module__.startswith("torchmetrics.classif")]


def _counts_choices(part: Any) -> bool:
    """Whether a torchmetrics metric scores the classes that are chosen, and not a ranking."""
    is_matrix = hasattr(part, "confmat") and not hasattr(part, "thresholds")
    return (is_matrix or hasattr(part, "tp")) and getattr(part, "top_k", 1) in (1, None)


def _as_they_are(output: Any, target: Any) -> tuple[Any, Any]:
    return output, target


def _as_amounts(form: OutputForm, output: Any, target: Any) -> tuple[Any, Any]:
    return aligned(replace(form, kind="regression").scored(output, target), target), target


def _as_the_loss_takes(form: OutputForm, output: Any, target: Any) -> tuple[Any, Any]:
    """Logits with their classes along axis 1, and class numbers or distributions."""
    scores, target = form.against(output, target)
    if not form.has_classes:
        return scores, target
    is_soft = form.kind == "multiclass" and target.shape == scores.shape
    return _logits(form, scores, decides=False), target if is_soft else form.labels(scores, target)


def as_logits(
    form: OutputForm, name: str, takes_any_axis: bool, decides: bool, output: Any, target: Any
) -> tuple[Tensor, Tensor]:
    """For a metric that `decides` on a class by itself, they allow for the threshold."""
    if not form.has_classes:
        scores = form.scored(output, target)
        are_tensors = isinstance(scores, Tensor) and isinstance(target, Tensor)
        if are_tensors and not scores.is_floating_point():
            raise ConfigError(
                f"metrics: {name} takes a score for each class, but the output is whole numbers. "
                "Give the logits, or use a function of (target, prediction) as the metric."
            )
        if form.kind or not (are_tensors and class_axes(scores, target)):
            raise ConfigError(
                f"metrics: {name} needs to know how the output stands for classes, which the loss "
                "and the target do not show. Set `output` to multiclass if the classes exclude "
                "each other, multilabel if a sample may have several, or binary. Unless the model "
                "gives logits, add that too, as in output: {kind: binary, values: probabilities}. "
                "A metric compares the output with the target as it is, so if the loss shifts or "
                "renumbers the labels, do that in the data or in a Task's `outcome`."
            )
        form = replace(form, kind="multiclass")
    scores, target = form.against(output, target)
    if form.kind == "multilabel" and not takes_any_axis:
        form.axis(scores)
    labels = form.labels(scores, target)
    if form.ignored != IGNORED:
        labels = labels.where(labels != form.ignored, IGNORED)
    if form.kind == "binary" and scores.shape == labels.shape:
        scores, labels = scores.reshape(-1), labels.reshape(-1)
    return _logits(form, scores, decides), labels


def _logits(form: OutputForm, scores: Tensor, decides: bool) -> Tensor:
    form = form.classes_first()
    return form.margins(scores) if decides else form.calibrated(scores)


def _as_probabilities(
    form: OutputForm, positive: int | None, ignores: bool, decides: bool, output: Any, target: Any
) -> tuple[Tensor, Tensor]:
    """For torchmetrics, which takes a batch of logits between 0 and 1 for probabilities."""
    scores, target = form.against(output, target)
    labels, logits = form.labels(scores, target), _logits(form, scores, decides)
    is_exclusive, scored = form.kind == "multiclass", labels != form.ignored
    if is_exclusive and positive is not None and logits.shape[1] == 2:
        logits, is_exclusive = logits[:, 1] - logits[:, 0], False
    if positive == 0 and form.kind != "multilabel":
        logits, labels = -logits, (1 - labels).where(scored, labels)
    chances = logits.softmax(1) if is_exclusive else logits.sigmoid()
    if ignores or form.kind == "multilabel" or scored.all():
        return chances, labels
    return (chances.movedim(1, -1) if is_exclusive else chances)[scored], labels[scored]


def _for_function(
    form: OutputForm,
    wanted: Output,
    column: int,
    whole: bool,
    as_rows: bool,
    output: Any,
    target: Any,
) -> tuple[Any, Any]:
    """`as_rows` makes a row of each position. Ignored rows are left out."""
    if whole and not isinstance(output, Tensor):
        return output, target
    if not form.has_classes:
        values = form.interpret(form.scored(output, target), wanted)
        return aligned(values, target), target
    scores, target = form.against(output, target)
    labels = form.labels(scores, target)
    if as_rows and form.kind == "binary":
        scores, labels = scores.reshape(-1), labels.reshape(-1)
    elif as_rows and scores.ndim > 2:
        if form.kind == "multilabel":
            form.axis(scores)
            labels = labels.movedim(1, -1)
        labels = labels.flatten(end_dim=scores.ndim - 2)
        scores = scores.movedim(1, -1).flatten(end_dim=-2)
    if labels.ndim == 1:
        scores, labels = scores[labels != form.ignored], labels[labels != form.ignored]
    values = form.classes_first().interpret(scores, wanted)
    if wanted == "probabilities" and form.kind != "multilabel" and values.shape[1:] == (2,):
        values = values[:, column]
    return values, labels


def _with_labels(
    classes: Sequence[Any], wanted: Output, values: Tensor, labels: Tensor
) -> tuple[Any, Any]:
    if not isinstance(values, Tensor):
        return values, labels
    names = np.asarray(classes)
    return names[values.numpy()] if wanted == "prediction" else values, names[labels.numpy()]
