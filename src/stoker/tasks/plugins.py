"""Families from outside, in a file or an installed package, as a config sees them. No torch.

Reading a config runs none of the user's code, so such a family's own keys are taken as they come,
and are checked against its `Data` when it is loaded.
"""

import ast
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, ValidationError, field_validator, model_validator

from stoker.config.components import NOTHING, AnyOptions, NoOptions, Reference, with_paths
from stoker.config.problems import unknown
from stoker.config.schema import ModelSpec, TaskSpec
from stoker.config.section import Section, problems_of
from stoker.errors import ConfigError
from stoker.tasks.config import FamilyConfig, SplitData

_GROUP = "stoker.families"
_FIRST = "auto"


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


class PluginTask(TaskSpec):
    model_config = ConfigDict(extra="ignore")
    open_names: ClassVar[Mapping[str, type[Section]]] = {"NAME": NoOptions}

    is_family: Literal[True] = True
    """Saved with a run, whose config must be read even if the file is gone."""

    @field_validator("type")
    @classmethod
    def _find_entry(cls, value: Any) -> Any:
        return installed().get(value, value) if isinstance(value, str) else value


class PluginData(SplitData):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _find_paths(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v if k in cls.model_fields else with_paths(v) for k, v in given.items()}


class PluginModel(ModelSpec):
    """A name among the family's `models`, which are as much the user's code as any other."""

    open_names: ClassVar[Mapping[str, type[Section]]] = {"NAME": AnyOptions}

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        return dict(with_paths(given))

    @property
    def is_built_in(self) -> bool:
        return False

    def target(self, built_in: Mapping[str, Any] = NOTHING) -> Any:
        if not super().is_built_in:
            return super().target()
        models = {name.lower(): model for name, model in built_in.items()}
        if self.type == _FIRST and models:
            return next(iter(models.values()))
        if self.type not in models:
            hint = "Your own is written file.py:Name."
            raise ConfigError(f"model: {unknown('model', self.type, models)} {hint}")
        return models[self.type]


class PluginConfig(FamilyConfig):
    defaults: ClassVar[Mapping[str, Any]] = {"model": _FIRST, "optimizer": {"type": "adamw"}}
    has_own_datasets: ClassVar[bool] = True

    task: PluginTask
    """A `stoker.Family`, by the name of its entry point or as `file.py:Name`."""
    data: PluginData
    model: PluginModel

    def runs_code_for_data(self) -> bool:
        return not isinstance(self.task.type, Installed)

    def family_class(self) -> Any:
        if not is_family(family := self.task.target()):
            raise ConfigError(f"task: {self.task.type} is not a subclass of stoker.Family")
        return family

    def family_data(self, data: Any, *, saved: bool = False) -> Any:
        try:
            return self.family_class().Data.model_validate(dict(data), context={"saved": saved})
        except ValidationError as error:
            found = [(".".join(map(str, ("data", *key))), text) for key, text in problems_of(error)]
        raise ConfigError("\n".join(f"{key}: {text}" for key, text in found))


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
