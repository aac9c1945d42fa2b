"""Builds the metrics of a run, and finds the one that picks its weights."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from stoker.config.components import is_function
from stoker.config.document import Origin, from_python
from stoker.config.problems import unknown
from stoker.config.schema import TrainingConfig, validate
from stoker.config.scoring import MetricSpec, Monitor, Output, metric_kind
from stoker.engine.selection import Goal
from stoker.engine.task import Task
from stoker.errors import ConfigError
from stoker.metrics.base import Direction, Metric
from stoker.metrics.catalog import FunctionMetric, TorchMetric, build_metric
from stoker.tasks.supervised import Supervised

# scikit-learn's names for an argument that holds scores rather than labels.
_PROBABILITY_ARGUMENTS = ("y_score", "y_prob", "y_proba")


def build_metrics(
    config: TrainingConfig, task: Task, facts: Mapping[str, Any]
) -> dict[str, Metric]:
    """The config's metrics, or else the task's, and the monitored one in any case."""
    specs = config.metrics or []
    if config.metrics is None or task.keeps_metrics:
        own = from_python({"metrics": task.metrics()}, Origin(f"{type(task).__name__}.metrics"))
        specs = [*(validate(TrainingConfig, own).metrics or []), *specs]
    metrics: dict[str, Metric] = {}
    for spec in specs:
        if task.keeps_metrics and spec.is_built_in and spec.type in metrics and not spec.name:
            continue  # the config names one that the task has anyway
        name, metric = _build(spec, task, facts)
        # A loss that compares samples depends on the batches, so its task may score it otherwise.
        if name in metrics or (name == "loss" and not task.compares_samples):
            raise ConfigError(f"metrics: two scores are called {name!r}. Give one a `name`.")
        metrics[name] = metric
    monitored = config.monitor.metric.partition("/")[0] if config.monitor else "loss"
    if monitored not in metrics and metric_kind(monitored):
        metrics[monitored] = _build(MetricSpec.model_validate(monitored), task, facts)[1]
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


def _build(spec: MetricSpec, task: Task, facts: Mapping[str, Any]) -> tuple[str, Metric]:
    known = task if isinstance(task, Supervised) else None
    classes = [str(label) for label in known.classes] if known and known.classes else None
    built = _built_in(spec, known, classes) if spec.is_built_in else spec.bind(facts)
    named = built.func if isinstance(built, partial) else built
    title = spec.type if spec.is_built_in else getattr(named, "__name__", type(named).__name__)
    name = spec.name or title.strip("<>").lower()
    if isinstance(built, Metric) or hasattr(built, "compute"):
        if spec.output:
            raise ConfigError(f"metrics: `output` is for functions, and {name} is not one")
        return name, built if isinstance(built, Metric) else TorchMetric(built, classes)
    if not callable(built):
        raise ConfigError(f"metrics: {built!r} is neither a Metric nor a function")
    if spec.output not in (None, "raw") and known is None:
        raise ConfigError(f"metrics: {name} gets what the task's `outcome` gives. Remove `output`.")
    convert = partial(_for_function, known, spec.output or _wanted_by(built))
    return name, FunctionMetric(built, convert, _direction(title) if is_function(built) else None)


def _built_in(spec: MetricSpec, task: Supervised | None, classes: list[str] | None) -> Metric:
    kind = task.kind if task else None
    if kind and (kind == "regression") != (metric_kind(spec.type) == "regression"):
        raise ConfigError(f"metrics: {spec.type} cannot score a {kind} target")
    targets = task.targets if task else None
    return build_metric(
        spec.type,
        targets=targets,
        classes=classes,
        multilabel=kind == "multilabel",
        positive=task.positive if task else 1,
        **spec.arguments,
    )


def _wanted_by(function: Callable[..., Any]) -> Output:
    names = list(inspect.signature(function).parameters)[1:2]
    is_log_loss = getattr(function, "__name__", None) == "log_loss"
    return (
        "probabilities" if is_log_loss or set(names) & set(_PROBABILITY_ARGUMENTS) else "prediction"
    )


def _direction(name: str) -> Direction | None:
    """scikit-learn's convention, in which `brier_score_loss` is a loss and `max_error` an error."""
    return (
        "min" if name.endswith(("_error", "_loss")) else "max" if name.endswith("_score") else None
    )


def _for_function(
    task: Supervised | None, wanted: Output, output: Any, target: Any
) -> tuple[Any, Any]:
    """As scikit-learn's functions take them: original labels, and one column for two classes."""
    if task is None:
        return output, target
    prediction = task.interpret(output, wanted)
    if not task.gives_classes(output):
        return prediction, target
    if target.is_floating_point() and target.shape == output.shape:
        target = target.argmax(1)
    if wanted == "prediction":
        prediction = task.original_labels(prediction)
    elif wanted == "probabilities" and prediction.shape[1:] == (2,):
        prediction = prediction[:, 1]
    return prediction, task.original_labels(target)
