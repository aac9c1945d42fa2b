"""`stoker.Trainer`: trains one module in place, on data handed over from Python."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any, Literal, TypedDict, Unpack, cast

from torch import nn

from stoker.config.components import leaves
from stoker.config.problems import unknown
from stoker.config.schema import ExperimentConfig
from stoker.config.scoring import Output
from stoker.config.values import Given
from stoker.config.writing import plain
from stoker.distributed.launch import processes
from stoker.engine.position import Position
from stoker.errors import ConfigError, DataError, OutOfTime
from stoker.experiment.build import prepare_data
from stoker.experiment.console import speaking
from stoker.experiment.data_cache import DataCache
from stoker.experiment.live_loss import NOTED, with_stand_in
from stoker.experiment.named_weights import pinned_weights
from stoker.experiment.plan import find_sources, resolve
from stoker.experiment.result import Result
from stoker.experiment.run import run
from stoker.experiment.run_store import FolderRunStore, RunStore, check_forkable, unchanged_autos
from stoker.identity.job import Job
from stoker.identity.user_code import UserCode
from stoker.inference.trained import TrainedModel
from stoker.runs.folder import RunFolder
from stoker.runs.place import Place
from stoker.runs.remote.mirror import local_folder
from stoker.state.randomness import borrowed_generators
from stoker.tasks.config import FamilyConfig
from stoker.tasks.family import Family, Preparation
from stoker.tasks.registry import CUSTOM

Auto = Literal["auto"]
Section = Mapping[str, Any]
Typed = str | Section | Callable[..., Any] | object
"""A built-in name, `file.py:Name`, a mapping with a `type`, or a live object."""


class TrainingKeywords(TypedDict, total=False):
    """A test keeps these equal to the fields of `TrainingConfig`, which explains them."""

    loss: Typed
    output: str | Section
    metrics: Sequence[Typed] | Mapping[str, Typed]
    threshold: float | str | Sequence[float] | Section
    calibration: bool | Auto | Section
    optimizer: Typed
    optimizers: Mapping[str, Section]
    schedule: Typed
    epochs: int
    steps: int
    batch_size: int | Auto
    micro_batch: int | str
    eval_batch_size: int | Auto
    shuffle: bool | Auto
    drop_last: bool | Auto
    collate: Typed
    input_dtype: Any
    target_dtype: Any
    clip_norm: float
    clip_value: float
    ema: float
    swa: str | Section
    precision: Literal["auto", "fp32", "bf16", "fp16"]
    weights: str | Path
    freeze: str | Sequence[str] | Section
    valid_sets: Mapping[str, Any]
    monitor: str | Section
    early_stopping: str | Section | None
    eval_every: str | Section
    seed: int
    sync_bn: bool
    log_every: str
    time_limit: str
    checkpoint: Section
    device: Any
    devices: int | Auto
    fsdp: bool | str | Sequence[str]
    find_unused_parameters: bool
    workers: int | Auto
    threads: int | Auto
    compile: bool | Auto
    deterministic: bool | Auto
    callbacks: Sequence[Typed]
    trackers: Sequence[Typed]


_OF_EXPERIMENTS = ("seeds", "folds", "sweep", "stack")


class Trainer:
    """The keywords are the config's training keys.

    `task` is a `stoker.Task`, in place of `loss`, and `positive` is `data.positive`. With a
    `directory` the run is saved there, and the same call continues or reuses it; without one
    nothing is written. `verbose` is 0 for warnings alone, 1 for progress and 2 for everything.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        task: Any = None,
        positive: Any = None,
        directory: str | Path | None = None,
        verbose: int = 1,
        **settings: Unpack[TrainingKeywords],
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ConfigError(f"Trainer takes a built torch.nn.Module, not {model!r}")
        self.model = model
        self._verbose = verbose
        self._place = None if directory is None else Place.at(local_folder(directory))
        self._settings = {
            "task": CUSTOM if task is None else task,
            "model": model,
            **_checked(settings),
        }
        if isinstance(weights := settings.get("weights"), str | Path):
            self._settings["weights"] = pinned_weights(weights, self._place)
        self._positive = {} if positive is None else {"positive": positive}
        self._seen: dict[str, Any] = {}
        """What the last run noted of the output."""
        self._changes: list[Mapping[str, Any]] = []
        self._data: dict[str, Any] = {"train": Given(None)}
        self._sets: Mapping[str, Any] = {}
        self._config = self._resolve()
        self._store: RunStore | None = None
        self._family: Family[Any] | None = None
        self._preparation: Preparation | None = None

    def __repr__(self) -> str:
        state = "not fitted" if self._store is None else f"at step {self._store.record['steps']:,}"
        return f"<Trainer of a {type(self.model).__name__}, {state}>"

    def fit(
        self,
        train: Any,
        valid: Any = None,
        test: Any = None,
        *,
        valid_sets: Mapping[str, Any] | None = None,
        restart: bool = False,
    ) -> Result:
        """Leaves the chosen weights in the model, and the model in eval mode.

        Data is a tuple or dict of arrays, tensors or data frames, a Dataset, a DataLoader or a
        stream. `valid` and `test` may also be shares of `train`, such as 0.1.
        """
        self._give(train, valid, test, valid_sets)
        return self._run(
            self._job(restart=restart), FolderRunStore() if self._place else RunStore()
        )

    def resume(
        self,
        train: Any = None,
        valid: Any = None,
        test: Any = None,
        **changes: Unpack[TrainingKeywords],
    ) -> Result:
        """Goes on from the last step, with these changes. In a new process, pass the data again."""
        before = self._config
        if train is not None:
            self._give(train, valid, test, changes.pop("valid_sets", None))
        elif valid is not None or test is not None:
            raise ConfigError("resume takes all the data again, or none of it. Pass `train` too.")
        elif self._data["train"].data is None:
            raise ConfigError("there is nothing to resume. Call fit first, or pass the data.")
        config = self._resolve(_checked(changes))
        if self._place is None:
            store = self._fork_in_memory(before, config)
            job = self._job(config)
        else:
            store, job = FolderRunStore(), self._job(config, parent=self._folder(self._place))
        self._changes.append(changes)
        try:
            return self._run(job, store)
        except ConfigError:
            self._changes.pop()
            raise
        finally:
            self._config = self._resolve()

    def evaluate(self, data: Any) -> dict[str, float]:
        """The loss and the metrics, over every sample once."""
        if self._family is None:
            section = self._config.data.model_copy(update={"train": Given(data)})
            with borrowed_generators():
                family = prepare_data(self._config.model_copy(update={"data": section})).family
            return self._trained(family).evaluate(data)
        return self._trained(self._family).evaluate(data)

    def predict(self, data: Any, output: Output = "prediction") -> Any:
        """NumPy arrays, in the input's order. Everything in `data` is input."""
        return self.trained().predict(data, output)

    def extract(self, data: Any, layer: str | None = None) -> Any:
        """The output of a named layer, or else the embeddings: what the last layer is given."""
        return self.trained().extract(data, layer)

    def export(self, path: str | Path, example: Any = None, *, raw: bool = False) -> dict[str, Any]:
        """Writes an ONNX model that is checked against `predict`, as `TrainedModel.export` does."""
        return self.trained().export(path, example, raw=raw)

    def trained(self) -> TrainedModel:
        """The model with its columns and classes, but without the data, and so light to pickle."""
        unfitted = cast(FamilyConfig, self._config).family_class()
        return self._trained(self._family or unfitted(None, unfitted.State()))

    def _give(self, train: Any, valid: Any, test: Any, sets: Any = None) -> None:
        held_out = {name: _as_split(data) for name, data in (("valid", valid), ("test", test))}
        self._data = {"train": Given(train), **held_out}
        self._sets = _checked({"valid_sets": sets}) if sets else {}
        self._config = self._resolve()

    def _resolve(self, *more: Mapping[str, Any]) -> ExperimentConfig:
        return resolve(
            {**self._settings, **self._sets, "data": self._data | self._positive},
            *self._changes,
            *more,
        )

    def _job(self, config: ExperimentConfig | None = None, **how: Any) -> Job:
        config = config or self._config
        return Job(config, self._place, find_sources(config), **how)

    def _run(self, job: Job, store: RunStore) -> Result:
        cache, result = DataCache(), None
        try:
            with suppress(OutOfTime), speaking(self._verbose), processes(job) as world:
                (result,) = run([job], [store], world, cache)
        except (ConfigError, DataError):
            raise
        except BaseException:
            self._store = store  # the model can be used as it stands, and resumed
            self._family = cache.prepared.family if cache.prepared else self._family
            self._seen = {key: store.record.get(key) for key in NOTED}
            raise
        result = result or store.result()
        # What a finished run had fitted is in its folder.
        is_current = job.config.builds_data or not result.reused
        prepared = cache.prepared if is_current else None
        self._family = prepared.family if prepared else None
        self._preparation = prepared.preparation if prepared else None
        self._store = store
        record = (
            RunFolder(result.directory).read()
            if result.reused and result.directory
            else store.record
        )
        self._seen = {key: record.get(key) for key in NOTED}
        return result

    def _folder(self, place: Place) -> RunFolder:
        own = self._store.folder if self._store else None
        if (folder := own if own and own.peek() else place.newest()) is None:
            raise ConfigError(f"there is nothing to resume: {place.base} holds no run. Call fit.")
        return folder

    def _fork_in_memory(self, before: ExperimentConfig, after: ExperimentConfig) -> RunStore:
        if self._store is None or self._store.starting_state() is None:
            raise ConfigError(
                "there is nothing to resume: without `directory`, a run is kept only when it "
                "ends or is stopped by one Ctrl-C"
            )
        old, new = (_deciding(config) for config in (before, after))
        changes = {
            key: f"{key}: {plain(old.get(key))} -> {plain(new.get(key))}"
            for key in old | new
            if old.get(key) != new.get(key)
        }
        check_forkable(changes)
        self._store.update(auto=unchanged_autos(self._store.record, changes))
        other_stoppers = self._store.record["stopped_by"] == "callback" and (
            before.callbacks != after.callbacks
        )
        self._store.is_fork = bool(changes) or other_stoppers
        return self._store

    def _trained(self, family: Family[Any]) -> TrainedModel:
        data = type(self._config.data).model_construct(train=Given(None))
        config = self._config.model_copy(update={"data": data, "valid_sets": None})
        if self._store and (size := self._store.record["auto"].get("micro_batch")):
            config = config.model_copy(update={"micro_batch": size})
        config = with_stand_in(config, self._seen)
        code = UserCode(find_sources(config))
        position = Position.of(self._store.record) if self._store else Position()
        return TrainedModel(
            self.model, config, family, code, preparation=self._preparation, position=position
        )


def _deciding(config: ExperimentConfig) -> dict[str, Any]:
    """Less the data itself, which may be passed again in other objects."""
    settings = leaves(config.written(deciding_only=True))
    return {
        key: value.tolist() if hasattr(value, "tolist") else value
        for key, value in settings
        if not isinstance(value, Given)
    }


def _as_split(data: Any) -> Any:
    has_rule = type(data) is dict and bool(data.keys() & {"share", "where"})
    is_rule = isinstance(data, Real) or has_rule
    return data if data is None or is_rule else Given(data)


def _checked(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    known = TrainingKeywords.__annotations__
    if strays := [key for key in settings if key not in known]:
        raise ConfigError(
            "\n".join(
                f"`{key}` makes several runs, so it belongs to stoker.train"
                if key in _OF_EXPERIMENTS
                else unknown("keyword", key, [*known, "task", "positive", "directory", "verbose"])
                for key in strays
            )
        )
    if isinstance(sets := settings.get("valid_sets"), Mapping):
        return {**settings, "valid_sets": {name: Given(data) for name, data in sets.items()}}
    return settings
