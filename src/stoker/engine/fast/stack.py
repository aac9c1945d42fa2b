"""Several runs of one architecture, whose forward and backward passes are done as one.

Only the gradients are shared work. Each member keeps its own model, optimiser, schedule and
books; its weights just live in one slot of the stack's tensors while it takes part. Nothing in a
slot touches another, so members may stop, diverge or catch up after a kill on their own.
"""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stoker.data.batches import Batch
from stoker.engine.fast.linear import StackedLinear
from stoker.engine.fast.purity import Impure, require_pure
from stoker.engine.fast.replay import Replay
from stoker.engine.gradients import Gradients, mean_gradients
from stoker.engine.precision import Precision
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
        replay: bool,
    ) -> None:
        """`model` is any one member's, in the modes that it trains in."""
        self.size = size
        self._objective = _Objective(copy.deepcopy(model), task)
        self._precision = precision
        self._seed = seed
        self._seed_all = seed_all
        self._tensors = {  # (size, ...)
            name: torch.stack([tensor.detach()] * size).requires_grad_(tensor.requires_grad)
            for name, tensor in _tensors(model).items()
        }
        self._trained = {
            name: tensor for name, tensor in self._tensors.items() if tensor.requires_grad
        }
        self._gradients = {name: torch.zeros_like(tensor) for name, tensor in self._trained.items()}
        self._replay = None
        if replay:
            reach = require_pure(self._objective.model, task)
            reach.tensors += self._tensors.values()
            self._replay = Replay(self._derive, reach, seed_all)
        self._seated: dict[int, nn.Module] = {}
        self._losses: Sequence[Loss] = ()
        self._used: list[bool] = []

    def find_gradients(self, members: Mapping[int, tuple[nn.Module, Batch]], step: int) -> None:
        """For the members in these slots. The other slots go along, and are not looked at."""
        batches = [batch for _, batch in members.values()]
        if len(batches) < self.size:
            batches = [
                members[slot][1] if slot in members else batches[0] for slot in range(self.size)
            ]
        arrived = members.keys() - self._seated.keys()
        self.release(*(self._seated.keys() - members.keys()))
        for slot in arrived:
            self._seat(slot, members[slot][0])
        stacked, seed = _stacked(batches), derive_seed(self._seed, "stack", step)
        if self._replay is None:
            self._seed_all(seed)
        loss, found = self._derive(stacked) if self._replay is None else self._replay(stacked, seed)
        self._losses = _unstacked(loss, self.size)
        # A parameter that this step did not use must have no gradient, or its optimiser moves it.
        used, before = [gradient is not None for gradient in found], self._used
        self._used = used
        for slot in arrived if used == before else members:
            own = _tensors(members[slot][0])
            for (name, gradient), is_used in zip(self._gradients.items(), used, strict=True):
                own[name].grad = gradient[slot] if is_used else None

    def slot(self, slot: int) -> Gradients:
        """A member's way to its gradients, which are in place by the time that it asks."""
        return lambda phase, pieces, step: (self._losses[slot],)

    def release(self, *slots: int) -> None:
        """Gives members their weights back, before the slots move on without them."""
        for slot in slots:
            for tensor in _tensors(self._seated.pop(slot)).values():
                tensor.data, tensor.grad = tensor.detach().clone(), None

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

    def _seat(self, slot: int, model: nn.Module) -> None:
        self._seated[slot] = model
        for name, tensor in _tensors(model).items():
            tensor.data = self._tensors[name].data[slot].copy_(tensor.detach())

    def _derive(
        self, batches: Batch, randomness: str = "different"
    ) -> tuple[Loss, list[Tensor | None]]:
        counts: list[Any] = []

        def one_member(tensors: dict[str, Tensor], batch: Batch) -> Any:
            lent = {f"model.{name}": tensor for name, tensor in tensors.items()}
            with self._precision.autocast(), StackedLinear(), _PaddedEmbedding():
                loss = torch.func.functional_call(self._objective, lent, (batch,))
            if rebound := [name for name in tensors if lent[f"model.{name}"] is not tensors[name]]:
                raise Impure(f"{rebound[0]} is replaced in the forward pass, not changed in place")
            counts.append(loss.count)
            varying = [loss.count] if isinstance(loss.count, Tensor) else []
            return loss.total, varying, dict(loss.terms or {})

        with warnings.catch_warnings():  # a kernel that vmap runs in a loop is still right
            warnings.filterwarnings("ignore", "There is a performance drop")
            all_members = torch.vmap(one_member, randomness=randomness)
            total, varying, terms = all_members(self._tensors, batches)
        loss = Loss(total, varying[0] if varying else counts[0], terms)
        found = mean_gradients(loss, list(self._trained.values()))
        pairs = zip(self._gradients.values(), found, strict=True)
        return loss, [None if new is None else kept.copy_(new) for kept, new in pairs]


def _tensors(model: nn.Module) -> dict[str, Tensor]:
    return dict(model.named_parameters()) | dict(model.named_buffers())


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
