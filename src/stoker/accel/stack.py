"""Several runs of one architecture, whose steps are taken as one.

Each member keeps its own model, optimiser, schedule and folder; its tensors just live in one slot
of the stack's while it takes part. Nothing in a slot touches another, so members may stop,
leave, diverge or catch up after a kill on their own.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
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
from stoker.engine.gradients import detached, mean_gradients
from stoker.engine.position import POSITION, Position
from stoker.engine.precision import Precision
from stoker.engine.step import Backend, Step
from stoker.engine.task import Loss, Task, training_loss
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


class StackedModel:
    """A copy of a model in which each tensor of its own has a first axis more: the slots."""

    def __init__(
        self, model: nn.Module, task: Task, size: int, precision: Precision, kernels: Kernels
    ) -> None:
        """`model` is any one member's, in the modes that it trains in."""
        self.model, self.task, self.size = copy.deepcopy(model), task, size
        self._precision, self._kernels = precision, kernels
        shared = set(map(id, _reach(model).tensors.values()))  # such as a class's
        reach = _reach(self.model)
        self.tensors = {path: t for path, t in reach.tensors.items() if id(t) not in shared}
        self._places = _places(reach, self.tensors)
        for tensor in self.tensors.values():
            tensor.data = torch.stack([tensor.detach()] * size).contiguous()
        paths = {tensor: path for path, tensor in self.tensors.items()}
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        self.gradients = {paths[each]: torch.zeros_like(each) for each in self.trained}

    def forward_backward(self, batches: Batch, randomness: str = "different") -> LossAndGradients:
        sums: dict[Any, Any] = {}

        def one_member(tensors: dict[str, Tensor], batch: Batch) -> Any:
            self._lend(tensors)
            try:
                with self._precision.autocast(), StackedLinear(), _PaddedEmbedding():
                    loss = training_loss(self.task.loss, self.model, batch)
            finally:
                self._lend(self.tensors)
            sums[None] = loss.count
            sums.update(loss.terms or {})  # those that are numbers are the same for all
            return loss.total, {key: each for key, each in sums.items() if isinstance(each, Tensor)}

        # A kernel that vmap runs in a loop is still right.
        with warnings.catch_warnings(), self._kernels():
            warnings.filterwarnings("ignore", "There is a performance drop")
            all_members = torch.vmap(one_member, randomness=randomness)
            total, varying = all_members(self.tensors, batches)
            sums.update(varying)
            loss = Loss(total, sums.pop(None), sums)
            found = mean_gradients(loss, self.trained)
        pairs = zip(self.gradients.values(), found, strict=True)
        return detached(loss), [None if new is None else kept.copy_(new) for kept, new in pairs]

    def gradients_for(
        self, models: Sequence[nn.Module], batches: Sequence[Batch]
    ) -> list[Tensor | None]:
        """Of these members, each with the draws that a pass alone would make."""
        for slot, model in enumerate(models):
            own = _reach(model).tensors
            for path, stacked in self.tensors.items():
                stacked.data[slot].copy_(own[path].detach())
        return self.forward_backward(_stacked(batches), randomness="same")[1]

    def _lend(self, tensors: Mapping[str, Tensor]) -> None:
        for put, path in self._places:
            put(tensors[path])


class Member(Backend):
    """Finds its part of the work done when it asks. One whose model is changed goes on alone."""

    def __init__(self, slot: int, compilation: Compilation | None) -> None:
        super().__init__()
        self.slot, self.compilation = slot, compilation
        self.parts = {"in_stack": self} | ({"compiled/loss": compilation} if compilation else {})
        self.tensors: dict[str, Tensor] = {}
        self.loss: Loss | None = None
        """Of the step that the stack has just taken for it."""
        self.is_updated = False
        """Whether the stack applies the gradients too."""
        self._is_unchanged: Callable[[], bool] = lambda: True
        self._has_left = False

    def whole_step(self, batch: Batch, number: int) -> Loss | None:
        return self.loss if self.is_updated else None

    def found_gradients(self) -> Loss | None:
        return self.loss

    def watch(self, model: nn.Module, paths: Iterable[str]) -> None:
        reach = _reach(model)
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


class Stack:
    def __init__(
        self,
        stacked: StackedModel,
        members: Sequence[tuple[Step, Member]],
        joint: Step | None,
        seed: int,
        context: CaptureContext,
        is_captured: bool,
        is_undisturbed: Callable[[int], bool],
    ) -> None:
        """A `joint` step over the stacked model updates all members."""
        self.size, self._stacked, self._members = stacked.size, stacked, dict(members)
        self._joint, self._seed, self._seed_all = joint, seed, context.seed_all
        self._is_undisturbed = is_undisturbed
        compilations = [each.compilation for _, each in members if each.compilation]
        compilation = max(compilations, key=lambda each: bool(each.shape), default=None)
        for step, member in members:
            member.watch(step.model, stacked.tensors)
            member.is_updated = joint is not None
            member.parts |= {"compiled/loss": compilation} if compilation else {}
        reach = Reach({"model": stacked.model, "task": stacked.task}, widest=WIDEST)
        own = set(map(id, stacked.tensors.values()))
        self._shared = [each for each in reach.tensors.values() if id(each) not in own]
        self._versions, self._shares_the_same = self._writes(), Snapshot(reach).watch()
        self._update = update = _joint_update(joint, stacked) if joint else None
        self._capture = (
            Capture(stacked.forward_backward, context, compilation, update) if is_captured else None
        )
        self._inside: set[Step] = set()
        self._used: list[bool] = []

    def step(self, due: Sequence[tuple[Step, Batch]], number: int) -> None:
        """For these members. The other slots go along, and are not looked at."""
        batches = dict(due)
        is_undisturbed = self._is_undisturbed(number) and self._inside == batches.keys()
        if not is_undisturbed:
            if self._writes() != self._versions or not self._shares_the_same():
                raise TrainingError(
                    "something that the runs of this stack share has been changed, such as the "
                    "task, a class or a global. Set stack: false."
                )
            batches = {step: batch for step, batch in due if self._takes_part(step)}
        arrived = batches.keys() - self._inside
        for step in self._inside - batches.keys():
            self._release(step)
        for step in arrived:
            self._take_in(step)
        if not batches:
            return
        by_slot = [next(iter(batches.values()))] * self.size
        for step, batch in batches.items():
            by_slot[self._members[step].slot] = batch
        POSITION.set(Position(number, due[0][0].total_steps))
        loss, found = self._take_step(_stacked(by_slot), number)
        losses, self._versions = _unstacked(loss, self.size), self._writes()
        for step in batches:
            member = self._members[step]
            member.loss = losses[member.slot]
        # A parameter that this step did not use must have no gradient, or its optimiser moves it.
        used, before = [gradient is not None for gradient in found], self._used
        self._used = used
        for step in arrived if used == before and is_undisturbed else batches:
            member, gradients = self._members[step], self._stacked.gradients.items()
            for (path, gradient), is_used in zip(gradients, used, strict=True):
                member.tensors[path].grad = gradient[member.slot] if is_used else None

    def _take_step(self, batches: Batch, number: int) -> LossAndGradients:
        if joint := self._joint:
            joint.updates = number
            joint.schedule.set_rates(number)
            joint.load_scalars()
        seed = derive_seed(self._seed, "stack", number)
        if self._capture and (played := self._capture(batches, seed, undisturbed=True)):
            return played
        self._seed_all(seed)
        loss, gradients = self._stacked.forward_backward(batches)
        if self._update:
            self._update.apply(gradients)
        return loss, gradients

    def _writes(self) -> list[int]:
        return [tensor._version for tensor in self._shared]

    def _takes_part(self, step: Step) -> bool:
        member = self._members[step]
        stacked = self._stacked.tensors.values() if step in self._inside else ()
        return member.takes_part(each.data[member.slot] for each in stacked)

    def _take_in(self, step: Step) -> None:
        self._inside.add(step)
        slot = self._members[step].slot
        for own, stacked in self._counterparts(step):
            # Members that step together have made equally many updates, and share that count.
            place = stacked.data if stacked.ndim == own.ndim else stacked.data[slot]
            own.data = place.copy_(own.detach())

    def _release(self, step: Step) -> None:
        """Gives a member its tensors back, before the slot moves on without it."""
        self._inside.remove(step)
        self._members[step].loss = None
        for own, _ in self._counterparts(step):
            own.data, own.grad = own.detach().clone(), None

    def _counterparts(self, step: Step) -> Iterator[tuple[Tensor, Tensor]]:
        own, stacked = self._members[step].tensors, self._stacked.tensors
        yield from zip(own.values(), stacked.values(), strict=True)
        if self._joint:
            yield from zip(step.tensors(), self._joint.tensors(), strict=True)


def _joint_update(joint: Step, stacked: StackedModel) -> Update:
    """The optimiser has the parameters in the order of its groups, the frozen ones too."""
    places = {parameter: place for place, parameter in enumerate(stacked.trained)}
    order = [places.get(parameter) for parameter in joint.phases[0].parameters]

    def apply(gradients: Sequence[Tensor | None]) -> None:
        joint.apply([None if place is None else gradients[place] for place in order])

    return Update(apply, joint.tensors)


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
