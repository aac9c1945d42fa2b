"""The training keys, which a config and `Trainer` share, and the keys of an experiment."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import (
    AfterValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
)

from stoker.config.components import NOTHING, Component, NoOptions
from stoker.config.document import Node
from stoker.config.durations import Period, PeriodOrTime, Span, Time, parse_duration
from stoker.config.experiments import Folds, Seeds, Split, SweepSection
from stoker.config.optimization import OptimizerSpec, PhaseSpec, ScheduleSpec
from stoker.config.problems import unknown
from stoker.config.scoring import (
    THRESHOLD_METRICS,
    AtLeast,
    Calibrating,
    EarlyStopping,
    LossSpec,
    Metrics,
    Monitor,
    OutputSpec,
    Threshold,
)
from stoker.config.section import INCIDENTAL, Problem, Section, Wording, WrittenAs, problems_of
from stoker.config.values import (
    Auto,
    Count,
    CountOrAuto,
    Name,
    Names,
    PathOrData,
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

_TAKEN = ("train", "valid", "test", "callback", "system", "best")  # in the log and the trackers
_DTYPES = ("float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64", "bool")
_CLUSTER = r"ray|(ray://)?[\w.:\[\]-]+:[0-9]{1,5}"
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


def _cluster(address: str) -> str:
    if not re.fullmatch(_CLUSTER, address):
        raise ValueError(f"expected `ray`, or a Ray cluster's HOST:PORT, not {address!r}")
    return address


def _folder_name(name: str) -> str:
    if not name.strip(". ") or re.search(r"[/\\\x00-\x1f]", name) or len(name.encode()) > 200:
        raise ValueError(f"{name!r} cannot be the name of one folder")
    return name


_Dtype = Annotated[str, Wording("dtype")] | None
_Device = (
    Literal["auto", "cpu", "cuda", "mps"] | Annotated[str, Wording("`cuda:N`", "^cuda:[0-9]+$")]
)
Dtypes = Annotated[Any, PlainValidator(_dtypes), WrittenAs(_Dtype | list[Any] | dict[str, Any])]
FolderName = Annotated[Name, AfterValidator(_folder_name)]
Cluster = Annotated[str, AfterValidator(_cluster)]


class Freeze(Section):
    params: Names
    """Patterns over parameter names. A later one wins, and `!` takes matches back."""
    until: Period | None = None
    """When they start to train; by default never."""

    bare_key = "params"


class Evaluations(Section):
    every: Period
    """The interval between evaluations."""
    after: Span | None = None
    """From this point on, evaluate at the interval `then`."""
    then: Period | None = None
    """The interval from `after` on."""

    bare_key = "every"

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        if (given.get("after") is None) != (given.get("then") is None):
            yield (), "`after` and `then` go together: {every: 5 epochs, after: 80%, then: 1 epoch}"

    def written(self, *, deciding_only: bool = False) -> Any:
        return super().written() if self.then else self.every


class Averaging(Section):
    after: Span = parse_duration("75%")
    """The weights that each later update leaves count equally."""

    bare_key = "after"


def _set_name(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]{0,99}", name) or name.lower() in _TAKEN:
        raise ValueError(f"{name!r} must be one word, and not {', '.join(_TAKEN)}")
    return name


SetName = Annotated[str, AfterValidator(_set_name)]


class Checkpoints(Section):
    every: PeriodOrTime | None = None
    """By default a minute, or longer where saving would take over 1% of the time. From 64 MiB,
    training goes on while one is written."""
    keep: Annotated[Count | Literal["all"], expecting("a whole number above 0, or all")] = 2
    """How many of the newest to keep, besides that of the best step."""


class ProfilerOptions(Section):
    """Writes `trace.json`, for Perfetto."""

    skip: Annotated[int, Field(ge=0)] = 3
    """Steps that pass before the trace begins."""
    steps: Count = 5
    """Steps that are traced."""


class CallbackSpec(Component):
    noun: ClassVar[str] = "callback"
    built_in: ClassVar[Mapping[str, type[Section]]] = {"profiler": ProfilerOptions}


class MlflowOptions(Section):
    """Sends to `$MLFLOW_TRACKING_URI`, or else to a store in the working folder."""

    experiment: str | None = None
    """By default `$MLFLOW_EXPERIMENT_NAME`, or else the run's group."""


class WandbOptions(Section):
    """Weights & Biases, as its own login and `WANDB_` variables set it up."""

    project: str | None = None
    """By default `$WANDB_PROJECT`, or else the run's group."""


class TrackerSpec(Component):
    noun: ClassVar[str] = "tracker"
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "tensorboard": NoOptions,
        "mlflow": MlflowOptions,
        "wandb": WandbOptions,
    }


class CollateSpec(Component):
    noun: ClassVar[str] = "collate function"


class TrainingConfig(Section):
    """Fields decide the result, and so a run's identity, unless marked INCIDENTAL."""

    loss: LossSpec | None = None
    """What is minimised; by default `mse` for numbers and `cross_entropy` for classes."""
    output: OutputSpec | None = None
    """What your own model's output means. What is left out is seen from the first batch."""
    metrics: Metrics | None = None
    """Scores besides the loss, as a list or by name; by default the task's."""
    threshold: Threshold | None = None
    """The probability above which the positive class, or a tag, is predicted: a number, a metric to
    maximise on `valid`, or such as `{recall: 0.95}`. A list has a number for each tag or class."""
    calibration: Calibrating = "auto"
    """Corrects the probabilities on `valid`; `auto` does for built-in models and class weights.
    `true` may also shift them, as after a weighted sampler. `raw`, `loss` and the choice of weights
    do not see it."""
    optimizer: OptimizerSpec | None = None
    """Any class of `torch.optim` by name, with its own arguments; by default the task's."""
    optimizers: Annotated[dict[str, PhaseSpec], Field(min_length=1)] | None = None
    """Several by name. A step calls `Task.loss(model, batch, phase)` for each, in order."""
    schedule: ScheduleSpec | None = None
    """How the learning rate changes over the updates; by default as the task has it."""
    epochs: CountOrAuto | None = None
    """The length of the run; by default the task's, or 10."""
    steps: Count | None = None
    """The length of the run in updates, in place of `epochs`. A stream needs it."""
    batch_size: CountOrAuto = "auto"
    """Samples per update, over all devices; by default the task's, or 32."""
    micro_batch: CountOrAuto | None = None
    """The most samples in one forward pass on one device. `auto` halves when memory runs out.
    BatchNorm and dropout see the split. On a CPU, Linux may kill the process before it is told."""
    eval_batch_size: CountOrAuto = "auto"
    """Samples per pass in evaluation and prediction."""
    shuffle: Switch = "auto"
    """A new order each epoch. `auto` is true, unless a `DataLoader` says otherwise."""
    drop_last: Switch = "auto"
    """Skip an epoch's short last batch in training. `auto` is false, or a `DataLoader`'s."""
    collate: CollateSpec | None = None
    """Turns a list of samples into a batch."""
    input_dtype: Dtypes = None
    """One for all inputs, a list by position or a mapping by name. Floats take the model's."""
    target_dtype: Dtypes = None
    """The same for the targets."""
    clip_norm: Positive | None = None
    """The most that the whole gradient's norm may be."""
    clip_value: Positive | None = None
    """The most that each value of the gradient may be. It applies before `clip_norm`."""
    ema: Share | None = None
    """The decay of a moving average of the weights, which is what gets evaluated and kept. After n
    updates it is at most (1 + n) / (10 + n)."""
    swa: Averaging | None = None
    """A plain average of the weights late in the run, which is evaluated and kept. BatchNorm's
    statistics are then measured anew."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The type of the forward pass; `auto` takes bf16 only for large built-in models on a GPU. Your
    model's last layer is autocast too, so standardise amounts and prefer logits. fp16 skips an
    update that overflows."""
    weights: Annotated[Path | str, PlainValidator(_weights)] | None = None
    """Where to start from: a run's name or folder, a safetensors or .pt file, or a hub model. A
    file or folder comes before a name, and a name before the hub, which `hf:` forces."""
    freeze: Freeze | None = None
    """Parameters that are not trained, for a while or at all."""
    valid_sets: dict[SetName, PathOrData] | None = None
    """Further data by name, each scored at every validation as a split of that name."""
    monitor: Monitor | None = None
    """The validation metric that picks the weights; by default the task's."""
    early_stopping: EarlyStopping | None = None
    """Ends the run once the monitored metric has stopped improving."""
    eval_every: Evaluations | None = None
    """By default each epoch, or a tenth of a stream's run. The last step is always evaluated."""
    seed: int = 0
    """Decides the initial weights, order, augmentation and dropout, but never the splits."""
    sync_bn: bool = False
    """BatchNorm takes its statistics over all devices. Without it, the running ones are the first
    process's."""

    log_every: Annotated[Period | None, INCIDENTAL] = None
    """By default each epoch, or 100 steps where an epoch has over 500."""
    time_limit: Annotated[Time | None, INCIDENTAL] = None
    """Saves and stops once the command has run this long. The same command goes on. Leave time for
    a step, a validation and a save."""
    checkpoint: Annotated[Checkpoints, INCIDENTAL] = Field(default_factory=Checkpoints)
    """How often the run is saved, and how many checkpoints stay."""
    device: Annotated[str, PlainValidator(_device), WrittenAs(_Device), INCIDENTAL] = "auto"
    """Where to train. `auto` takes a GPU if there is one. With `cuda:2`, several processes take
    GPUs 2, 3 and so on."""
    devices: Annotated[CountOrAuto, INCIDENTAL] = "auto"
    """The number of processes; by default one, or what torchrun started."""
    fsdp: Annotated[bool | Names, expecting("true, false or names of blocks"), INCIDENTAL] = False
    """Shards the parameters, gradients and optimiser state over the devices. In place of true, name
    the blocks that are gathered one at a time: classes, or patterns such as `layers.*`. A block's
    parameters may be used only in its own `forward`."""
    find_unused_parameters: Annotated[bool, INCIDENTAL] = False
    """Allow a parameter to get no gradient on some devices."""
    workers: Annotated[
        Annotated[int, Field(ge=0)] | Auto, expecting("a whole number, or auto"), INCIDENTAL
    ] = "auto"
    """Processes that load data. Streams, and data sets that keep state, are read without them."""
    threads: Annotated[CountOrAuto, INCIDENTAL] = "auto"
    """The threads that torch computes with. On a busy Linux machine they sleep between kernels,
    unless `OMP_WAIT_POLICY` or `GOMP_SPINCOUNT` is set."""
    compile: Annotated[Switch, INCIDENTAL] = "auto"
    """auto captures the step, and compiles it if the run is long enough to repay that. true
    compiles it at any length, and false runs the model's Python on every step."""
    deterministic: Annotated[Switch, INCIDENTAL] = "auto"
    """true makes it an error when a run cannot be exact; false allows any kernel."""
    callbacks: Annotated[Several[CallbackSpec], INCIDENTAL] = Field([])
    """Observers of the run: your own, or `profiler`."""
    trackers: Annotated[Several[TrackerSpec], INCIDENTAL] = Field([])
    """Where the metrics go besides `metrics.jsonl`. To send a run anew, delete its `trackers/`.
    Give offline folders to `wandb sync` in order."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        keys = {key for key, value in given.items() if value is not None}
        for first, second in (("epochs", "steps"), ("optimizer", "optimizers"), ("ema", "swa")):
            if keys >= {first, second}:
                yield (second,), f"set `{first}` or `{second}`, not both"
        rule = given.get("threshold")
        if isinstance(rule, str) and rule not in THRESHOLD_METRICS and "metrics" not in keys:
            advice = f" To reach a level, write {{{rule}: 0.95}}." * (rule in AtLeast.model_fields)
            yield ("threshold",), unknown("metric", rule, THRESHOLD_METRICS) + advice
        if given.get("sync_bn") is True and given.get("micro_batch") == 1:
            yield ("micro_batch",), "`sync_bn` needs at least 2 samples in a forward pass"
        if given.get("sync_bn") is True and given.get("micro_batch") == "auto":
            yield ("micro_batch",), "with `sync_bn` no device can stop a pass alone. Give a number."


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
    has_own_datasets: ClassVar[bool] = False
    """Whether the family's data sets are the user's code, which may hold state that changes."""

    task: TaskSpec
    """A task family, or your own `stoker.Task` as `file.py:Name`."""
    data: Any
    """What to train on and what to hold out. Its keys depend on the task."""
    model: ModelSpec
    """One of the task's models, or your own as `file.py:Name`."""
    seeds: Annotated[Seeds | None, INCIDENTAL] = None
    """How many seeds to run, counting up from `seed`, or a list of them."""
    folds: Annotated[Folds | None, INCIDENTAL] = None
    """Cross-validation. Each run gets its fold as `data.test`, which does decide the result. Plain
    folds of amounts are those of scikit-learn's shuffled `KFold`."""
    sweep: Annotated[SweepSection | None, INCIDENTAL] = None
    """Dotted keys with lists or ranges, beside `draws`, `search`, `prune` and `confirm`."""
    stack: Annotated[Switch, INCIDENTAL] = "auto"
    """Train seeds, folds and like settings together, as one vectorised model. `auto` does for small
    models whose data is held in tensors. `collate`, `micro_batch`, `optimizers`, fp16, several
    devices and `freeze.until` rule it out."""
    jobs: Annotated[CountOrAuto, INCIDENTAL] = "auto"
    """How many runs or stacks train at once. auto fills the cores or the GPUs, within memory. It
    keeps within `OMP_NUM_THREADS`."""
    cluster: Annotated[Cluster | None, INCIDENTAL] = None
    """`ray` trains the runs on the Ray cluster of this machine, and HOST:PORT on another. Each
    takes a GPU, or else cores, and `devices` must be 1."""
    group: Annotated[FolderName | None, INCIDENTAL] = None
    """The folder under the root of the runs; by default the config's file name."""
    name: Annotated[FolderName | None, INCIDENTAL] = None
    """The folder under the group; by default `base`, or the overrides that decide the result."""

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

    def search_space(self) -> Mapping[str, Any]:
        """What `sweep: auto` tries around this config, written as a sweep's keys are."""
        return NOTHING

    def has_own_data(self, split: str) -> bool:
        """Whether `valid` or `test` lies apart from `train`, and is not taken from it."""
        given = getattr(self.data, split, None)
        return (given.path if isinstance(given, Split) else given) is not None

    def without_splits(self) -> dict[str, Any]:
        """Overrides with which all of `data.train` trains, and the model has the same inputs."""
        return {"data.valid": None} | ({} if self.has_own_data("test") else {"data.test": None})

    def runs_code_for_data(self) -> bool:
        """Whether the data cannot be read without running the user's code."""
        return self.builds_data

    def written(self, *, deciding_only: bool = False) -> Any:
        keys = super().written(deciding_only=deciding_only)
        return {key: keys[key] for key in ("task", "data", "model")} | keys


@dataclass(frozen=True)
class Resolved:
    """The keys that may be left to `auto`, once they are decided."""

    epochs: int | None
    """None where `steps` gives the length."""
    batch_size: int | None
    """None where the data comes in whole batches."""
    micro_batch: int | None
    """None for `auto` too, which begins with whole batches."""
    eval_batch_size: int
    shuffle: bool
    drop_last: bool
    precision: Literal["fp32", "bf16", "fp16"]
    workers: int
    threads: int

    @classmethod
    def of(cls, config: TrainingConfig) -> Self:
        """Of a config that `resolve` has been over. What is still open there does not apply."""
        assert config.precision != "auto"
        return cls(
            config.epochs if isinstance(config.epochs, int) else None,
            config.batch_size if isinstance(config.batch_size, int) else None,
            config.micro_batch if isinstance(config.micro_batch, int) else None,
            int(config.eval_batch_size),
            config.shuffle is True,
            config.drop_last is True,
            config.precision,
            int(config.workers),
            int(config.threads),
        )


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
