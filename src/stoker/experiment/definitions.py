"""What a live function or class shows of itself: whose it is, and the names that it uses."""

import dis
import inspect
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import Tensor

from stoker.runs.imports import is_library

_COLLECTING = ("append", "extend")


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
    """An object's attributes, less those in which it collects things or keeps its last pass."""
    methods = [
        (name, method.__code__)
        for kind in type(value).__mro__
        if is_users(kind)
        for name, method in vars(kind).items()
        if inspect.isfunction(method) and name != "__init__"
    ]
    collected = {name for _, code in methods for name in _appended_to(code, "LOAD_ATTR")}
    passes = (code for name, code in methods if name in ("forward", "loss"))
    scratch = {name for code in passes for name in names_in(code, "STORE_ATTR")}
    return {
        name: item
        for name, item in vars(value).items()
        if name not in collected and not (name in scratch and _is_activation(item))
    }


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


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _steps(constant)
