"""Finds families from outside Stoker, without running any of their code. No torch."""

import ast
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from stoker.config.components import Reference
from stoker.errors import ConfigError

_GROUP = "stoker.families"


@dataclass(frozen=True)
class Installed(Reference):
    """What an entry point names. A config shows it by the entry's name."""

    entry: str = ""
    version: str = ""

    def __str__(self) -> str:
        return self.entry


def installed() -> dict[str, Installed]:
    from importlib.metadata import entry_points  # slow to import

    return {
        each.name.lower(): Installed(
            each.module,
            each.attr,
            (),
            None,
            each.name.lower(),
            each.dist.version if each.dist else "",
        )
        for each in entry_points(group=_GROUP)
    }


def is_family(value: Any) -> bool:
    """Of a live object. Importing `Family` to ask would import torch."""
    module = sys.modules.get("stoker.tasks.family")
    return module is not None and isinstance(value, type) and issubclass(value, module.Family)


def names_a_family(module: str, name: str, roots: Sequence[Path] = ()) -> bool:
    """Whether `Family` is among the bases, as far as the source shows without being run."""
    paths, pending, seen = [*map(str, roots), *sys.path], [f"{module}.{name}"], set[str]()
    while pending and len(seen) < 200:
        if (dotted := pending.pop()) in seen:
            continue
        seen.add(dotted)
        if (top := dotted.partition(".")[0]) == "stoker":
            if dotted.endswith("Family"):
                return True
        elif top != "torch" and top not in sys.stdlib_module_names:
            pending += _behind(dotted.split("."), paths)
    return False


def _behind(parts: list[str], paths: list[str]) -> list[str]:
    """The bases of a class, or the origin of a name that a module has imported or assigned."""
    spec = PathFinder.find_spec(parts[0], paths)
    if spec is None and parts[0] not in sys.modules:
        spec = find_spec(parts[0])  # an editable install has a finder of its own
    depth = 1
    while spec and (inside := spec.submodule_search_locations) and depth < len(parts) - 1:
        if (inner := PathFinder.find_spec(parts[depth], list(inside))) is None:
            break
        spec, depth = inner, depth + 1
    try:
        tree = ast.parse(Path(spec.origin).read_bytes() if spec and spec.origin else b"")
    except (OSError, SyntaxError, ValueError) as error:
        raise ConfigError(f"task: cannot read {spec and spec.origin}: {error}") from None
    package = parts[: depth if spec and spec.submodule_search_locations else depth - 1]
    module, (name, *rest), found = parts[:depth], parts[depth:] or [""], list[list[str]]()
    for node in ast.walk(tree):
        match node:
            case ast.ClassDef(name=own, bases=bases) if own == name:
                found += [[*module, ast.unparse(base).partition("[")[0]] for base in bases]
            case ast.Assign([ast.Name(own)], ast.Name() | ast.Attribute() as value) if own == name:
                found.append([*module, ast.unparse(value), *rest])
            case ast.Import(names):
                found += [
                    [each.name if each.asname else name, *rest]
                    for each in names
                    if (each.asname or each.name.partition(".")[0]) == name
                ]
            case ast.ImportFrom(origin, names, level):
                home = [*(package[: len(package) - level + 1] if level else ()), origin or ""]
                found += [
                    [*home, name if each.name == "*" else each.name, *rest]
                    for each in names
                    if (each.asname or each.name) in (name, "*")
                ]
    return [".".join(filter(None, each)) for each in found]
