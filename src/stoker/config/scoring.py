"""The sections that say what is scored and which score counts: loss, metrics and monitor."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from stoker.config.components import Component, NoOptions
from stoker.config.durations import Period
from stoker.config.metric_names import METRIC_KINDS, metric_kind, metric_options
from stoker.config.problems import unknown
from stoker.config.section import Section, refusal
from stoker.config.values import Positive, expecting, listed

Mode = Literal["min", "max"]
Output = Literal["prediction", "probabilities", "raw"]


class HuberOptions(Section):
    delta: Positive = 1.0


class CrossEntropyOptions(Section):
    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    weight: Annotated[
        list[Annotated[float, Field(ge=0)]] | Literal["balanced"] | None,
        expecting("a weight for each class, or balanced"),
    ] = None
    ignore_index: int = -100


class BinaryOptions(Section):
    pos_weight: Annotated[
        Positive | list[Positive] | None, expecting("a number above 0, or one for each label")
    ] = None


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
    name: str | None = None
    """Its name in logs and in `monitor`; by default that of its type."""
    output: Output | None = None
    """What a function of (target, prediction) receives as the prediction."""

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if metric_kind(name) is None:
            raise refusal([(("type",), unknown("metric", name, METRIC_KINDS))])
        return dict(metric_options(name).model_validate(given))


def _metric_list(value: Any) -> Any:
    """`{name: metric}` is another way to write a list of named metrics."""
    if not isinstance(value, dict) or "type" in value:
        return listed(value)
    return [
        (item if isinstance(item, dict) else {"type": item}) | {"name": name}
        for name, item in value.items()
    ]


Metrics = Annotated[list[MetricSpec], BeforeValidator(_metric_list)]


class Monitor(Section):
    metric: str
    mode: Mode | None = None
    """By default the metric's own direction."""

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        return {"metric": shorthand}


class EarlyStopping(Section):
    patience: Period
    """How long the monitored metric may go without improving."""
    min_delta: Annotated[float, Field(ge=0)] = 0.0
    """A smaller gain does not count as an improvement."""
    relative: bool = False
    """Take `min_delta` as a share of the best score's magnitude."""

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        return {"patience": shorthand}
