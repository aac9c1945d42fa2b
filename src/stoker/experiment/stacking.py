"""Which seeds and folds of an experiment train together."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from torch import nn

from stoker.accel.dry_run import rehearse
from stoker.accel.purity import Impure
from stoker.accel.stack import Stack
from stoker.config.components import Reference
from stoker.config.durations import Timeline
from stoker.config.writing import is_live
from stoker.data.batches import length_of
from stoker.data.loaders import count_samples
from stoker.data.sources import IndexedBatches
from stoker.engine.freezing import Freezer, modes_kept
from stoker.errors import ConfigError, StokerError
from stoker.experiment.assembly import build_step, training_batches
from stoker.experiment.capturing import is_captured, prove_pure, stage_for, undisturbed_steps
from stoker.experiment.data_cache import size_of
from stoker.experiment.kernels import choose_kernels
from stoker.experiment.regularity import has_regular_batches, irregularity
from stoker.experiment.resolve import count_weights, is_light
from stoker.experiment.session import Session
from stoker.identity.fingerprint import fingerprint
from stoker.identity.matching import OwnCodeIdentity
from stoker.state.randomness import seeder
from stoker.state.reach import Reach
from stoker.state.tree import Stateful
from stoker.tasks.supervised import Supervised

_MOST_MEMBERS = 32
_MOST_BYTES = 2 << 30  # of data, over all members
# Parameters × samples in one member's step, above which the arithmetic sets the pace anyway.
_MOST_WORK = {"cpu": 8e6, "cuda": 2e9, "mps": 2e8}

log = logging.getLogger(__name__)


def form_stacks(sessions: Sequence[Session]) -> list[list[Session]]:
    """Of unfinished runs that have been looked up, those that train together, set up and seated.

    A stack that was begun keeps its members, and only runs that are new form new ones.
    """
    seats = {name: each.seat for each in sessions if each.seat for name in each.seat["members"]}
    begun: dict[str, list[Session]] = defaultdict(list)
    for session in sessions:
        if seat := session.seat or (None if session.past.autos else seats.get(_name(session))):
            session.set_up()
            session.take_seat(seat)
            begun[repr(seat)].append(session)
    new = [session for session in sessions if not (session.seat or session.past.autos)]
    kept = [stack for stack in begun.values() if can_keep_seat(stack[0])]
    return kept + (_new_stacks(new) if len(new) > 1 else [])


def can_keep_seat(session: Session) -> bool:
    return session.job.config.stack is not False and irregularity(session.setup.config) is None


def slot_of(session: Session) -> int:
    assert session.seat is not None
    return int(session.seat["members"].index(_name(session)))


def build_stack(sessions: Sequence[Session], cleanup: ExitStack) -> Stack | None:
    """Of members that have begun."""
    first = sessions[0]
    assert first.seat is not None
    own = first.run.update
    size, seed = len(first.seat["members"]), first.seat["seed"]
    kernels = choose_kernels(first.setup, lambda: True, size)
    # One that has been changed, and goes on alone, cannot stand for the others.
    setup = next((each.setup for each in sessions if each.membership.holds()), None)
    if setup is None:
        return None
    stack = Stack(setup.model, setup.task, size, own.precision, seed, seeder(setup.device), kernels)
    cleanup.callback(stack.close)
    stacked, joint, timeline = replace(setup, model=stack.model), None, first.run.timeline
    if not own.needs_host and own.schedule.patience is None:  # or each has a rate of its own
        joint = build_step(
            stacked, timeline, Freezer(stack.model, None, timeline), kernels, cleanup
        )
        joint.clip = replace(joint.clip, is_stacked=True)
    compilations = [each.compilations["loss"] for each in sessions if each.compilations]
    shared = next((each for each in compilations if each.shape), next(iter(compilations), None))
    stack.speed_up(
        joint,
        stage_for(stacked) if is_captured(setup) else None,
        shared,
        undisturbed_steps(setup, first.run),
    )
    for session in sessions:
        stack.enrol(slot_of(session), session.run.update, session.membership)
        if shared:
            session.run.parts["compiled/loss"] = shared
    return stack


def _new_stacks(sessions: Sequence[Session]) -> list[list[Session]]:
    first = sessions[0]
    first.set_up()
    insists = first.job.config.stack is True
    reason, parts = (
        _obstacle(first) or (None if insists else _loss_of_time(first, len(sessions))),
        [],
    )
    if not reason:
        alike: dict[Any, list[Session]] = defaultdict(list)
        for session in sessions:
            session.set_up()
            alike[_likeness(session)].append(session)
        parts = [
            group[start : start + _MOST_MEMBERS]
            for group in alike.values()
            for start in range(0, len(group), _MOST_MEMBERS)
        ]
        trials = (_rehearsal(part) for part in parts if len(part) > 1)
        reason = _side_effect(first) or next(filter(None, trials), None)
    if reason:
        if insists:
            raise ConfigError(f"stack is true, but these runs cannot be stacked: {reason}")
        log.info("The %d runs train in turn, not as a stack: %s.", len(sessions), reason)
        return []
    stacks = [part for part in parts if len(part) > 1]
    if alone := len(parts) - len(stacks):
        log.info(
            "%d of the runs train alone: no other has a model and data like theirs.",
            alone,
        )
    for stack in stacks:
        seat = {"members": [_name(member) for member in stack], "seed": stack[0].job.config.seed}
        for member in stack:
            member.take_seat(seat)
    return stacks


def _obstacle(session: Session) -> str | None:
    setup, config = session.setup, session.setup.config
    observers = (*config.callbacks, *config.trackers)
    obstacles = {
        "the data is not held in tensors": not has_regular_batches(
            session.prepared.splits["train"].data
        ),
        "a callback is meant for one run at a time": any(
            spec.type == "profiler" or (is_live(spec.type) and not callable(spec.type))
            for spec in observers
        ),
        "a callback may change the model": any(not spec.is_built_in for spec in config.callbacks)
        and config.stack is not True,
        "a callback, the schedule or a metric shares state with the model or the task": bool(
            session.own and session.own.is_entangled()
        ),
        "the task has state": isinstance(setup.task, Stateful),
        "the model has lazy layers": any(map(nn.parameter.is_lazy, setup.model.parameters())),
    }
    return irregularity(config) or next((why for why, holds in obstacles.items() if holds), None)


def _loss_of_time(session: Session, members: int) -> str | None:
    setup, device = session.setup, session.device.type
    rows = min(int(setup.config.batch_size), count_samples(session.prepared.splits["train"].data))
    if not is_light(setup.model) or count_weights(setup.model) * rows > _MOST_WORK[device]:
        return "one run's step is large enough to keep the device busy"
    if size_of(session.prepared) * min(members, _MOST_MEMBERS) > _MOST_BYTES:
        return "their data would take too much memory"
    return None


def _side_effect(first: Session) -> str | None:
    """Runs in turn each meet what their own model's building has left, as in a global."""
    if not (first.own and isinstance(first.identity, OwnCodeIdentity)):
        return None
    if first.own.start(first.identity.start.chance).digest != first.identity.start.digest:
        return "building one run's model changes another's"
    # The first to be built is the one whose code was imported then. In turn, each would be.
    if isinstance(first.job.config.model.type, Reference) and not first.builds_the_same_again():
        return "importing or calling the model's code has side effects"
    return None


def _rehearsal(members: Sequence[Session]) -> str | None:
    """On the members themselves, which it leaves as they are."""
    first, config = members[0].setup, members[0].setup.config
    try:
        with ExitStack() as undo:
            batches = []
            for member in members:
                undo.enter_context(modes_kept(member.setup.model))
                freezer = Freezer(member.setup.model, config.freeze, Timeline(1, 1))
                undo.callback(freezer.release)
                freezer.start(0)
                with closing(
                    training_batches(member.setup, member.prepared.splits["train"].data)
                ) as source:
                    assert isinstance(source, IndexedBatches)
                    batches.append(source.peek(0)[0])
                    if member is members[0]:
                        last = source.peek(source.steps_per_epoch - 1)[0]
            # A short batch, and evaluation, may lead through other code.
            trials = [prove_pure(first, batches[0])]
            if length_of(last) != length_of(batches[0]):
                trials.append(prove_pure(first, last))
            if "valid" in members[0].prepared.splits and members[0].own:
                with suppress(RuntimeError):  # a loss that takes derivatives fails alone too
                    trials.append(prove_pure(first, batches[0], training=False))
            models, tasks = (
                [each.setup.model for each in members],
                [each.setup.task for each in members],
            )
            mixed = None if config.precision == "fp32" else first.precision()
            rehearse(models, tasks, batches, trials, mixed, first.device)
    except StokerError:
        raise
    except Impure as error:
        return str(error)
    except Exception as error:  # a fault in the model itself shows again when it trains alone
        return f"the model cannot be vectorised ({str(error).strip().partition('. ')[0][:200]})"
    return None


def _likeness(session: Session) -> Any:
    """Members differ only in their own tensors' values, so that one's code can stand for all."""
    setup = session.setup
    # A built-in task's other attributes, such as a fold's target scale, serve evaluation alone.
    objective = setup.task.criterion if isinstance(setup.task, Supervised) else setup.task
    sizes = count_samples(session.prepared.splits["train"].data), setup.config.batch_size
    own = Reach({"model": setup.model}, lazy=True).tensors.values()
    found = fingerprint([setup.model, objective], saved=[setup.model], outlined=own)
    return id(session) if found.doubt else (sizes, found.digest)


def _name(session: Session) -> str:
    assert session.job.place is not None
    return str(session.job.place.member)
