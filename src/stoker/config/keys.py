"""Each section's keys, for editors, shells and the manual.

pydantic gives the JSON Schema of a key's value. It is kept as a flat list of alternatives, its
forms, in which a section is left as `{"section": its class}` for each reader to tell in its way.
"""

import ast
import inspect
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, ClassVar, Final, Union, get_args, get_origin

from pydantic import ConfigDict, Field, TypeAdapter, create_model
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from stoker.config.components import Component, NoOptions
from stoker.config.optimization import OptimizerSpec, optimizer_defaults, torch_optimizers
from stoker.config.schema import ExperimentConfig, TaskSpec
from stoker.config.section import INCIDENTAL, Section, written
from stoker.config.values import listed
from stoker.config.writing import plain

Families = Mapping[str, type[ExperimentConfig]]
Schema = dict[str, Any]
Forms = Sequence[Schema]

NULL: Final[Schema] = {"const": None}

_BOUNDS = GenerateJsonSchema.ValidationsMapping.numeric
_KEYWORDS = _BOUNDS | {k: k for k in ("section", "type", "title", "pattern", *_BOUNDS.values())}
"""What is told of a single value. After a validator, pydantic calls a bound `ge`, not `minimum`."""


@dataclass(frozen=True)
class Key:
    annotation: Any
    meaning: str = ""
    default: Any = None
    is_required: bool = False
    is_incidental: bool = False
    null_clears: bool = False

    @property
    def forms(self) -> Forms:
        return [*forms_of(self.annotation), *[NULL] * self.null_clears]


Keys = dict[str, Key]

COMPOSING: Final[Keys] = {
    "extends": Key(Path | list[Path], "Configs to inherit from, of which the later ones win."),
    "ref": Key(dict[str, Any], "Templates for `same_as`, which are not settings."),
    "same_as": Key(str, "In any section: a dotted path, whose keys fill those that are missing."),
}
"""The keys that are gone by the time a config is validated."""


class _Generator(GenerateJsonSchema):
    def model_schema(self, schema: core_schema.ModelSchema) -> Schema:
        return {"section": schema["cls"]} if issubclass(schema["cls"], Section) else {}

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        inner = super().function_before_schema(schema)
        takes_one = schema["function"]["function"] is listed and "items" in inner
        return {"anyOf": [inner["items"], inner]} if takes_one else inner

    def function_plain_schema(self, schema: Any) -> Schema:
        """It takes what it is annotated with, which pydantic keeps only for serialising."""
        annotated = schema.get("serialization", {}).get("schema")
        return self.generate_inner(annotated) if annotated else {}

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> Schema:
        return {}


@cache
def forms_of(annotation: Any) -> Forms:
    """Those of a list's items and of a mapping's values are under their `anyOf`."""
    # These two spare pydantic from building each section's validator, and each union anew.
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [{"section": annotation}]
    if get_origin(annotation) in (Union, UnionType):
        return [form for member in get_args(annotation) for form in forms_of(member)]
    # In a list, since a bare section would not take this config.
    adapter = TypeAdapter(list[annotation], config=ConfigDict(arbitrary_types_allowed=True))
    whole = adapter.json_schema(schema_generator=_Generator, ref_template="{model}")

    def flat(schema: Schema) -> Forms:
        match schema:
            case {"writtenAs": written_as}:
                return forms_of(written_as.annotation)
            case {"$ref": name}:
                return flat(whole["$defs"][name])
            case {"anyOf": members, **common}:
                return [form for member in members for form in flat(member | common)]
            case {"enum": values}:
                return [{"const": value} for value in values]
            case {"const": value}:
                return [{"const": value}]
            case {"type": "null"}:
                return [NULL]
            case {"type": "array" | "object" as kind}:
                inner = "items" if kind == "array" else "additionalProperties"
                values = schema[inner] if isinstance(schema.get(inner), dict) else {}
                return [{"type": kind, inner: {"anyOf": flat(values)}}]
            case {"format": "path"}:
                return [{"type": "string", "title": "path"}]
        return [{_KEYWORDS[name]: value for name, value in schema.items() if name in _KEYWORDS}]

    return flat(whole["items"])


def sections_in(forms: Forms) -> Iterator[type[Section]]:
    """Those in lists and mappings too."""
    for form in forms:
        match form:
            case {"section": section}:
                yield section
            case {"items": inner} | {"additionalProperties": inner}:
                yield from sections_in(inner["anyOf"])


@cache
def keys_of(section: type[Section]) -> Keys:
    keys = {}
    for name, field in section.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        meanings = (_docstrings(each).get(name) for each in section.__mro__)
        keys[name] = Key(
            field.rebuild_annotation(),
            next(filter(None, meanings), ""),
            plain(written(default)),
            field.is_required(),
            INCIDENTAL in field.metadata,
            null_clears=default == [],
        )
    return keys


def shared_keys(families: Families) -> Keys:
    """Those of every task."""

    class Task(TaskSpec):
        built_in: ClassVar[Mapping[str, type[Section]]] = dict.fromkeys(families, NoOptions)

    keys = keys_of(ExperimentConfig)
    first = {name: keys[name] for name in ("task", "data", "model")}
    return first | keys | {"task": replace(keys["task"], annotation=Task)}


def own_keys(family: type[ExperimentConfig]) -> Keys:
    """Those that a task adds or narrows, with `data` and `model` always among them."""
    shared, keys = keys_of(ExperimentConfig), keys_of(family)
    return {
        name: replace(key, null_clears=True) if name in family.defaults else key
        for name, key in keys.items()
        if name in ("data", "model") or key != shared.get(name)
    }


def bare_forms(section: type[Section]) -> Forms:
    """What may be written in place of the mapping. A component's is one of its names."""
    if section.bare_type is not None:
        return forms_of(section.bare_type)
    if section.bare_key is None:
        return [] if "expand" not in vars(section) else [{}]
    return [form for form in keys_of(section)[section.bare_key].forms if form != NULL]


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
