"""What a task family says about its kind of data. `tasks.prepare` does the rest."""

import json
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from dataclasses import dataclass, field, fields, is_dataclass, replace
from functools import lru_cache
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import PydanticUserError, TypeAdapter
from xxhash import xxh3_64_hexdigest

from stoker.config.components import NOTHING
from stoker.config.experiments import Split
from stoker.config.scoring import Output
from stoker.config.section import Section
from stoker.data.loaders import count_samples
from stoker.data.opened import Part, Source
from stoker.data.splits import is_among, is_any_among
from stoker.engine.task import Task
from stoker.errors import ConfigError, DataError
from stoker.metrics.decisions import Decision
from stoker.tasks import targets
from stoker.tasks.binding import bind_outputs
from stoker.tasks.config import SplitData, source_key
from stoker.tasks.export import ExportSpec

S = TypeVar("S")

SPLITS = ("train", "valid", "test")

Signatures = Mapping[str, NDArray[np.uint64]]
"""Sorted hashes of samples, by kind."""
Options = Mapping[str, Any]
"""Those of the family's own options of `predict` that were given."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Infer:
    """Runs the model over some samples, and returns one kind of output for them all."""

    function: Callable[[Output], Any]
    decision: Decision | None = None

    def __call__(self, output: Output) -> Any:
        return self.function(output)

    def choose(self, probabilities: NDArray[Any], *, exclusive: bool = True) -> NDArray[np.int64]:
        """The class numbers for these (samples, classes), or else a 0 or a 1 for each class."""
        return (self.decision or Decision()).choose(probabilities, exclusive=exclusive)


@dataclass(frozen=True)
class Samples:
    data: Any
    """`Tensors`, a Dataset, a DataLoader or a stream."""
    origin: Any = None
    """What says which prediction belongs to which sample: by default, their `Part`."""
    part: Part | None = None
    """For scoring a trained model, which is told how many of them it has trained on."""


Collect = Callable[[Samples, Callable[[Any, Any], Any]], Any]
"""Runs a function of (model, inputs) over these samples, and joins what it returns."""


@dataclass(frozen=True, eq=False)
class Preparation:
    """What a run's folder keeps of its data."""

    inputs: dict[str, Any]
    """From which `Family.restore` works."""
    splits: Mapping[str, NDArray[np.int8]] | None = None
    """For each source, each sample's place in `SPLITS`, or -1. Runs from 0.1.0 have none."""
    trained: Signatures = field(default_factory=dict)
    """The sorted signatures of all that its weights have learned from, in earlier runs too."""
    spared: Signatures = field(default_factory=dict)
    """Those among `trained` that the first bag of members has not learned from."""

    def trained_by(self, *, first_bag: bool) -> Signatures:
        spared = self.spared if first_bag else {}
        return {k: v[~is_among(v, spared.get(k, v[:0]))] for k, v in self.trained.items()}

    def has_trained_on(self, source: Source, split: str | None = None) -> NDArray[np.bool_] | None:
        """For each sample; or None where that cannot be told. The first bag scores `valid`."""
        known = self.trained_by(first_bag=split == "valid")
        return is_any_among(source.signatures(known) if known else {}, known)

    def trained_among(self, part: Part) -> NDArray[np.bool_] | None:
        found = self.has_trained_on(part.source, part.split)
        return None if found is None else found[part.index]

    def is_like(self, other: Self) -> bool:
        return self.inputs == other.inputs and self.has_splits_of(other)

    def has_splits_of(self, other: Self) -> bool:
        own, others = self.splits or {}, other.splits or {}
        return own.keys() == others.keys() and all(np.array_equal(own[k], others[k]) for k in own)

    def held_out(self) -> dict[str, str]:
        """A digest of which samples each has."""
        digests = {}
        for places in (self.splits or {}).values():
            for name in SPLITS[1:]:
                if len(rows := np.flatnonzero(places == SPLITS.index(name))):
                    digests[name] = xxh3_64_hexdigest(rows.astype("<i8").data)
        return digests


@dataclass(frozen=True)
class Prepared:
    family: "Family[Any]"
    preparation: Preparation
    splits: dict[str, Samples]
    """`train`, then `valid`, `test` and the `valid_sets`, where there are any."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told about the data."""
    roles: dict[str, str] = field(default_factory=dict)
    built: dict[str, Any] = field(default_factory=dict)
    """Data that came from code and not from files, before any split, for the run's identity."""
    source: "Family[Any] | None" = None
    """That of the run which `weights` names."""
    bags: Sequence[Samples] = ()
    """What each bag of members after the first holds out, to choose its weights on."""

    @property
    def validated(self) -> dict[str, Samples]:
        return {name: each for name, each in self.splits.items() if name not in ("train", "test")}


class Records(list[dict[str, Any]], ABC):
    """Predictions of which a sample has any number, in a form that JSON holds as it is."""

    @abstractmethod
    def table(self) -> Any:
        """As a DataFrame."""


class Family(ABC, Generic[S]):
    """A kind of data. The class opens and fits; an instance holds what was fitted for one run."""

    Data: ClassVar[type[Section]] = SplitData
    """The keys under `data`."""
    Target: ClassVar[targets.Targets] = None
    """`Classes`, `Tags` or `Amounts`, or a tuple of those that the labels and `data.kind` choose
    from. Without one, a family has its own `task` and `predictions`."""
    State: ClassVar[type[Any] | None] = None
    """What `fit` returns: a dataclass of numbers, texts, lists, dicts and further dataclasses."""
    note_level: ClassVar[int] = logging.INFO
    """At which the notes on new data are logged."""
    models: ClassVar[Mapping[str, Callable[..., Any]]] = NOTHING
    has_columns: ClassVar[bool] = False
    """Whether a batch is a matrix of numbers and a target, as `baseline` needs it."""
    suits_bf16: ClassVar[bool] = False
    """Whether `precision: auto` may take it for the large ones among `models`, on a GPU."""

    def __init__(
        self, data: Any, state: S, target: Any = None, saved: Mapping[str, Any] | None = None
    ) -> None:
        self.data = data and data.model_copy(update=dict.fromkeys(("train", "valid", "test")))
        """The settings under `data`, without the data, which a trained model must not keep."""
        self.state = state
        self.target = target
        """The fitted `Target`."""
        self.saved = saved
        """All of `inputs.json` for a run that was loaded to predict, and else None."""

    # From a config to data sets, in the order of the calls

    @classmethod
    @abstractmethod
    def open(cls, data: Any, source: Any, split: str | None, labelled: bool) -> Source:
        """The samples at a path, or in an object from Python. `split` is None for new data.

        It is called to find out whether a run is finished, so costly work is best left for later.
        """

    @classmethod
    def open_all(cls, data: Any) -> dict[str, Source]:
        """`train`, and each other split that has data of its own."""
        sources = data.sources().items()
        return {name: _opened(cls, cls.open(data, source, name, True)) for name, source in sources}

    @classmethod
    def digests(cls, data: Any, opened: Callable[[], Mapping[str, Source]]) -> dict[str, str]:
        """By key of the config. The paths and objects under other keys are hashed as they are."""
        found = {source_key(name): source.digest() for name, source in opened().items()}
        return {key: digest for key, digest in found.items() if digest is not None}

    @classmethod
    def held_out(cls, data: Any, train: Any) -> dict[str, Split]:
        """The rules by which `valid` and `test` are taken from the source `train`."""
        rules = {"valid": data.valid, "test": data.test}
        return {k: v for k, v in rules.items() if isinstance(v, Split) and v.path is None}

    @classmethod
    def count_bags(cls, data: Any) -> int:
        """Into how many bags its model's members fall. See `tasks.bags`."""
        return 1

    @classmethod
    def fit(cls, data: Any, train: Part) -> Any:
        """The `State`: all that is learned before the model is. A run that goes on skips this."""
        return None

    @classmethod
    def refit(cls, data: Any, train: Part, source: "Family[S]") -> Any:
        """In place of `fit`, where `weights` names a run. Those weights need its scaling."""
        return source.state

    def conformed(self, data: Any, sources: Mapping[str, Any]) -> Mapping[str, Source]:
        """For a run that goes on from this state: the sources, with their columns in its order."""
        return sources

    def dataset(self, part: Part) -> Any:
        """A Dataset or `Tensors` of the inputs, followed by `part.targets` unless that is None."""
        raise ConfigError(f"{type(self).__name__} needs a method `dataset(self, part)`")

    def datasets(self, parts: Mapping[str, Part]) -> dict[str, Samples]:
        """For a family that reads all the splits in one pass, or has its own kind of origin."""
        made = {name: Samples(self.dataset(part), part) for name, part in parts.items()}
        for each in made.values():  # or predictions would be set beside the wrong samples
            if isinstance(each.data, Sized) and count_samples(each.data) != len(each.origin):
                raise ConfigError(
                    f"{type(self).__name__}.dataset gave {count_samples(each.data):,} samples for "
                    f"the {len(each.origin):,} of its part. Source.usable can leave samples out."
                )
        return made

    @property
    def bags(self) -> int:
        """How many there turned out to be."""
        return 1

    def bagged(
        self, held_by: NDArray[np.int8], samples: Mapping[str, Samples]
    ) -> tuple[Samples, Sequence[Samples]]:
        """From `Part.bags`: all that any bag trains on, and what each holds out."""
        raise ConfigError(f"{type(self).__name__} has `count_bags`, and so needs `bagged`")

    def hashes(self, part: Part, samples: Samples) -> dict[str, NDArray[np.uint64]]:
        """Equal for equal samples, by what to call those that turn up in two splits."""
        hashes = part.source.hashes()
        return {} if hashes is None else {part.source.noun: hashes[part.index]}

    def built(self, sources: Mapping[str, Any]) -> dict[str, Any]:
        """Where the config `builds_data`: what was built, by name, which identifies the run."""
        return {}

    # The model and its training

    def facts(self, config: Any) -> dict[str, Any]:
        """Values for the omitted arguments of models, losses, metrics and tasks."""
        return self.target.facts() if self.target else {}

    def defaults(self, config: Any) -> dict[str, Any]:
        """For `epochs`, `batch_size`, `loss`, `metrics` and `monitor`, if they were left open."""
        return {}

    def task(self, config: Any) -> Task:
        if self.target is None:
            name = type(self).__name__
            raise ConfigError(f"{name} needs a `Target`, such as Classes, or its own `task`")
        task: Task = self.target.task(config.loss, self.facts(config))
        return task

    def describe(self, model: Any) -> dict[str, Any]:
        """Saved with the state: what it takes to build this model again without a download."""
        return {}

    def adapt(self, config: Any, model: Any) -> None:
        """Fits a model that has just been built to how the data is best fed to it."""

    def outputs(self) -> Sequence[Any] | None:
        """The name of each of the model's outputs."""
        return self.target.names() if self.target else None

    def carry(self, source: "Family[S]", weights: dict[str, Any], model: Any) -> dict[str, Any]:
        """The weights of the run that `weights` names, with their rows where this run has them."""
        return bind_outputs(weights, model, self.outputs(), source.outputs())

    def output_layers(self, model: Any) -> list[Any]:
        """Of one of `models`: the modules that stay in fp32 under mixed precision."""
        return []

    def complete(
        self, config: Any, model: Any, task: Task, splits: Mapping[str, Samples], collect: Collect
    ) -> dict[str, float]:
        """Adds to a trained model what is fitted after it, before it is scored and saved.

        Returns the values that it went by, under their keys of the config, for `stoker refit`.
        Nothing stands for a model that is as it was.
        """
        return {}

    def make_room(self, model: Any, weights: Mapping[str, Any]) -> None:
        """Before saved weights are loaded: gives the model whatever `complete` had added."""

    # Predicting

    def query(
        self, source: Any, output: Output, options: Options, held_out: Callable[[], Samples]
    ) -> Any:
        """What `read` is given for a prediction. `held_out` gives the run's own samples."""
        return source

    def open_new(self, source: Any, labelled: bool) -> Source:
        """For a family that needs its state to open new data."""
        return self.open(self.data, source, None, labelled)

    def read(self, source: Any, *, labelled: bool) -> Samples:
        """New raw data, prepared as the training data was."""
        opened = _opened(type(self), self.open_new(source, labelled))
        values = labels_of(opened, self.target) if labelled else None
        index = opened.usable()
        part = Part(opened, index, None if values is None else self.target.encoded(values[index]))
        samples = self.datasets({"new": part})["new"]
        for note in (*opened.notes, *part.notes):
            log.log(self.note_level, "%s", note)
        return replace(samples, part=part)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        """What `predict` returns, in the original labels and units."""
        if output != "prediction" or self.target is None:
            return infer(output)
        return _table({"path": samples.origin.names()} | self.target.predicted(infer))

    def covariates(self, samples: Samples) -> Iterable[tuple[str, NDArray[Any]]]:
        """Numbers by name, one for each sample, that the width of an interval may follow."""
        return ()

    def answer(self, predictions: Any, options: Options) -> Any:
        """Applies the family's own options to the predictions of a run or an ensemble."""
        return predictions

    def keys(self, samples: Samples) -> Any:
        """What identifies each sample, for `extract`."""
        part: Part = samples.origin
        return part.row_numbers() if part.source.names is None else part.names()

    def shufflers(self, samples: Samples) -> Mapping[str, Callable[[NDArray[Any]], Samples]]:
        """For `explain`. By input column: the samples, with that one's values in a given order."""
        return {}

    def export(self, config: Any) -> ExportSpec:
        """How a model is exported, with its preprocessing."""
        raise ConfigError(f"{type(self).__name__} cannot be exported, as it has no `export`")

    # What a run's folder keeps

    def record(self, samples: Samples, infer: Infer) -> Any:
        """A DataFrame of held-out predictions beside their targets, or None."""
        if self.target is None:
            return None
        part: Part = samples.origin
        which = {"row": part.row_numbers(), "path": part.names()}
        return _table(which | self.target.true(part) | self.target.predicted(infer))

    def summaries(self, record: Any) -> dict[str, Any]:
        """Further tables by name, made from a `record` and saved beside it."""
        return self.target.summaries(record) if self.target else {}

    def attachments(self, samples: Samples, infer: Infer) -> dict[str, bytes]:
        """Files of predictions that are not tables, by what follows the split in their names."""
        return {}

    def drawings(self, samples: Samples, collect: Collect) -> dict[str, bytes]:
        """Like `attachments`, for pictures that show the inside of a model on a few samples."""
        return {}

    def inputs(self) -> dict[str, Any]:
        """The JSON from which `restore` works, without the data."""
        target, state = to_json(self.target) or {}, to_json(self.state) or {}
        if isinstance(self.Target, tuple):
            target["target_kind"] = self.target.kind
        if clash := target.keys() & state.keys():
            name = type(self).__name__
            raise ConfigError(f"{name}.State: {min(clash)!r} is taken by its Target. Rename it.")
        return target | state

    @classmethod
    def restore(cls, data: Any, inputs: Mapping[str, Any]) -> Self:
        target = from_json(targets.target_named(cls.Target, inputs.get("target_kind")), inputs)
        return cls(data, from_json(cls.State, inputs), target, inputs)


def labels_of(source: Source, target: targets.Target | None) -> NDArray[Any] | None:
    """As numbers, where the family leaves that to a `Target`."""
    if target is None:
        return None
    if source.labels is None or len(source.labels) != len(source):
        count = 0 if source.labels is None else len(source.labels)
        raise DataError(f"{source.title} has {count:,} labels, for {len(source):,} {source.noun}s")
    return target.read(source)


def to_json(value: Any) -> Any:
    """Dataclasses and named tuples become mappings, in the order of their fields."""
    if is_dataclass(value):
        value = {each.name: getattr(value, each.name) for each in fields(value)}
    elif hasattr(value, "_asdict"):
        value = value._asdict()
    elif hasattr(value, "model_dump"):
        value = value.model_dump()
    elif hasattr(value, "tolist"):  # of NumPy or torch
        return value.tolist()
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    return [to_json(item) for item in value] if isinstance(value, list | tuple) else value


def from_json(kind: Any, saved: Mapping[str, Any]) -> Any:
    """Keys that `kind` lacks are another's. A value of the wrong type is a ValueError."""
    if kind is None:
        return None
    return _adapter(kind).validate_json(json.dumps(saved, allow_nan=False), strict=True)


def as_restored(family: type[Family[Any]], state: Any) -> Any:
    """Training takes the state as a loaded run will have it, so the two cannot differ."""
    name, kind = family.__name__, type(state).__name__
    if not isinstance(state, family.State or type(None)):
        raise ConfigError(f"{name}.fit returned a {kind}. It must return the class {name}.State.")
    try:
        return from_json(family.State, to_json(state))
    except (TypeError, ValueError, PydanticUserError) as error:
        raise ConfigError(
            f"{name}.State must be a dataclass of finite numbers, texts, lists and dicts, so that "
            f"it can be saved as JSON: {str(error).partition('. ')[0]}"
        ) from None


def _opened(family: type, source: Any) -> Source:
    if not isinstance(source, Source):
        raise ConfigError(
            f"{family.__name__}.open returned a {type(source).__name__}. Return a Source of "
            "stoker.family.data, such as Files."
        )
    return source


@lru_cache(32)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    return TypeAdapter(kind)


def _table(columns: Mapping[str, Any]) -> Any:
    import pandas as pd

    return pd.DataFrame({name: cells for name, cells in columns.items() if cells is not None})
