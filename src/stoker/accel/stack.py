"""Several runs of one architecture, whose forward and backward passes are taken as one.

Each member keeps its own model, optimiser, schedule and folder, and has its own update. Its
tensors just live in one slot of the stack's while it takes part. Nothing in a slot touches
another, so members may stop, leave, diverge or catch up after a kill on their own.

A member's bits are those of its slot in the stack that it began in. A smaller stack takes that
one's place only after it has given the same bits.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import filterfalse
from operator import is_
from typing import Any

import torch
from torch import Tensor, nn

from stoker.accel.audit import LossAndGradients
from stoker.accel.capture import Capture, CaptureContext, Update
from stoker.accel.compiling import Compilation
from stoker.accel.draws import Draws, make_draws
from stoker.accel.kernels import Remainders
from stoker.accel.stacked_model import StackedModel, reach_of, stack_batches
from stoker.accel.stacked_update import Seat, StackedUpdate
from stoker.data.batches import Batch, length_of, tensors_of
from stoker.engine.position import POSITION, Position
from stoker.engine.step import Backend, Step
from stoker.engine.task import Loss
from stoker.errors import TrainingError
from stoker.state.attributes import WIDEST
from stoker.state.randomness import borrowed_generators, device_seeder
from stoker.state.reach import Reach
from stoker.state.seeds import derive_seed
from stoker.state.snapshot import Snapshot

_WATCH_AFTER = 2  # batches of one shape: it will come again, and vmap is slow
_TRIES = 3
_AHEAD_BYTES = 8 << 20  # of batches that wait


class Member(Backend):
    """Finds its gradients ready when it asks. One whose model is changed goes on alone."""

    def __init__(self, slot: int, compilation: Compilation | None) -> None:
        """`slot` is the one that it began in."""
        super().__init__()
        self.slot, self.compilation = slot, compilation
        self.parts = {"in_stack": self} | ({"compiled/loss": compilation} if compilation else {})
        self.tensors: dict[str, Tensor] = {}
        self.loss: Loss | None = None
        """Of the step that the stack has just taken for it."""
        self.is_updated = False
        """Whether the stack has applied the gradients too."""
        self._is_unchanged: Callable[[], bool] = lambda: True
        self._has_left = False

    def whole_step(self, batch: Batch, number: int) -> Loss | None:
        return self.loss if self.is_updated else None

    def found_gradients(self) -> Loss | None:
        return self.loss

    def watch(self, model: nn.Module, paths: Iterable[str]) -> None:
        reach = reach_of(model)
        self._is_unchanged = Snapshot(reach).watch()
        self.tensors = {path: reach.tensors[path] for path in paths} if self.takes_part() else {}

    def takes_part(self, places: Iterable[Tensor] = ()) -> bool:
        """A callback may also have given a weight other memory than its place in the stack."""
        pairs = zip(self.tensors.values(), places, strict=False)
        has_moved = any(own.data_ptr() != place.data_ptr() for own, place in pairs)
        self._has_left = self._has_left or has_moved or not self._is_unchanged()
        return not self._has_left

    def state_dict(self) -> bool:
        return self.takes_part()

    def load_state_dict(self, takes_part: bool) -> None:
        self._has_left = not takes_part

    def close(self) -> None:
        self.parts = {}


@dataclass(frozen=True, eq=False)
class Entrant:
    """A run that has steps left to take."""

    step: Step
    member: Member
    numbers: Sequence[float]
    draws: Mapping[int, Draws]
    """By the length of the batch."""


@dataclass(frozen=True)
class Blueprint:
    size: int
    """Of the stack that the members began in."""
    stacked: Callable[[int], StackedModel]
    """Builds one of this size."""
    context: Callable[[nn.Module], CaptureContext]
    is_captured: bool
    samples: Sequence[Batch]
    """A batch of each length, on which a smaller stack is tried. With none, it never shrinks."""
    steps: int
    """That the members have left, at most."""
    idle_steps: float
    """So many steps of empty slots cost as much as trying and recording a smaller stack."""
    is_undisturbed: Callable[[int], bool]
    most_ahead: int
    """So many steps take a moment, for which a signal or the clock may wait."""


class Stack:
    def __init__(self, blueprint: Blueprint, entrants: Sequence[Entrant]) -> None:
        self._blueprint, self._going = blueprint, {each.step: each for each in entrants}
        self._whole = whole = blueprint.stacked(blueprint.size)
        self._context = blueprint.context(whole.model)
        self._seed_device = device_seeder(self._context.device)
        compilations = filter(None, [each.member.compilation for each in entrants])
        self._compilation = max(compilations, key=lambda each: bool(each.shape), default=None)
        for each in entrants:
            each.member.watch(each.step.model, whole.tensors)
            each.member.parts |= {"compiled/loss": self._compilation} if self._compilation else {}
        reach = Reach({"model": whole.model, "task": whole.task}, widest=WIDEST)
        own = set(map(id, whole.tensors.values()))
        self._shared = [each for each in reach.tensors.values() if id(each) not in own]
        self._versions, self._shares_the_same = self._writes(), Snapshot(reach).watch()
        self._inside: set[Step] = set()
        self._updated: set[Step] = set()
        self._may_join, self._most_ahead = True, 0
        self._shown: list[Tensor | None] = []  # a recording gives the same tensors each time
        self._idle, self._tried = 0, blueprint.size  # steps of empty slots; members at the last try
        self._use(whole, {each.step: each.member.slot for each in entrants})
        if (self.size - len(entrants)) * blueprint.steps > blueprint.idle_steps:
            self._shrink()
        self._record_updates(entrants)

    def step(self, due: Sequence[tuple[Step, Batch]], number: int) -> None:
        """For these members. The other slots go along, and are not looked at."""
        batches = dict(due)
        is_undisturbed = self._blueprint.is_undisturbed(number) and self._inside == batches.keys()
        if not is_undisturbed:
            if self._writes() != self._versions or not self._shares_the_same():
                raise TrainingError(
                    "something that the runs of this stack share has been changed, such as the "
                    "task, a class or a global. Set stack: false."
                )
            batches = {step: batch for step, batch in due if self._takes_part(step)}
            for step in self._inside - batches.keys():
                self._release(step)
                del self._going[step]
            for step in dict(due).keys() - batches.keys():
                self._going.pop(step, None)
        if not batches:
            return
        POSITION.set(Position(number, due[0][0].total_steps))
        self._idle += self._tried - len(self._going)
        if self._idle > self._blueprint.idle_steps:
            self._shrink()
            self._record_updates(self._going.values())
        arrived = batches.keys() - self._inside
        for step in arrived:
            self._take_in(step)
        if self._updated and self._updated != self._inside:
            self._record_updates(())
        inputs = self._inputs(batches, self._slots, self.size, number)
        (loss, found), is_updated = self._take_step(inputs, number)
        losses, self._versions = _unstacked(loss, self.size), self._writes()
        fitting = _AHEAD_BYTES // max(sum(each.nbytes for each in tensors_of(inputs)), 1)
        self._most_ahead = min(fitting, self._blueprint.most_ahead)
        for step in batches:
            member = self._going[step].member
            member.loss, member.is_updated = losses[self._slots[step]], is_updated
        # A parameter that this step did not use must have no gradient, or its optimiser moves it.
        is_shown = is_undisturbed and self._shown and all(map(is_, found, self._shown))
        self._shown = found
        for step in arrived if is_shown else batches:
            tensors = self._going[step].member.tensors
            for path, gradient in zip(self._stacked.trained_paths, found, strict=True):
                tensors[path].grad = None if gradient is None else gradient[self._slots[step]]

    def steps_ahead(self, due: Collection[Step], number: int) -> int:
        if not (self._capture and self._capture.has_played) or self._updated != set(due):
            return 0
        steps = range(number, number + self._most_ahead)
        return next(filterfalse(self._blueprint.is_undisturbed, steps), steps.stop) - number

    def run_ahead(self, due: Mapping[Step, Sequence[Batch]], first: int) -> int:
        """The members hear of these steps afterwards, while their Python is in the cache."""
        assert self._capture
        ready = [
            self._inputs(dict(zip(due, batches, strict=True)), self._slots, self.size, number)
            for number, batches in enumerate(zip(*due.values(), strict=True), first)
        ]
        losses, total = [], next(iter(due)).total_steps
        for number, inputs in enumerate(ready, first):
            POSITION.set(Position(number, total))
            self._load_scalars(number)
            seed = derive_seed(0, "stack", number)
            if not (played := self._capture(inputs, seed, undisturbed=True, only_replays=True)):
                break
            losses.append(played[0])
            for step in due:
                step.updates += 1
        for number, loss in enumerate(losses, first):
            own = _unstacked(loss, self.size)
            for step in due:
                step.meter.add(number, step.phases[0].label, own[self._slots[step]])
        self._idle += len(losses) * (self._tried - len(self._going))
        self._versions = self._writes()
        return len(losses)

    def _inputs(
        self, batches: Mapping[Step, Batch], slots: Mapping[Step, int], size: int, number: int
    ) -> tuple[Any, ...]:
        """An empty slot gets another's."""
        steps = [first := next(iter(batches))] * size
        for step in batches:
            steps[slots[step]] = step
        stacked, length = (
            stack_batches([batches[step] for step in steps]),
            length_of(batches[first]),
        )
        if not self._going[first].draws[length]:
            return (stacked,)
        own = [(self._going[x].draws[length], x.seed_of(x.phases[0], number)) for x in steps]
        return (stacked, *make_draws(own, self._seed_device))

    def _take_step(self, inputs: tuple[Any, ...], number: int) -> tuple[LossAndGradients, bool]:
        """Also says whether the members have been updated."""
        self._load_scalars(number)
        seed = derive_seed(0, "stack", number)  # only a callback may yet draw
        if self._capture and (played := self._capture(inputs, seed, undisturbed=True)):
            return played, bool(self._updated)
        self._context.seed_all(seed)
        return self._stacked.forward_backward(inputs), False

    def _load_scalars(self, number: int) -> None:
        for step in self._updated:
            step.schedule.set_rates(number)
        if self._update and not self._update.load_scalars():
            self._may_join = False
            self._record_updates([self._going[step] for step in self._updated])
            self._load_scalars(number)

    def _record_updates(self, entrants: Collection[Entrant]) -> None:
        """With the pass, for as long as just these take part. It saves their Python."""
        is_possible = self._capture and not any(each.step.needs_host for each in entrants)
        self._updated = {each.step for each in entrants} if is_possible else set()
        self._update: StackedUpdate | None = None
        if self._updated:
            seats = sorted(map(self._seat, entrants), key=lambda seat: seat.slot)
            self._update = StackedUpdate(seats, self._stacked.trained, may_join=self._may_join)
        if self._capture:
            update = self._update
            self._capture.end_with(Update(update.apply, update.tensors) if update else None)

    def _seat(self, entrant: Entrant) -> Seat:
        """An optimiser has the parameters in the order of its groups."""
        step, own = entrant.step, entrant.member.tensors
        places = {own[path]: place for place, path in enumerate(self._stacked.trained_paths)}
        return Seat(step, self._slots[step], tuple(map(places.get, step.phases[0].parameters)))

    def _writes(self) -> list[int]:
        return [tensor._version for tensor in self._shared]

    def _takes_part(self, step: Step) -> bool:
        if step not in self._going:
            return False
        stacked = self._stacked.tensors.values() if step in self._inside else ()
        return self._going[step].member.takes_part(x.data[self._slots[step]] for x in stacked)

    def _take_in(self, step: Step) -> None:
        self._inside.add(step)
        entrant, slot = self._going[step], self._slots[step]
        self._stacked.load(slot, entrant.member.tensors, entrant.numbers)
        for path, own in entrant.member.tensors.items():
            own.data = self._stacked.tensors[path].data[slot]

    def _release(self, step: Step) -> None:
        """Gives a member its tensors back, before the slot moves on without it."""
        self._inside.remove(step)
        member = self._going[step].member
        member.loss = None
        for own in member.tensors.values():
            own.data, own.grad = own.detach().clone(), None

    def _use(self, stacked: StackedModel, slots: Mapping[Step, int]) -> None:
        for step in list(self._inside):
            self._release(step)
        self.size, self._stacked, self._slots = stacked.size, stacked, slots
        self._capture: Capture | None = None
        if self._blueprint.is_captured:
            context = self._blueprint.context(stacked.model)
            self._capture = Capture(
                stacked.forward_backward, context, self._compilation, watch_after=_WATCH_AFTER
            )

    def _shrink(self) -> None:
        self._idle, self._tried = 0, len(self._going)
        size = max(len(self._going), 2)  # a single matrix goes to other kernels
        if size < self.size and self._blueprint.samples:
            smaller = self._blueprint.stacked(size)
            slots = {step: slot for slot, step in enumerate(self._going)}
            if self._gives_the_same_bits(smaller, slots):
                self._use(smaller, slots)

    def _gives_the_same_bits(self, smaller: StackedModel, slots: Mapping[Step, int]) -> bool:
        """As the whole stack. Kernels choose how they add up by their tensors' sizes."""
        whole, device = self._whole, self._context.device
        if self._stacked is whole:  # the members' tensors are in it
            whole = self._blueprint.stacked(whole.size)
        remainders = Remainders(smaller.size)
        first_slots = {step: each.member.slot for step, each in self._going.items()}

        def outcome(stacked: StackedModel, at: Mapping[Step, int], batch: Batch, n: int) -> Any:
            for step, each in self._going.items():
                stacked.load(at[step], each.member.tensors, each.numbers)
            torch.default_generator.manual_seed(n)
            for parameter in stacked.trained:  # other values at each try, and none of zeros
                parameter.data.add_(0.02 * torch.randn(parameter.shape[1:]))
            inputs = self._inputs(dict.fromkeys(self._going, batch), at, stacked.size, n)
            with remainders if stacked is smaller and not n else nullcontext():
                loss, gradients = stacked.forward_backward(inputs)
            found = [loss.total, loss.count, *(loss.terms or {}).values(), *gradients]
            taken = [at[step] for step in self._going]
            values = [*found, *(each.detach() for each in stacked.tensors.values())]
            return [each[taken] if isinstance(each, Tensor) else each for each in values]

        with borrowed_generators(device):
            for attempt in range(_TRIES):
                for batch in self._blueprint.samples:
                    found = outcome(smaller, slots, batch, attempt)
                    expected = outcome(whole, first_slots, batch, attempt)
                    if remainders.round_otherwise or not all(map(_same, found, expected)):
                        return False
        return True


def _same(one: Any, other: Any) -> bool:
    """What is not finite shows nothing, and so is not the same."""
    return torch.equal(one, other) if isinstance(one, Tensor) else bool(one == other)


def _unstacked(loss: Loss, size: int) -> list[Loss]:
    def each(values: Any) -> Any:
        if not isinstance(values, Tensor):
            return [values] * size
        return values.tolist() if values.is_cpu else values.detach().unbind()

    counts, terms = (
        each(loss.count),
        {name: each(sums) for name, sums in (loss.terms or {}).items()},
    )
    return [
        Loss(total, counts[slot], terms and {name: sums[slot] for name, sums in terms.items()})
        for slot, total in enumerate(each(loss.total))
    ]
