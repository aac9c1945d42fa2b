"""A batch as a list of tensors, and a step's result as a list of values."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from stoker.data.batches import Batch, map_leaves
from stoker.engine.task import Loss

Derived = tuple[Loss, list[Tensor | None]]
"""A batch's loss, and each parameter's gradient."""
Derive = Callable[[Batch], Derived]
Flat = Callable[..., Sequence[Any]]
"""From a batch's tensors to the loss's total, count and terms, and then the gradients."""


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
        return fields, (outline, *[(field.shape, field.stride(), field.dtype) for field in fields])
    except RuntimeError:  # a sparse or a nested tensor has no address, or no shape
        return (), None


class Flattened:
    """A `Derive` as a `Flat`, for batches like this one."""

    def __init__(self, derive: Derive, batch: Batch) -> None:
        self._derive = derive
        self._outline = map_leaves(lambda _: None, batch)
        self._terms: list[str] = []

    def __call__(self, *tensors: Tensor) -> list[Any]:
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

    def result(self, values: Sequence[Any]) -> Derived:
        total, count, *rest = values
        return Loss(total, count, {name: rest.pop(0) for name in self._terms}), rest
