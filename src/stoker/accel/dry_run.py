"""Dry runs that show what may be sped up. They leave the model as it is.

In a stack, vmap runs one copy of the model on each member's tensors. It passes over any way to a
tensor but through that copy, and it does so without a word.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from stoker.accel.audit import Audit, dry_running
from stoker.accel.draws import Draws, list_draws, make_draws
from stoker.accel.guards import Guards
from stoker.accel.kernels import Kernels
from stoker.accel.purity import Impure, Pure, require_pure
from stoker.accel.stacked_model import StackedModel, numbers_of, reach_of, stack_batches
from stoker.accel.tape import Tape
from stoker.config.schema import ExperimentConfig, Resolved
from stoker.data.batches import Batch, at_own_start, cloned, map_leaves
from stoker.distributed.world import World
from stoker.engine.freezing import modes_kept
from stoker.engine.gradients import mean_gradients
from stoker.engine.position import Position, at, with_logged
from stoker.engine.precision import Precision
from stoker.engine.task import Task, after_step_of, checked
from stoker.state.randomness import borrowed_generators, device_seeder
from stoker.state.reach import Reach, memory_of

# Of a gradient's norm. A GPU's convolutions round to 10 bits.
_TOLERANCE = {"cpu": 1e-4, "cuda": 3e-3, "mps": 3e-3}
_TRIES = 3  # rounding can flip a ReLU, but not each time
_MOST_BRANCHES = 8


class Subject(Protocol):
    """A model that is set up to train."""

    @property
    def config(self) -> ExperimentConfig: ...
    @property
    def resolved(self) -> Resolved: ...
    @property
    def model(self) -> nn.Module: ...
    @property
    def task(self) -> Task: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def world(self) -> World: ...
    def precision(self) -> Precision: ...


def prove_pure(
    subject: Subject,
    batch: Batch,
    tape: Tape,
    *,
    training: bool = True,
    watcher: Audit | None = None,
    may_settle: bool = False,
) -> Pure:
    """By a trial on this batch, in the modes that the model is in, or else as in evaluation.
    The `watcher` sees its forward pass."""
    model, task, precision = subject.model, subject.task, subject.precision()

    def passes() -> None:
        for phase in subject.config.optimizers or [""]:
            with precision.autocast(), torch.set_grad_enabled(training), watcher or nullcontext():
                loss = task.loss(model, map_leaves(cloned, batch), *filter(None, [phase]))
            if training:
                mean_gradients(loss, [each for each in model.parameters() if each.requires_grad])

    with modes_kept(model):
        if not training:
            model.eval()
        prove = partial(require_pure, model, task, subject.device, tells_writes=True)
        return tape.prove(partial(prove, may_settle=may_settle), passes)


def reads_steadily(subject: Subject, batch: Batch) -> bool:
    """Whether what a pass reads of its tensors is likely to let one recording serve many steps.
    Raises unless it is pure from the second pass on, as no recording is made before that."""
    audit = Audit(subject.device, guards := Guards())
    prove_pure(subject, batch, Tape(), watcher=audit, may_settle=True)
    return guards.may_recur and not audit.objection


def prove_branches(
    subject: Subject, batch: Batch, steps: int, *, training: bool = True
) -> dict[Position, Pure]:
    """For each way that the Python takes in a run of so many steps."""
    numbers = range(steps if training else steps + 1)
    return _branches(partial(prove_pure, subject, batch, training=training), numbers, steps)


def _branches(prove: Callable[[Tape], Pure], numbers: range, steps: int) -> dict[Position, Pure]:
    """Each under the step in its middle, where a weight that starts or ends at zero is not."""
    found: list[tuple[Tape, Pure, list[int]]] = []
    for number in numbers:
        if known := next((taken for tape, _, taken in found if tape.holds(number)), None):
            known.append(number)
            continue
        if len(found) == _MOST_BRANCHES:
            raise Impure("what it does depends on the task's step in too many ways")
        with at(Position(number, steps)):
            found.insert(0, (tape := Tape(), prove(tape), [number]))
        if not tape.is_used:
            break
    return {Position(taken[len(taken) // 2], steps): pure for _, pure, taken in found}


def _prove_after_step(subject: Subject, tape: Tape) -> Pure:
    """A teacher starts as its student, so the values would not show which tensors it writes."""
    model, task, device = subject.model, subject.task, subject.device
    audit = Audit(device)

    def after_step() -> None:
        with torch.no_grad(), audit:
            with_logged(task.after_step, model)

    pure = tape.prove(partial(require_pure, model, task, device), after_step)
    audit.require_no_objection()
    return replace(pure, written=pure.tensors)


def require_stackable(
    members: Sequence[Subject],
    samples: Sequence[Batch],
    steps: Collection[int],
    numbers: Sequence[str],
    *,
    evaluates: bool,
) -> bool:
    """Raises where a stack would not train each as it trains alone. Says whether every step runs
    the same code. `samples` has a batch of each length, and `steps` the runs' lengths."""
    first, most = members[0], max(steps)
    # A short batch, and evaluation, may lead through other code.
    branches = [prove_branches(first, batch, most) for batch in samples]
    trials = [trial for each in branches for trial in each.values()]
    if len(set(steps)) > 1 and any(_follows_the_step(first, x, most) for x in samples):
        raise Impure("it reads the task's step or progress, and the runs differ in length")
    if evaluates:
        with suppress(RuntimeError):  # a loss that takes derivatives fails alone too
            trials += prove_branches(first, samples[0], most, training=False).values()
    if after_step_of(first.task):
        trials += _branches(partial(_prove_after_step, first), range(1, most + 1), most).values()
    precision, size = Precision("fp32", first.device), len(members)
    stack = StackedModel(first.model, first.task, size, precision, Kernels(), numbers)
    own = [reach_of(each.model).tensors for each in members]
    _require_apart(stack, own, trials)
    _require_own_numbers(stack, members, numbers, trials)
    reached = (each for trial in trials for each in trial.tensors)
    tensors = list(dict.fromkeys([*reached, *(each for held in own for each in held.values())]))
    values = [values_of(each, numbers) for each in members]
    for batch, positions in zip(samples, branches, strict=True):
        with at(Position(0, most)):
            draws = draws_of(members, values, batch, Kernels(), tensors)
        for position in positions:
            with at(position), dry_running(tensors, first.device):
                _compare_gradients(stack, members, own, values, draws, batch)
    if first.resolved.precision != "fp32":  # its kernels may have no rule for vmap
        mixed = StackedModel(first.model, first.task, size, first.precision(), Kernels(), numbers)
        with at(Position(0, most)), dry_running(tensors, first.device):
            mixed.forward_backward(_inputs(samples[-1], draws, first.device))
    return all(len(each) == 1 for each in branches)


def _follows_the_step(subject: Subject, batch: Batch, steps: int) -> bool:
    with at(Position(0, steps)):
        prove_pure(subject, batch, tape := Tape())
    return tape.is_used


def values_of(subject: Subject, numbers: Sequence[str]) -> tuple[float, ...]:
    known = numbers_of(subject.model, subject.task) if numbers else {}
    return tuple(known[path].value for path in numbers)


def draws_of(
    members: Sequence[Subject],
    values: Sequence[tuple[float, ...]],
    batch: Batch,
    kernels: Kernels,
    tensors: Sequence[Tensor],
) -> list[Draws]:
    """Each member's, on such a batch. The `tensors` that a pass may change are put back."""

    def forward(member: Subject) -> None:
        with member.precision().autocast():
            member.task.loss(member.model, at_own_start(map_leaves(cloned, batch)))

    alike = dict(zip(values, members, strict=True))  # those with the same numbers draw alike
    with dry_running(tensors, members[0].device):
        listed = {key: list_draws(partial(forward, each), kernels) for key, each in alike.items()}
    return [listed[key] for key in values]


def _inputs(batch: Batch, draws: Sequence[Draws], device: torch.device) -> tuple[Any, ...]:
    """Each member's seed is its slot."""
    seeded = [(each, slot) for slot, each in enumerate(draws)]
    return stack_batches([batch] * len(draws)), *make_draws(seeded, device_seeder(device))


def _compare_gradients(
    stack: StackedModel,
    members: Sequence[Subject],
    own: Sequence[Mapping[str, Tensor]],
    values: Sequence[Sequence[float]],
    draws: Sequence[Draws],
    batch: Batch,
) -> None:
    device = members[0].device
    seed = device_seeder(device)
    names = [name for name, each in stack.model.named_parameters() if each.requires_grad]
    trained = [[p for p in each.model.parameters() if p.requires_grad] for each in members]

    def alone(slot: int) -> list[Tensor | None]:
        seed(slot)
        member = members[slot]
        loss = checked(member.task.loss(member.model, map_leaves(torch.clone, batch)))
        return mean_gradients(loss, trained[slot])

    def next_draw() -> float:
        return torch.rand((), dtype=torch.float32, device=device).item()

    def misfits(attempt: int) -> dict[int, str]:
        """By slot, the first parameter that would get another gradient."""
        seed(attempt)
        for slot, parameters in enumerate(trained):
            # So that members differ in every layer, and none of zeros hides those before it.
            for parameter in parameters:
                parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
            stack.load(slot, own[slot], values[slot])
        inputs = _inputs(batch, draws, device)
        with borrowed_generators(device):
            untouched = next_draw()
        stacked = stack.forward_backward(inputs)[1]
        if next_draw() != untouched:
            raise Impure("it draws random numbers that depend on a tensor's values")
        found = {}
        for slot in range(len(members)):
            together = [None if each is None else each[slot] for each in stacked]
            if name := _first_difference(names, together, alone(slot), device):
                found[slot] = name
        return found

    wrong = misfits(0)
    for attempt in range(1, _TRIES):
        wrong = wrong and {slot: name for slot, name in misfits(attempt).items() if slot in wrong}
    if wrong:
        raise Impure(f"{next(iter(wrong.values()))} would get another gradient")


def _require_apart(
    stack: StackedModel, own: Sequence[Mapping[str, Tensor]], trials: Sequence[Pure]
) -> None:
    """Each tensor has one slot, and the copy no way to a member, as by a closure over `self`."""
    first: dict[Any, str] = {}
    for path, tensor in own[0].items():
        if (other := first.setdefault(memory_of(tensor), path)) != path:
            raise Impure(f"{path} and {other} share their memory")
    holders = Counter(memory for held in own for memory in set(map(memory_of, held.values())))
    for trial in trials:
        written = set(map(id, trial.written))
        for path, tensor in trial.reach.tensors.items():
            if id(tensor) in written and holders[memory_of(tensor)] != 1:
                raise Impure(f"the step changes {path}, which all the runs share")
    for path, tensor in _reach_in_pass(stack, trials).tensors.items():
        if 0 < holders[memory_of(tensor)] < len(own):
            raise Impure(f"{path} would be one member's for all")


def _require_own_numbers(
    stack: StackedModel, members: Sequence[Subject], numbers: Sequence[str], trials: Sequence[Pure]
) -> None:
    """The gradients would not show another's number until it matters, as a limit does late."""
    if not numbers:
        return
    reached = {id(names.owner) for names in _reach_in_pass(stack, trials).names}
    lent = numbers_of(stack.model, stack.task)
    for own in (numbers_of(each.model, each.task) for each in members):
        for path in numbers:
            if own[path].holder is not lent[path].holder and id(own[path].holder) in reached:
                raise Impure(f"{path} would be one member's for all")


def _reach_in_pass(stack: StackedModel, trials: Sequence[Pure]) -> Reach:
    reach = Reach({"model": stack.model, "task": stack.task}, lazy=True)
    for function in reach.functions:  # which grows meanwhile
        if any(function.__code__ in trial.code for trial in trials):
            reach.open(function)
    return reach


def _first_difference(
    names: Sequence[str],
    found: Sequence[Tensor | None],
    expected: Sequence[Tensor | None],
    device: torch.device,
) -> str | None:
    whole = sum(each.norm().item() ** 2 for each in expected if each is not None) ** 0.5
    if not math.isfinite(whole):
        return None  # that member fails, alone or not
    for name, one, other in zip(names, found, expected, strict=True):
        if one is None or other is None:
            if one is not other:
                return name
        # A gradient that should be zero, as that of a bias before BatchNorm, is all rounding.
        elif not (one - other).norm().item() <= _TOLERANCE[device.type] * (
            other.norm().item() + whole / 10
        ):
            return name
    return None
