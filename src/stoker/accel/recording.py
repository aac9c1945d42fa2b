"""Records the kernels that a function runs on a CPU, and writes them as straight-line Python."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from stoker.accel.audit import LIFT, Audit, Flat, Flattened, has_memory
from stoker.accel.guards import Check, Guards
from stoker.accel.kernels import is_routed, through_one_dnn
from stoker.accel.purity import Pointless
from stoker.data.batches import map_leaves

# A kernel that can write into given memory gets a buffer, which passes to the next kernel once its
# values are dead. So a step allocates little and stays in the cache, and views cost nothing.
# Their functions in `torch` take the kernels' own arguments, and read them in half the time.
_BOUND = ("addmm", "bmm", "clamp_min", "mm", "sum", "_fused_adam_", "_fused_adamw_")


class Value:
    """A tensor that the step makes."""

    def __init__(self, name: str, layout: tuple[Any, ...], base: "Value | None") -> None:
        self.name = name
        self.layout = layout  # shape, strides, dtype
        self.base = base
        """The first value in its memory, unless it is that itself."""

    @property
    def owner(self) -> "Value":
        return self.base or self


@dataclass
class Call:
    kernel: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    has_several_results: bool
    uses_one_dnn: bool
    check: Check | None = None
    """Must see the result, which is then never written into given memory, before the next call."""
    results: list[Value | None] = field(default_factory=list)

    def reads(self) -> list[Value]:
        return _values_in((self.args, self.kwargs))


def write_program(
    inputs: Sequence[Value], calls: Sequence[Call], outputs: list[Any], fresh: list[Any]
) -> tuple[Flat, int]:
    """Also the bytes of its buffers. The `fresh` outputs lie in new memory after each call."""
    writer = _Writer(calls, outputs, fresh)
    for place, call in enumerate(calls):
        writer.write(call, place)
    return writer.finish(inputs, outputs), writer.nbytes


class _Writer:
    def __init__(self, calls: Sequence[Call], outputs: list[Any], fresh: list[Any]) -> None:
        self._last_use = {value: n for n, call in enumerate(calls) for value in call.reads()}
        self._last_use |= dict.fromkeys(_values_in(outputs), len(calls))
        self._dies: dict[Value, int] = defaultdict(int)  # by the owner of the memory
        for value, place in self._last_use.items():
            self._dies[value.owner] = max(self._dies[value.owner], place)
        self._fresh = {value.owner for value in _values_in(fresh)}
        self._fixed: dict[Value, Tensor] = {}
        self._free: dict[Any, list[Tensor]] = defaultdict(list)
        self._scope: dict[str, Any] = {"no_autograd": torch._C._AutoDispatchBelowAutograd}
        self._lines: list[str] = []
        self.nbytes = 0

    def write(self, call: Call, place: int) -> None:
        reads = call.reads()
        dying = [v for v in dict.fromkeys(v.owner for v in reads) if self._dies[v] == place]
        is_view = call.kernel.is_view or call.kernel is torch.ops.aten._unsafe_view.default
        if is_view and all(value in self._fixed for value in reads):
            args, kwargs = map_leaves(self._tensor, (call.args, call.kwargs))
            views = call.kernel(*args, **kwargs)
            pairs = zip(call.results, views if call.has_several_results else [views], strict=True)
            self._fixed |= {value: view for value, view in pairs if value}
        elif not (is_view or _is_allocation(call)) or any(
            value in self._last_use for value in call.results
        ):
            self._lines.append(self._line(call, dying))
        for owner in dying:
            if owner in self._fixed:
                self._free[owner.layout].append(self._fixed[owner])
        done = {v.name for v in reads if self._last_use[v] == place and v not in self._fixed}
        if done:  # freed at once, its memory serves the next while it is still in the cache
            self._lines.append(f"del {', '.join(sorted(done))}")

    def finish(self, inputs: Sequence[Value], outputs: list[Any]) -> Flat:
        head = f"def run({', '.join(value.name for value in inputs)}):\n with no_autograd():"
        source = "\n  ".join([head, *self._lines, f"return {self._spell(outputs)}"])
        exec(compile(source, "<replayed step>", "exec"), self._scope)
        run: Flat = self._scope.pop("run")  # or a cycle would keep the buffers
        return run

    def _line(self, call: Call, dying: list[Value]) -> str:
        kernel, args, kwargs = call.kernel, call.args, call.kwargs
        if kernel is torch.ops.aten.relu.default:  # the same kernel, but it takes a buffer
            kernel, args = torch.ops.aten.clamp_min.default, (*args, 0)
        names = [value.name if value else "_" for value in call.results]
        targets = f"{', '.join(names)}, = " if call.has_several_results else f"{names[0]} = "
        result = None if call.has_several_results else call.results[0]
        # The losses resize a scalar that they are given to write into.
        is_plannable = result and result.layout[0] and not (result.base or result in self._fresh)
        if result and is_plannable and not call.check and _into(kernel):
            kernel, keyword = _into(kernel)
            self._fixed[result] = self._buffer(call, result, dying)
            kwargs, targets = kwargs | {keyword: result}, ""
        arguments = [*map(self._spell, args)]
        arguments += [f"{name}={self._spell(value)}" for name, value in kwargs.items()]
        name = kernel.overloadpacket.__name__
        callee = getattr(torch, name) if name in _BOUND else kernel._op
        callee = through_one_dnn(callee) if call.uses_one_dnn else callee
        line = f"{self._spell(callee)}({', '.join(arguments)})"
        line = f"{self._spell(call.check)}({line})" if call.check else line
        return f"{targets if names else ''}{line}"

    def _buffer(self, call: Call, result: Value, dying: list[Value]) -> Tensor:
        """A pointwise kernel may write over an input that nothing reads after it."""
        for owner in dying if torch.Tag.pointwise in call.kernel.tags else ():
            views = [owner, *(value for value in call.reads() if value.owner is owner)]
            if owner in self._fixed and all(view.layout == result.layout for view in views):
                dying.remove(owner)
                return self._fixed[owner]
        if free := self._free[result.layout]:
            return free.pop()
        shape, strides, dtype = result.layout
        buffer = torch.empty_strided(shape, strides, dtype=dtype)
        self.nbytes += buffer.untyped_storage().nbytes()
        return buffer

    def _tensor(self, leaf: Any) -> Any:
        return self._fixed.get(leaf, leaf) if isinstance(leaf, Value) else leaf

    def _spell(self, value: Any) -> str:
        """The source holds nothing but generated names, and those of keyword arguments."""
        if any(each not in self._fixed for each in _values_in(value)):
            is_one = isinstance(value, Value)
            return value.name if is_one else f"[{', '.join(map(self._spell, value))}]"
        name = f"c{len(self._scope)}"
        self._scope[name] = map_leaves(self._tensor, value)
        return name


def _is_allocation(call: Call) -> bool:
    return bool(call.kernel.name().startswith(("aten::empty", "aten::new_empty")))


@cache
def _into(kernel: Any) -> Any:
    """The overload that writes into given memory and its keyword, unless that one merely copies."""
    plain = [(argument.name, str(argument.type)) for argument in kernel._schema.arguments]
    for name in kernel.overloadpacket.overloads():
        overload = getattr(kernel.overloadpacket, name)
        arguments = overload._schema.arguments
        is_twin = [(each.name, str(each.type)) for each in arguments[:-1]] == plain
        if is_twin and arguments[-1].is_out and torch.Tag.generated not in overload.tags:
            return overload, arguments[-1].name
    return None


def _values_in(tree: Any) -> list[Value]:
    found: list[Value] = []
    map_leaves(lambda leaf: found.append(leaf) if isinstance(leaf, Value) else None, tree)
    return found


_MOST_BYTES = 256 << 20  # a recording keeps every intermediate tensor for a moment
_aten = torch.ops.aten
_AS_VIEWS = {
    _aten.squeeze_.default: _aten.squeeze.default,
    _aten.squeeze_.dim: _aten.squeeze.dim,
    _aten.squeeze_.dims: _aten.squeeze.dims,
    _aten.t_.default: _aten.t.default,
    _aten.transpose_.default: _aten.transpose.int,
    _aten.unsqueeze_.default: _aten.unsqueeze.default,
}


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
        view = _AS_VIEWS.get(func)
        if view and isinstance(own := self.known(args[0]), Value) and own not in self.inputs:
            super().__torch_dispatch__(view, types, args, kwargs)
            return func(*args, **(kwargs or {}))
        return super().__torch_dispatch__(func, types, args, kwargs)

    def saw(self, kernel: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        super().saw(kernel, args, kwargs, result)
        if torch.Tag.inplace_view in kernel.tags or self._addresses_an_input(kernel, args):
            self.object(f"it depends on where a tensor lies in memory ({kernel.name()})")
        if self._objection or (isinstance(result, Tensor) and not has_memory(result)):
            return
        if kernel is LIFT:  # each step needs its own, as in `total = torch.tensor(0.0); total += x`
            kernel, args = torch.ops.aten.clone.default, (result.clone(),)
        if kernel is _aten._new_zeros_with_same_feature_meta.default:
            args = [torch.empty_like(args[0]), _laid_out_like(args[1])]  # it reads layouts alone
        is_several = isinstance(result, tuple | list)
        results = result if is_several else [result]
        known, named = map_leaves(self.known, (args, kwargs))
        call = Call(kernel, known, named, is_several, is_routed(kernel), self.check)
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
        if self._bytes > _MOST_BYTES:
            raise Pointless("its kernels are large enough to set the pace")
        self._values[_memory(tensor)] = value
        return value


def _laid_out_like(tensor: Tensor) -> Tensor:
    """Also in where it starts, which for a batch differs from one step to the next."""
    room = tensor.new_empty(tensor.untyped_storage().nbytes() // tensor.itemsize)
    return room.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _memory(tensor: Tensor) -> tuple[Any, ...]:
    signs = tensor.is_conj(), tensor.is_neg()  # a conjugate is a view that differs in these alone
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, signs
