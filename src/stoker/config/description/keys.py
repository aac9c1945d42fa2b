"""Each section's keys, with their forms, defaults and docstrings."""

import ast
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final

from pydantic import Field, create_model

from stoker.config.components import Component, NoOptions
from stoker.config.description.forms import Anything, Constant, Form, Forms, Nested, forms_of
from stoker.config.optimization import OptimizerSpec, optimizer_defaults, torch_optimizers
from stoker.config.schema import ExperimentConfig, TaskSpec
from stoker.config.section import INCIDENTAL, Section, written
from stoker.config.writing import plain

Families = Mapping[str, type[ExperimentConfig]]


@dataclass(frozen=True)
class Key:
    forms: Forms
    meaning: str = ""
    default: Any = None
    is_required: bool = False
    is_incidental: bool = False


Keys = dict[str, Key]

COMPOSING: Final[Keys] = {
    "extends": Key(
        forms_of(Path | list[Path]), "Configs to inherit from, of which the later ones win."
    ),
    "ref": Key(forms_of(dict[str, Any]), "Templates for `same_as`, which are not settings."),
    "same_as": Key(
        forms_of(str), "In any section: a dotted path, whose keys fill those that are missing."
    ),
}
"""The keys that are gone by the time a config is validated."""


def keys_of(section: type[Section]) -> Keys:
    keys = {}
    for name, field in section.model_fields.items():
        forms = forms_of(field.annotation, field.metadata)
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        meanings = (_docstrings(each).get(name) for each in section.__mro__)
        keys[name] = Key(
            [*forms, Constant(None)] if default == [] else forms,
            next(filter(None, meanings), ""),
            plain(written(default)),
            field.is_required(),
            INCIDENTAL in field.metadata,
        )
    return keys


def shared_keys(families: Families) -> Keys:
    """Those of every task."""

    class Task(TaskSpec):
        built_in: ClassVar[Mapping[str, type[Section]]] = dict.fromkeys(families, NoOptions)

    keys = keys_of(ExperimentConfig)
    first = {name: keys[name] for name in ("task", "data", "model")}
    return first | keys | {"task": replace(keys["task"], forms=[Nested(Task)])}


def own_keys(family: type[ExperimentConfig]) -> Keys:
    """Those that a task adds or narrows, with `data` and `model` always among them."""
    shared, keys = keys_of(ExperimentConfig), keys_of(family)
    return {
        name: replace(key, forms=[*key.forms, Constant(None)]) if name in family.defaults else key
        for name, key in keys.items()
        if name in ("data", "model") or key != shared.get(name)
    }


def bare_forms(section: type[Section]) -> list[Form]:
    """What may be written in place of the mapping. A component's is one of its names."""
    if section.bare_type is not None:
        return forms_of(section.bare_type)
    if section.bare_key is None:
        return [] if "expand" not in vars(section) else [Anything()]
    return [form for form in keys_of(section)[section.bare_key].forms if form != Constant(None)]


def named_options(component: type[Component]) -> Mapping[str, type[Section]]:
    """The options of each built-in name."""
    return _torch_options() if issubclass(component, OptimizerSpec) else component.built_in


def is_open(section: type[Section]) -> bool:
    return section.model_config.get("extra") == "allow"


def summary(section: type[Section]) -> str:
    return _docstrings(section).get("", "")


@cache
def _torch_options() -> Mapping[str, type[Section]]:
    kinds = {bool: bool, int: Annotated[float, Field(ge=0)], float: Annotated[float, Field(ge=0)]}
    options = {}
    for name, (title, _) in torch_optimizers().items():
        defaults = optimizer_defaults(name).items()
        fields: Any = {key: (kinds.get(type(value), Any), value) for key, value in defaults}
        options[name] = create_model(title, __base__=Section, **fields)
    return options


def _docstrings(section: type) -> Mapping[str, str]:
    """By field, and the class's own under "". pydantic could read them, but at every start."""
    is_ours = section.__module__.startswith("stoker.")
    return _module_docstrings(section.__module__).get(section.__name__, {}) if is_ours else {}


@cache
def _module_docstrings(module: str) -> Mapping[str, Mapping[str, str]]:
    found: dict[str, dict[str, str]] = {}
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.ClassDef):
            texts = {"": ast.get_docstring(node) or ""}
            for pair in pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                        texts[name] = text
            found[node.name] = {name: " ".join(text.split()) for name, text in texts.items()}
    return found
