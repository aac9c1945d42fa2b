"""Which callbacks can change a run. Only one that has no way to is a mere observer."""

from collections.abc import Set
from types import ModuleType
from typing import Any

from stoker.ownership import is_users, nested
from stoker.state.reach import Reach

_WAYS_IN = frozenset({"model", "stop"})
"""What an event offers."""
_REFLECTION = frozenset(
    {"__dict__", "asdict", "astuple", "eval", "exec", "getattr", "globals", "setattr", "vars"}
)
_ENVIRONMENT = frozenset({"environ", "getenv", "putenv"})


def can_change(callback: Any, reach: Reach, run: Reach, holdings: Set[Any]) -> bool:
    """`reach` is the callback's, `run` that of all that decides the result, `holdings` its keys."""
    kind = callback if callable(callback) and hasattr(callback, "__qualname__") else type(callback)
    bases = [kind, *getattr(kind, "__mro__", ())[:-1]]
    if any(
        not is_users(base) and not base.__module__.startswith(("stoker.", "abc", "typing"))
        for base in bases
    ):
        return True  # a library's code is not read
    words = _words(reach)
    return (
        not words.isdisjoint(_WAYS_IN | _REFLECTION)
        or not (words.isdisjoint(_ENVIRONMENT) or _words(run).isdisjoint(_ENVIRONMENT))
        or any(map(_is_torchs, reach.objects.values()))  # its switches and global hooks
        or not holdings.isdisjoint(reach.changeable())
    )


def _words(reach: Reach) -> set[str]:
    codes = [code for function in reach.functions for code in nested(function.__code__)]
    texts = (each for code in codes for each in code.co_consts if each in ("model", "stop"))
    return {name for code in codes for name in code.co_names}.union(texts)


def _is_torchs(value: Any) -> bool:
    home = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return (
        callable(value) | isinstance(value, ModuleType) and str(home).partition(".")[0] == "torch"
    )
