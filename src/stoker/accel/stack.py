"""Several runs of one architecture, whose steps are taken as one.

Each member keeps its own model, optimiser, schedule and books; its tensors just live in one slot
of the stack's while it takes part. Nothing in a slot touches another, so members may stop,
leave, diverge or catch up after a kill on their own.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stoker.accel.audit import LossAndGradients
from stoker.accel.capture import Capture, CaptureContext, Update
from stoker.accel.compiling import Compilation
from stoker.accel.kernels import Kernels
from stoker.accel.purity import Impure
from stoker.data.batches import Batch
from stoker.engine.optim import Phase
from stoker.engine.precision import Precision
from stoker.engine.step import Step, detached, mean_gradients
from stoker.engine.task import Loss, Task, checked
from stoker.errors import TrainingError
from stoker.state.attributes import WIDEST
from stoker.state.reach import Reach
from stoker.state.seeds import derive_seed
from stoker.state.snapshot import Snapshot


class StackedLinear(TorchFunctionMode):
    """Under vmap, autograd would give each weight's gradient transposed, and add the bias apart."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = func is F.linear and not kwargs and len(args) == 3 and args[2] is not None
        if (
            is_plain
            and args[0].ndim == args[1].ndim == 2
            and not torch.is_autocast_enabled(args[0].device.type)
        ):
            return _Linear.apply(*args)
        return func(*args, **(kwargs or {}))


class _Linear(torch.autograd.Function):
    """One member's layer, as vmap sees it."""

    @staticmethod
    def forward(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(values, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (values, weight), (gradient,), wanted = ctx.saved_tensors, gradients, ctx.needs_input_grad
        return (
            gradient @ weight if wanted[0] else None,
            gradient.mT @ values if wanted[1] else None,
            gradient.sum(-2) if wanted[2] else None,
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, *operands: Tensor) -> tuple[Tensor, int]:
        stacked = (
            each.expand(info.batch_size, *each.shape) if axis is None else each.movedim(axis, 0)
            for each, axis in zip(operands, in_dims, strict=True)
        )
        return _StackedLinear.apply(*stacked), 0


class _StackedLinear(_Linear):
    @staticmethod
    def forward(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """(members, batch, in), (members, out, in), (members, out) -> (members, batch, out)"""
        return torch.bmm(values, weight.mT).add_(bias[:, None])


class _PaddedEmbedding(TorchFunctionMode):
    """vmap joins the members' tables, and then spares only the first one's padding row."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.embedding and (padding := kwargs["padding_idx"]) is not None:
            indices, table = args
            return result.where(indices[..., None] != padding % len(table), result.detach())
        return result


@dataclass
class Membership:
    """Whether a run takes its steps in the stack. One whose model is changed goes on alone."""

    is_unchanged: Callable[[], bool] = lambda: True
    has_left: bool = False

    def holds(self) -> bool:
        self.has_left = self.has_left or not self.is_unchanged()
        return not self.has_left

    def state_dict(self) -> bool:
        return self.holds()

    def load_state_dict(self, holds: bool) -> None:
        self.has_left = not holds


class Stack:
    def __init__(
        self,
        model: nn.Module,
        task: Task,
        size: int,
        precision: Precision,
        seed: int,
        seed_all: Callable[[int], None],
        kernels: Kernels,
    ) -> None:
        """`model` is any one member's, in the modes that it trains in."""
        self.size = size
        self.model = copy.deepcopy(model)
        """Each tensor of its own has a first axis more: the slots."""
        self._task = task
        shared = set(map(id, _reach(model).tensors.values()))  # such as a class's
        reach = _reach(self.model)
        self._tensors = {
            path: each for path, each in reach.tensors.items() if id(each) not in shared
        }
        self._places = _places(reach, self._tensors)
        for tensor in self._tensors.values():
            tensor.data = torch.stack([tensor.detach()] * size).contiguous()
        self._precision = precision
        self._seed = seed
        self._seed_all = seed_all
        self._kernels = kernels
        paths = {tensor: path for path, tensor in self._tensors.items()}
        self._trained = {
            paths[each]: each for each in self.model.parameters() if each.requires_grad
        }
        self._gradients = {name: torch.zeros_like(tensor) for name, tensor in self._trained.items()}
        self._joint: Step | None = None
        self._capture: Capture | None = None
        self._members: dict[int, _Member] = {}
        self._seated: set[int] = set()
        self._is_undisturbed: Callable[[int], bool] = lambda step: False
        self._shared: list[Tensor] = []
        self._versions: list[int] = []
        self._shares_the_same: Callable[[], bool] = lambda: True
        self._losses: Sequence[Loss] = ()
        self._used: list[bool] = []

    def speed_up(
        self,
        joint: Step | None,
        stage: CaptureContext | None,
        compilation: Compilation | None,
        is_undisturbed: Callable[[int], bool],
    ) -> None:
        """A `joint` step over `self.model` updates all members. With a `stage` it is captured."""
        self._joint, self._is_undisturbed = joint, is_undisturbed
        reach = Reach({"model": self.model, "task": self._task}, widest=WIDEST)
        own = set(map(id, self._tensors.values()))
        self._shared = [each for each in reach.tensors.values() if id(each) not in own]
        self._versions, self._shares_the_same = self._writes(), Snapshot(reach).watch()
        update = Update(self._update, joint.tensors) if joint else None
        if stage:
            self._capture = Capture(self._derive, stage, compilation, update)

    def enrol(self, slot: int, member: Step, membership: Membership) -> None:
        """The member finds its part of the work done by the time that it asks."""
        reach = _reach(member.model)
        membership.is_unchanged = Snapshot(reach).watch()
        tensors = (
            {path: reach.tensors[path] for path in self._tensors} if membership.holds() else {}
        )
        self._members[slot] = _Member(member, membership, tensors)
        alone = member.find_gradients

        def gradients(phase: Phase, pieces: Sequence[Batch], step: int) -> Sequence[Loss]:
            return (self._losses[slot],) if slot in self._seated else alone(phase, pieces, step)

        if self._joint:
            member.captured = lambda batch, _: self._losses[slot] if slot in self._seated else None
        else:
            member.captured, member.find_gradients = None, gradients

    def step(self, due: Mapping[int, Batch], step: int) -> None:
        """For the members in these slots. The other slots go along, and are not looked at."""
        is_undisturbed = self._is_undisturbed(step) and self._seated == due.keys()
        if not is_undisturbed:
            if self._writes() != self._versions or not self._shares_the_same():
                raise TrainingError(
                    "something that the runs of this stack share has been changed, such as the "
                    "task, a class or a global. Set stack: false."
                )
            due = {slot: batch for slot, batch in due.items() if self._takes_part(slot)}
        arrived = due.keys() - self._seated
        for slot in self._seated - due.keys():
            self._release(slot)
        for slot in arrived:
            self._seat(slot)
        if not due:
            return
        batches = [
            due[slot] if slot in due else next(iter(due.values())) for slot in range(self.size)
        ]
        if joint := self._joint:
            joint.updates = step
            joint.schedule.set_rates(step)
            joint.load_scalars()
        stacked, seed = _stacked(batches), derive_seed(self._seed, "stack", step)
        captured = self._capture(stacked, seed, undisturbed=True) if self._capture else None
        loss, found = captured or self._eagerly(stacked, seed)
        self._losses, self._versions = _unstacked(loss, self.size), self._writes()
        # A parameter that this step did not use must have no gradient, or its optimiser moves it.
        used, before = [gradient is not None for gradient in found], self._used
        self._used = used
        for slot in arrived if used == before and is_undisturbed else due:
            own = self._members[slot].tensors
            for (name, gradient), is_used in zip(self._gradients.items(), used, strict=True):
                own[name].grad = gradient[slot] if is_used else None

    def close(self) -> None:
        """What refers back to the stack would keep its memory until a collection."""
        self._capture, self._members = None, {}

    def rehearse(
        self, models: Sequence[nn.Module], batches: Sequence[Batch]
    ) -> list[Tensor | None]:
        """The gradients of these members, each with the draws that a pass alone would make."""
        for slot, model in enumerate(models):
            own = _reach(model).tensors
            for path, stacked in self._tensors.items():
                stacked.data[slot].copy_(own[path].detach())
        return self._derive(_stacked(batches), randomness="same")[1]

    def _writes(self) -> list[int]:
        return [tensor._version for tensor in self._shared]

    def _takes_part(self, slot: int) -> bool:
        member = self._members[slot]
        if slot in self._seated:  # a callback may have given a weight other memory
            places = (
                (own, stacked.data[slot])
                for own, stacked in zip(
                    member.tensors.values(), self._tensors.values(), strict=True
                )
            )
            member.membership.has_left |= any(
                own.data_ptr() != place.data_ptr() for own, place in places
            )
        return member.membership.holds()

    def _seat(self, slot: int) -> None:
        self._seated.add(slot)
        for own, stacked in self._counterparts(slot):
            # Members that step together have made equally many updates, and share that count.
            place = stacked.data if stacked.ndim == own.ndim else stacked.data[slot]
            own.data = place.copy_(own.detach())

    def _release(self, slot: int) -> None:
        """Gives a member its tensors back, before the slot moves on without it."""
        self._seated.remove(slot)
        for own, _ in self._counterparts(slot):
            own.data, own.grad = own.detach().clone(), None

    def _counterparts(self, slot: int) -> Iterator[tuple[Tensor, Tensor]]:
        member = self._members[slot]
        yield from zip(member.tensors.values(), self._tensors.values(), strict=True)
        if self._joint:
            yield from zip(member.step.tensors(), self._joint.tensors(), strict=True)

    def _eagerly(self, batches: Batch, seed: int) -> LossAndGradients:
        self._seed_all(seed)
        loss, gradients = self._derive(batches)
        if self._joint:
            self._update(gradients)
        return loss, gradients

    def _update(self, gradients: list[Tensor | None]) -> None:
        assert self._joint
        for parameter, gradient in zip(self._trained.values(), gradients, strict=True):
            parameter.grad = gradient
        self._joint.apply()

    def _derive(self, batches: Batch, randomness: str = "different") -> LossAndGradients:
        counts: list[Any] = []

        def one_member(tensors: dict[str, Tensor], batch: Batch) -> Any:
            self._lend(tensors)
            try:
                with self._precision.autocast(), StackedLinear(), _PaddedEmbedding():
                    loss = checked(self._task.loss(self.model, batch))
            finally:
                self._lend(self._tensors)
            counts.append(loss.count)
            varying = [loss.count] if isinstance(loss.count, Tensor) else []
            return loss.total, varying, dict(loss.terms or {})

        # A kernel that vmap runs in a loop is still right.
        with warnings.catch_warnings(), self._kernels():
            warnings.filterwarnings("ignore", "There is a performance drop")
            all_members = torch.vmap(one_member, randomness=randomness)
            total, varying, terms = all_members(self._tensors, batches)
            loss = Loss(total, varying[0] if varying else counts[0], terms)
            found = mean_gradients(loss, list(self._trained.values()))
        pairs = zip(self._gradients.values(), found, strict=True)
        return detached(loss), [None if new is None else kept.copy_(new) for kept, new in pairs]

    def _lend(self, tensors: Mapping[str, Tensor]) -> None:
        for put, path in self._places:
            put(tensors[path])


@dataclass(frozen=True)
class _Member:
    step: Step
    membership: Membership
    tensors: Mapping[str, Tensor]


def _reach(model: nn.Module) -> Reach:
    """What a copy of the model copies, and its classes. It shares the variables of functions."""
    return Reach({"model": model}, lazy=True)


def _places(
    reach: Reach, tensors: Mapping[str, Tensor]
) -> list[tuple[Callable[[Tensor], None], str]]:
    """A way to set each attribute and item that holds one of these tensors, with its path."""
    paths = {id(tensor): path for path, tensor in tensors.items()}
    places: list[tuple[Callable[[Tensor], None], str]] = []
    for names in reach.names:
        held = names.read().items()
        places += [(partial(names.set, k), paths[id(v)]) for k, v in held if id(v) in paths]
    for path, each in reach.objects.items():
        if isinstance(each, dict | list | deque | tuple | set):
            items = each.items() if isinstance(each, dict) else enumerate(each)
            own = [(key, paths[id(item)]) for key, item in items if id(item) in paths]
            if own and isinstance(each, tuple | set):
                raise Impure(f"{path} holds tensors in a {type(each).__name__}")
            places += [(partial(setitem, each, key), name) for key, name in own]
    return places


def _stacked(batches: Sequence[Batch]) -> Batch:
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.stack(list(batches))
    if isinstance(first, dict):
        return {key: _stacked([batch[key] for batch in batches]) for key in first}
    fields = map(_stacked, zip(*batches, strict=True))
    return first._make(fields) if hasattr(first, "_make") else tuple(fields)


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
