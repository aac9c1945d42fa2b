"""Several models as one, whose pass runs under vmap.

They may differ in any tensor, and in numbers such as the rate of a dropout. In the pass, such a
number is a tensor too.
"""

import copy
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from operator import setitem
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stoker.accel.audit import LossAndGradients
from stoker.accel.draws import Supplying
from stoker.accel.kernels import Kernels, aligned_slots
from stoker.accel.purity import Impure
from stoker.data.batches import Batch
from stoker.engine.gradients import as_backward_leaves_them, detached, mean_gradients
from stoker.engine.precision import Precision
from stoker.engine.task import Loss, Task, modules_of, training_loss
from stoker.state.reach import Reach

_DROPOUTS = (F.dropout, F.dropout1d, F.dropout2d, F.dropout3d)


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
        product = torch.mul if weight.shape[-2] == 1 else torch.matmul  # the same, with one output
        return (
            product(gradient, weight) if wanted[0] else None,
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


class _OwnRates(TorchFunctionMode):
    """Lets dropout and label smoothing take a tensor, where torch takes only a number."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS and isinstance(rate := kwargs["p"], Tensor):
            # The mask that is supplied has the member's own rate, so only the scale is left.
            dropped = func(*args, **kwargs | {"p": 0.5})
            return dropped.mul_(0.5 / (1 - rate)) if kwargs["training"] else dropped
        if func is F.cross_entropy and isinstance(share := kwargs["label_smoothing"], Tensor):
            hard, even = (func(*args, **kwargs | {"label_smoothing": end}) for end in (0.0, 1.0))
            return hard * (1 - share) + even * share
        return func(*args, **kwargs)


@dataclass(frozen=True)
class Number:
    """An attribute of a layer, of a loss or of the task."""

    holder: dict[str, Any]
    name: str

    @property
    def value(self) -> Any:
        return self.holder[self.name]


def numbers_of(model: nn.Module, task: Task) -> dict[str, Number]:
    """By path, those in which members may differ. A whole number is likelier to be a size."""
    owners = [*model.named_modules(prefix="model"), *modules_of(task).named_modules(prefix="task")]
    return {
        f"{path}.{name}": Number(vars(owner), name)
        for path, owner in (*owners, ("task", task))
        for name, value in vars(owner).items()
        if type(value) is float or (type(value) is int and name == "label_smoothing")
    }


@contextmanager
def replaced(numbers: Sequence[Number], values: Sequence[Any]) -> Iterator[None]:
    before = [each.value for each in numbers]
    try:
        for number, value in zip(numbers, values, strict=True):
            number.holder[number.name] = value
        yield
    finally:
        for number, value in zip(numbers, before, strict=True):
            number.holder[number.name] = value


class StackedModel:
    """A copy of a model in which each tensor of its own has a first axis more: the slots."""

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        size: int,
        precision: Precision,
        kernels: Kernels,
        numbers: Sequence[str] = (),
    ) -> None:
        """`model` is any one member's, in the modes that it trains in. `numbers` has the paths
        of those that differ."""
        self.model, self.task, self.size = copy.deepcopy(model), task, size
        self._precision, self._kernels = precision, kernels
        shared = set(map(id, reach_of(model).tensors.values()))  # such as a class's
        reach = reach_of(self.model)
        self.tensors = {path: t for path, t in reach.tensors.items() if id(t) not in shared}
        self._places = _places(reach, self.tensors)
        for tensor in self.tensors.values():
            tensor.data = _slots(tensor, size)
        paths = {tensor: path for path, tensor in self.tensors.items()}
        self.trained = [each for each in self.model.parameters() if each.requires_grad]
        self.trained_paths = [paths[each] for each in self.trained]
        known, like = numbers_of(self.model, task), self.trained[0].detach()
        self._numbers = [known[path] for path in numbers]
        dtype = torch.promote_types(like.dtype.to_real(), torch.float32)
        self._values = [like.new_full((size,), each.value, dtype=dtype) for each in self._numbers]

    def load(self, slot: int, tensors: Mapping[str, Tensor], numbers: Sequence[float]) -> None:
        for path, stacked in self.tensors.items():
            stacked.data[slot].copy_(tensors[path].detach())
        for values, number in zip(self._values, numbers, strict=True):
            values[slot].fill_(number)

    def forward_backward(self, inputs: tuple[Any, ...]) -> LossAndGradients:
        """`inputs` holds the stacked batches, and then what the members have drawn."""
        batches, *drawn = inputs
        sums: dict[Any, Any] = {}

        def one_member(tensors: dict[str, Tensor], numbers: list[Tensor], batch: Batch) -> Any:
            self._lend(tensors)
            try:
                with (
                    replaced(self._numbers, numbers),
                    self._precision.autocast(),
                    StackedLinear(),
                    _PaddedEmbedding(),
                    _OwnRates() if numbers else nullcontext(),
                ):
                    loss = training_loss(self.task.loss, self.model, batch)
            finally:
                self._lend(self.tensors)
            sums[None] = loss.count
            sums.update(loss.terms or {})  # those that are numbers are the same for all
            return loss.total, {key: each for key, each in sums.items() if isinstance(each, Tensor)}

        # A kernel that vmap runs in a loop is still right.
        with warnings.catch_warnings(), self._kernels():
            warnings.filterwarnings("ignore", "There is a performance drop")
            all_members = torch.vmap(one_member, randomness="different")
            with Supplying(drawn) if drawn else nullcontext():
                total, varying = all_members(self.tensors, self._values, batches)
            sums.update(varying)
            loss = Loss(total, sums.pop(None), sums)
            found = mean_gradients(loss, self.trained)
        return detached(loss), list(as_backward_leaves_them(found, self.trained))

    def _lend(self, tensors: Mapping[str, Tensor]) -> None:
        for put, path in self._places:
            put(tensors[path])


def _slots(tensor: Tensor, size: int) -> Tensor:
    """Each is laid out as the member's own, as its optimiser's moments are."""
    own = tensor.detach()
    if isinstance(tensor, nn.Parameter) and own.ndim > 1:  # a member is scored in its slot
        return aligned_slots(own, size).copy_(own)
    strides = own.numel(), *torch.empty_like(own).stride()
    return own.new_empty_strided((size, *own.shape), strides).copy_(own)


def reach_of(model: nn.Module) -> Reach:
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


def stack_batches(batches: Sequence[Batch]) -> Batch:
    first = batches[0]
    if isinstance(first, Tensor):
        return torch.stack(list(batches))
    if isinstance(first, dict):
        return {key: stack_batches([batch[key] for batch in batches]) for key in first}
    fields = map(stack_batches, zip(*batches, strict=True))
    return first._make(fields) if hasattr(first, "_make") else tuple(fields)
