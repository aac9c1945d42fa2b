"""Records the kernels that a function runs on a CPU."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stoker.accel.audit import LIFT, Audit, Flat, Flattened, has_memory
from stoker.accel.guards import Guards
from stoker.accel.kernels import is_routed
from stoker.accel.program import Call, Value, write_program
from stoker.accel.purity import Pointless
from stoker.data.batches import map_leaves

_MOST_BYTES = 256 << 20  # a recording keeps every intermediate tensor for a moment
_LARGE = 48 << 20, 2 << 20  # bytes in all, and for each kernel, from which Python's share is small
_aten = torch.ops.aten
_shares_memory = torch._C._is_alias_of  # type: ignore[attr-defined]


def record(
    function: Flattened, inputs: Sequence[Tensor], guards: Guards | None = None
) -> tuple[Flat, int]:
    """Runs the function. Tensors other than `inputs` that it reads are held by reference.

    The gradients that the recording returns last until its next call. With it come the bytes that
    it keeps.
    """
    with _Recorder(inputs, guards) as recorder:
        outputs = function(*inputs)
    known = [recorder.known(output) for output in outputs]
    recorder.require_no_objection()
    return write_program(recorder.inputs, recorder.calls, known, fresh=known[: function.sums])


class _Recorder(Audit):
    def __init__(self, inputs: Sequence[Tensor], guards: Guards | None) -> None:
        super().__init__(inputs[0].device, guards)
        self.calls: list[Call] = []
        # Autograd hands saved tensors back as new objects, so they are known by their memory.
        self._values: dict[Any, Value] = {}
        self._owners: dict[int, Value] = {}
        self._alive: list[Tensor] = []  # so that no later tensor takes an earlier one's memory
        self._bytes = 0
        self.inputs = [self._define(tensor) for tensor in inputs]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Tensors are known by their layout, so one that changes it becomes a view of itself."""
        view = _as_a_view(func)
        if view and isinstance(own := self.known(args[0]), Value) and own not in self.inputs:
            super().__torch_dispatch__(view, types, args, kwargs)
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        super().saw(kernel, args, kwargs, result)
        if torch.Tag.inplace_view in kernel.tags or self._addresses_an_input(kernel, args):
            self.object(f"it depends on where a tensor lies in memory ({kernel.name()})")
        if self.objection or (isinstance(result, Tensor) and not has_memory(result)):
            return
        if kernel is LIFT:  # each step needs its own, as in `total = torch.tensor(0.0); total += x`
            kernel, args = torch.ops.aten.clone.default, (result.clone(),)
        if kernel is _aten._new_zeros_with_same_feature_meta.default:
            args = [torch.empty_like(args[0]), _laid_out_like(args[1])]  # it reads layouts alone
        is_several = isinstance(result, tuple | list)
        results = result if is_several else [result]
        known, named = map_leaves(self.known, (args, kwargs))
        call = Call(kernel, known, named, is_several, is_routed(kernel), self.check)
        # Under `inference_mode`, `reshape` and `to` count as views even where they copy.
        is_view = kernel.is_view and all(_shares_memory(each, args[0]) for each in results)
        if is_view and (not call.reads() or all(_memory(each) in self._values for each in results)):
            return  # a view of a constant is a constant, and one seen before has a name already
        given = {id(each) for each in (*args[:1], *kwargs.values())}
        for each in results:  # what a kernel changed in place keeps the name that it has
            is_new = isinstance(each, Tensor) and id(each) not in given
            call.results.append(self._define(each) if is_new else None)
        self.calls.append(call)

    def known(self, value: Any) -> Any:
        """What stands for a tensor that the step made. All else is a constant."""
        if not (isinstance(value, Tensor) and has_memory(value)):
            return value
        if value.layout != torch.strided:
            self.object("a tensor is sparse")
        elif found := self._values.get(_memory(value)):
            return found
        elif value.numel() and value.untyped_storage().data_ptr() in self._owners:
            self.object("a tensor was viewed out of sight")
        return value

    def _addresses_an_input(self, kernel: Any, args: Any) -> bool:
        """Batches start anywhere in their block. What the step makes starts where it did before."""
        if kernel.name() != "aten::as_strided":
            return False
        return self._owners.get(args[0].untyped_storage().data_ptr()) in self.inputs

    def _define(self, tensor: Tensor) -> Value:
        self._alive.append(tensor)
        storage, layout = tensor.untyped_storage(), _memory(tensor)[1:4]
        value = Value(f"v{len(self._alive)}", layout, self._owners.get(storage.data_ptr()))
        if value.base is None:
            self._owners[storage.data_ptr()] = value
            self._bytes += storage.nbytes()
        if self._bytes > min(max(_LARGE[0], _LARGE[1] * self.kernels), _MOST_BYTES):
            raise Pointless("its kernels are large enough to set the pace")
        self._values[_memory(tensor)] = value
        return value


def _laid_out_like(tensor: Tensor) -> Tensor:
    """Also in where it starts, which for a batch differs from one step to the next."""
    room = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return room.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


@cache
def _as_a_view(kernel: Any) -> Any:
    """For one such as `transpose_`, which changes nothing but a tensor's shape and strides."""
    if torch.Tag.inplace_view not in kernel.tags:
        return None
    twins = getattr(_aten, kernel.overloadpacket.__name__.removesuffix("_"), None)
    twin = getattr(twins, "int" if twins is _aten.transpose else kernel._overloadname, None)
    return twin if twin is not None and twin.is_view else None


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    signs = tensor.is_conj(), tensor.is_neg()  # a conjugate is a view that differs in these alone
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, signs
