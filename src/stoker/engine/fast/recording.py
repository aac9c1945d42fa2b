"""Records the kernels that a function runs on a CPU."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from stoker.data.batches import map_leaves
from stoker.engine.fast.audit import LIFT, Audit
from stoker.engine.fast.products import is_routed
from stoker.engine.fast.program import Call, Value, write_program
from stoker.engine.fast.purity import Pointless
from stoker.engine.fast.signature import Flat, Flattened

_MOST_BYTES = 256 << 20  # a recording keeps every intermediate tensor for a moment


def record(function: Flattened, inputs: Sequence[Tensor]) -> Flat:
    """Runs the function. Tensors other than `inputs` that it reads are held by reference.

    The gradients that the recording returns last until its next call.
    """
    with _Recorder(inputs) as recorder:
        outputs = function(*inputs)
    known = [recorder.known(output) for output in outputs]
    recorder.require_no_objection()
    return write_program(recorder.inputs, recorder.calls, known, fresh=known[: function.sums])


class _Recorder(Audit):
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__(inputs[0].device)
        self.calls: list[Call] = []
        # Autograd hands saved tensors back as new objects, so they are known by their memory.
        self._values: dict[Any, Value] = {}
        self._owners: dict[int, Value] = {}
        self._alive: list[Tensor] = []  # so that no later tensor takes an earlier one's memory
        self._bytes = 0
        self.inputs = [self._define(tensor) for tensor in inputs]

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        super().saw(kernel, args, kwargs, result)
        if torch.Tag.inplace_view in kernel.tags or self._addresses_an_input(kernel, args):
            self.object(f"it depends on where a tensor lies in memory ({kernel.name()})")
        if self._objection:
            return
        if kernel is LIFT:  # each step needs its own, as in `total = torch.tensor(0.0); total += x`
            kernel, args = torch.ops.aten.clone.default, (result.clone(),)
        is_several = isinstance(result, tuple | list)
        results = result if is_several else [result]
        known, named = map_leaves(self.known, (args, kwargs))
        call = Call(kernel, known, named, is_several, is_routed(kernel))
        if kernel.is_view and (
            not call.reads() or all(_memory(each) in self._values for each in results)
        ):
            return  # a view of a constant is a constant, and one seen before has a name already
        for each in results:  # what a kernel changed in place keeps the name that it has
            is_new = isinstance(each, Tensor) and not (args and each is args[0])
            call.results.append(self._define(each) if is_new else None)
        self.calls.append(call)

    def known(self, value: Any) -> Any:
        """What stands for a tensor that the step made. All else is a constant."""
        if not isinstance(value, Tensor):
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
        if self._bytes > _MOST_BYTES:
            raise Pointless("its kernels are large enough to set the pace")
        self._values[_memory(tensor)] = value
        return value


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    signs = tensor.is_conj(), tensor.is_neg()  # a conjugate is a view that differs in these alone
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, signs
