"""Choosing parameters by their names."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from stoker.config.problems import suggestion
from stoker.errors import ConfigError


def select(names: Iterable[str], patterns: Sequence[str], setting: str) -> list[str]:
    """Shell-style patterns, applied in order. `!` takes matches back; `fc` means `fc.*` too."""
    names = list(names)
    chosen = set(names) if patterns and patterns[0].startswith("!") else set()
    for pattern in patterns:
        glob = pattern.removeprefix("!")
        matches = {n for n in names if fnmatchcase(n, glob) or fnmatchcase(n, f"{glob}.*")}
        if not matches:
            raise ConfigError(
                f"{setting}: no parameter matches {glob!r}. {suggestion(glob, names)}"
            )
        chosen = chosen - matches if pattern.startswith("!") else chosen | matches
    return [name for name in names if name in chosen]
