"""Which seeds and folds of an experiment train together."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from stoker.accel import policy
from stoker.accel.dry_run import require_stackable
from stoker.accel.purity import Impure
from stoker.accel.stack import Member, Stack, StackedModel
from stoker.config.components import Reference
from stoker.config.durations import Timeline
from stoker.data.loaders import count_samples
from stoker.data.sources import IndexedBatches
from stoker.engine.freezing import Freezer, modes_kept
from stoker.errors import ConfigError, StokerError
from stoker.experiment.assembly import Built, build_step
from stoker.experiment.data_cache import size_of
from stoker.experiment.resolve import all_threads
from stoker.experiment.stages import Draft, Found, Pending, new_model, resolve
from stoker.identity.fingerprint import fingerprint
from stoker.identity.matching import OwnCodeIdentity
from stoker.identity.start import digest_weights
from stoker.state.reach import Reach
from stoker.tasks.supervised import Supervised

log = logging.getLogger(__name__)


def form_stacks(runs: Sequence[Found]) -> list[list[Pending]]:
    """A stack that was begun keeps its members, and only runs that are new form new ones."""
    plans = [plan for each in runs if (plan := each.past.autos.get("stack"))]
    planned = {name: plan for plan in plans for name in plan["members"]}
    begun: dict[str, list[Pending]] = defaultdict(list)
    new = []
    for each in runs:
        began = each.past.autos
        if plan := began.get("stack") if began else planned.get(_name(each)):
            begun[repr(plan)].append(_in_stack(resolve(each), plan))
        elif not began:
            new.append(each)
    kept = [stack for stack in begun.values() if _can_stay(stack[0])]
    return kept + (_new_stacks(new) if len(new) > 1 else [])


def alone(pending: Pending) -> Pending:
    """One that began in a stack goes on in its slot, if it can, and so keeps its bits."""
    return replace(pending, stack=None) if pending.stack and not _can_stay(pending) else pending


def build_stack(runs: Sequence[Built], cleanup: ExitStack) -> Stack | None:
    """Of members that have been restored."""
    members = [(each, each.run.backend) for each in runs if isinstance(each.run.backend, Member)]
    first, plan = runs[0].run, runs[0].pending.stack
    # One that has been changed, and goes on alone, cannot stand for the others.
    setup = next((each.setup for each, member in members if member.takes_part()), None)
    if not (setup and plan):
        return None
    size, step, timeline = len(plan["members"]), first.update, first.timeline
    kernels = policy.choose_kernels(setup, lambda: True, size)
    stacked = StackedModel(setup.model, setup.task, size, step.precision, kernels)
    as_one, joint = replace(setup, model=stacked.model), None
    if not step.needs_host and step.schedule.patience is None:  # or each has a rate of its own
        freezer = Freezer(stacked.model, None, timeline)
        joint = build_step(as_one, timeline, freezer, kernels, cleanup)
        joint.clip = replace(joint.clip, is_stacked=True)
        joint.clipped_norm = joint.clipped_norm.new_zeros(size)
    stack = Stack(
        stacked,
        [(each.run.update, member) for each, member in members],
        joint,
        plan["seed"],
        policy.capture_context(as_one),
        policy.is_captured(setup),
        policy.undisturbed_steps(setup, first.source, first.cadence, step.freezer.thaws_at),
    )
    for each, member in members:
        each.run.parts |= member.parts  # now with the compiler's state that they share
    return stack


def _can_stay(pending: Pending) -> bool:
    config = pending.draft.setup.config
    return config.stack is not False and policy.why_steps_differ(config) is None


def _in_stack(pending: Pending, plan: Mapping[str, Any]) -> Pending:
    """A stack has work for more threads than one of its members."""
    context, draft = pending.context, pending.draft
    if context.job.config.threads == "auto" and "threads" not in pending.past.autos:
        config = draft.setup.config.model_copy(update={"threads": all_threads(context.world)})
        draft = replace(draft, setup=replace(draft.setup, config=config))
    return replace(pending, draft=draft, stack=plan)


def _new_stacks(runs: Sequence[Found]) -> list[list[Pending]]:
    first = resolve(runs[0])
    draft, insists, parts = first.draft, first.context.job.config.stack is True, []
    train, is_entangled = _train(draft), bool(draft.own and draft.own.is_entangled())
    has_changers = bool(draft.own and draft.own.changing)
    reason = policy.why_not_stackable(
        draft.setup, train, has_changers=has_changers, is_entangled=is_entangled
    )
    if not (reason or insists):
        reason = policy.why_stack_is_slower(draft.setup, train, size_of(draft.prepared), len(runs))
    if not reason:
        alike: dict[Any, list[Pending]] = defaultdict(list)
        for pending in [first, *map(resolve, runs[1:])]:
            alike[_likeness(pending.draft)].append(pending)
        parts = [
            group[start : start + policy.MOST_MEMBERS]
            for group in alike.values()
            for start in range(0, len(group), policy.MOST_MEMBERS)
        ]
        trials = (_dry_run([each.draft for each in part]) for part in parts if len(part) > 1)
        reason = _side_effect(first) or next(filter(None, trials), None)
    if reason:
        if insists:
            raise ConfigError(f"stack is true, but these runs cannot be stacked: {reason}")
        log.info("The %d runs train in turn, not as a stack: %s.", len(runs), reason)
        return []
    stacks = []
    for part in parts:
        plan = {"members": list(map(_name, part)), "seed": part[0].context.job.config.seed}
        if len(part) > 1:
            stacks.append([_in_stack(each, plan) for each in part])
    if single := len(parts) - len(stacks):
        log.info("%d of the runs train alone: no other has a model and data like theirs.", single)
    return stacks


def _side_effect(first: Pending) -> str | None:
    """Runs in turn each meet what their own model's building has left, as in a global."""
    draft, setup, identity = first.draft, first.draft.setup, first.identity
    if not (draft.own and isinstance(identity, OwnCodeIdentity)):
        return None
    if draft.own.start(identity.start.chance).digest != identity.start.digest:
        return "building one run's model changes another's"
    # The first to be built is the one whose code was imported then. In turn, each would be.
    if isinstance(setup.config.model.type, Reference):
        again = new_model(first.context, setup.config, draft.prepared, setup.device)
        if digest_weights(again) != digest_weights(setup.model):
            return "importing or calling the model's code has side effects"
    return None


def _dry_run(members: Sequence[Draft]) -> str | None:
    """On the members themselves, which it leaves as they are."""
    first, batches = members[0], []
    try:
        with ExitStack() as undo:
            for member in members:
                undo.enter_context(modes_kept(member.setup.model))
                freezer = Freezer(member.setup.model, first.setup.config.freeze, Timeline(1, 1))
                undo.callback(freezer.release)
                freezer.start(0)
                with closing(member.setup.training_batches(_train(member))) as source:
                    assert isinstance(source, IndexedBatches)
                    batches.append(source.peek(0)[0])
                    if member is first:
                        last = source.peek(source.steps_per_epoch - 1)[0]
                        epochs = first.setup.resolved.epochs or 0
                        steps = first.setup.config.steps or epochs * source.steps_per_epoch
            evaluates = bool(first.prepared.validated) and first.own is not None
            setups = [each.setup for each in members]
            require_stackable(setups, batches, last, steps, evaluates=evaluates)
    except StokerError:
        raise
    except Impure as error:
        return str(error)
    except Exception as error:  # a fault in the model itself shows again when it trains alone
        return f"the model cannot be vectorised ({str(error).strip().partition('. ')[0][:200]})"
    return None


def _likeness(draft: Draft) -> Any:
    """Members differ only in their own tensors' values, so that one's code can stand for all."""
    setup = draft.setup
    # A built-in task's other attributes, such as a fold's target scale, serve evaluation alone.
    objective = setup.task.criterion if isinstance(setup.task, Supervised) else setup.task
    sizes = count_samples(_train(draft)), setup.resolved.batch_size
    own = Reach({"model": setup.model}, lazy=True).tensors.values()
    found = fingerprint([setup.model, objective], saved=[setup.model], outlined=own)
    return object() if found.doubt else (sizes, found.digest)


def _train(draft: Draft) -> Any:
    return draft.prepared.splits["train"].data


def _name(run: Found | Pending) -> str:
    assert run.context.job.place is not None
    return str(run.context.job.place.member)
