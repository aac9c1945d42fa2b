"""Wires a setup, its data and its books into the engine's loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from typing import Any

import torch
from torch import nn

from stoker.callbacks.resources import Gauges
from stoker.config.durations import Timeline
from stoker.data.batches import Batch
from stoker.data.sources import BatchSource, count_samples
from stoker.engine.averaging import MovingAverage
from stoker.engine.cadence import Cadence, SaveClock
from stoker.engine.events import Callbacks
from stoker.engine.flops import FlopCounter
from stoker.engine.freezing import Freezer
from stoker.engine.loop import Loop
from stoker.engine.optimizers import build_phases
from stoker.engine.parallel import batch_norms, shared_statistics
from stoker.engine.precision import Precision
from stoker.engine.reporting import Reporter
from stoker.engine.schedules import build_schedule, wraps_optimizer
from stoker.engine.selection import Best, Patience
from stoker.engine.step import Step
from stoker.engine.tally import LossTally
from stoker.engine.validation import Validation
from stoker.engine.vitals import Vitals
from stoker.errors import ConfigError
from stoker.experiment.books import Books
from stoker.experiment.build import Setup
from stoker.experiment.observers import build_callbacks
from stoker.experiment.summary import describe_model
from stoker.state.randomness import seeder
from stoker.state.seeds import derive_seed
from stoker.state.tree import Stateful, take_apart
from stoker.state.weights import Weights
from stoker.tasks.family import Samples
from stoker.tasks.scoring import find_goal


def assemble(setup: Setup, splits: Mapping[str, Samples], books: Books, cleanup: ExitStack) -> Loop:
    """`cleanup` stops the workers and hands the user's objects back as they were."""
    config, world, train = setup.config, setup.world, splits["train"].data
    source = cleanup.enter_context(closing(_training_batches(setup, train)))
    epoch = source.steps_per_epoch
    timeline = Timeline(config.steps or int(config.epochs or 0) * (epoch or 0), epoch)
    _start_alike(setup, source)
    step = _step(setup, timeline, cleanup)
    validation = _validation(setup, splits.get("valid"), step, timeline, cleanup)
    callbacks = Callbacks(
        build_callbacks(config, evaluates=validation is not None) if world.leads else []
    )
    for close in callbacks.hooks["close"]:
        cleanup.callback(close)
    take_apart({"callbacks": callbacks.state_dict()})  # what cannot be saved fails before step 1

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
        "data": source,
        "callbacks": callbacks,
        "log": books.log,
    }
    per_step = count_samples(train) / epoch if epoch else config.batch_size
    samples = (
        None
        if per_step == "auto"
        else float(config.batch_size if config.drop_last is True else per_step)
    )
    return Loop(
        source,
        step,
        _measured(step, books),
        validation,
        Vitals(
            step.tally,
            frozenset(phase.label for phase in step.phases),
            weights.parameters(),
            source,
        ),
        Reporter(
            step, timeline, samples, books.log, callbacks, Gauges(setup.device), books.directory
        ),
        books.store,
        {name: part for name, part in parts.items() if isinstance(part, Stateful)},
        timeline,
        Cadence(config, timeline),
        SaveClock(config.checkpoint.every, timeline, periodic=books.directory is not None),
        world,
    )


def _training_batches(setup: Setup, train: Any) -> BatchSource:
    config, world = setup.config, setup.world
    size = config.batch_size if isinstance(config.batch_size, int) else None
    least = 2 * world.size if batch_norms(setup.model) else 1
    if size is not None and size < least:
        if config.sync_bn and world.size > 1:
            raise ConfigError(
                f"sync_bn on {world.size} devices needs a batch_size of {least} or more"
            )
        least = 1
    shuffle, drop_last = config.shuffle is True, config.drop_last is True
    return setup.feed().training(train, size, shuffle=shuffle, drop_last=drop_last, least=least)


def _start_alike(setup: Setup, source: BatchSource) -> None:
    """Gives lazy layers their shapes, and every process the first one's weights."""
    model = setup.model
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with closing(source.batches(0, 1)) as batches, torch.no_grad():
            piece = next(batches)[0]
            seeder(setup.device)(derive_seed(setup.config.seed, "weights"))
            for phase in setup.config.optimizers or [""]:
                setup.task.loss(model.eval(), piece, *filter(None, [phase]))
    setup.world.follow_leader([*model.parameters(), *model.buffers()])


def _step(setup: Setup, timeline: Timeline, cleanup: ExitStack) -> Step:
    config, model = setup.config, setup.model
    freezer = Freezer(model, config.freeze, timeline)
    cleanup.callback(freezer.release)
    freezer.apply(freezer.thaws_at or 0)  # the optimiser must know all that will ever train
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    fuse = not (is_sparse or wraps_optimizer(config.schedule))
    phases = build_phases(config, Weights(model).parameters(), fuse=fuse)
    for phase in phases:
        cleanup.callback(phase.release)
    if config.precision == "fp16" and any(phase.needs_closure for phase in phases):
        raise ConfigError("precision: fp16 cannot scale the loss of an optimiser with a closure")
    if config.sync_bn and setup.world.size > 1:
        cleanup.enter_context(shared_statistics(model))
    loss: Any = setup.task.loss
    return Step(
        config,
        model,
        torch.compile(loss) if config.compile is True else loss,
        phases,
        build_schedule(config.schedule, phases, timeline),
        Precision(config.precision, setup.device),
        freezer,
        MovingAverage(model, config.ema) if config.ema else None,
        LossTally(setup.world),
        setup.world,
        seeder(setup.device),
        config.batch_size if isinstance(config.batch_size, int) else 1,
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
        step.average,
        Best(find_goal(config.monitor, setup.metrics)),
        step.schedule,
        patience,
    )


def _measured(step: Step, books: Books) -> Callable[[Sequence[Batch], int], None]:
    def first_update(pieces: Sequence[Batch], number: int) -> None:
        with FlopCounter() as counter:
            step(pieces, number)
        books.describe_model(describe_model(step.model, counter.total * step.world.size))

    return first_update
