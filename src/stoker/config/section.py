"""The base of every part of the schema: strict, frozen, and reporting all mistakes at once."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Final, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, InitErrorDetails, PydanticCustomError

from stoker.config.problems import brief, unknown

Location = tuple[str | int, ...]
Problem = tuple[Location, str]

INCIDENTAL: Final = "incidental"
"""Marks a field, through `Annotated`, as not deciding the result."""


@dataclass(frozen=True)
class WrittenAs:
    """Tells editors and the reference, through `Annotated`, what a validator takes in YAML."""

    annotation: Any

    def __get_pydantic_json_schema__(self, _schema: Any, _handler: Any) -> dict[str, Any]:
        return {"writtenAs": self}


@dataclass(frozen=True)
class Wording:
    """Marks text, through `Annotated`, as being of one kind, such as a path or a duration."""

    noun: str
    pattern: str | None = None

    def __get_pydantic_json_schema__(self, schema: Any, handler: Any) -> dict[str, Any]:
        pattern = {"pattern": self.pattern} if self.pattern else {}
        return {**handler(schema), "title": self.noun, **pattern}


class Section(BaseModel):
    model_config = ConfigDict(
        strict=True,
        frozen=True,
        allow_inf_nan=False,
        arbitrary_types_allowed=True,
        defer_build=True,  # `stoker check` builds only the sections that it meets
    )
    bare_key: ClassVar[str | None] = None
    """The key that a bare value, in place of the mapping, stands for."""
    bare_type: ClassVar[Any] = None
    """The bare values of a section that has an `expand` of its own."""

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        """The mapping that a bare value, such as `valid: 0.1`, stands for."""
        return {cls.bare_key: shorthand} if cls.bare_key else shorthand

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        """Mistakes that span several keys, judged on the values as they were written."""
        return iter(())

    def written(self, *, deciding_only: bool = False) -> Any:
        """This section as a user would write it. Paths and live objects stay as they are."""
        return {
            name: written(value, deciding_only=deciding_only)
            for name, value in self
            if not deciding_only or self._decides(name, value)
        }

    def _decides(self, name: str, value: Any) -> bool:
        """A key left at its default is left out, so that a key added later changes no identity."""
        field = type(self).model_fields.get(name)
        if field is None:
            return True
        is_default = type(value) is type(field.default) and value == field.default
        return not is_default and INCIDENTAL not in field.metadata

    @classmethod
    def _over_default(cls, name: str, value: Any) -> Any:
        """For an override such as `model.hidden.0=64`, where the list was left at its default."""
        items = getattr(cls.model_fields.get(name), "default", None)
        if type(items) is not list or type(value) is not dict or not value:
            return value
        by_place = {str(place): item for place, item in enumerate(items)}
        return list((by_place | value).values()) if value.keys() <= by_place.keys() else value

    @model_validator(mode="wrap")
    @classmethod
    def _gather_problems(
        cls, given: Any, handler: ModelWrapValidatorHandler[Self], info: ValidationInfo
    ) -> Self:
        if isinstance(given, cls):
            return given
        if not isinstance(given, dict):
            given = cls.expand(given)
        if not isinstance(given, dict):
            keys = ", ".join(list(cls.model_fields)[:6])
            raise ValueError(f"expected a mapping with keys such as {keys}, not {brief(given)}")
        given = {key: cls._over_default(key, value) for key, value in given.items()}
        problems = list(cls.conflicts(given))
        if cls.model_config.get("extra") != "allow":
            problems += unknown_keys(given, cls.model_fields)
        try:
            section = handler(given)
        except ValidationError as error:
            problems += problems_of(error)
        if problems:
            raise refusal(problems)
        return section


def written(value: Any, *, deciding_only: bool = False) -> Any:
    if isinstance(value, Section):
        return value.written(deciding_only=deciding_only)
    if type(value) is dict:
        return {key: written(item, deciding_only=deciding_only) for key, item in value.items()}
    if type(value) is list:
        return [written(item, deciding_only=deciding_only) for item in value]
    return value


def unknown_keys(given: Iterable[str], known: Iterable[str]) -> list[Problem]:
    names = list(known)
    return [((key,), unknown("key", key, names)) for key in given if key not in names]


def refusal(problems: Iterable[Problem]) -> ValidationError:
    """An error that pydantic files under the location of the validator that raises it."""
    details = [
        InitErrorDetails(
            type=PydanticCustomError("stoker", "{text}", {"text": text}), loc=location, input=None
        )
        for location, text in problems
    ]
    return ValidationError.from_exception_data("config", details)


def problems_of(error: ValidationError) -> list[Problem]:
    return [(details["loc"], _explain(details)) for details in error.errors(include_url=False)]


def _explain(details: ErrorDetails) -> str:
    match details["type"]:
        case "stoker":
            return details["msg"]
        case "value_error":
            return str(details["ctx"]["error"])
        case "missing":
            return "this key is required"
        case "literal_error" if isinstance(details["input"], str):
            choices = re.findall(r"'(.*?)'", details["ctx"]["expected"])
            return unknown("value", details["input"], choices)
    return f"{details['msg'].replace('Input should', 'should')}, not {brief(details['input'])}"
