"""What a live function or class shows of itself: whose it is, and the names that it uses."""

import dis
import inspect
import sys
from functools import lru_cache
from itertools import chain, pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor
from torch.utils.data import Sampler

from stoker.runs.imports import is_library

_COLLECTING = ("append", "extend")
_READING = ("__getitem__", "__iter__", "__next__")


def is_users(value: FunctionType | type | ModuleType) -> bool:
    if isinstance(value, FunctionType):
        file = value.__code__.co_filename
        return not (is_library(file) or file.startswith("<frozen"))
    module = value if isinstance(value, ModuleType) else sys.modules.get(value.__module__)
    if home := getattr(module, "__file__", None):
        return not is_library(home)
    if isinstance(value, ModuleType):  # a folder with no __init__.py, or one built into Python
        return any(not is_library(home) for home in vars(value).get("__path__", ()))
    # Defined in a notebook, or by exec, and so without a file.
    has_methods = any(map(inspect.isfunction, vars(value).values()))
    return value.__module__ == "__main__" or (has_methods and not is_standard(value))


def is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


def names_in(code: CodeType, *operations: str) -> set[str]:
    """The names on which the code, or any that is nested in it, does one of these things."""
    return {step.argval for step in _steps(code) if step.opname in operations}


def variables_changed_by(code: CodeType) -> set[str]:
    """Those outside it that it rebinds or appends to. They hold its history, not its settings."""
    rebound = names_in(code, "STORE_GLOBAL", "STORE_DEREF")
    return rebound | _appended_to(code, "LOAD_GLOBAL", "LOAD_DEREF")


def settings_of(value: Any) -> dict[str, Any]:
    """An object's attributes, less those that being used leaves changed."""
    kind: type = type(value)
    traces, activations = _traces_of_use(kind)
    return {
        name: item
        for name, item in vars(value).items()
        if name not in traces and not (name in activations and _is_activation(item))
    }


@lru_cache(256)  # a data set may hold a million objects of one class
def _traces_of_use(kind: type) -> tuple[set[str], set[str]]:
    """Attributes that hold a history, and those that may hold the last forward pass."""
    traces, activations = {"generator"} if issubclass(kind, Sampler) else set(), set()
    for owner in kind.__mro__:
        for name, method in vars(owner).items():
            if not inspect.isfunction(method) or name == "__init__":
                continue
            code = method.__code__
            if name == "set_epoch":  # Stoker calls it, as it seeds a sampler's generator
                traces |= names_in(code, "STORE_ATTR")
            if not is_users(method):
                continue
            traces |= _appended_to(code, "LOAD_ATTR")
            if name in _READING:
                traces |= names_in(code, "STORE_ATTR") | _filled_by(code)
            if name in ("forward", "loss"):
                activations |= names_in(code, "STORE_ATTR")
    return traces, activations


def _filled_by(code: CodeType) -> set[str]:
    """As in `self.cache[index] = sample`."""
    steps = _steps(code)
    triples = zip(steps, steps[2:], strict=False)
    return {a.argval for a, b in triples if (a.opname, b.opname) == ("LOAD_ATTR", "STORE_SUBSCR")}


def _is_activation(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_activation, value))
    return value is None or isinstance(value, Tensor)


def _appended_to(code: CodeType, *operations: str) -> set[str]:
    return {
        step.argval
        for step, following in pairwise(_steps(code))
        if step.opname in operations and following.opname in ("LOAD_METHOD", "LOAD_ATTR")
        if following.argval in _COLLECTING
    }


@lru_cache(1024)
def _steps(code: CodeType) -> tuple[dis.Instruction, ...]:
    nested = (_steps(constant) for constant in code.co_consts if isinstance(constant, CodeType))
    return tuple(chain(dis.get_instructions(code), *nested))
