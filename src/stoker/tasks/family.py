"""What a task family gives the experiment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

from stoker.config.components import NOTHING
from stoker.config.scoring import Output
from stoker.engine.task import Task
from stoker.errors import ConfigError
from stoker.tasks.graph import Graph

Infer = Callable[[Output], Any]
"""Runs the model over some samples, and returns this kind of output for them all."""


@dataclass(frozen=True)
class Samples:
    data: Any
    """`Tensors`, a Dataset, a DataLoader or a stream."""
    origin: Any = None
    """Whatever the family needs to say which prediction belongs to which sample."""


Collect = Callable[[Samples, Callable[[Any, Any], Any]], Any]
"""Runs a function of (model, inputs) over these samples, and joins what it returns."""


@dataclass(frozen=True)
class Prepared:
    pipeline: "Pipeline"
    splits: dict[str, Samples]
    """`train`, then `valid` and `test` where there are any."""
    notes: list[str] = field(default_factory=list)
    """What the user should be told about the data."""
    roles: dict[str, str] = field(default_factory=dict)
    built: dict[str, Any] = field(default_factory=dict)
    """Data that came from code and not from files, before any split, for the run's identity."""


class Records(list[dict[str, Any]], ABC):
    """Predictions of which a sample has any number, in a form that JSON holds as it is."""

    @abstractmethod
    def table(self) -> Any:
        """As a DataFrame."""


class Pipeline(ABC):
    """All that is learned from the training data before the model is: the way in and out."""

    models: ClassVar[Mapping[str, Callable[..., Any]]] = NOTHING
    suits_bf16: ClassVar[bool] = False
    """Whether `precision: auto` may take it for the large ones among `models`, on a GPU."""

    @classmethod
    @abstractmethod
    def prepare(cls, data: Any, inputs: Mapping[str, Any] | None) -> Prepared:
        """Reads and splits a config's `data`. Given a run's `inputs`, it fits nothing anew."""

    @classmethod
    def preload(cls, data: Any) -> Any:
        """The `data` section with its files read, for folds that each prepare it anew."""
        return data

    @classmethod
    @abstractmethod
    def column(cls, data: Any, name: str) -> Any:
        """A value for each sample of `train`, from which `folds: {column}` counts its folds."""

    @classmethod
    @abstractmethod
    def restore(cls, inputs: Mapping[str, Any]) -> Self: ...

    @abstractmethod
    def inputs(self) -> dict[str, Any]:
        """The JSON from which `restore` works, without the data."""

    @abstractmethod
    def facts(self, config: Any) -> dict[str, Any]:
        """Values for the omitted arguments of models, losses, metrics and tasks."""

    def defaults(self, config: Any) -> dict[str, Any]:
        """For keys that were left to `auto`, the values that suit this data."""
        return {}

    def describe(self, model: Any) -> dict[str, Any]:
        """Saved with `inputs`: what it takes to build this model again without a download."""
        return {}

    def adapt(self, config: Any, model: Any) -> None:  # noqa: B027 (optional)
        """Fits a model that has just been built to how the data is best fed to it."""

    def output_layers(self, model: Any) -> list[Any]:
        """Of one of `models`: the modules that stay in fp32 under mixed precision."""
        return []

    @abstractmethod
    def task(self, config: Any) -> Task: ...

    @abstractmethod
    def read(self, source: Any, *, labelled: bool) -> Samples:
        """New raw data, prepared as the training data was."""

    def query(self, source: Any, gallery: Any, top: int | None, own: Callable[[], Samples]) -> Any:
        """What `read` is given for a prediction. `own` gives the run's own held-out samples."""
        if gallery is not None or top is not None:
            raise ConfigError("`gallery` and `top` are for the retrieval task")
        return source

    @abstractmethod
    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        """What `predict` returns, in the original labels and units."""

    def record(self, samples: Samples, infer: Infer) -> Any:
        """A DataFrame of predictions beside their targets, for the run folder, or None."""
        return None

    def summaries(self, record: Any) -> dict[str, Any]:
        """Further tables by name, made from a `record` and saved beside it."""
        return {}

    def attachments(self, samples: Samples, infer: Infer) -> dict[str, bytes]:
        """Files of predictions that are not tables, by what follows the split in their names."""
        return {}

    def drawings(self, samples: Samples, collect: Collect) -> dict[str, bytes]:
        """Like `attachments`, for pictures that show the inside of a model on a few samples."""
        return {}

    @abstractmethod
    def graph(self, config: Any) -> Graph:
        """How a model is exported, with its normalisation."""

    def keys(self, samples: Samples) -> Any:
        """What identifies each sample, where there is more to say than its position."""
        return None
