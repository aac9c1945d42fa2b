"""Whose code this is: the user's, or a library's. Where it lies decides, not what it is called."""

import csv
import dis
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any


@lru_cache(4096)
def is_library(file: str | Path) -> bool:
    """Whether a file belongs to Python, to an installed package or to Stoker."""
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages(), str(Path(__file__).parent)]
    path = Path(file)
    return (
        str(file).startswith(tuple(f"{home}{os.sep}" for home in homes))
        or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
        or any(path.relative_to(home).as_posix() in _installed_in(home) for home in path.parents)
    )


@lru_cache(256)
def _installed_in(folder: Path) -> frozenset[str]:
    """What an installer says that it put there, as `pip install --target` does anywhere."""
    records = (file.read_text("utf-8") for file in folder.glob("*.dist-info/RECORD"))
    return frozenset(row[0] for text in records for row in csv.reader(text.splitlines()) if row)


def is_users(value: FunctionType | type | ModuleType) -> bool:
    if isinstance(value, FunctionType):
        return is_users_code(value.__code__, value.__globals__)
    if isinstance(value, ModuleType):
        if home := vars(value).get("__file__"):
            return not is_library(home)
        homes = vars(value).get("__path__", ())  # of a folder with no __init__.py
        return value.__name__ == "__main__" or any(not is_library(home) for home in homes)
    module = sys.modules.get(value.__module__)
    if module and vars(module).get("__file__") and vars(module).get(value.__name__) is value:
        return is_users(module)
    # Made in a function, in a notebook or by exec, under a name that proves nothing.
    if methods := [member for member in vars(value).values() if type(member) is FunctionType]:
        return any(map(is_users, methods)) or (module is not None and is_users(module))
    return module is not None and is_users(module)


def is_users_code(code: CodeType, scope: dict[str, Any]) -> bool:
    if not code.co_filename.startswith("<"):
        return not is_library(code.co_filename)
    if home := scope.get("__file__"):  # generated, as a dataclass's methods are
        return not is_library(home)
    is_pythons = code.co_filename.startswith("<frozen") or "_tuple_new" in scope  # a namedtuple's
    return not is_pythons


def is_standard(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in sys.stdlib_module_names


def nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


@lru_cache(4096)
def names_in(code: CodeType, *operations: str) -> tuple[str, ...]:
    """The names on which the code, or any that is nested in it, does one of these things."""
    steps = (step for each in nested(code) for step in dis.get_instructions(each))
    return tuple(sorted({step.argval for step in steps if step.opname in operations}))
