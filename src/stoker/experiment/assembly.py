"""Wires a pending run into one that the loop can drive."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from stoker.accel import policy
from stoker.accel.kernels import Kernels
from stoker.accel.layers import with_faster_layers
from stoker.callbacks.profiler import Profiler
from stoker.callbacks.resources import Gauges
from stoker.config.durations import Timeline
from stoker.config.problems import unknown
from stoker.data.loaders import count_samples
from stoker.data.sources import BatchSource, IndexedBatches, Pass
from stoker.distributed.exchange import join_rows, shared_statistics
from stoker.distributed.world import World
from stoker.engine.averaging import MovingAverage, exponential, plain_after
from stoker.engine.evaluate import Validation
from stoker.engine.events import HOOKS, Callback, Callbacks, implements
from stoker.engine.freezing import Freezer
from stoker.engine.gradients import Clipping, Strictness
from stoker.engine.halving import Halving, HalvingPass
from stoker.engine.optim import build_phases
from stoker.engine.position import Position, at
from stoker.engine.run import Cadence, FiniteCheck, Reporter, Run
from stoker.engine.scalars import LossMeter
from stoker.engine.schedules import build_schedule, wraps_optimizer
from stoker.engine.selection import Best, Patience
from stoker.engine.sharded import ShardedState, ShardedStep
from stoker.engine.step import Step
from stoker.engine.task import Loss, Task, TaskBuffers, after_step_of, modules_of
from stoker.errors import ConfigError
from stoker.experiment.blocks import check_shared
from stoker.experiment.build import Setup
from stoker.experiment.run_store import RunStore
from stoker.experiment.stages import Pending
from stoker.experiment.traces import Traces
from stoker.identity.own_code import callback_specs
from stoker.state.randomness import seeder
from stoker.state.seeds import derive_seed
from stoker.state.tree import Stateful, take_apart
from stoker.state.weights import Weights
from stoker.tasks.family import Prepared, Samples
from stoker.tasks.scoring import find_goal

_CALLBACKS = {"profiler": Profiler}


@dataclass(frozen=True)
class Built:
    pending: Pending
    run: Run
    traces: Traces
    compiles: bool
    is_pure: bool | None
    """None where nothing has depended on it."""

    @property
    def setup(self) -> Setup:
        halving = self.run.update.halving
        return self.pending.draft.setup.within(halving.size if halving else None)

    @property
    def store(self) -> RunStore:
        return self.pending.context.store


def build(pending: Pending, cleanup: ExitStack) -> Built:
    """`cleanup` stops the workers and hands the user's objects back as they were."""
    setup, own, store = pending.draft.setup, pending.draft.own, pending.context.store
    config, world, splits = setup.config, setup.world, pending.draft.prepared.splits
    train, traces, began = splits["train"].data, Traces(pending), pending.past.autos
    last = cleanup.enter_context(ExitStack())

    source = cleanup.enter_context(closing(setup.training_batches(train)))
    epoch = source.steps_per_epoch
    timeline = Timeline(count_steps(setup, source), epoch)
    sets = pending.draft.prepared.validated
    cadence, steps = Cadence(config, timeline, validates=bool(sets)), timeline.total_steps

    cleanup.enter_context(at(Position(0, steps)))
    freezer = Freezer(setup.model, config.freeze, timeline)
    cleanup.callback(freezer.release)
    cleanup.enter_context(setup.lend_loss())
    _start_alike(setup, source)
    freezer.start(0)
    known = began.get("pure", True if pending.stack else None)  # by its dry run
    shortest = pending.stack.get("steps", steps) if pending.stack else steps  # so members agree
    kernels, is_pure = policy.choose_arithmetic(setup, source, shortest, known, cleanup)
    if setup.sharding:
        cleanup.enter_context(setup.sharding.applied(is_lent=setup.model is config.model.type))
    halving = _halving(setup, source, store) if config.micro_batch == "auto" else None
    step = _build_step(setup, timeline, freezer, kernels, cleanup, halving)
    validation = _validation(setup, pending.draft.prepared, step, timeline, store, cleanup)

    callbacks, changers = _callbacks(pending, cleanup)
    hooks = {hook for hook in HOOKS for each in changers.values() if implements(each, hook)}
    changing, state = world.from_leader(lambda: hooks), None
    if own:
        state = own.state(
            changers, step.phases, source, splits, setup.device, world, pending.inexact
        )
    share = state.follow_leader if state and world.size > 1 else None
    parts = _stateful_parts(pending, step, validation, source, callbacks)
    if state:
        last.callback(traces.leave, state)

    members = len(pending.stack["members"]) if pending.stack else 1
    compiles = policy.will_compile(setup, step, source, shortest, members, began.get("compile"))
    backend = policy.choose_backend(
        setup,
        step,
        kernels,
        compiles,
        pending.slot,
        members,
        pending.inexact,
        is_watched=bool(changing or step.after_step),
        is_undisturbed=policy.undisturbed_steps(setup, source, cadence, freezer.thaws_at),
    )
    cleanup.callback(backend.close)

    labels = frozenset(phase.label for phase in step.phases)
    samples, gauges = _samples_per_step(setup, train, epoch), Gauges(setup.device)
    reporter = Reporter(
        step, timeline, samples, store.log, callbacks, gauges, store.directory, changing, share
    )
    weights, sharded = Weights(setup.model).parameters(), None
    if isinstance(step, ShardedStep):
        sharded = ShardedState(step, has_folder=check_shared(store.directory, world))
    run = Run(
        source,
        step,
        backend,
        validation,
        FiniteCheck(step.meter, labels, weights, source, step.clip.shards),
        reporter,
        store.checkpoints,
        parts | backend.parts,
        timeline,
        cadence,
        world,
        state,
        traces.before_save,
        sharded,
    )
    return Built(pending, run, traces, compiles, is_pure)


def count_steps(setup: Setup, source: BatchSource) -> int:
    return setup.config.steps or (setup.resolved.epochs or 0) * (source.steps_per_epoch or 0)


def _callbacks(pending: Pending, cleanup: ExitStack) -> tuple[Callbacks, dict[str, Any]]:
    """They run in the first process. Also gives, by key, those that may change the run."""
    setup, own = pending.draft.setup, pending.draft.own
    specs = callback_specs(setup.config) if setup.world.leads else {}
    built = {key: _checked(spec.build(_CALLBACKS)) for key, spec in specs.items()}
    callbacks = Callbacks(list(built.values()))
    for close in callbacks.hooks["close"]:
        cleanup.callback(close)
    return callbacks, {key: each for key, each in built.items() if own and key in own.changing}


def _stateful_parts(
    pending: Pending,
    step: Step,
    validation: Validation | None,
    source: BatchSource,
    callbacks: Callbacks,
) -> dict[str, Stateful]:
    """By their names in a checkpoint."""
    task = pending.draft.setup.task
    parts = {
        "model": Weights(step.model),
        "updates": step,
        "skipped": step.skipped,
        "micro_batch": step.halving,
        **{f"optimizer/{phase.label}": phase for phase in step.phases},
        "schedule": step.schedule,
        "precision": step.precision,
        "ema": step.average,
        "window": step.meter,
        "best": validation and validation.best,
        "patience": validation and validation.patience,
        "task": task,
        "task_buffers": TaskBuffers(task),
        "data": source,
        "callbacks": callbacks,
        "log": pending.context.store.log,
    }
    stateful: dict[str, Stateful] = {
        name: part for name, part in parts.items() if isinstance(part, Stateful)
    }
    for name in stateful.keys() & {"task", "data", "callbacks"}:
        take_apart({name: stateful[name].state_dict()})  # what cannot be saved fails before step 1
    return stateful


def _samples_per_step(setup: Setup, train: Any, steps_per_epoch: int | None) -> float | None:
    size = setup.resolved.batch_size
    if size and (steps_per_epoch is None or setup.resolved.drop_last):
        return size
    return count_samples(train) / steps_per_epoch if steps_per_epoch else None


def _start_alike(setup: Setup, source: BatchSource) -> None:
    """Gives lazy layers their shapes, and every process the first one's weights."""
    model = setup.model
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        with closing(source.batches(0, 1)) as batches, torch.no_grad():
            batch = (source.peek(0) if isinstance(source, IndexedBatches) else next(batches))[0]
            seeder(setup.device)(derive_seed(setup.config.seed, "weights"))
            for phase in setup.config.optimizers or [""]:
                setup.task.loss(model.eval(), batch, *filter(None, [phase]))
    setup.world.wait_for_all()
    setup.world.follow_leader([*model.parameters(), *model.buffers()])


def _build_step(
    setup: Setup,
    timeline: Timeline,
    freezer: Freezer,
    kernels: Kernels,
    cleanup: ExitStack,
    halving: Halving | None = None,
) -> Step:
    config, model = setup.config, setup.model
    freezer.apply(freezer.thaws_at or 0)  # the optimiser knows all that `freeze` is to thaw
    is_sparse = any(getattr(module, "sparse", False) is True for module in model.modules())
    fuse = not (is_sparse or wraps_optimizer(config.schedule))
    phases = build_phases(config, Weights(model).parameters(), fuse=fuse)
    for phase in phases:
        cleanup.callback(phase.release)
        phase.set_mode("train")
    average = MovingAverage(model, exponential(config.ema)) if config.ema else None
    if config.swa:
        average = MovingAverage(model, plain_after(timeline.steps(config.swa.after)))
    freezer.apply(0)
    if config.precision == "fp16" and any(phase.needs_closure for phase in phases):
        raise ConfigError("precision: fp16 cannot scale the loss of an optimiser with a closure")
    if config.sync_bn and setup.world.size > 1:
        cleanup.enter_context(shared_statistics(model, setup.world))
    is_split = config.micro_batch or setup.world.size > 1
    cadence, steps = Cadence(config, timeline, validates=True), timeline.total_steps
    kind = partial(ShardedStep, sharding=setup.sharding) if setup.sharding else Step
    return kind(
        model,
        with_faster_layers(_gathering_loss(setup.task, setup.world), model),
        phases,
        build_schedule(config.schedule, phases, timeline),
        setup.precision(),
        freezer,
        average,
        Clipping(config.clip_value, config.clip_norm, setup.world if setup.sharding else World()),
        LossMeter(setup.world),
        setup.world,
        config.seed,
        seeder(setup.device),
        Strictness(setup.device),
        config.find_unused_parameters,
        (setup.resolved.batch_size or 1) if is_split else None,
        kernels,
        after_step_of(setup.task),
        steps,
        lambda step: cadence.logs(step) or cadence.evaluates(step) or step == steps,
        torch.zeros((), device=setup.device),
        halving,
        overlaps=not (config.sync_bn or setup.task.compares_samples),
    )


def _halving(setup: Setup, source: BatchSource, store: RunStore) -> Halving:
    def record(size: int | None) -> None:
        """Whoever predicts works out `eval_batch_size` from this."""
        autos = {k: v for k, v in store.record["auto"].items() if k != "eval_batch_size"}
        store.update(auto=autos | ({"micro_batch": size} if size else {}))

    batch, world = setup.resolved.batch_size, setup.world
    modules = [setup.model, modules_of(setup.task)]
    return Halving(source, modules, world, batch and -(-batch // world.size), record)


def _validation(
    setup: Setup,
    prepared: Prepared,
    step: Step,
    timeline: Timeline,
    store: RunStore,
    cleanup: ExitStack,
) -> Validation | None:
    if not (sets := prepared.validated):
        return None
    config, weights, patience = setup.config, Weights(setup.model), None
    if stopping := config.early_stopping:
        patience = Patience(
            timeline.steps(stopping.patience), stopping.min_delta, stopping.relative
        )

    def one_pass(samples: Samples) -> Pass:
        if step.halving is None:
            return setup.one_pass(samples)
        return HalvingPass(step.halving, lambda size: setup.within(size).one_pass(samples))

    return Validation(
        {name: cleanup.enter_context(closing(one_pass(each))) for name, each in sets.items()},
        setup.evaluator(),
        weights,
        step.scored_weights,
        Best(
            find_goal(config.monitor, setup.metrics), weights.state_dict, store.checkpoints.frozen
        ),
        step.schedule,
        patience,
        step.position_after,
        [cleanup.enter_context(closing(one_pass(each))) for each in prepared.bags],
    )


def _checked(callback: Any) -> Any:
    """A hook with another library's name would otherwise never be called."""
    title = type(callback).__name__
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
            raise ConfigError(f"callbacks: {title} has an {unknown('hook', name, HOOKS)}")
    if not (isinstance(callback, Callback) or any(implements(callback, hook) for hook in HOOKS)):
        raise ConfigError(f"callbacks: a {title} has none of the hooks {', '.join(HOOKS)}")
    return callback


def _gathering_loss(task: Task, world: World) -> Callable[..., Loss]:
    """The task's loss for training, in which `Task.gather` reaches the other processes."""
    if world.size == 1 or not task.compares_samples:
        return task.loss

    def loss(*arguments: Any) -> Loss:
        vars(task)["_join_rows"] = partial(join_rows, world)
        try:
            return task.loss(*arguments)
        finally:
            del vars(task)["_join_rows"]

    return loss
