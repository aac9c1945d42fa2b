"""How a pass depends on the values in its tensors, so that a recording serves only where it may.

Python learns of them from a kernel that returns a number, as behind `if mask.all()`, or from the
shape of a result, as of `x[mask]`. A replay runs that kernel in its place, and compares. If it
finds another value it stops there, and what it has changed so far is put back.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from stoker.data.batches import copy_into, tensors_of

Outcome = tuple[str, ...]
"""What a pass has read, in order. As text, NaN equals itself and -0.0 does not equal 0.0."""
Check = Callable[[Any], Any]
"""Hands a kernel's result on, or raises `Miss`."""

_aten = torch.ops.aten
_NUMBERS = (torch.BoolType, torch.IntType, torch.FloatType, torch.NumberType)
_OF_LAYOUTS = (
    _aten.is_same_size.default,
    _aten._has_same_storage_numel.default,
    _aten.can_cast.default,
)
_OF_UPDATES = ("aten::_foreach", "aten::_fused")
_MASKS = (torch.bool, torch.uint8)
# Under `inference_mode` these do not show the kernels that they are made of.
_COMPOSITES = frozenset(
    {_aten.where.default, _aten.nonzero_numpy.default, _aten.repeat_interleave.self_Tensor}
)


class Miss(Exception):
    """The pass goes another way than the recording. Its `outcome` ends where they part."""

    def __init__(self, outcome: Outcome) -> None:
        super().__init__()
        self.outcome = outcome


@cache
def gives_number(kernel: Any) -> bool:
    returns = kernel._schema.returns
    is_number = len(returns) == 1 and isinstance(returns[0].type, _NUMBERS)
    return is_number and str(returns[0].real_type) != "ScalarType" and kernel not in _OF_LAYOUTS


def gives_any_shape(kernel: Any, args: Any) -> bool:
    if kernel is _aten.index.Tensor:
        return any(index is not None and index.dtype in _MASKS for index in args[1])
    return torch.Tag.dynamic_output_shape in kernel.tags or kernel in _COMPOSITES


class Guards:
    """One recording's. It is shown each kernel of the pass that is being recorded."""

    def __init__(
        self, lasting: Sequence[Tensor] = (), inputs: Sequence[Tensor] = (), catches: bool = False
    ) -> None:
        """The `lasting` tensors are all that outlive the pass, besides its `inputs`. If the pass
        `catches` errors, then an eager one may succeed where a replay has failed halfway."""
        self._catches = catches
        self.outcome: Outcome = ()
        self.may_recur = True
        """Whether that is likely: it is not for a float, or for the size of a mask."""
        self._lasting = {_address(each) for each in lasting}
        self._inputs = {_address(each): place for place, each in enumerate(inputs)}
        self._writes: list[Tensor] = []  # since the last read
        self._written: list[Tensor] = []
        self._written_inputs: set[int] = set()

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Check | None:
        for place, name in written_by(kernel):
            for tensor in tensors_of(args[place] if place < len(args) else kwargs.get(name)):
                if _address(tensor) in self._lasting or _address(tensor) in self._inputs:
                    self._writes.append(tensor.detach())
        if gives_number(kernel):
            self.may_recur &= type(result) is not float
            return self._expect(repr, result)
        self.may_recur &= not gives_any_shape(kernel, args)
        # Another library's kernel may have no tag to say so.
        if gives_any_shape(kernel, args) or kernel.namespace not in ("aten", "stoker"):
            return self._expect(_shapes, result)
        # A library may catch a factorisation's error too.
        if kernel is _aten._linalg_check_errors.default or (self._catches and _may_fail(kernel)):
            self._may_stop_here()
        return None

    def allow(self, outcome: Outcome) -> bool:
        """Whether a pass that has read this much may yet go the recording's way."""
        return self.outcome[: len(outcome)] == outcome

    def run(self, kernels: Callable[..., Sequence[Any]], inputs: Sequence[Tensor]) -> Sequence[Any]:
        """If the kernels stop at a guard, they leave no trace but in torch's generator."""
        if not (self._written or self._written_inputs):
            return kernels(*inputs)
        written = [*self._written, *(inputs[place].detach() for place in self._written_inputs)]
        before = [tensor.clone() for tensor in written]
        try:
            return kernels(*inputs)
        except Exception:
            for tensor, value in zip(written, before, strict=True):
                copy_into(tensor, value)
            raise

    def _expect(self, describe: Callable[[Any], str], result: Any) -> Check:
        self._may_stop_here()
        self.outcome += (describe(result),)
        return partial(_check, describe, self.outcome)

    def _may_stop_here(self) -> None:
        for tensor in self._writes:
            if (place := self._inputs.get(_address(tensor))) is None:
                self._written.append(tensor)
            else:
                self._written_inputs.add(place)
        self._writes.clear()


def _may_fail(kernel: Any) -> bool:
    """For some values. The update's kernels do not, so a replay need not copy the weights."""
    is_arithmetic = torch.Tag.pointwise in kernel.tags or kernel is _aten.copy_.default
    return not (is_arithmetic or kernel.is_view or kernel.name().startswith(_OF_UPDATES))


def _check(describe: Callable[[Any], str], expected: Outcome, result: Any) -> Any:
    if (found := describe(result)) != expected[-1]:
        raise Miss((*expected[:-1], found))
    return result


def _shapes(result: Any) -> str:
    return repr([tuple(each.shape) for each in tensors_of(result)])


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


@cache
def written_by(kernel: Any) -> list[tuple[int, str]]:
    """The place and name of each argument. BatchNorm's schema does not own up to its statistics."""
    return [
        (place, argument.name)
        for place, argument in enumerate(kernel._schema.arguments)
        if argument.is_write or argument.name in ("running_mean", "running_var")
    ]
