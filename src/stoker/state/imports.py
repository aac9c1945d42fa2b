"""The modules that the user's functions import as they run.

What those hold must be known before the first step, so the user's own are imported ahead. But the
function may never be called, so a module that does more than define things is left alone.
"""

import ast
import dis
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

from stoker.ownership import is_library, nested
from stoker.state.randomness import borrowed_generators

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Import(NamedTuple):
    name: str
    parts: tuple[str, ...]
    """What follows `import` in `from name import …`."""

    @property
    def modules(self) -> dict[str, ModuleType]:
        """Those of the packages above it and itself that are loaded."""
        words = self.name.split(".")
        names = (".".join(words[: depth + 1]) for depth in range(len(words)))
        return {name: module for name in names if (module := sys.modules.get(name))}

    @property
    def missing(self) -> list[str]:
        """The modules that it would load."""
        if (module := sys.modules.get(self.name)) is None:
            return [self.name]
        is_package = "__path__" in vars(module)
        return [f"{self.name}.{k}" for k in self.parts if is_package and k not in vars(module)]


def imports_of(function: FunctionType) -> list[Import]:
    """Afterwards the user's own are loaded, as far as that is harmless."""
    found = []
    for name, parts in _statements(function.__code__):
        with suppress(ImportError):  # a relative one outside any package
            found.append(Import(resolve_name(name, function.__globals__.get("__package__")), parts))
    for each in found:
        if each.missing and is_users_package(each.name):
            _import_ahead(each)
    return found


def is_users_package(name: str) -> bool:
    top = name.partition(".")[0]
    try:
        spec = None if top in sys.stdlib_module_names else find_spec(top)
    except (ImportError, ValueError):  # a module that was made by hand has no spec
        return False
    homes = [*(spec.submodule_search_locations or ()), spec.origin] if spec else [None]
    return homes[0] is not None and not is_library(homes[0])


@lru_cache(4096)
def _statements(code: CodeType) -> tuple[tuple[str, tuple[str, ...]], ...]:
    steps = [
        step
        for each in nested(code)
        for step in dis.get_instructions(each)
        if step.opname != "EXTENDED_ARG"
    ]
    return tuple(
        ("." * level.argval + step.argval, parts.argval or ())
        for level, parts, step in zip(steps, steps[1:], steps[2:], strict=False)
        if step.opname == "IMPORT_NAME"
    )


def _import_ahead(wanted: Import) -> None:
    sys.meta_path.insert(0, finder := _OnlyDefinitions())
    try:
        # If it fails and is needed, it fails again where the user's code imports it.
        with borrowed_generators(), suppress(Exception, SystemExit, _Acts):
            __import__(wanted.name, fromlist=wanted.parts)
    finally:
        sys.meta_path.remove(finder)


class _Acts(BaseException):
    """No `Exception`, which a module on the way might catch and go on without its import."""


class _OnlyDefinitions:
    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.origin and spec.origin.endswith(".py") and not is_library(spec.origin):
            file, script = Path(spec.origin), getattr(sys.modules["__main__"], "__file__", "")
            if file.resolve() == Path(script).resolve() or _acts(file.read_bytes()):
                raise _Acts
        return None


@lru_cache(256)
def _acts(source: bytes) -> bool:
    """Whether importing it makes a call for its effect, as a script does."""
    statements = (each for each in _run_at_import(ast.parse(source)) if isinstance(each, ast.Expr))
    return any(not isinstance(each.value, ast.Constant) for each in statements)


def _run_at_import(node: ast.AST) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        is_main = isinstance(child, ast.If) and ast.unparse(child.test) == "__name__ == '__main__'"
        if not (is_main or isinstance(child, _DEFINITIONS)):
            yield child
            yield from _run_at_import(child)
