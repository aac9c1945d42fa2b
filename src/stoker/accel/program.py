"""Writes recorded kernels as straight-line Python.

A kernel that can write into given memory gets a buffer, which passes to the next kernel once its
values are dead. So a step allocates little and stays in the cache, and views cost nothing.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.accel.audit import Flat
from stoker.accel.guards import Check, written_by
from stoker.accel.kernels import through_one_dnn
from stoker.accel.substitutes import TANH
from stoker.data.batches import tensors_of

_aten = torch.ops.aten
# Their functions in `torch` take the kernels' own arguments, and read them in half the time.
# fmt: off
_BOUND = frozenset({
    "add", "addcmul", "addmm", "bmm", "cat", "clamp_min", "div", "exp", "lerp", "mm", "mul", "neg",
    "sigmoid", "sub", "sum", "_fused_adam_", "_fused_adamw_",
})
_METHODS = frozenset({
    "add_", "addcmul_", "addmm_", "copy_", "div_", "mul_", "relu_", "sigmoid_", "zero_",
})
# fmt: on
_ARITHMETIC = frozenset({"add", "div", "mul", "sub", "add_", "div_", "mul_", "sub_"})
_ZEROS = (_aten.zeros.default, _aten.zeros_like.default, _aten.new_zeros.default)
# These read no tensor's values.
_FILLERS = frozenset({
    "arange", "eye", "full", "full_like", "new_full", "new_ones", "new_zeros", "ones",
    "ones_like", "scalar_tensor", "zeros", "zeros_like",
})  # fmt: skip
_COPIES = (_aten.clone.default, _aten._to_copy.default)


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

    @property
    def dtype(self) -> Any:
        return self.layout[2]

    def empty(self) -> Tensor:
        shape, strides, dtype = self.layout
        return torch.empty_strided(shape, strides, dtype=dtype)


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
        return _values_in([*self.args, *self.kwargs.values()])

    def writes(self) -> list[Value]:
        if self.kernel.namespace not in ("aten", "stoker"):  # another's may not own up to it
            return self.reads()
        args, kwargs = self.args, self.kwargs
        places = written_by(self.kernel)
        return _values_in([args[n] if n < len(args) else kwargs.get(name) for n, name in places])


def write_program(
    inputs: Sequence[Value], calls: Sequence[Call], outputs: list[Any], fresh: list[Any]
) -> tuple[Flat, int]:
    """Also the bytes of its buffers. The `fresh` outputs lie in new memory after each call."""
    calls, constants = _folded(calls, outputs)
    calls = [_simplified(call) for call in _needed(calls, outputs)]
    writer = _Writer(calls, outputs, fresh, constants)
    for place, call in enumerate(calls):
        writer.write(call, place)
    return writer.finish(inputs, outputs), writer.nbytes


def _folded(calls: Sequence[Call], outputs: list[Any]) -> tuple[list[Call], dict[Value, Tensor]]:
    """Runs, once and for all, those whose results are the same in every step, such as a causal
    mask. Gives the other calls, and those results."""
    changed = {value.owner for call in calls for value in call.writes()}
    changed |= {value.owner for value in _values_in(outputs)}
    rest, constants = [], dict[Value, Tensor]()
    for call in calls:
        kernel, result = call.kernel, None if call.has_several_results else call.results[0]
        args: Any = call.args
        if is_filler := kernel.overloadpacket.__name__ in _FILLERS:
            args = [each.empty() if type(each) is Value else each for each in args]
        is_plain = kernel in _COPIES or not _may_have_effects(kernel)
        is_constant = is_filler or (
            is_plain
            and not _is_allocation(kernel)
            and not tensors_of([args, call.kwargs])
            and all(value in constants for value in call.reads())
        )
        if is_constant and result and result.owner not in changed and not call.check:
            with torch._C._AutoDispatchBelowAutograd():
                named = {key: _filled(each, constants) for key, each in call.kwargs.items()}
                constants[result] = kernel(*_filled(args, constants), **named)
        else:
            rest.append(call)
    return rest, constants


def _needed(calls: Sequence[Call], outputs: list[Any]) -> list[Call]:
    """Less those that can have no effect, and whose results nothing reads."""
    read, needed = set(_values_in(outputs)), []
    for call in reversed(calls):
        if call.check or _may_have_effects(call.kernel) or not read.isdisjoint(call.results):
            read.update(value for each in call.reads() for value in (each, each.owner))
            needed.append(call)
    return needed[::-1]


@cache
def _may_have_effects(kernel: Any) -> bool:
    is_plain = _is_view(kernel) or _is_allocation(kernel) or torch.Tag.pointwise in kernel.tags
    draws = torch.Tag.nondeterministic_seeded in kernel.tags
    return draws or kernel._schema.is_mutable or not (is_plain or kernel in _ZEROS)


def _simplified(call: Call) -> Call:
    """The same kernel, in a form that takes a buffer, or that need not wrap a number each time."""
    kernel, args = call.kernel, call.args
    if kernel is _aten.relu.default:
        return replace(call, kernel=_aten.clamp_min.default, args=(*args, 0))
    if kernel.overloadpacket.__name__ in _ARITHMETIC and len(args) == 2:
        dtype = getattr(args[0], "dtype", None)
        is_usual = kernel._overloadname in ("Tensor", "Scalar")
        if is_usual and dtype in (torch.float32, torch.float64) and type(args[1]) in (int, float):
            number = torch.tensor(args[1], dtype=dtype)
            return replace(call, kernel=kernel.overloadpacket.Tensor, args=(args[0], number))
    return call


class _Writer:
    def __init__(
        self,
        calls: Sequence[Call],
        outputs: list[Any],
        fresh: list[Any],
        constants: Mapping[Value, Tensor],
    ) -> None:
        self._last_use = {value: n for n, call in enumerate(calls) for value in call.reads()}
        self._last_use |= dict.fromkeys(_values_in(outputs), len(calls))
        self._dies: dict[Value, int] = defaultdict(int)  # by the owner of the memory
        for value, place in self._last_use.items():
            self._dies[value.owner] = max(self._dies[value.owner], place)
        self._fresh = {value.owner for value in _values_in(fresh)}
        self._fixed = {value: constants[value] for value in constants if value in self._last_use}
        self._dies |= {value.owner: len(calls) for value in self._fixed}
        self._free: dict[Any, list[Tensor]] = defaultdict(list)
        self._scope: dict[str, Any] = {"no_autograd": torch._C._AutoDispatchBelowAutograd}
        self._lines: list[str] = []
        self.nbytes = sum(each.untyped_storage().nbytes() for each in self._fixed.values())

    def write(self, call: Call, place: int) -> None:
        reads = call.reads()
        dying = [v for v in dict.fromkeys(v.owner for v in reads) if self._dies[v] == place]
        # Below autograd, `contiguous` counts as a view even where it copies.
        is_view = _is_view(call.kernel) and all(each.base for each in call.results if each)
        if is_view and all(value in self._fixed for value in reads):
            views = call.kernel(*_filled(call.args, self._fixed), **call.kwargs)
            pairs = zip(call.results, views if call.has_several_results else [views], strict=True)
            self._fixed |= {value: view for value, view in pairs if value}
        elif buffered := self._with_buffer(call, dying):
            self._lines.append(self._line(buffered))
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

    def _with_buffer(self, call: Call, dying: list[Value]) -> Call | None:
        """The call that writes its result there, if there is one. None where it only allocates."""
        kernel, result = call.kernel, None if call.has_several_results else call.results[0]
        # The losses resize a scalar that they are given to write into.
        if not (result and result.layout[0]) or result.base or result in self._fresh or call.check:
            return call
        if kernel in _ZEROS:
            buffered = replace(call, kernel=_aten.zero_.default, args=(result,), kwargs={})
        elif kernel in _COPIES:
            arguments = result, call.args[0]
            buffered = replace(call, kernel=_aten.copy_.default, args=arguments, kwargs={})
        elif into := _into(kernel):
            buffered = replace(call, kernel=into[0], kwargs=call.kwargs | {into[1]: result})
        elif not _is_allocation(kernel):
            return call
        self._fixed[result] = self._buffer(call, result, dying)
        return None if _is_allocation(kernel) else replace(buffered, results=[])

    def _line(self, call: Call) -> str:
        kernel, args, kwargs = call.kernel, call.args, call.kwargs
        callee = _callee(kernel)
        if kernel is TANH.out and all(value in self._fixed for value in call.reads()):
            arrays = (
                each.detach().numpy() for each in _filled((*args, kwargs["out"]), self._fixed)
            )
            callee, args, kwargs = np.tanh, tuple(arrays), {}
        arguments = [*map(self._spell, args)]
        arguments += [f"{name}={self._spell(value)}" for name, value in kwargs.items()]
        callee = through_one_dnn(callee) if call.uses_one_dnn else callee
        line = f"{self._spell(callee)}({', '.join(arguments)})"
        line = f"{self._spell(call.check)}({line})" if call.check else line
        if not any(call.results):
            return line
        names = ", ".join(value.name if value else "_" for value in call.results)
        return f"{names}{',' if call.has_several_results else ''} = {line}"

    def _buffer(self, call: Call, result: Value, dying: list[Value]) -> Tensor:
        """A pointwise kernel may write over an input that nothing reads after it."""
        for owner in dying if torch.Tag.pointwise in call.kernel.tags else ():
            views = [owner, *(value for value in call.reads() if value.owner is owner)]
            if owner in self._fixed and all(view.layout == result.layout for view in views):
                dying.remove(owner)
                return self._fixed[owner]
        if free := self._free[result.layout]:
            return free.pop()
        buffer = result.empty()
        self.nbytes += buffer.untyped_storage().nbytes()
        return buffer

    def _spell(self, value: Any) -> str:
        """The source holds nothing but generated names, and those of keyword arguments."""
        if any(each not in self._fixed for each in _values_in([value])):
            is_one = isinstance(value, Value)
            return value.name if is_one else f"[{', '.join(map(self._spell, value))}]"
        name = f"c{len(self._scope)}"
        self._scope[name] = _filled(value, self._fixed)
        return name


@cache
def _callee(kernel: Any) -> Any:
    name = kernel.overloadpacket.__name__
    if kernel.namespace != "aten" or name not in _BOUND | _METHODS:
        return kernel._op
    return getattr(torch if name in _BOUND else Tensor, name)


def _is_view(kernel: Any) -> bool:
    return kernel.is_view or kernel is _aten._unsafe_view.default


def _is_allocation(kernel: Any) -> bool:
    return bool(kernel.name().startswith(("aten::empty", "aten::new_empty")))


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


def _filled(argument: Any, tensors: Mapping[Value, Tensor]) -> Any:
    if isinstance(argument, list | tuple):
        return [_filled(each, tensors) for each in argument]
    return tensors[argument] if type(argument) is Value else argument


def _values_in(arguments: Sequence[Any]) -> list[Value]:
    found = []
    for each in arguments:
        if type(each) is Value:
            found.append(each)
        elif isinstance(each, list | tuple):
            found += _values_in(each)
    return found
