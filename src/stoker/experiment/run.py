"""A run from its config to its result. Every process of it goes through the same stages."""

import logging
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from time import monotonic, time

from stoker.callbacks.progress import build_display
from stoker.distributed.world import World
from stoker.engine.events import Callbacks
from stoker.engine.flops import count_weights
from stoker.engine.loop import Loop, SaveClock
from stoker.engine.run import Run
from stoker.experiment import hardware
from stoker.experiment.assembly import Built, build
from stoker.experiment.console import NOTE, in_notebook, silent, verbosity
from stoker.experiment.data_cache import DataCache
from stoker.experiment.finish import describe_model, finish, report_end, report_settings, reuse
from stoker.experiment.restore import restore
from stoker.experiment.result import Result
from stoker.experiment.run_store import RunStore
from stoker.experiment.stacking import alone, build_stack, form_stacks
from stoker.experiment.stages import Context, Pending, find, identify, prepare, resolve
from stoker.identity.job import Job
from stoker.identity.own_code import has_own_code
from stoker.identity.reads import Reads
from stoker.identity.user_code import UserCode
from stoker.runs.live import telling_steps
from stoker.runs.trackers.client import Trackers, check_trackers
from stoker.state.randomness import borrowed_generators

_MANY_WEIGHTS = 50_000_000

log = logging.getLogger(__name__)


def run(
    jobs: Sequence[Job],
    stores: Sequence[RunStore],
    world: World,
    cache: DataCache,
    trackers: Trackers | None = None,
) -> list[Result | None]:
    """Trains, continues or reuses one run.

    Of several it trains those that can be stacked, and leaves the others with no result.
    `trackers` are those of a command that has more runs to come.
    """
    if world.leads:
        check_trackers(jobs[0].config.trackers, has_folder=jobs[0].place is not None)
    tracking = nullcontext(trackers) if trackers else Trackers()
    with tracking as trackers, _working_on(jobs[0], world) as reads:
        found, is_alone = [], len(jobs) == 1
        for context in Context.for_each(jobs, stores, world, cache, reads):
            prepared = prepare(context)
            identity, draft = identify(context, prepared)
            found.append(find(context, prepared, identity, draft, is_next=is_alone))

        for each in found:
            if each.past.finished:
                reuse(each, each.past.finished)
                with trackers.following():
                    _track(each.context, trackers, None)
        unfinished = [each for each in found if not each.past.finished]
        if is_alone:
            groups = [[alone(resolve(each))] for each in unfinished]
        else:
            groups = form_stacks(unfinished)

        for group in groups:
            started = monotonic()
            with trackers.following(), ExitStack() as cleanup:
                _open(group, cleanup)
                members = [build(pending, cleanup) for pending in group]
                for member in members:
                    restore(member)
                    _track(member.pending.context, trackers, member.run.step)
                _loop(members, cleanup).run()
                for member in members:
                    finish(member, is_alone=len(members) == 1)
                if len(members) == 1:
                    report_end(group[0].context, monotonic() - started)
                else:
                    report_settings([each.context for each in group])
        return world.from_leader(lambda: [store.outcome() for store in stores])


@contextmanager
def _working_on(job: Job, world: World) -> Iterator[Reads]:
    """The job's code can be imported, and what it reads is noted. The process gets its random
    state back afterwards."""
    device = hardware.choose_device(job.config.device, world, job.config.model.type)
    quiet = nullcontext() if world.leads else silent()
    reads = Reads()
    listening = reads.listening() if job.place and has_own_code(job.config) else nullcontext()
    with quiet, UserCode(job.sources).active(), borrowed_generators(device), listening:
        yield reads


def _track(context: Context, trackers: Trackers, resumed_at: int | None) -> None:
    if context.store.directory and not context.job.most_batches:  # a smoke test leaves no trace
        trackers.follow(context.store.directory, context.job.config.trackers, resumed_at)


def _open(group: Sequence[Pending], cleanup: ExitStack) -> None:
    """Claims the folders, which is the first that is written, and readies the device."""

    def inexact(reason: str) -> None:
        for each in group:
            each.context.store.inexact(reason)

    for each in group:
        family, preparation = each.draft.prepared.family, each.draft.prepared.preparation
        inputs = preparation.inputs | family.describe(each.draft.setup.model)
        preparation = replace(preparation, inputs=inputs)
        cleanup.enter_context(each.context.store.opened(each.context.job, preparation))
    setup = group[0].draft.setup
    cleanup.enter_context(hardware.running_on(setup.device, setup.resolved.threads))
    if setup.device.type == "cpu":
        is_tight = bool(setup.sharding) and count_weights(setup.model) > _MANY_WEIGHTS
        cleanup.enter_context(hardware.keeping_freed_memory(sparingly=is_tight))
    cleanup.enter_context(hardware.deterministic_kernels(setup.config.deterministic, inexact))
    cleanup.enter_context(hardware.advising_on_memory(setup.config))
    notes = (note for each in group for note in (*each.draft.prepared.notes, *each.draft.notes))
    for note in dict.fromkeys(notes):
        log.info("%s", note, extra=NOTE)


def _loop(members: Sequence[Built], cleanup: ExitStack) -> Loop:
    _announce(members)
    first, stores = members[0], {each.run: each.store for each in members}
    world, validation = first.run.world, first.run.validation
    monitored = validation.best.goal.split if validation else None
    shown = build_display(monitored, in_notebook(), verbosity()) if world.leads else []
    display = Callbacks(shown)
    for close in display.hooks["close"]:
        cleanup.callback(close)
    steps = {v.directory: partial(getattr, k, "step") for k, v in stores.items() if v.directory}
    cleanup.enter_context(telling_steps(steps))

    def describe(run: Run, flops: int) -> None:
        with first.setup.whole_shapes():
            stores[run].describe_model(describe_model(run.update.model, flops))

    every, has_folder = first.setup.config.checkpoint.every, first.store.directory is not None
    models = (run.update.model for run in stores)  # what is frozen is written only once
    weights = sum(p.numel() for model in models for p in model.parameters() if p.requires_grad)
    clock = SaveClock(every, first.run.timeline, weights, periodic=has_folder)
    job, stack = first.pending.context.job, build_stack(members)
    limit = job.config.time_limit and job.config.time_limit.seconds
    deadline = monotonic() + (job.asked_at + limit - time()) if limit else math.inf
    return Loop(list(stores), clock, world, display, describe, stack, deadline)


def _announce(members: Sequence[Built]) -> None:
    first = max(members, key=lambda each: each.run.timeline.total_steps)
    step = min(each.run.step for each in members)
    total, epoch = first.run.timeline.total_steps, first.run.timeline.steps_per_epoch
    epochs = f" ({total / epoch:.4g} epoch{'s' * (total != epoch)})" if epoch else ""
    verb = f"Continuing from step {step:,} of" if step else "Training for"
    size, device = first.run.world.size, first.setup.device
    what = f"{first.store.record['parameters']:,} parameters on "
    what += f"{size} × {device.type}" if size > 1 else str(device)
    where = first.store.directory
    if len(members) > 1 and where:
        what = f"a stack of {len(members)} runs, each of {what}"
        where = Path(os.path.commonpath([each.store.directory or where for each in members]))
    log.info(
        "%s %s steps%s: %s%s", verb, f"{total:,}", epochs, what, f", in {where}" if where else ""
    )
