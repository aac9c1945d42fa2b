"""A trained model with its preprocessing."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import numpy as np
from numpy.typing import NDArray
from torch import nn
from torch.nn.utils.parametrize import is_parametrized

from stoker.accel.kernels import all_products, suits_one_dnn
from stoker.config.problems import unknown
from stoker.config.schema import ExperimentConfig
from stoker.config.scoring import Output
from stoker.data.batches import Batch, call, cloned, length_of, map_leaves
from stoker.data.loaders import count_samples, is_stream
from stoker.data.opened import Part
from stoker.distributed.world import World
from stoker.engine.position import Position, at
from stoker.engine.task import Task
from stoker.errors import ConfigError
from stoker.experiment.build import Setup
from stoker.experiment.hardware import choose_device, running_on
from stoker.experiment.mps import CPU, DeviceTrial, needs_trial
from stoker.experiment.resolve import resolve_for_model
from stoker.experiment.saved_state import prepare_again, trained_preparation
from stoker.identity.user_code import UserCode
from stoker.runs.folder import RunFolder
from stoker.runs.listing import Run
from stoker.state.randomness import borrowed_generators
from stoker.state.weights import Weights
from stoker.tasks.catalog import given_options
from stoker.tasks.family import Family, Options, Preparation, Samples
from stoker.terminal import printable


def extractor(model: nn.Module, task: Task, layer: str | None) -> Callable[[nn.Module, Batch], Any]:
    """A function of (model, batch) for a layer's output or, without one, for the embeddings.

    A model may define those in an `extract_features` method. Otherwise they are the input of the
    last layer with weights to be called. A model whose layers see several rows for each sample
    regroups them in a method `by_sample(output, samples)`.
    """
    if layer is None and task.predicts_embeddings:
        return task.predict
    if layer is None and callable(features := getattr(model, "extract_features", None)):
        return lambda _, batch: call(features, batch)
    plain = Weights(model).plain
    layers = {plain(f"{name}.")[:-1]: module for name, module in model.named_modules()}
    if layer is not None and layer not in layers:
        raise ConfigError(unknown("layer", layer, filter(None, layers)))
    if layer is None:
        watched = [module for module in layers.values() if _has_weights(module)]
    else:
        watched = [layers[layer]]

    def extract(model: nn.Module, batch: Batch) -> Any:
        seen: list[Any] = []

        def keep(value: Any) -> None:
            seen[:] = [map_leaves(cloned, value)]  # a copy, as the next layer may work in place

        def before(_: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if given := [*inputs, *keywords.values()]:
                keep(given[0])

        hooks = [
            # Before the call, since a model with weights of its own returns after its layers do.
            module.register_forward_pre_hook(before, with_kwargs=True)
            if layer is None
            else module.register_forward_hook(lambda _, inputs, output: keep(output))
            for module in watched
        ]
        try:
            task.predict(model, batch)
        finally:
            for hook in hooks:
                hook.remove()
        if not seen:
            what = "no layer with weights is" if layer is None else f"the layer {layer!r} is not"
            raise ConfigError(f"{what} called when the model predicts")
        by_sample = getattr(model, "by_sample", None)
        return by_sample(seen[0], length_of(batch)) if callable(by_sample) else seen[0]

    return extract


def _has_weights(module: nn.Module) -> bool:
    return bool(list(module.parameters(recurse=False))) or is_parametrized(module)


if TYPE_CHECKING:
    from stoker.metrics.margins import Margins

_LONG_PASS = 100_000  # samples. A shorter one has little to gain, and keeps the bits of validation.

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainedModel:
    """Takes raw data, in any form that the run's task does."""

    model: nn.Module
    config: ExperimentConfig
    family: Family[Any]
    code: UserCode
    folder: RunFolder | None = None
    has_chosen_weights: bool = True
    preparation: Preparation | None = None
    """For one without a folder."""
    position: Position = Position()  # noqa: RUF009
    """What its task is told of the weights."""

    def __repr__(self) -> str:
        origin = f" from {printable(str(self.folder.path))}" if self.folder else ""
        return f"<TrainedModel: {type(self.model).__name__}{origin}>"

    def predict(
        self,
        data: Any,
        output: Output = "prediction",
        *,
        interval: float | None = None,
        **options: Any,
    ) -> Any:
        """In the input's order, and in the original labels and units.

        For regression, `interval=0.9` gives a DataFrame with `lower` and `upper` bounds that hold
        about 90% of true values. Further `options` are the task's own.
        """
        check_output(output)
        margins = margins_for([self], output, interval)
        options = given_options(self.config, options)
        predictions = self.predicted(self.query(data, output, options), output, margins)
        return self.answer(margins.clipped(predictions) if margins else predictions, options)

    def evaluate(self, data: Any = None, *, split: str | None = None) -> dict[str, float]:
        """Scores labelled data, or one of the run's splits: by default test, or else valid."""
        return self.evaluate_with_counts(data, split=split)[0]

    def evaluate_with_counts(
        self, data: Any = None, *, split: str | None = None
    ) -> tuple[dict[str, float], dict[str, int | None]]:
        """As `evaluate`, with how many `samples` there are and how many it has `trained_on`.

        They are None where that cannot be told.
        """
        with self.ready(data, labelled=True, split=split) as (setup, samples):
            counts: dict[str, int | None] = {"samples": None, "trained_on": None}
            if part := samples.part:
                trained = self.trained_among(part)
                count = None if trained is None else int(trained.sum())
                counts = {"samples": len(part), "trained_on": count}
                tell_trained_on(count, len(part), part)
            return setup.score(samples), counts

    def trained_among(self, part: Part) -> NDArray[np.bool_] | None:
        """The samples that it has trained on, where that can be told."""
        if part.split == "train":
            return np.ones(len(part), bool)
        return self._preparation.trained_among(part) if self._preparation else None

    @cached_property
    def _preparation(self) -> Preparation | None:
        if (folder := self.folder) is None:
            return self.preparation
        if not (folder.samples.exists() or folder.is_intact(folder.samples, folder.read())):
            log.warning("%s is missing, so samples that were trained on go unseen.", folder.samples)
            return None
        return trained_preparation(folder)

    def extract(
        self, data: Any = None, layer: str | None = None, *, split: str | None = None
    ) -> Any:
        """The output of a named layer, or else the embeddings: what the last layer is given."""
        return self.extract_with_keys(data, layer, split=split)[0]

    def extract_with_keys(
        self, data: Any = None, layer: str | None = None, *, split: str | None = None
    ) -> tuple[Any, Any]:
        """As `extract`, with each sample's id or row where the task has one."""
        with self.ready(data, labelled=data is None, split=split) as (setup, samples):
            function = extractor(self.model, setup.task, layer)
            values = setup.collect(samples, function, labelled=data is None)
            return values, self.family.keys(samples)

    def export(
        self, path: str | Path, example: Any = None, *, raw: bool = False, format: str = "onnx"
    ) -> dict[str, Any]:
        """Writes an ONNX model, checked against `predict`, and its contract, which it returns.

        The check runs on made-up data, or on an `example` in any form that `predict` takes. `raw`
        exports your own model without its task's `predict`. `format="hf"` writes a text model
        as a folder for transformers.
        """
        from stoker.inference.export import export

        return export([self], lambda members: members[0], path, example, raw=raw, format=format)

    def query(self, data: Any, output: Output, options: Options) -> Any:
        """What `ready` is given for a prediction."""
        if data is None:
            raise ConfigError("predict needs data")
        with self.code.active():
            return self.family.query(data, output, options, lambda: self._split(None))

    def predicted(self, query: Any, output: Output, margins: "Margins | None" = None) -> Any:
        with self.ready(query, labelled=False) as (setup, samples):
            found = self.family.predictions(samples, setup.infer(samples), output)
            covariates = partial(self.family.covariates, samples)
            return margins.around(found, covariates) if margins else found

    def answer(self, predictions: Any, options: Options) -> Any:
        with self.code.active():
            return self.family.answer(predictions, options)

    @contextmanager
    def ready(
        self, data: Any, *, labelled: bool, split: str | None = None
    ) -> Iterator[tuple[Setup, Samples]]:
        """The model on its device, and the data as it takes it."""
        if data is not None and split is not None:
            raise ConfigError("give data or a split, not both")
        world = World()
        device = choose_device(self.config.device, world, self.model)
        with self.code.active(), borrowed_generators(device), at(self.position):
            samples = (
                self._split(split) if data is None else self.family.read(data, labelled=labelled)
            )
            is_there = any(weight.device == device for weight in self.model.parameters())
            if needs_trial(self.config, device) and not is_there:
                trial = DeviceTrial(self.config, self.family, self.model, samples, device)
                if why := trial.of_inference(labelled=labelled):
                    log.info("%s", why)
                    device = CPU
            config = resolve_for_model(self.config, self.model, samples.data, device, world)
            with running_on(device, int(config.threads)):
                setup = Setup.of(config, self.family, self.model, device, world)
                with _kernels(setup, samples):
                    yield setup, samples

    def _split(self, name: str | None) -> Samples:
        if self.folder is None:
            raise ConfigError("give the data to work on")
        prepared = prepare_again(self.folder, self.config, self.family.inputs())
        name = name or next(each for each in ("test", "valid", "train") if each in prepared.splits)
        if name not in prepared.splits:
            raise ConfigError(unknown("split", name, prepared.splits))
        return prepared.splits[name]


def _kernels(setup: Setup, samples: Samples) -> AbstractContextManager[None]:
    least = _LONG_PASS // (100 if setup.task.has_many_tokens else 1)
    is_long = not is_stream(samples.data) and count_samples(samples.data) >= least
    is_plain = setup.device.type == "cpu" and setup.config.precision == "fp32"
    return all_products() if is_long and is_plain and suits_one_dnn() else nullcontext()


def tell_trained_on(count: int | None, total: int, part: Part) -> None:
    if count is None:
        return
    what = f"{count:,} of these {total:,} {part.source.noun}s were trained on"
    if count and part.split != "train":
        log.warning("%s, or are the same as one that was.", what)
    else:
        log.info("%s.", what)


def check_output(output: str) -> None:
    if output not in get_args(Output):
        raise ConfigError(f"predict: {unknown('output', output, get_args(Output))}")


def margins_for(
    models: Sequence[TrainedModel], output: Output, level: float | None, valid: Any = None
) -> "Margins | None":
    """For the mean of these models' predictions. Asked for first, as it may well be refused."""
    if level is None:
        return None
    from stoker.inference.intervals import held_out_errors
    from stoker.metrics.margins import Margins

    if output != "prediction":
        raise ConfigError(f"interval: this goes with predictions, and not with {output!r}")
    if not all(model.has_chosen_weights for model in models):
        raise ConfigError("interval: held-out errors are known only for the checkpoint `best`")
    runs = [Run.read("", model.folder) for model in models if model.folder]
    return Margins.of(held_out_errors([r for r in runs if r and r.is_finished], valid), level)
