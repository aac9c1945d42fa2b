"""From a config and its data to the objects that train and predict."""

import copy
from collections.abc import Mapping
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import torch
from torch import nn

from stoker.config.schema import ExperimentConfig, Resolved
from stoker.config.scoring import Output
from stoker.data.batches import Batch, Placement, has_target, inputs_and_target
from stoker.data.datasets import Sharing
from stoker.data.loaders import is_stream
from stoker.data.order import Shard
from stoker.data.own_state import reading_undone
from stoker.data.sources import BatchSource, LoaderFactory, Pass
from stoker.distributed.exchange import batch_norms
from stoker.distributed.sharding import Sharding
from stoker.distributed.world import World
from stoker.engine.evaluate import Evaluator
from stoker.engine.precision import Precision
from stoker.engine.task import Task
from stoker.errors import ConfigError
from stoker.experiment.first_look import first_look
from stoker.experiment.model_size import check_trainable, within_memory
from stoker.experiment.start_weights import read_start
from stoker.metrics.base import Metric
from stoker.metrics.decisions import Decision
from stoker.state.devices import move_attributes
from stoker.state.paging import paged_parameters
from stoker.state.randomness import borrowed_generators, seed_host, seeder
from stoker.state.seeds import derive_seed
from stoker.tasks.family import Family, Infer, Prepared, Samples
from stoker.tasks.labelled import Labelled
from stoker.tasks.layers import keep_in_full_precision
from stoker.tasks.losses import Criterion, TorchLoss
from stoker.tasks.outputs import OutputForm
from stoker.tasks.prepare import OpenData, with_valid_sets
from stoker.tasks.scoring import build_metrics, reading, wants_classes
from stoker.tasks.supervised import Skewed, Supervised


def prepare_data(config: ExperimentConfig) -> Prepared:
    start = read_start(config.weights)
    return with_valid_sets(OpenData(config).prepare(config.data, start=start), config, start)


def build_model(
    config: ExperimentConfig,
    family: Family[Any],
    trains_on: torch.device | None = None,
    shards: int = 1,
) -> nn.Module:
    # Folds that shared a start would share its luck, which their spread could not show.
    fold = getattr(config.data.test, "fold", None)
    seed_host(derive_seed(config.seed, "weights", *([] if fold is None else [fold])))
    facts = family.facts(config)
    with paged_parameters() if shards > 1 else within_memory(config, trains_on):
        model = config.model.build(family.models, facts)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"model: expected a torch.nn.Module, not a {type(model).__name__}")
    family.adapt(config, model)
    if trains_on is not None:
        check_trainable(config, model, trains_on, shards)
    return model


@dataclass(frozen=True)
class Setup:
    """A model on its device, with all that is needed to run it over data."""

    config: ExperimentConfig
    """What it left to `auto` is in `resolved`."""
    family: Family[Any]
    model: nn.Module
    task: Task
    metrics: Mapping[str, Metric]
    output: OutputForm
    """What the output means, so far as that is known. `observed` completes it."""
    device: torch.device
    world: World
    most_batches: int | None = None
    sharing: Sharing = field(default_factory=Sharing)
    sharding: Sharding | None = None

    @classmethod
    def of(
        cls,
        config: ExperimentConfig,
        family: Family[Any],
        model: nn.Module,
        device: torch.device,
        world: World,
        most_batches: int | None = None,
    ) -> "Setup":
        seed_host(derive_seed(config.seed, "task"))
        task = family.task(config)
        if isinstance(task, Labelled):
            task.meet(model)
        model.to(device)
        if config.precision != "fp32" and config.model.is_built_in:
            keep_in_full_precision(family.output_layers(model))
        _move(task, device, _float_dtype(model), config)
        metrics = build_metrics(config, task, family.facts(config), _positive(family, task))
        output = (task.stated if isinstance(task, Supervised) else OutputForm()).under(
            config.output
        )
        if output.link not in (None, "identity") and not isinstance(task, Skewed):
            raise ConfigError("output.link is for a table's skewed, positive targets. Remove it.")
        if isinstance(task, Supervised):
            output = replace(output, decision=Decision.of(dict(config), task.positive) or None)
            task.read_as(output)
        return cls(config, family, model, task, metrics, output, device, world, most_batches)

    def on(self, device: torch.device) -> "Setup":
        """The task moves there. The model is left for its sharding to move."""
        _move(self.task, device, _float_dtype(self.model), self.config)
        return replace(self, device=device)

    def observed(self, splits: Mapping[str, Samples]) -> "Setup":
        """With the output settled by a first batch. No stream is read, unless it is `valid`."""
        readable = (v for k, v in splits.items() if k == "valid" or not is_stream(v.data))
        if not self._is_open() or (samples := next(readable, None)) is None:
            return self
        loaders = replace(self.loaders(), shard=Shard(), workers=0, gather=None)
        size = self.resolved.micro_batch or self.resolved.batch_size
        size = size or self.resolved.eval_batch_size
        if self.config.micro_batch == "auto":  # how many fit is not yet known
            size = min(size, 2)
        of_samples = self.resolved.batch_size is not None
        with (
            borrowed_generators(self.device),
            reading_undone(samples.data, loaders.collate),
            closing(loaders.evaluation(samples.data, size, stream_of_samples=of_samples)) as source,
        ):
            batches = [batch for _, batch in islice(source.once(), 1)]
        return self._settled_by(batches[0], labelled=True) if batches else self

    def _is_open(self) -> bool:
        if (
            self.config.model.is_built_in
            or self.output.is_settled
            or (self.output.kind == "regression" and not isinstance(self.task, Labelled))
        ):
            return False
        return isinstance(self.task, Supervised) or wants_classes(self.config, self.metrics)

    def _settled_by(self, batch: Batch, *, labelled: bool) -> "Setup":
        expects = wants_classes(self.config, self.metrics)
        is_said = bool(self.config.output and self.config.output.kind)
        output = first_look(
            self.evaluator(),
            self.output,
            batch,
            labelled=labelled,
            expects_classes=expects,
            is_kind_given=is_said,
        )
        if isinstance(self.task, Supervised):
            self.task.read_as(output)
        return replace(self, output=output)

    def deciding(self, decision: Decision) -> "Setup":
        """The task that trained stays as it is."""
        task = copy.copy(self.task)
        assert isinstance(task, Supervised)
        task.output = replace(task.output, decision=decision)
        return replace(self, task=task, output=replace(self.output, decision=decision))

    def positive(self) -> Any:
        """The label of the class that binary metrics are about, where there are two."""
        classes = self.task.classes if isinstance(self.task, Supervised) else None
        classes = classes or getattr(self.family, "two_classes", None) or ()
        is_scored = self.output.has_classes or wants_classes(self.config, self.metrics)
        if len(classes) != 2 or self.output.kind == "multilabel" or not is_scored:
            return None
        return classes[_positive(self.family, self.task)]

    def notes(self) -> list[str]:
        """What the user should be told about the output."""
        notes, form = self.task.notes() if isinstance(self.task, Labelled) else [], self.output
        if (positive := self.positive()) is not None:
            notes.append(f"The positive class, which binary metrics are about, is {positive!r}.")
        if form.link not in (None, "identity"):
            notes.append(f"The target is skewed and never negative, so it has a {form.link} link.")
        loss = self.task.criterion if isinstance(self.task, Supervised) else None
        takes_logits = isinstance(loss, TorchLoss) and not loss.says(form.kind).values
        if isinstance(loss, TorchLoss) and takes_logits and form.values == "probabilities":
            is_softmax = form.kind == "multiclass"
            head, name = ("softmax", "cross_entropy") if is_softmax else ("sigmoid", "bce")
            notes.append(
                f"The model gives probabilities, so the loss takes them with no further {head}."
                if loss.is_by_name
                else f"The model gives probabilities, but {type(loss.function).__name__} expects "
                f"their logits. Remove the {head}, or set loss: {name}, which suits either."
            )
        return notes

    @cached_property
    def resolved(self) -> Resolved:
        return Resolved.of(self.config)

    def loaders(self, *, labelled: bool = True) -> LoaderFactory:
        config, floats = self.config, _float_dtype(self.model)
        return LoaderFactory(
            Placement(self.device, floats, config.input_dtype, config.target_dtype, labelled),
            Shard(self.world.rank, self.world.size, self.resolved.micro_batch),
            config.seed,
            self.resolved.workers,
            config.collate.bind() if config.collate else None,
            gather=self.world.gather,
            sharing=self.sharing,
            narrowing=self.task.narrowing if isinstance(self.task, Labelled) else None,
        )

    def training_batches(self, train: Any) -> BatchSource:
        config, world = self.config, self.world
        size = self.resolved.batch_size
        normalises = bool(batch_norms(self.model))
        synced = normalises and config.sync_bn and world.size > 1
        if synced and size is not None and size < world.size:
            raise ConfigError(
                f"sync_bn needs a batch_size of at least {world.size}, one for each device"
            )
        compares = self.task.compares_samples
        if compares and config.micro_batch is not None:
            raise ConfigError(
                "micro_batch: this task's loss compares each sample with all the others of its "
                "batch, so micro-batches would have fewer negatives and give another gradient. "
                "Lower batch_size, or use more devices."
            )
        if compares and size is not None and size < max(2, world.size):
            raise ConfigError(
                "batch_size: this task compares samples, so it needs two or more, and one a device"
            )
        return self.loaders().training(
            train,
            size,
            shuffle=self.resolved.shuffle,
            drop_last=self.resolved.drop_last,
            least=2 if normalises or compares else 1,
            every_rank=synced or compares,
        )

    def one_pass(self, samples: Samples, *, labelled: bool = True) -> Pass:
        size, of_samples = self.resolved.eval_batch_size, self.resolved.batch_size is not None
        return self.loaders(labelled=labelled).evaluation(
            samples.data, size, stream_of_samples=of_samples
        )

    def within(self, size: int | None) -> "Setup":
        """It evaluates at most so many samples at once."""
        if size is None or size >= self.resolved.eval_batch_size:
            return self
        return replace(self, config=self.config.model_copy(update={"eval_batch_size": size}))

    def precision(self) -> Precision:
        recurs = any(isinstance(module, nn.RNNBase) for module in self.model.modules())
        exempts = recurs or not self.config.model.is_built_in
        return Precision(self.config.precision, self.device, exempts=exempts)

    def whole_shapes(self) -> AbstractContextManager[None]:
        """For a while the parameters have them, even if they are sharded."""
        return self.sharding.engaged() if self.sharding else nullcontext()

    def lend_loss(self) -> AbstractContextManager[None]:
        """For as long as it trains, a loss of torch's has its weights on the device."""
        criterion = getattr(self.task, "criterion", None)
        return criterion.lent_to(self.device) if isinstance(criterion, TorchLoss) else nullcontext()

    def evaluator(self) -> Evaluator:
        return Evaluator(
            self.model,
            self.task,
            reading(self.metrics, self.output, self.task, _positive(self.family, self.task)),
            list(self.config.optimizers or ()),
            self.precision(),
            seeder(self.device),
            self.config.seed,
            self.world,
            self.most_batches,
            self.sharding,
        )

    def score(self, samples: Samples) -> dict[str, float]:
        with closing(self.one_pass(samples)) as source:
            return self.observed({"scored": samples}).evaluator().score(source)

    def collect(self, samples: Samples, function: Any, *, labelled: bool = False) -> Any:
        """`function(model, inputs)` over all the samples."""

        def without_target(model: nn.Module, batch: Any) -> Any:
            return function(
                model, inputs_and_target(batch)[0] if labelled and has_target(batch) else batch
            )

        with closing(self.one_pass(samples, labelled=labelled)) as source:
            return self.evaluator().collect(source, without_target)

    def infer(self, samples: Samples, *, labelled: bool = False) -> Infer:
        task = self.task
        functions = {
            "prediction": task.predict,
            "probabilities": task.probabilities,
            "raw": task.raw,
        }

        def inferred(output: Output, model: nn.Module, batch: Batch) -> Any:
            is_open = isinstance(task, Supervised) and not task.output.is_settled
            if is_open and output != "raw" and self._is_open():  # no target was ever seen
                self._settled_by(batch, labelled=False)
            return functions[output](model, batch)

        return Infer(
            lambda output: self.collect(samples, partial(inferred, output), labelled=labelled),
            self.output.decision,
        )


def _positive(family: Family[Any], task: Task) -> int:
    """The user's own Task has it from the family."""
    return task.positive if isinstance(task, Supervised) else getattr(family, "positive", 1)


def _float_dtype(model: nn.Module) -> torch.dtype:
    return next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)


def _move(task: Task, device: torch.device, floats: torch.dtype, config: ExperimentConfig) -> None:
    """A task never names a device, so the tensors and modules that it holds are moved for it."""
    if config.precision != "fp32":
        floats = torch.promote_types(floats, torch.float32)
    criteria = [held for held in vars(task).values() if isinstance(held, Criterion)]
    for criterion in criteria:
        if not isinstance(criterion, TorchLoss):
            criterion.to(device, floats)
    move_attributes(task, device, keep=[each for each in criteria if isinstance(each, TorchLoss)])
