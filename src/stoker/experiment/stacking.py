"""Which runs train together: seeds, folds, and settings that differ only in numbers."""

import copy
import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from fractions import Fraction
from typing import Any, TypeVar

from stoker.accel import policy
from stoker.accel.dry_run import draws_of, require_stackable, values_of
from stoker.accel.purity import Impure
from stoker.accel.stack import Blueprint, Entrant, Member, Stack
from stoker.accel.stacked_model import StackedModel, numbers_of, reach_of, replaced
from stoker.config.components import Reference, leaves
from stoker.config.durations import Timeline
from stoker.config.writing import is_live, live_key
from stoker.data.batches import Batch, length_of
from stoker.data.loaders import count_samples
from stoker.data.sources import BatchSource, IndexedBatches
from stoker.distributed.launch import is_launched
from stoker.engine.freezing import Freezer, modes_kept
from stoker.errors import ConfigError, StokerError
from stoker.experiment.assembly import Built, count_steps
from stoker.experiment.data_cache import size_of
from stoker.experiment.resolve import threads_for_stack, threads_for_trial
from stoker.experiment.stages import Draft, Found, Pending, new_model, resolve
from stoker.identity.fingerprint import fingerprint
from stoker.identity.job import Job
from stoker.identity.matching import OwnCodeIdentity
from stoker.identity.own_code import has_own_code
from stoker.identity.start import digest_weights
from stoker.tasks.supervised import Supervised

T = TypeVar("T")

# Each member has its own update and its own end, so these never reach the pass that they share.
_OWN_KEYS = ("seed", "name", "clip_norm", "clip_value", "ema", "swa", "epochs", "steps")

log = logging.getLogger(__name__)


def stack_groups(jobs: Sequence[Job]) -> list[list[Job]]:
    """Those that may share a stack, going by their configs. Each job is in one group."""
    groups = []
    for alike in _grouped(jobs, lambda j: (_outline(j), _stage(j)) if _may_stack(j) else id(j)):
        # Where there are too many, those of one fold stay together: they have the same shapes.
        by_fold = _grouped(alike, lambda job: getattr(job.config.data.test, "fold", None))
        groups += _even_parts([job for fold in by_fold for job in fold])
    order = {id(job): place for place, job in enumerate(jobs)}
    ordered = [sorted(group, key=lambda job: order[id(job)]) for group in groups]
    return sorted(ordered, key=lambda group: order[id(group[0])])


def _may_stack(job: Job) -> bool:
    return bool(job.place) and job.config.stack is not False and not is_launched(job.config)


def _stage(job: Job) -> Hashable:
    """Trials with and without dropout make two stacks, which can so train side by side."""
    model = leaves(dict(job.config.model.arguments)) if job.rung else ()
    return job.rung, frozenset(key for key, value in model if type(value) is float and not value)


def _outline(job: Job) -> Hashable:
    """Its config, less all that members may differ in."""
    config = job.config
    own = {*_OWN_KEYS, "early_stopping"}
    own |= {"schedule"} if config.schedule is None or config.schedule.is_built_in else set()
    written = {key: value for key, value in config.written().items() if key not in own}
    if config.optimizer and config.optimizer.is_built_in:
        written["optimizer"] = config.optimizer.type
    outline = {}
    for key, value in leaves(written):
        is_rate = type(value) is float or (type(value) is int and value == 0)
        if key.endswith(".fold") or (is_rate and key.startswith(("model.", "loss.", "task."))):
            continue
        outline[key] = live_key(value) if is_live(value) else repr(value)
    return frozenset(outline.items())


def form_stacks(runs: Sequence[Found]) -> list[list[Pending]]:
    """A stack that was begun keeps its members, and only runs that are new form new ones."""
    plans = [plan for each in runs if (plan := each.past.autos.get("stack"))]
    planned = {name: plan for plan in plans for name in plan["members"]}
    begun, new = [], []
    for each in runs:
        if "stack" in each.past.autos:
            begun.append(resolve(each))
        elif each.past.autos:
            continue
        elif plan := planned.get(name := _name(each.context.job)):  # a kill came before its record
            begun.append(_in_stack(resolve(each), plan | {"slot": plan["members"].index(name)}))
        else:
            new.append(each)
    stacks = _grouped(filter(_can_stay, begun), _stack_of)
    for alike in _grouped(new, lambda each: _outline(each.context.job)):
        stacks += _new_stacks(alike) if len(alike) > 1 else []
    return stacks


def _stack_of(pending: Pending) -> Hashable:
    """Names alone would not do: a setting keeps its name when the config is edited."""
    assert pending.stack is not None
    setup, differing = pending.draft.setup, pending.stack.get("numbers", ())
    numbers = numbers_of(setup.model, setup.task).items()
    shared = tuple(each.value for path, each in numbers if path not in differing)
    return repr({**pending.stack, "slot": None}), _outline(pending.context.job), repr(shared)


def alone(pending: Pending) -> Pending:
    """One that began in a stack goes on in its slot, if it can, and so keeps its bits."""
    if pending.stack:
        return pending if _can_stay(pending) else replace(pending, stack=None)
    job = pending.context.job
    if job.rung and not has_own_code(job.config):
        return _on_threads(pending, threads_for_trial(pending.draft.setup))
    return pending


def build_stack(runs: Sequence[Built]) -> Stack | None:
    """Of members that have been restored. One that has been changed goes on alone."""
    going = [
        (each, member)
        for each in runs
        if isinstance(member := each.run.backend, Member)
        if member.takes_part() and not each.run.done
    ]
    if not (going and (plan := going[0][0].pending.stack)):
        return None
    first, setups = going[0][0], [each.setup for each, _ in going]
    setup, numbers, samples = setups[0], plan.get("numbers", ()), _samples(first.run.source)
    values = [values_of(each, numbers) for each in setups]
    changed = [tensor for each in setups for tensor in reach_of(each.model).tensors.values()]
    kernels = policy.choose_kernels(setup, lambda: True)
    draws = {length_of(x): draws_of(setups, values, x, kernels, changed) for x in samples}
    entrants = [
        Entrant(each.run.update, member, values[n], {k: own[n] for k, own in draws.items()})
        for n, (each, member) in enumerate(going)
    ]
    if "seed" in plan:
        for each, _ in going:
            each.pending.inexact("an earlier Stoker began its stack, which drew other numbers")
    shrinks = plan.get("shrinks") and policy.may_shrink(setup, first.compiles)
    stack = Stack(_blueprint([each for each, _ in going], samples if shrinks else ()), entrants)
    for each, member in going:
        each.run.parts |= member.parts  # now with the compiler's state that they share
    return stack


def _blueprint(members: Sequence[Built], samples: Sequence[Batch]) -> Blueprint:
    setup, plan = members[0].setup, members[0].pending.stack
    assert plan is not None
    whole, model = len(plan["members"]), copy.deepcopy(setup.model)
    kernels, numbers = policy.choose_kernels(setup, lambda: True, whole), plan.get("numbers", ())
    runs = [each.run for each in members]
    by_length = {run.timeline.total_steps: run for run in runs}.values()
    quiet = [policy.undisturbed_steps(setup, run.source, run.cadence, None) for run in by_length]

    def stacked(size: int) -> StackedModel:
        routed = replace(kernels, share=Fraction(size, whole) if samples else None)
        return StackedModel(model, setup.task, size, setup.precision(), routed, numbers)

    return Blueprint(
        whole,
        stacked,
        lambda model: policy.capture_context(replace(setup, model=model)),
        policy.is_captured(setup),
        samples,
        max(int(min(x.timeline.total_steps, x.pause_step)) - x.step for x in runs),
        policy.idle_steps_worth_shrinking(setup, whole),
        lambda step: all(is_undisturbed(step) for is_undisturbed in quiet),
        policy.most_steps_ahead(setup, whole),
    )


def _samples(source: BatchSource) -> list[Batch]:
    """A batch of each length."""
    assert isinstance(source, IndexedBatches)
    batches = [source.peek(step)[0] for step in dict.fromkeys([0, source.steps_per_epoch - 1])]
    return list({length_of(batch): batch for batch in batches}.values())


def _can_stay(pending: Pending) -> bool:
    config = pending.draft.setup.config
    return config.stack is not False and policy.why_steps_differ(config) is None


def _in_stack(pending: Pending, plan: Mapping[str, Any]) -> Pending:
    """A stack has work for more threads than one of its members."""
    threads = threads_for_stack(pending.draft.setup, len(plan["members"]))
    return replace(_on_threads(pending, threads), stack=plan)


def _on_threads(pending: Pending, threads: int) -> Pending:
    if pending.context.job.config.threads != "auto":
        return pending
    setup = pending.draft.setup
    setup = replace(setup, config=setup.config.model_copy(update={"threads": threads}))
    return replace(pending, draft=replace(pending.draft, setup=setup))


def _new_stacks(runs: Sequence[Found]) -> list[list[Pending]]:
    first = resolve(runs[0])
    draft, insists = first.draft, first.context.job.config.stack is True
    train, is_entangled = _train(draft), bool(draft.own and draft.own.is_entangled())
    has_changers = bool(draft.own and draft.own.changing)
    reason = policy.why_not_stackable(
        draft.setup, train, has_changers=has_changers, is_entangled=is_entangled
    )
    if not (reason or insists):
        reason = policy.why_stack_is_slower(draft.setup, train, size_of(draft.prepared), len(runs))
    stacks: list[list[Pending]] = []
    if not reason:
        pending = [first, *map(resolve, runs[1:])]
        if not (reason := _side_effect(first)):
            parts = [part for alike in _grouped(pending, _likeness) for part in _even_parts(alike)]
            found = [each for part in parts for each in _tried(part)]
            stacks = [each for each in found if not isinstance(each, str)]
            reason = next((each for each in found if isinstance(each, str)), None)
    if reason and insists:
        raise ConfigError(f"stack is true, but these runs cannot be stacked: {reason}")
    if (left := len(runs) - sum(map(len, stacks))) and reason:
        some = f"{left} of the" if stacks else f"The {left}"
        log.info("%s runs train one by one, not as a stack: %s.", some, reason)
    elif left:
        log.info("%d of the runs train alone: no other has a model and data like theirs.", left)
    return stacks


def _tried(members: list[Pending]) -> Iterator[list[Pending] | str]:
    """Stacks, or why there is none. What the pass cannot take apart must be the same in each."""
    if len(members) < 2:
        return
    if not isinstance(plan := _dry_run([each.draft for each in members]), str):
        plan["members"] = [_name(each.context.job) for each in members]
        yield [_in_stack(each, plan | {"slot": slot}) for slot, each in enumerate(members)]
        return
    for key in (_length, _numbers):
        if len(parts := _grouped(members, key)) > 1:
            yield from (each for part in parts for each in _tried(part))
            if any(len(part) == 1 for part in parts):
                yield f"they differ in {'length' if key is _length else 'a number'}, and {plan}"
            return
    yield plan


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


def _dry_run(members: Sequence[Draft]) -> dict[str, Any] | str:
    """On the members themselves, which it leaves as they are. Gives their plan, or the reason."""
    first, setups = members[0], [each.setup for each in members]
    known = [numbers_of(each.model, each.task) for each in setups]
    numbers = [path for path in known[0] if len({each[path].value for each in known}) > 1]
    try:
        with ExitStack() as undo:
            for setup in setups:
                undo.enter_context(modes_kept(setup.model))
                freezer = Freezer(setup.model, setup.config.freeze, Timeline(1, 1))
                undo.callback(freezer.release)
                freezer.start(0)
            source = undo.enter_context(closing(first.setup.training_batches(_train(first))))
            steps = [count_steps(each, source) for each in setups]
            evaluates = bool(first.prepared.validated) and first.own is not None
            is_even = require_stackable(
                setups, _samples(source), steps, numbers, evaluates=evaluates
            )
    except StokerError:
        raise
    except Impure as error:
        return str(error)
    except Exception as error:  # a fault in the model itself shows again when it trains alone
        return f"the model cannot be vectorised ({str(error).strip().partition('. ')[0][:200]})"
    return {"numbers": numbers, "steps": min(steps), "shrinks": is_even}


def _likeness(pending: Pending) -> Hashable:
    """Members differ only in their own tensors and numbers, so one's code can stand for all."""
    setup = pending.draft.setup
    # A built-in task's other attributes, such as a fold's target scale, serve evaluation alone.
    objective = setup.task.criterion if isinstance(setup.task, Supervised) else setup.task
    sizes = count_samples(_train(pending.draft)), setup.resolved.batch_size
    own, numbers = reach_of(setup.model).tensors.values(), numbers_of(setup.model, setup.task)
    # A rate of zero often switches its part off, and a dropout then draws nothing.
    masked = [float(bool(x.value) or x.name == "label_smoothing") for x in numbers.values()]
    with replaced(list(numbers.values()), masked):
        found = fingerprint([setup.model, objective], saved=[setup.model], outlined=own)
    return object() if found.doubt else (sizes, tuple(numbers), found.digest)


def _numbers(pending: Pending) -> Hashable:
    setup = pending.draft.setup
    return tuple(each.value for each in numbers_of(setup.model, setup.task).values())


def _length(pending: Pending) -> Hashable:
    return pending.draft.setup.config.steps, pending.draft.setup.resolved.epochs


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _even_parts(items: list[T]) -> list[list[T]]:
    size = -(-len(items) // -(-len(items) // policy.MOST_MEMBERS))
    return [items[start : start + size] for start in range(0, len(items), size)]


def _train(draft: Draft) -> Any:
    return draft.prepared.splits["train"].data


def _name(job: Job) -> str:
    assert job.place is not None
    return f"{job.place.base.name}/{job.place.member}"
