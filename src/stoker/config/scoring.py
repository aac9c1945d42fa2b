"""The sections that say what is scored and which score counts: loss, metrics and monitor."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from stoker.config.components import Component, NoOptions
from stoker.config.durations import Period
from stoker.config.metric_names import METRIC_KINDS, metric_kind, metric_options
from stoker.config.problems import unknown
from stoker.config.section import Section, WrittenAs, refusal
from stoker.config.values import Positive, expecting, listed

Mode = Literal["min", "max"]
Output = Literal["prediction", "probabilities", "raw"]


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


class LossSpec(Component):
    noun: ClassVar[str] = "loss"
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


class EarlyStopping(Section):
    bare_key = "patience"

    patience: Period
    """How long the monitored metric may go without improving."""
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    """A smaller gain does not count as an improvement."""
    relative: bool = False
    """Take `min_delta` as a share of the best score's magnitude."""
