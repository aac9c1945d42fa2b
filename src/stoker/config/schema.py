"""The training keys, which a config and `Trainer` share, and the keys of an experiment."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
)

from stoker.config.components import NOTHING, Component, NoOptions
from stoker.config.document import Node
from stoker.config.durations import Period, PeriodOrTime, Span
from stoker.config.experiments import Folds, Seeds, SweepSection
from stoker.config.optimization import OptimizerSpec, PhaseSpec, ScheduleSpec
from stoker.config.problems import unknown
from stoker.config.scoring import EarlyStopping, LossSpec, Metrics, Monitor
from stoker.config.section import INCIDENTAL, Problem, Section, problems_of
from stoker.config.values import (
    Auto,
    Count,
    CountOrAuto,
    Name,
    Names,
    Positive,
    Several,
    Share,
    Switch,
    existing,
    expecting,
    locate,
)
from stoker.errors import ConfigError

S = TypeVar("S", bound=Section)

_DTYPES = ("float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64", "bool")
_DTYPE_ALIASES = {"half": "float16", "float": "float32", "double": "float64", "long": "int64"}


def _dtypes(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _dtypes(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_dtypes(item) for item in value]
    name = str(getattr(value, "__name__", value)).removeprefix("torch.")
    name = _DTYPE_ALIASES.get(name, name)
    if value is not None and name not in _DTYPES:
        raise ValueError(unknown("dtype", name, _DTYPES))
    return None if value is None else name


def _device(value: Any) -> str:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", str(value)):
        raise ValueError(unknown("device", value, ("auto", "cpu", "cuda", "mps")))
    return str(value)


def _weights(value: Any, info: ValidationInfo) -> Path | str:
    if not isinstance(value, str):
        raise ValueError(f"expected a run folder, a file or a model on the hub, not {value!r}")
    if value.startswith("hf:"):
        return str(value)
    is_hub_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", value) and not locate(value).parent.exists()
    if is_hub_name and not value.endswith((".safetensors", ".pt", ".pth", ".bin", ".ckpt")):
        return f"hf:{value}"
    return existing(value, info)


def _folder_name(name: str) -> str:
    if not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode()) > 200:
        raise ValueError(f"{name!r} cannot be the name of one folder")
    return name


Dtypes = Annotated[Any, PlainValidator(_dtypes)]
FolderName = Annotated[Name, AfterValidator(_folder_name)]


class Freeze(Section):
    params: Names
    """Patterns over parameter names. A later one wins, and `!` takes matches back."""
    until: Period | None = None

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        return {"params": shorthand}


class Evaluations(Section):
    every: Period
    after: Span | None = None
    """From this point on, evaluate at the interval `then`."""
    then: Period | None = None

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        return {"every": shorthand}

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        if (given.get("after") is None) != (given.get("then") is None):
            yield (), "`after` and `then` go together: {every: 5 epochs, after: 80%, then: 1 epoch}"

    def written(self, *, deciding_only: bool = False) -> Any:
        return super().written() if self.then else self.every


class Checkpoints(Section):
    every: PeriodOrTime | None = None
    """By default a minute, or longer where saving would take over 1% of the time."""
    keep: Annotated[Count | Literal["all"], expecting("a whole number above 0, or all")] = 2


class ProfilerOptions(Section):
    skip: Annotated[int, Field(ge=0)] = 3
    """Steps that pass before the trace begins."""
    steps: Count = 5


class CallbackSpec(Component):
    noun: ClassVar[str] = "callback"
    built_in: ClassVar[Mapping[str, type[Section]]] = {"profiler": ProfilerOptions}


class TrackerSpec(Component):
    noun: ClassVar[str] = "tracker"
    built_in: ClassVar[Mapping[str, type[Section]]] = {"tensorboard": NoOptions}


class CollateSpec(Component):
    noun: ClassVar[str] = "collate function"


class TrainingConfig(Section):
    """Fields decide the result, and so a run's identity, unless marked INCIDENTAL."""

    loss: LossSpec | None = None
    """By default mse for numbers and cross_entropy for classes."""
    metrics: Metrics | None = None
    """Scores besides the loss; by default the task's."""
    optimizer: OptimizerSpec | None = None
    optimizers: Annotated[dict[str, PhaseSpec], Field(min_length=1)] | None = None
    """Several by name. A step calls `Task.loss(model, batch, phase)` for each, in order."""
    schedule: ScheduleSpec | None = None
    epochs: CountOrAuto | None = None
    steps: Count | None = None
    batch_size: CountOrAuto = "auto"
    """Samples per update, over all devices."""
    micro_batch: Count | None = None
    """The most samples in one forward pass on one device."""
    eval_batch_size: CountOrAuto = "auto"
    shuffle: Switch = "auto"
    drop_last: Switch = "auto"
    collate: CollateSpec | None = None
    """Turns a list of samples into a batch."""
    input_dtype: Dtypes = None
    """One for all inputs, a list by position, or a mapping by name."""
    target_dtype: Dtypes = None
    clip_norm: Positive | None = None
    clip_value: Positive | None = None
    ema: Share | None = None
    """The decay of a moving average of the weights, which is what gets evaluated and kept."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    weights: Annotated[Path | str, PlainValidator(_weights)] | None = None
    """Where to start from: a run folder, a safetensors or .pt file, or a model on the hub."""
    freeze: Freeze | None = None
    monitor: Monitor | None = None
    """The validation metric that picks the weights; by default the task's."""
    early_stopping: EarlyStopping | None = None
    eval_every: Evaluations | None = None
    """By default each epoch, or a tenth of the run for a stream."""
    seed: int = 0
    sync_bn: bool = False
    """BatchNorm takes its statistics over all devices."""

    log_every: Annotated[Period | None, INCIDENTAL] = None
    """By default each epoch, or 100 steps where an epoch has over 500."""
    checkpoint: Annotated[Checkpoints, INCIDENTAL] = Field(default_factory=Checkpoints)
    device: Annotated[str, PlainValidator(_device), INCIDENTAL] = "auto"
    devices: Annotated[CountOrAuto, INCIDENTAL] = "auto"
    """The number of processes; by default one, or what torchrun started."""
    find_unused_parameters: Annotated[bool, INCIDENTAL] = False
    """Allow a parameter to get no gradient on some devices."""
    workers: Annotated[
        Annotated[int, Field(ge=0)] | Auto, expecting("a whole number, or auto"), INCIDENTAL
    ] = "auto"
    threads: Annotated[CountOrAuto, INCIDENTAL] = "auto"
    compile: Annotated[Switch, INCIDENTAL] = "auto"
    deterministic: Annotated[Switch, INCIDENTAL] = "auto"
    """true makes it an error when a run cannot be exact; false allows any kernel."""
    callbacks: Annotated[Several[CallbackSpec], INCIDENTAL] = Field([])
    trackers: Annotated[Several[TrackerSpec], INCIDENTAL] = Field([])

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        keys = {key for key, value in given.items() if value is not None}
        for first, second in (("epochs", "steps"), ("optimizer", "optimizers")):
            if keys >= {first, second}:
                yield (second,), f"set `{first}` or `{second}`, not both"
        if given.get("sync_bn") is True and given.get("micro_batch") == 1:
            yield ("micro_batch",), "`sync_bn` needs at least 2 samples in a forward pass"


class ModelSpec(Component):
    noun: ClassVar[str] = "model"


class TaskSpec(Component):
    noun: ClassVar[str] = "task"

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        return dict(NoOptions.model_validate(given))  # the name has chosen this schema already


class ExperimentConfig(TrainingConfig):
    """Each task family narrows `data` and `model` in a subclass of its own."""

    defaults: ClassVar[Mapping[str, Any]] = NOTHING
    """The family's settings, which lie beneath the user's."""
    builds_data: ClassVar[bool] = False
    """Whether the data comes from code, so that it must be built before it can be identified."""

    task: TaskSpec
    data: Any
    model: ModelSpec
    seeds: Annotated[Seeds | None, INCIDENTAL] = None
    """How many seeds to run, counting up from `seed`, or a list of them."""
    folds: Annotated[Folds | None, INCIDENTAL] = None
    """Cross-validation. Each run gets its fold as `data.test`, which does decide the result."""
    sweep: Annotated[SweepSection | None, INCIDENTAL] = None
    stack: Annotated[Switch, INCIDENTAL] = "auto"
    """Train seeds and folds together, as one vectorised model."""
    group: Annotated[FolderName | None, INCIDENTAL] = None
    """By default the config's file name."""
    name: Annotated[FolderName | None, INCIDENTAL] = None
    """By default `base`, or the overrides that decide the result."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        data = given.get("data")
        if given.get("folds") and isinstance(data, dict) and data.get("test") is not None:
            yield ("data", "test"), "with `folds`, each fold is the test data. Set this to null."
        if type(given.get("seeds")) is list and given.get("seed"):
            yield ("seed",), "`seeds` lists them all, so this would have no effect"

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """`defaults`, for a family in which they depend on what was given, not yet validated."""
        return cls.defaults

    def data_digests(self) -> dict[str, str]:
        """The content behind `data` keys, where the family knows better which files count."""
        return {}

    def written(self, *, deciding_only: bool = False) -> Any:
        keys = super().written(deciding_only=deciding_only)
        return {key: keys[key] for key in ("task", "data", "model")} | keys


def validate(schema: type[S], document: Node, *, saved: bool = False) -> S:
    """The section, or one error that lists every mistake with its file and line."""
    try:
        return schema.model_validate(document.plain(), context={"saved": saved})
    except ValidationError as error:
        found = [(document.origin_of(place), place, text) for place, text in problems_of(error)]
    lines = dict.fromkeys(
        str(origin.error(f"{'.'.join(map(str, place))}: {text}" if place else text))
        for origin, place, text in sorted(found, key=lambda problem: problem[0].position)
    )
    if len(lines) == 1:
        raise ConfigError(*lines)
    raise ConfigError("\n  ".join([f"{len(lines)} mistakes in the config:", *lines]))
