"""The ways in which a value may be written in YAML, read from its annotation."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from stoker.config.section import Section, Wording, WrittenAs
from stoker.config.values import listed

_JSON_TYPES = {str: "string", Path: "string", int: "integer", float: "number", bool: "boolean"}
_JSON_LIMITS = {
    "gt": "exclusiveMinimum",
    "ge": "minimum",
    "lt": "exclusiveMaximum",
    "le": "maximum",
    "multiple_of": "multipleOf",
    "pattern": "pattern",
}


@dataclass(frozen=True)
class Anything:
    pass


@dataclass(frozen=True)
class Constant:
    value: Any


@dataclass(frozen=True)
class Scalar:
    json_type: str
    limits: Mapping[str, Any] = field(default_factory=dict)
    """By their JSON Schema keywords."""
    noun: str | None = None


@dataclass(frozen=True)
class ListOf:
    items: "Forms"


@dataclass(frozen=True)
class MappingOf:
    values: "Forms"


@dataclass(frozen=True)
class Nested:
    section: type[Section]


Form = Anything | Constant | Scalar | ListOf | MappingOf | Nested
Forms = Sequence[Form]


def forms_of(annotation: Any, marks: Sequence[Any] = ()) -> list[Form]:
    """`marks` are those of the `Annotated` around it, innermost first."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return forms_of(arguments[0], [*_unpacked(arguments[1:]), *marks])
    if written := [mark for mark in marks if isinstance(mark, WrittenAs)]:
        return forms_of(written[-1].annotation)
    if origin in (Union, UnionType):
        return [form for member in arguments for form in forms_of(member, marks)]
    if origin is Literal:
        return [Constant(value) for value in arguments]
    if origin is list:
        items = forms_of(arguments[0])
        takes_one = any(getattr(mark, "func", None) is listed for mark in marks)
        return [*items, ListOf(items)] if takes_one else [ListOf(items)]
    if origin is dict:
        return [MappingOf(forms_of(arguments[1]))]
    if annotation is NoneType:
        return [Constant(None)]
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return [Nested(annotation)]
    return [_scalar(annotation, marks) if annotation in _JSON_TYPES else Anything()]


def sections_in(forms: Forms) -> Iterator[type[Section]]:
    """Those in lists and mappings too."""
    for form in forms:
        match form:
            case Nested(section):
                yield section
            case ListOf(inner) | MappingOf(inner):
                yield from sections_in(inner)


def _unpacked(marks: Sequence[Any]) -> Iterator[Any]:
    for mark in marks:
        yield from mark.metadata if isinstance(mark, FieldInfo) else [mark]


def _scalar(kind: type, marks: Sequence[Any]) -> Scalar:
    limits = {
        keyword: limit
        for mark in marks
        for name, keyword in _JSON_LIMITS.items()
        if (limit := getattr(mark, name, None)) is not None
    }
    nouns = [mark.noun for mark in marks if isinstance(mark, Wording)]
    return Scalar(_JSON_TYPES[kind], limits, next(iter(nouns), "path" if kind is Path else None))
