"""Several runs of one architecture, whose steps are taken as one.

Each member keeps its own model, optimiser, schedule and books; its tensors just live in one slot
of the stack's while it takes part. Nothing in a slot touches another, so members may stop,
diverge or catch up after a kill on their own.
"""

import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stoker.data.batches import Batch
from stoker.engine.fast.capture import Capture, Stage, Update
from stoker.engine.fast.compiling import Compilation
from stoker.engine.fast.kernels import Kernels
from stoker.engine.fast.linear import StackedLinear
from stoker.engine.fast.purity import Impure
from stoker.engine.fast.signature import Derived
from stoker.engine.gradients import detached, mean_gradients
from stoker.engine.precision import Precision
from stoker.engine.step import Step
from stoker.engine.task import Loss, Task, checked
from stoker.state.seeds import derive_seed


class _Objective(nn.Module):
    """The task's loss as a module, which is what torch can run on borrowed weights."""

    def __init__(self, model: nn.Module, task: Task) -> None:
        super().__init__()
        self.model = model
        self._loss = task.loss

    def forward(self, batch: Batch) -> Loss:
        return checked(self._loss(self.model, batch))


class _PaddedEmbedding(TorchFunctionMode):
    """vmap joins the members' tables, and then spares only the first one's padding row."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is F.embedding and (padding := kwargs["padding_idx"]) is not None:
            indices, table = args
            return result.where(indices[..., None] != padding % len(table), result.detach())
        return result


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
        """Each of its tensors has a first axis more: the slots."""
        self._tensors = _tensors(self.model)
        for tensor in self._tensors.values():
            tensor.data = torch.stack([tensor.detach()] * size).contiguous()
        self._objective = _Objective(self.model, task)
        self._places = _places(self.model)
        self._precision = precision
        self._seed = seed
        self._seed_all = seed_all
        self._kernels = kernels
        self._trained = {
            name: tensor for name, tensor in self._tensors.items() if tensor.requires_grad
        }
        self._gradients = {name: torch.zeros_like(tensor) for name, tensor in self._trained.items()}
        self._joint: Step | None = None
        self._capture: Capture | None = None
        self._seated: dict[int, Step] = {}
        self._losses: Sequence[Loss] = ()
        self._used: list[bool] = []

    def speed_up(
        self, joint: Step | None, stage: Stage | None, compilation: Compilation | None
    ) -> None:
        """A `joint` step over `self.model` updates all members. With a `stage` it is captured."""
        self._joint = joint
        update = Update(self._update, joint.tensors()) if joint else None
        if stage:
            self._capture = Capture(self._derive, stage, compilation, update)

    def enrol(self, slot: int, member: Step) -> None:
        """The member finds its part of the work done by the time that it asks."""
        if self._joint:
            member.captured = lambda batch, step: self._losses[slot]
        else:
            member.captured = None
            member.find_gradients = lambda phase, pieces, step: (self._losses[slot],)

    def step(self, members: Mapping[int, tuple[Step, Batch]], step: int) -> None:
        """For the members in these slots. The other slots go along, and are not looked at."""
        batches = [batch for _, batch in members.values()]
        if len(batches) < self.size:
            batches = [
                members[slot][1] if slot in members else batches[0] for slot in range(self.size)
            ]
        arrived = members.keys() - self._seated.keys()
        for slot in self._seated.keys() - members.keys():
            self._release(slot)
        for slot in arrived:
            self._seat(slot, members[slot][0])
        if joint := self._joint:
            joint.updates = step
            joint.schedule.set_rates(step)
            joint.load_dials()
        stacked, seed = _stacked(batches), derive_seed(self._seed, "stack", step)
        captured = self._capture(stacked, seed) if self._capture else None
        loss, found = captured or self._eagerly(stacked, seed)
        self._losses = _unstacked(loss, self.size)
        # A parameter that this step did not use must have no gradient, or its optimiser moves it.
        used, before = [gradient is not None for gradient in found], self._used
        self._used = used
        for slot in arrived if used == before else members:
            own = _tensors(members[slot][0].model)
            for (name, gradient), is_used in zip(self._gradients.items(), used, strict=True):
                own[name].grad = gradient[slot] if is_used else None

    def close(self) -> None:
        """What refers back to the stack would keep its memory until a collection."""
        self._capture, self._seated = None, {}

    def rehearse(self, batch: Batch) -> list[Tensor | None]:
        """The last slot's gradients, with the draws of a pass alone. Raises if state is lost."""
        modules = list(self._objective.modules())
        before = [dict(vars(module)) for module in modules]
        _, gradients = self._derive(_stacked([batch] * self.size), randomness="same")
        for module, earlier in zip(modules, before, strict=True):
            if changed := [
                key for key, value in vars(module).items() if value is not earlier.get(key)
            ]:
                raise Impure(f"{type(module).__name__}.{changed[0]} changes in the forward pass")
        return [None if each is None else each[-1] for each in gradients]

    def _seat(self, slot: int, member: Step) -> None:
        self._seated[slot] = member
        for own, stacked in self._counterparts(member):
            # Members that step together have made equally many updates, and share that count.
            place = stacked.data if stacked.ndim == own.ndim else stacked.data[slot]
            own.data = place.copy_(own.detach())

    def _release(self, slot: int) -> None:
        """Gives a member its tensors back, before the slot moves on without it."""
        for own, _ in self._counterparts(self._seated.pop(slot)):
            own.data, own.grad = own.detach().clone(), None

    def _counterparts(self, member: Step) -> Iterator[tuple[Tensor, Tensor]]:
        yield from zip(_tensors(member.model).values(), self._tensors.values(), strict=True)
        if self._joint:
            yield from zip(member.tensors(), self._joint.tensors(), strict=True)

    def _eagerly(self, batches: Batch, seed: int) -> Derived:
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

    def _derive(self, batches: Batch, randomness: str = "different") -> Derived:
        counts: list[Any] = []

        def one_member(tensors: dict[str, Tensor], batch: Batch) -> Any:
            lent = {place: tensors[name] for place, name in self._places.items()}
            with self._precision.autocast(), StackedLinear(), _PaddedEmbedding():
                loss = torch.func.functional_call(
                    self._objective, lent, (batch,), tie_weights=False
                )
            places = self._places.items()
            if rebound := [name for place, name in places if lent[place] is not tensors[name]]:
                raise Impure(f"{rebound[0]} is replaced in the forward pass, not changed in place")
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


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


def _places(model: nn.Module) -> dict[str, str]:
    """Each attribute that holds a tensor, with that tensor's name.

    torch's own search lists a layer that is used twice as two, and then fails to restore it.
    """
    names = {tensor: name for name, tensor in _tensors(model).items()}
    return {
        f"{path}.{key}": names[tensor]
        for path, module in model.named_modules(prefix="model")
        for key, tensor in (module._parameters | module._buffers).items()
        if tensor is not None
    }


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
