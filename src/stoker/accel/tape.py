"""How a pass depends on `Task.step`, so that one recording may serve many steps.

Eager passes get the plain int. A pass that is being recorded gets a `Traced` in its place, which
is no int or float, so Python cannot read its value unseen. A tape notes each thing that is done
with it, and before each replay Python does those things again on that step's number:

- arithmetic gives another `Traced`;
- a product or a sum with a tensor becomes a scalar on the device, which the kernels read;
- all else, such as a comparison or an index, is a condition: the recording serves only the steps
  at which it comes out the same.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from stoker.accel.purity import Impure, Prove, Pure
from stoker.engine.position import POSITION, Position, at
from stoker.ownership import names_in
from stoker.state.snapshot import is_same

_LONGEST = 200  # entries; Python goes through them before each replay
_SCALARS = 16
_PLAIN = (int, float, np.float64)
_NUMBERS = (*_PLAIN, bool, np.float32, np.int64)
_MATH = ("cos", "exp", "log", "log10", "log1p", "log2", "pow", "sin", "sqrt", "tanh")
# These give the same bits for a number as for a tensor of it. A GPU divides by a number otherwise.
_EXACT = frozenset({"add", "mul", "sub", "radd", "rmul", "rsub", "iadd", "imul", "isub"})
_EXACT_ON_CPU = _EXACT | {"div", "truediv", "itruediv"}
_POINTWISE = _EXACT_ON_CPU | {"clamp", "lerp", "pow"}
_REFLECTED = {
    operator.add: Tensor.__radd__,
    operator.mul: Tensor.__rmul__,
    operator.sub: Tensor.__rsub__,
}


@dataclass(frozen=True)
class _Place:
    """Of a value on the tape. The step is the first."""

    index: int


class Tape:
    def __init__(self, device: torch.device | None = None) -> None:
        """Without a device it tells only which way the Python goes, as a stack needs to know."""
        self._device = device
        self._scalars = torch.ones(_SCALARS, dtype=torch.float64, device=device).unbind()
        self._entries: list[tuple[Callable[..., Any], Sequence[Any], Any, bool]] = []
        self._inputs: list[int] = []
        self._values: list[Any] = []
        self._objection: str | None = None
        self.is_used = False

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Tapes it afresh. Numbers in a list that it returns are left for `filled` to give."""
        step, total = POSITION.get() or Position()
        self._entries, self._inputs, self._values = [], [], [step]
        traced: Any = Traced(self, 0, step)
        try:
            with at(Position(traced, total)), _math_traced() if self.is_used else nullcontext():
                result = function(*arguments)
        except (TypeError, RuntimeError) as error:
            if "Traced" not in str(error):
                raise
            self.object("it hands the step to a function that takes plain numbers alone")
        if self._objection:  # the pass may have caught the error
            raise Impure(self._objection)
        if type(result) is list:
            result = [_place(each) for each in result]
            self.is_used |= any(type(each) is _Place for each in result)
        return result

    def prove(self, prove: Prove, passes: Callable[[], object]) -> Pure:
        """A pass that keeps a `Traced` anywhere has changed in Python, whatever the number was."""
        pure = prove(partial(self.run, passes))
        if not self.is_used:
            return pure
        if any("type" in names_in(code, "LOAD_GLOBAL") for code in pure.users_code):
            raise Impure("it reads the step, and may ask for the type of a number")
        return prove(partial(self.run, passes))  # now with `math` traced, which others are spared

    def holds(self, step: int) -> bool:
        """Whether the pass would go the same way at this step."""
        self._values = values = [step]
        try:
            for function, arguments, taped, is_condition in self._entries:
                value = function(*[values[a.index] if type(a) is _Place else a for a in arguments])
                if not (is_same(value, taped) if is_condition else type(value) is type(taped)):
                    return False
                values.append(value)
        except Exception:  # the eager pass raises it, in the user's own line
            return False
        return True

    def load_scalars(self) -> None:
        """For the step that `holds` was last asked about, as is `filled`."""
        for scalar, index in zip(self._scalars, self._inputs, strict=False):
            scalar.fill_(self._values[index])

    def filled(self, outputs: Sequence[Any]) -> list[Any]:
        return [self._values[each.index] if type(each) is _Place else each for each in outputs]

    def compute(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if all(type(each) is Traced or type(each) in _NUMBERS for each in arguments):
            value = self._note(function, arguments, is_condition=False)
            return Traced(self, len(self._entries), value)
        number, other = arguments[0], arguments[-1]
        if isinstance(other, Tensor) and function in _REFLECTED and type(_value(number)) in _PLAIN:
            return self.call_torch(_REFLECTED[function], (other, number), {})
        return function(*map(self._fixed, arguments))

    def decide(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if all(type(each) is Traced or type(each) in _NUMBERS for each in arguments):
            return self._note(function, arguments, is_condition=True)
        return function(*map(self._fixed, arguments))

    def call_torch(self, function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        self.is_used = True
        name = function.__name__.removeprefix("_foreach_").strip("_")
        if self._device is None and name in _POINTWISE:
            args, kwargs = tree_map(_value, (args, kwargs))
        elif not kwargs and self._takes_scalar(name, args):
            tensor, number = args
            self._note(float, [number], is_condition=False)
            self._inputs.append(len(self._entries))
            args = tensor, self._scalars[len(self._inputs) - 1].to(tensor.dtype)
        else:
            args, kwargs = tree_map(self._fixed, (args, kwargs))
        return function(*args, **kwargs)

    def object(self, reason: str) -> Any:
        self._objection = reason
        raise Impure(reason)

    def _takes_scalar(self, name: str, args: Sequence[Any]) -> bool:
        if len(args) != 2 or not isinstance(args[0], Tensor) or type(args[1]) is not Traced:
            return False
        tensor, number = args
        return (
            name in (_EXACT_ON_CPU if tensor.is_cpu else _EXACT)
            and tensor.device == self._device
            and tensor.dtype in (torch.float32, torch.float64)
            and type(_value(number)) in _PLAIN
            and len(self._inputs) < _SCALARS
        )

    def _fixed(self, value: Any) -> Any:
        """The plain number, on the condition that it stays."""
        return self._note(_value, [value], is_condition=True) if type(value) is Traced else value

    def _note(self, function: Any, arguments: Sequence[Any], *, is_condition: bool) -> Any:
        self.is_used = True
        if len(self._entries) == _LONGEST:
            self.object("it computes much from the step")
        try:
            value = function(*map(_value, arguments))
        except Exception as error:  # if the pass catches it, that is a branch too
            self.object(f"a number that follows the step raises {error!r}")
        self._entries.append((function, list(map(_place, arguments)), value, is_condition))
        self._values.append(value)
        return value


class Traced:
    """A number that follows the step. Its operators are set below."""

    __slots__ = ("_index", "_tape", "_value")

    def __init__(self, tape: Tape, index: int, value: Any) -> None:
        self._tape, self._index, self._value = tape, index, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`. A tape holds only while each value keeps its type."""
        return type(self._value)

    def __getattr__(self, name: str) -> Any:
        getattr(self._value, name)
        return getattr(self._tape._fixed(self), name)

    def __hash__(self) -> int:
        return int(self._tape.object("it looks something up by the step"))  # a cache would keep it

    def __format__(self, spec: str) -> str:
        return format(self._tape._fixed(self), spec)

    def __deepcopy__(self, memo: Any = None) -> "Traced":
        return self

    __copy__ = __deepcopy__

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if options or method != "__call__":
            self._tape.object("it hands the step to NumPy")
        return self._tape.compute(ufunc, *inputs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        first = next(each for each in tree_leaves((args, kwargs)) if type(each) is Traced)
        return first._tape.call_torch(func, args, kwargs or {})


def _value(each: Any) -> Any:
    return each._value if type(each) is Traced else each


def _place(each: Any) -> Any:
    return _Place(each._index) if type(each) is Traced else each


def _computing(function: Any) -> Any:
    return lambda self, *others: self._tape.compute(function, self, *others)


def _reflecting(function: Any) -> Any:
    return lambda self, other: self._tape.compute(function, other, self)


def _deciding(function: Any) -> Any:
    return lambda self, *others: self._tape.decide(function, self, *others)


_each: Any
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
for _name in (*_ARITHMETIC, "lshift", "rshift"):
    setattr(Traced, f"__{_name}__", _computing(getattr(operator, f"__{_name}__")))
    setattr(Traced, f"__r{_name}__", _reflecting(getattr(operator, f"__{_name}__")))
for _each in (abs, round, operator.neg, operator.pos, math.ceil, math.floor, math.trunc):
    setattr(Traced, f"__{_each.__name__}__", _computing(_each))
for _each in (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne):
    setattr(Traced, f"__{_each.__name__}__", _deciding(_each))
for _each in (bool, int, float, str, repr, divmod, operator.index):
    setattr(Traced, f"__{_each.__name__}__", _deciding(_each))


@contextmanager
def _math_traced() -> Iterator[None]:
    """`math.cos` would ask for the float, which is a condition that no other step meets."""

    def traced(function: Any) -> Any:
        @wraps(function)
        def call(*arguments: Any) -> Any:
            for each in arguments:
                if type(each) is Traced:
                    return each._tape.compute(function, *arguments)
            return function(*arguments)

        return call

    plain = {name: getattr(math, name) for name in _MATH}
    vars(math).update({name: traced(function) for name, function in plain.items()})
    try:
        yield
    finally:
        vars(math).update(plain)
