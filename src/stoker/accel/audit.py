"""A pass as a function of tensors: flattening it, watching its kernels, and undoing it."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from operator import attrgetter, call
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from stoker.accel.guards import Check, Guards, gives_any_shape, gives_number
from stoker.accel.purity import Impure
from stoker.data.batches import Batch, copy_into, map_leaves, tensors_of
from stoker.engine.flops import KernelWatcher
from stoker.engine.task import Loss
from stoker.state.randomness import borrowed_generators

LossAndGradients = tuple[Loss, list[Tensor | None]]
"""A batch's loss, and each parameter's gradient."""
ForwardBackward = Callable[[Batch], LossAndGradients]
Flat = Callable[..., Sequence[Any]]
"""From a batch's tensors to the loss's total, count and terms, and then the gradients."""
_requires_grad = attrgetter("requires_grad")


def take_apart(batch: Batch) -> tuple[Sequence[Tensor], Any]:
    """Its tensors, and all else about it. No tensors, unless it is made of distinct ones alone."""
    fields: Any = batch
    outline: Any = tuple
    if type(batch) is not tuple or not all(type(field) is Tensor for field in batch):
        fields = []
        outline = repr(map_leaves(fields.append, batch))
    try:
        if len({field.data_ptr() for field in fields if type(field) is Tensor}) < len(fields):
            return (), None
        if any(map(_requires_grad, fields)):
            if any(field.grad_fn for field in fields):  # whose graph may lead to a weight
                return (), None
            outline = outline, *map(_requires_grad, fields)
        return fields, (outline, *[(field.shape, field.stride(), field.dtype) for field in fields])
    except RuntimeError:  # a sparse or a nested tensor has no address, or no shape
        return (), None


class Flattened:
    """A `ForwardBackward` as a `Flat`, for batches like this one."""

    def __init__(
        self, derive: ForwardBackward, batch: Batch, run: Callable[..., list[Any]] = call
    ) -> None:
        self._derive, self._run = derive, run
        self._outline = map_leaves(lambda _: None, batch)
        self._terms: list[str] = []

    def __call__(self, *tensors: Tensor) -> list[Any]:
        return self._run(self._flat, tensors)

    def _flat(self, tensors: Sequence[Tensor]) -> list[Any]:
        remaining = iter(tensors)
        loss, gradients = self._derive(map_leaves(lambda _: next(remaining), self._outline))
        self._terms = list(loss.terms or ())
        sums = loss.total, loss.count, *(loss.terms or {}).values()
        # A graph of autograd's that outlived its step would tie the next one to this one's stream.
        return [each.detach() if isinstance(each, Tensor) else each for each in sums] + gradients

    @property
    def sums(self) -> int:
        """How many values come before the gradients."""
        return 2 + len(self._terms)

    def result(self, values: Sequence[Any]) -> LossAndGradients:
        total, count, *rest = values
        return Loss(total, count, {name: rest.pop(0) for name in self._terms}), rest


LIFT = torch.ops.aten.lift_fresh.default  # wraps numbers that come from Python
# No guard covers what these read.
_READERS = ("aten::_pack_padded_sequence", "aten::narrow.Tensor", "aten::tensor_split.tensor")


class Audit(KernelWatcher):
    def __init__(self, device: torch.device, guards: Guards | None = None) -> None:
        """Without `guards`, the pass may read no tensor's values."""
        super().__init__()
        self.kernels = 0
        self.pointwise_bytes = 0
        """Written by kernels that a compiler could fuse with their neighbours."""
        self.check: Check | None = None
        """What a replay must do with the last kernel's result."""
        self._device, self._guards = device, guards
        self.objection: str | None = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return super().__torch_dispatch__(func, types, args, kwargs)
        except Exception:  # if the pass catches it, that is a branch which no guard covers
            self.object(f"it goes on after an error in {func.name()}")
            raise

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = list(filter(has_memory, tensors_of(result)))
        self.check = self._guards.saw(kernel, args, kwargs, result) if self._guards else None
        if self._is_unguarded(kernel, args):
            self.object(f"it reads the values in a tensor ({kernel.name()})")
        elif kernel is LIFT and not result.numel():  # with which transformers starts a cache
            return
        elif kernel is LIFT and result.ndim and not self._may_copy(result):
            self.object("it makes a tensor of Python's numbers, such as a list of indices")
        elif any(type(each) not in (Tensor, torch.nn.Parameter) for each in results):
            self.object("it uses a subclass of Tensor")
        elif any(each.layout != torch.strided for each in results):
            self.object("a tensor is sparse")
        elif results and all(each.device != self._device for each in results):
            if not _is_scalar_arithmetic(kernel, tensors_of((args, kwargs, result))):
                self.object(f"it runs {kernel.name()} on the {results[0].device.type}")
        elif not kernel.is_view:
            self.kernels += 1
            if torch.Tag.pointwise in kernel.tags:
                self.pointwise_bytes += sum(each.nbytes for each in results)

    def _is_unguarded(self, kernel: Any, args: Any) -> bool:
        if gives_number(kernel):
            return not self._guards
        if gives_any_shape(kernel, args):  # a graph cannot wait for one
            return not self._guards or self._device.type != "cpu"
        return bool(kernel.name().startswith(_READERS))

    def _may_copy(self, numbers: Tensor) -> bool:
        """A graph cannot fetch them from the host, and NumPy's memory may change unseen."""
        return self._device.type == "cpu" and numbers.untyped_storage().resizable()

    def object(self, reason: str) -> None:
        self.objection = self.objection or reason

    def require_no_objection(self) -> None:
        if self.objection:
            raise Impure(self.objection)


def has_memory(tensor: Tensor) -> bool:
    """Forward-mode derivatives work with zeros that have none, and find shapes without values."""
    return not (tensor.is_meta or tensor._is_zerotensor())


def _is_scalar_arithmetic(kernel: Any, tensors: Sequence[Tensor]) -> bool:
    """As when vmap casts a Python number on the host. A graph takes the result for a constant,
    which it is, as long as nothing is drawn or changed in place."""
    if kernel._schema.is_mutable or torch.Tag.nondeterministic_seeded in kernel.tags:
        return False
    return all(each.is_cpu and not each.ndim and not each.requires_grad for each in tensors)


@contextmanager
def dry_running(tensors: Sequence[Tensor], device: torch.device) -> Iterator[None]:
    """Whatever happens inside, these tensors and all generators are as they were afterwards."""
    writable = [tensor.detach() for tensor in tensors if 0 not in tensor.stride()]
    before = copies(writable)
    try:
        with borrowed_generators(device):
            yield
    finally:
        for tensor, value in zip(writable, before, strict=True):
            tensor.copy_(value)


def copies(values: Sequence[Any]) -> list[Any]:
    return [value.detach().clone() if isinstance(value, Tensor) else value for value in values]


def replicas(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Copies with the same strides. `clone` closes the gaps in a slice such as `tokens[:, 1:]`."""
    empty = [tensor.new_empty_strided(tensor.shape, tensor.stride()) for tensor in tensors]
    return [
        copy_into(own, tensor.detach()).requires_grad_(tensor.requires_grad)
        for own, tensor in zip(empty, tensors, strict=True)
    ]


def require_no_older_graph(tensors: Sequence[Tensor]) -> None:
    """It would tie these weights' gradients to its own stream, which a CUDA graph cannot join."""

    def notes(tensor: Tensor) -> Any:
        """They last as long as the tensor's node, and only a graph keeps that alive."""
        return get_gradient_edge(tensor).node.metadata

    for tensor in (each for each in tensors if each.requires_grad):
        notes(tensor)["seen"] = True
        if notes(tensor).pop("seen", False):
            raise Impure("something keeps a tensor that was computed from a weight, undetached")


def distance(found: Sequence[Any], expected: Sequence[Any]) -> float:
    """Over all the values together, as a share of the expected ones' norm. 0 for the same bits."""
    pairs = []
    for one, other in zip(found, expected, strict=True):
        if not (isinstance(one, Tensor) and isinstance(other, Tensor)):
            if type(one) is not type(other) or one != other:
                return math.inf
        elif one.shape != other.shape:
            return math.inf
        else:
            pairs.append((one, other))
    if all(torch.equal(*pair) for pair in pairs):
        return 0.0
    error = size = 0.0
    for one, other in pairs:
        counted = other.isfinite()  # fp16 overflows on purpose now and then
        wide = torch.promote_types(other.dtype, torch.float64)
        error += (one.to(wide) - other.to(wide)).abs().where(counted, 0).square().sum().item()
        size += other.to(wide).abs().where(counted, 0).square().sum().item()
    return error and (math.sqrt(error / size) if size else math.inf)
