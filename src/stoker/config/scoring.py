"""The sections that say what is scored and which score counts: loss, metrics and monitor."""

import re
from collections.abc import Iterator, Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, PlainValidator, TypeAdapter

from stoker.config.components import Component, NoOptions
from stoker.config.durations import Period
from stoker.config.problems import unknown
from stoker.config.section import Problem, Section, WrittenAs, refusal
from stoker.config.values import Auto, Positive, Share, expecting, listed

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
        "iou": "classification",
        "dice": "classification",
        "mcc": "classification",
        "auc": "classification",
        "average_precision": "classification",
        "log_loss": "classification",
        "brier": "classification",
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
    if name in ("precision", "recall", "f1", "iou", "dice"):
        return AverageOptions
    if name in ("auc", "average_precision"):
        return PerClassOptions
    return NoOptions


Mode = Literal["min", "max"]
Output = Literal["prediction", "probabilities", "raw"]
Kind = Literal["regression", "binary", "multilabel", "multiclass"]
MeanOver = Literal["labels", "samples", "unknown"]
Link = Literal["identity", "log", "sqrt"]
Values = Literal["logits", "probabilities", "probabilities_in_eval"]


class OutputSpec(Section):
    bare_key = "kind"

    kind: Kind | None = None
    """Amounts, one class or not, any number of classes, or one of several classes."""
    values: Values | None = None
    """What the model gives for classes. Log-probabilities count as logits."""
    class_axis: Literal[1, -1] | None = None
    """1 for (batch, class, position), and -1 for (batch, position, class)."""
    ignore: int | None = None
    """The label of a position that is not scored."""
    part: str | int | None = None
    """The key, field or place of the tensor that is scored, where the model gives several."""
    shift: Literal[0, 1] | None = None
    """1 where each position predicts the next of the `labels`, as in a causal language model."""
    mean_over: MeanOver | None = None
    """What a model's own loss divides by: the labels that are not ignored, or the samples."""
    link: Link | None = None
    """Whether a table's model gives a skewed, positive target, or its logarithm or root."""


THRESHOLD_METRICS = ("f1", "balanced_accuracy", "accuracy", "mcc", "dice", "iou")


class AtLeast(Section):
    """The threshold that reaches one of these, and gives up the least for it."""

    recall: Share | None = None
    """The share of the positives that is found."""
    precision: Share | None = None
    """The share of what is called positive that is so."""
    specificity: Share | None = None
    """The share of the negatives that is called so."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        if sum(value is not None for value in given.values()) != 1:
            yield (), "give one of recall, precision and specificity, as in {recall: 0.95}"

    @property
    def demand(self) -> tuple[str, float]:
        return next((metric, least) for metric, least in self if least is not None)


class Calibration(Section):
    """The probabilities are those of `scale` × logits + `offset`."""

    scale: Annotated[list[Positive], BeforeValidator(listed), Field(min_length=1)] = [1.0]  # noqa: RUF012
    """One number, or one for each tag."""
    offset: Annotated[list[float], BeforeValidator(listed), Field(min_length=1)] = [0.0]  # noqa: RUF012
    """One number, or one for each class."""


def _or_section(plain: Any, description: str, section: type[Section]) -> PlainValidator:
    """A mapping's mistakes are told key by key."""

    def validate(value: Any) -> Any:
        if isinstance(value, dict | section):
            return section.model_validate(value)
        return TypeAdapter(Annotated[plain, expecting(description)]).validate_python(
            value, strict=True
        )

    return PlainValidator(validate)


_Cut = Share | Annotated[list[Share], Field(min_length=2)] | str
Threshold = Annotated[
    float | list[float] | str | AtLeast,
    _or_section(_Cut, "a number between 0 and 1, a metric, or such as {recall: 0.95}", AtLeast),
    WrittenAs(_Cut | AtLeast),
]
Calibrating = Annotated[
    bool | Auto | Calibration,
    _or_section(bool | Auto, "true, false or auto", Calibration),
    WrittenAs(bool | Auto | Calibration),
]


class HuberOptions(Section):
    delta: Positive = 1.0
    """The error at which the loss turns from squared to linear."""


class CrossEntropyOptions(Section):
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each target that is spread over all classes."""
    weight: Annotated[
        list[Annotated[float, Field(ge=0)]] | Literal["balanced"] | None,
        expecting("a weight for each class, or balanced"),
    ] = None
    """A weight for each class. `balanced` makes the classes count alike."""
    ignore_index: int = -100
    """A target that does not count, such as padding."""


class BinaryOptions(Section):
    """Binary cross-entropy, on logits."""

    pos_weight: Annotated[
        Positive | list[Positive] | None, expecting("a number above 0, or one for each label")
    ] = None
    """The weight of a positive target, or one for each label."""
    weight: Literal["balanced"] | None = None
    """`balanced` makes the positives of each label count as much as its negatives."""


class LossSpec(Component):
    noun: ClassVar[str] = "loss"
    usual_type: ClassVar[str | None] = "auto"
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "mse": NoOptions,
        "mae": NoOptions,
        "huber": HuberOptions,
        "cross_entropy": CrossEntropyOptions,
        "bce": BinaryOptions,
    }


class MetricSpec(Component):
    noun: ClassVar[str] = "metric"
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        name: metric_options(name) for name in METRIC_KINDS
    }
    open_names: ClassVar[Mapping[str, type[Section]]] = {"topK": NoOptions}

    name: str | None = None
    """Its name in logs and in `monitor`; by default that of its type."""
    output: Output | None = None
    """What a function of (target, prediction) receives as the prediction."""

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if metric_kind(name) is None:
            raise refusal([(("type",), unknown("metric", name, METRIC_KINDS))])
        return dict(metric_options(name).model_validate(given))


def metric_list(value: Any) -> Any:
    """`{name: metric}` is another way to write a list of named metrics."""
    if not isinstance(value, dict) or "type" in value:
        return listed(value)
    return [
        (item if isinstance(item, dict) else {"type": item}) | {"name": name}
        for name, item in value.items()
    ]


Metrics = Annotated[
    list[MetricSpec],
    BeforeValidator(metric_list),
    WrittenAs(MetricSpec | list[MetricSpec] | dict[str, MetricSpec]),
]


class Monitor(Section):
    bare_key = "metric"

    metric: str
    """`loss`, or one of the metrics."""
    mode: Mode | None = None
    """Which way is better; by default the metric's own direction."""
    split: str | None = None
    """One of `valid_sets`, in place of `valid`."""


class EarlyStopping(Section):
    bare_key = "patience"

    patience: Period
    """How long the monitored metric may go without improving."""
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    """A smaller gain does not count as an improvement."""
    relative: bool = False
    """Take `min_delta` as a share of the best score's magnitude."""
