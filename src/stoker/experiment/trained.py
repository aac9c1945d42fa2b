"""A trained model with its preprocessing: `stoker.load`, and what it returns."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from torch import nn

from stoker.config.compose import Overrides
from stoker.config.problems import unknown
from stoker.config.schema import ExperimentConfig
from stoker.config.scoring import Output
from stoker.config.values import is_placeholder
from stoker.engine.extraction import extractor
from stoker.engine.world import World
from stoker.errors import ConfigError, DataError
from stoker.experiment import autos
from stoker.experiment.build import Setup, build_model, prepare_data
from stoker.experiment.hardware import choose_device, running_on
from stoker.experiment.identify import identify, is_data_part, with_built_data
from stoker.experiment.plan import Job, runs_root
from stoker.experiment.saved import config_to_predict
from stoker.experiment.user_code import UserCode
from stoker.runs.folder import RunFolder, read_json
from stoker.state.randomness import borrowed_generators
from stoker.state.store import CheckpointStore
from stoker.state.weights import Weights, load_weights
from stoker.tasks.catalog import pipeline_of
from stoker.tasks.family import Pipeline, Samples


@dataclass(frozen=True)
class TrainedModel:
    """Takes raw data, in any form that the run's task does."""

    model: nn.Module
    config: ExperimentConfig
    pipeline: Pipeline
    code: UserCode
    folder: RunFolder | None = None

    def predict(self, data: Any, output: Output = "prediction") -> Any:
        """In the input's order, and in the original labels and units."""
        if output not in get_args(Output):
            raise ConfigError(f"predict: {unknown('output', output, get_args(Output))}")
        with self._ready(data, labelled=False) as (setup, samples):
            return self.pipeline.predictions(samples, setup.infer(samples), output)

    def evaluate(self, data: Any = None, *, split: str | None = None) -> dict[str, float]:
        """Scores labelled data, or one of the run's splits: by default test, or else valid."""
        with self._ready(data, labelled=True, split=split) as (setup, samples):
            return setup.score(samples)

    def extract(
        self, data: Any = None, layer: str | None = None, *, split: str | None = None
    ) -> Any:
        """The output of a named layer, or else the embeddings: what the last layer is given."""
        return self.extract_with_keys(data, layer, split=split)[0]

    def extract_with_keys(
        self, data: Any = None, layer: str | None = None, *, split: str | None = None
    ) -> tuple[Any, Any]:
        """As `extract`, with each sample's id or row where the task has one."""
        with self._ready(data, labelled=data is None, split=split) as (setup, samples):
            function = extractor(self.model, setup.task, layer)
            return setup.collect(samples, function, labelled=data is None), self.pipeline.keys(
                samples
            )

    @contextmanager
    def _ready(
        self, data: Any, *, labelled: bool, split: str | None = None
    ) -> Iterator[tuple[Setup, Samples]]:
        if data is not None and split is not None:
            raise ConfigError("give data or a split, not both")
        world = World()
        device = choose_device(self.config.device, world, self.model)
        with self.code.active(), borrowed_generators(device):
            samples = (
                self._split(split) if data is None else self.pipeline.read(data, labelled=labelled)
            )
            rules = autos.execution(self.config, self.model, samples.data, device, world)
            config = autos.settle(self.config, rules)
            with running_on(device, int(config.threads)):
                yield Setup.of(config, self.pipeline, self.model, device, world), samples

    def _split(self, name: str | None) -> Samples:
        """Built again from the config, and only from data that has not changed."""
        if self.folder is None:
            raise ConfigError("give the data to work on")
        prepared = prepare_data(self.config, self.pipeline.inputs())
        only_data = self.config.model_copy(update={"weights": None})
        identity = identify(Job(only_data))
        if self.config.builds_data:
            identity = with_built_data(identity, prepared)
        changes = identity.differences(self.folder.read())
        if changed := [text for key, text in changes.items() if is_data_part(key)]:
            raise DataError(
                f"since this run was trained, {changed[0]}, so its splits cannot be found again. "
                "Name the data to use."
            )
        name = name or next(each for each in ("test", "valid", "train") if each in prepared.splits)
        if name not in prepared.splits:
            raise ConfigError(unknown("split", name, prepared.splits))
        return prepared.splits[name]


def load(
    run: str | Path,
    overrides: Overrides = (),
    *,
    checkpoint: str | int = "best",
    model: Any = None,
    trust_code: bool = False,
    runs: str | Path | None = None,
) -> TrainedModel:
    """Opens a run folder, which is all that is needed to predict.

    `checkpoint` is "best", "last" or a step. `model` is the module, or the function that builds
    it, for a run that was given a live one. `overrides` supplies other live objects, or settings
    such as `device`.
    """
    folder = RunFolder.find(run, runs_root(runs))
    config, sources = config_to_predict(folder, overrides, trust_code=trust_code)
    config = _for_this_machine(config, folder.read()["auto"], overrides)
    if model is not None:
        config = config.model_copy(
            update={"model": config.model.model_copy(update={"type": model})}
        )
    code = UserCode(sources)
    pipeline = pipeline_of(config).restore(read_json(folder.inputs))
    with code.active(), borrowed_generators():
        module = build_model(config, pipeline)
    Weights(module).load_state_dict(_weights(folder, checkpoint))
    return TrainedModel(module.eval(), config, pipeline, code, folder)


def _for_this_machine(
    config: ExperimentConfig, resolved: Mapping[str, Any], overrides: Overrides
) -> ExperimentConfig:
    """The machine that trained is not this one; and live metrics were not saved."""
    asked = {key.partition("=")[0] for key in overrides}
    update: dict[str, Any] = dict.fromkeys({"device", "threads", "workers"} - asked, "auto")
    if config.metrics:
        update["metrics"] = [spec for spec in config.metrics if not is_placeholder(spec.type)]
    kept = {
        key: value
        for key, value in resolved.items()
        if key not in ("device", "threads", "workers", "precision")
    }
    return autos.settle(config.model_copy(update=update), kept)


def _weights(folder: RunFolder, checkpoint: str | int) -> Mapping[str, Any]:
    if checkpoint == "best" and folder.weights.exists():
        return load_weights(folder.weights)
    store = CheckpointStore(folder.checkpoints)
    if checkpoint in ("best", "last"):
        state = store.newest(repair=False)
    elif not str(checkpoint).isdecimal():
        raise ConfigError(f"checkpoint: expected best, last or a step, not {checkpoint!r}")
    elif int(checkpoint) == folder.read()["best_step"]:
        return _weights(folder, "best")
    else:
        state = store.load(int(checkpoint))
    if state is None:
        raise ConfigError(f"{folder.path} has no weights yet")
    best = state.get("best", {}).get("weights") if checkpoint == "best" else None
    weights: Mapping[str, Any] = best or state["model"] | state.get("ema", {})
    return weights
