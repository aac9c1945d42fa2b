"""Wires a setup, its data and its books into a run that the loop can drive."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import torch
from torch import nn

from stoker.accel.kernels import Kernels, with_early_pooling
from stoker.callbacks.resources import Gauges
from stoker.config.durations import Timeline
from stoker.data.loaders import count_samples
from stoker.data.sources import BatchSource, IndexedBatches
from stoker.distributed.exchange import batch_norms, gathering_loss, shared_statistics
from stoker.engine.averaging import MovingAverage
from stoker.engine.cadence import Cadence
from stoker.engine.evaluate import Validation
from stoker.engine.events import HOOKS, Callbacks, implements
from stoker.engine.freezing import Freezer
from stoker.engine.optim import Phase, build_phases
from stoker.engine.precision import Precision
from stoker.engine.run import FiniteCheck, Reporter, Run
from stoker.engine.scalars import LossMeter
from stoker.engine.schedules import build_schedule, wraps_optimizer
from stoker.engine.selection import Best, Patience
from stoker.engine.step import Backpropagation, Clipping, Step, Strictness
from stoker.engine.task import TaskBuffers
from stoker.errors import ConfigError
from stoker.experiment.build import Setup
from stoker.experiment.kernels import choose_kernels
from stoker.experiment.layout import lend_channels_last
from stoker.experiment.observers import build_callbacks
from stoker.experiment.run_store import RunStore
from stoker.identity.own_code import OwnCode, callback_specs
from stoker.state.randomness import seeder
from stoker.state.seeds import derive_seed
from stoker.state.tree import Stateful, take_apart
from stoker.state.weights import Weights
from stoker.tasks.family import Samples
from stoker.tasks.scoring import find_goal


def assemble(
    setup: Setup,
    splits: Mapping[str, Samples],
    books: RunStore,
    own: OwnCode | None,
    is_pure: Callable[[BatchSource], bool],
    inexact: Callable[[str], None],
    cleanup: ExitStack,
) -> Run:
    """`cleanup` stops the workers and hands the user's objects back as they were."""
    config, world, train = setup.config, setup.world, splits["train"].data
    source = cleanup.enter_context(closing(training_batches(setup, train)))
    epoch = source.steps_per_epoch
    timeline = Timeline(config.steps or int(config.epochs or 0) * (epoch or 0), epoch)
    freezer = Freezer(setup.model, config.freeze, timeline)
    cleanup.callback(freezer.release)
    cleanup.enter_context(setup.lend_loss())
    _start_alike(setup, source)
    freezer.start(0)
    has_pure_step = partial(is_pure, source)
    lend_channels_last(setup, source, timeline.total_steps, has_pure_step, cleanup)
    step = build_step(setup, timeline, freezer, choose_kernels(setup, has_pure_step), cleanup)
    validation = _validation(setup, splits.get("valid"), step, timeline, cleanup)
    built = (
        dict(zip(callback_specs(config), build_callbacks(config), strict=True))
        if world.leads
        else {}
    )
    callbacks = Callbacks(list(built.values()))
    for close in callbacks.hooks["close"]:
        cleanup.callback(close)
    changers = {key: each for key, each in built.items() if own and key in own.changing}
    hooks = {hook for hook in HOOKS for each in changers.values() if implements(each, hook)}
    changing = world.from_leader(lambda: hooks)
    state = own.state(changers, step.phases, source, train, inexact) if own else None
    share = state.follow_leader if state and world.size > 1 else None

    weights = Weights(setup.model)
    parts = {
        "model": weights,
        "updates": step,
        **{f"optimizer/{phase.label}": phase for phase in step.phases},
        "schedule": step.schedule,
        "precision": step.precision,
        "ema": step.average,
        "window": step.tally,
        "best": validation and validation.best,
        "patience": validation and validation.patience,
        "task": setup.task,
        "task_buffers": TaskBuffers(setup.task),
        "data": source,
        "callbacks": callbacks,
        "log": books.log,
    }
    stateful: dict[str, Stateful] = {
        name: part for name, part in parts.items() if isinstance(part, Stateful)
    }
    for name in stateful.keys() & {"task", "data", "callbacks"}:
        take_apart({name: stateful[name].state_dict()})  # what cannot be saved fails before step 1

    labels = frozenset(phase.label for phase in step.phases)
    samples, gauges = _samples_per_step(setup, train, epoch), Gauges(setup.device)
    return Run(
        source,
        step,
        validation,
        FiniteCheck(step.tally, labels, weights.parameters(), source),
        Reporter(
            step, timeline, samples, books.log, callbacks, gauges, books.directory, changing, share
        ),
        books.store,
        stateful,
        timeline,
        Cadence(config, timeline),
        world,
        state,
    )


def training_batches(setup: Setup, train: Any) -> BatchSource:
    config, world = setup.config, setup.world
    size = config.batch_size if isinstance(config.batch_size, int) else None
    normalises = bool(batch_norms(setup.model))
    synced = normalises and config.sync_bn and world.size > 1
    if synced and size is not None and size < world.size:
        raise ConfigError(
            f"sync_bn needs a batch_size of at least {world.size}, one for each device"
        )
    compares = setup.task.compares_samples
    if compares and config.micro_batch is not None:
        raise ConfigError(
            "micro_batch: this task's loss compares each sample with all the others of its batch, "
            "so pieces would have fewer negatives and give another gradient. Lower batch_size, "
            "or use more devices."
        )
    if compares and size is not None and size < max(2, world.size):
        raise ConfigError(
            "batch_size: this task compares samples, so it needs two or more, and one a device"
        )
    return setup.feed().training(
        train,
        size,
        shuffle=config.shuffle is True,
        drop_last=config.drop_last is True,
        least=2 if normalises or compares else 1,
        every_rank=synced or compares,
    )


def _samples_per_step(setup: Setup, train: Any, steps_per_epoch: int | None) -> float | None:
    size = setup.config.batch_size
    if isinstance(size, int) and (steps_per_epoch is None or setup.config.drop_last is True):
        return size
    return count_samples(train) / steps_per_epoch if steps_per_epoch else None


def _start_alike(setup: Setup, source: BatchSource) -> None:
    """Gives lazy layers their shapes, and every process the first one's weights."""
    model = setup.model
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with closing(source.batches(0, 1)) as batches, torch.no_grad():
            piece = (source.peek(0) if isinstance(source, IndexedBatches) else next(batches))[0]
            seeder(setup.device)(derive_seed(setup.config.seed, "weights"))
            for phase in setup.config.optimizers or [""]:
                setup.task.loss(model.eval(), piece, *filter(None, [phase]))
    setup.world.wait_for_all()
    setup.world.follow_leader([*model.parameters(), *model.buffers()])


def build_step(
    setup: Setup, timeline: Timeline, freezer: Freezer, kernels: Kernels, cleanup: ExitStack
) -> Step:
    config, model = setup.config, setup.model
    freezer.apply(freezer.thaws_at or 0)  # the optimiser knows all that `freeze` is to thaw
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    fuse = not (is_sparse or wraps_optimizer(config.schedule))
    phases = build_phases(config, Weights(model).parameters(), fuse=fuse)
    for phase in phases:
        cleanup.callback(phase.release)
        phase.set_mode("train")
    average = MovingAverage(model, config.ema) if config.ema else None
    freezer.apply(0)
    if config.precision == "fp16" and any(phase.needs_closure for phase in phases):
        raise ConfigError("precision: fp16 cannot scale the loss of an optimiser with a closure")
    if config.sync_bn and setup.world.size > 1:
        cleanup.enter_context(shared_statistics(model, setup.world))
    precision = setup.precision()
    return Step(
        model,
        _gradients(setup, phases, precision, kernels),
        phases,
        build_schedule(config.schedule, phases, timeline),
        precision,
        freezer,
        average,
        LossMeter(setup.world),
        setup.world,
        Clipping(config.clip_value, config.clip_norm),
    )


def _gradients(
    setup: Setup, phases: list[Phase], precision: Precision, kernels: Kernels
) -> Backpropagation:
    config = setup.config
    is_split = config.micro_batch or setup.world.size > 1
    return Backpropagation(
        setup.model,
        with_early_pooling(gathering_loss(setup.task, setup.world), setup.model),
        phases,
        precision,
        setup.world,
        config.seed,
        seeder(setup.device),
        config.find_unused_parameters,
        (config.batch_size if isinstance(config.batch_size, int) else 1) if is_split else None,
        kernels,
        Strictness(setup.device),
    )


def _validation(
    setup: Setup, valid: Samples | None, step: Step, timeline: Timeline, cleanup: ExitStack
) -> Validation | None:
    if valid is None:
        return None
    config, patience = setup.config, None
    if stopping := config.early_stopping:
        patience = Patience(
            timeline.steps(stopping.patience), stopping.min_delta, stopping.relative
        )
    return Validation(
        cleanup.enter_context(closing(setup.one_pass(valid))),
        setup.evaluator(),
        Weights(setup.model),
        step.scored_weights,
        Best(find_goal(config.monitor, setup.metrics)),
        step.schedule,
        patience,
    )
