"""Takes sessions through the loop: one alone, or the members of a stack together."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from time import monotonic
from typing import Any

from stoker.distributed.world import World
from stoker.engine.cadence import SaveClock
from stoker.engine.events import Callbacks
from stoker.engine.loop import Loop
from stoker.engine.run import Run
from stoker.experiment.console import silent
from stoker.experiment.data_cache import DataCache
from stoker.experiment.ending import finish, report_end
from stoker.experiment.hardware import (
    advising_on_memory,
    choose_device,
    deterministic_kernels,
    keeping_freed_memory,
    running_on,
)
from stoker.experiment.observers import build_display
from stoker.experiment.plan import Job
from stoker.experiment.result import Result
from stoker.experiment.run_store import RunStore
from stoker.experiment.session import Session
from stoker.experiment.stacking import build_stack, can_keep_seat, slot_of
from stoker.experiment.summary import describe_model
from stoker.identity.own_code import has_own_code
from stoker.identity.reads import Reads
from stoker.identity.user_code import UserCode
from stoker.state.randomness import borrowed_generators
from stoker.tasks.family import Family

log = logging.getLogger(__name__)


@contextmanager
def working_on(job: Job, world: World) -> Iterator[Reads]:
    """The job's code can be imported, and what it reads is noted. The process gets its random
    state back afterwards."""
    device = choose_device(job.config.device, world, job.config.model.type)
    quiet = nullcontext() if world.leads else silent()
    reads = Reads()
    listening = reads.listening() if job.place and has_own_code(job.config) else nullcontext()
    with quiet, UserCode(job.sources).active(), borrowed_generators(device), listening:
        yield reads


def run_session(
    job: Job, books: RunStore, world: World, shelf: DataCache
) -> tuple[Result, Family[Any] | None]:
    """Trains, continues or reuses one run."""
    with working_on(job, world) as reads:
        session = Session(job, books, world, shelf, reads)
        session.look()
        if result := session.past.finished:
            session.reuse(result)
            return result, session.prepared.pipeline if job.config.builds_data else None
        session.set_up()
        if session.seat and not can_keep_seat(session):
            session.seat = None
        train_together([session])
        return world.from_leader(session.books.result), session.prepared.pipeline


def train_together(sessions: Sequence[Session]) -> None:
    """Where there are several, one that diverges is recorded as failed and the rest finish."""
    first = sessions[0]
    config, started = first.setup.config, monotonic()

    def inexact(reason: str) -> None:
        for session in sessions:
            session.books.inexact(reason)

    with ExitStack() as cleanup:
        for session in sessions:
            session.open(cleanup)
            cleanup.push(session.leave)
        cleanup.enter_context(running_on(first.device, int(config.threads)))
        if first.device.type == "cpu":
            cleanup.enter_context(keeping_freed_memory())
        cleanup.enter_context(deterministic_kernels(config.deterministic, inexact))
        cleanup.enter_context(advising_on_memory(config))
        notes = (note for each in sessions for note in (*each.prepared.notes, *each.notes))
        for note in dict.fromkeys(notes):
            log.info("%s", note)
        for session in sessions:
            session.begin(cleanup)
        _announce(sessions)
        _loop(sessions, cleanup).run()
        for session in sessions:
            if (error := session.run.error) and len(sessions) == 1:
                raise error
            if error:
                log.warning("%s failed: %s", session.books.directory, error)
                session.books.update(status="failed", error=str(error))
            else:
                finish(
                    session.run, session.setup, session.prepared, session.books, session.note_end
                )
        if len(sessions) == 1:
            report_end(first.books.record, monotonic() - started)
            if first.books.directory and not first.job.most_batches:
                log.info("Results are in %s", first.books.directory)


def _loop(sessions: Sequence[Session], cleanup: ExitStack) -> Loop:
    first, books = sessions[0], {session.run: session.books for session in sessions}
    evaluates = first.run.validation is not None
    display = Callbacks(build_display(evaluates=evaluates) if first.world.leads else [])
    for close in display.hooks["close"]:
        cleanup.callback(close)

    def describe(run: Run, flops: int) -> None:
        books[run].describe_model(describe_model(run.update.model, flops))

    every, has_folder = first.setup.config.checkpoint.every, first.books.directory is not None
    weights = sum(each.record["parameters"] for each in books.values())
    loop = Loop(
        list(books),
        SaveClock(every, first.run.timeline, weights, periodic=has_folder),
        first.world,
        display,
        describe,
    )
    if first.seat:
        loop.stack = build_stack(sessions, cleanup)
        loop.slots = {session.run: slot_of(session) for session in sessions}
    return loop


def _announce(sessions: Sequence[Session]) -> None:
    first, step = sessions[0], min(session.run.step for session in sessions)
    total, epoch = first.run.timeline.total_steps, first.run.timeline.steps_per_epoch
    epochs = f" ({total / epoch:.4g} epoch{'s' * (total != epoch)})" if epoch else ""
    verb = f"Continuing from step {step:,} of" if step else "Training for"
    device = f"{first.world.size} × {first.device.type}" if first.world.size > 1 else first.device
    what = f"{first.books.record['parameters']:,} parameters on {device}"
    where = first.books.directory
    if len(sessions) > 1 and where:
        what, where = f"a stack of {len(sessions)} runs, each of {what}", where.parent
    log.info(
        "%s %s steps%s: %s%s", verb, f"{total:,}", epochs, what, f", in {where}" if where else ""
    )
