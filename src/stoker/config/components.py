"""Sections with a `type`: a built-in name, a reference to code, or a live object."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import MappingProxyType
from typing import Any, ClassVar, Self

from pydantic import (
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from stoker.config.problems import brief, unknown
from stoker.config.section import Problem, Section, problems_of, refusal, unknown_keys
from stoker.config.values import existing, folder_of, is_placeholder, is_saved, locate
from stoker.errors import ConfigError


@dataclass(frozen=True)
class Reference:
    module: str
    name: str
    roots: tuple[Path, ...]
    """The folders in which the module, and what it imports, are looked for first."""
    file: Path | None = None

    def __str__(self) -> str:
        return f"{self.file or self.module}:{self.name}"

    def load(self) -> Any:
        """The named object. This is the one place where a name becomes code that runs."""
        if check := _check.get():
            check(self)
        found: Any = import_module(self.module)
        for part in self.name.split("."):
            if not hasattr(found, part):
                public = [name for name in dir(found) if not name.startswith("_")]
                raise ConfigError(f"{self}: {unknown('name', part, public)}")
            found = getattr(found, part)
        return found


_check: ContextVar[Callable[[Reference], None] | None] = ContextVar("check", default=None)


@contextmanager
def checked_by(check: Callable[[Reference], None] | None) -> Iterator[None]:
    """Meanwhile each reference goes to `check`, which may refuse it, before it is imported."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def is_reference(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    place, _, name = value.rpartition(":")
    return _is_dotted(name) and (place.endswith(".py") or _is_dotted(place))


def parse_reference(text: str, info: ValidationInfo) -> Reference:
    """Finds the code without running any of it."""
    place, _, name = text.rpartition(":")
    folder = folder_of(text)
    if not place.endswith(".py"):
        roots, package = (folder, Path.cwd()), place.partition(".")[0]
        nearby = PathFinder.find_spec(package, [str(root) for root in roots])
        if not (is_saved(info) or nearby or package in sys.modules or find_spec(package)):
            raise ValueError(f"no module named {package!r} is installed, or lies in {folder}")
        return Reference(place, name, roots)

    file = existing(str(locate(place, folder)), info)
    root = file.parent
    while (root / "__init__.py").is_file():
        root = root.parent
    parts = file.relative_to(root).with_suffix("").parts
    if parts[0] in sys.stdlib_module_names or "." in file.stem:
        raise ValueError(f"Python cannot import a file called {file.name} safely. Rename it.")
    module = ".".join(parts).removesuffix(".__init__")
    return Reference(module, name, (root, folder), file)


def _is_dotted(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


NOTHING: Mapping[str, Any] = MappingProxyType({})


class NoOptions(Section):
    """The options of a built-in that has none."""


class AnyOptions(Section):
    """The options of a built-in that hands them on unchecked."""

    model_config = ConfigDict(extra="allow")


class Component(Section):
    """Every key but `type` (and a subclass's own) is an argument."""

    model_config = ConfigDict(extra="allow")
    bare_key = "type"
    noun: ClassVar[str] = "type"
    built_in: ClassVar[Mapping[str, "type[Section]"]] = NOTHING
    """The options of each built-in name."""
    open_names: ClassVar[Mapping[str, "type[Section]"]] = NOTHING
    """The same for names such as `timm/NAME`, whose capitals stand for any text."""
    takes_code: ClassVar[bool] = True
    """Whether `type` may name the user's own code."""
    usual_type: ClassVar[str | None] = None
    """Of a section that names none, where the task has none. `auto` waits for the data."""

    type: Any
    """A built-in name, `file.py:Name` or `package.module:Name`."""

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        """A built-in's arguments, validated and with their defaults."""
        if name not in cls.built_in:
            hint = "Your own is written file.py:Name."
            raise refusal([(("type",), f"{unknown(cls.noun, name, cls.built_in)} {hint}")])
        return dict(cls.built_in[name].model_validate(given))

    @classmethod
    def _takers(cls, arguments: Mapping[str, Any]) -> list[str]:
        """The built-ins that take them all."""
        return [k for k, each in cls.built_in.items() if arguments.keys() <= {*each.model_fields}]

    @classmethod
    def _check_open(cls, given: dict[str, Any]) -> dict[str, Any]:
        """They must suit some built-in. None is filled in, as the task's default has its own."""
        if not (names := cls._takers(given)):
            known = [key for each in cls.built_in.values() for key in each.model_fields]
            apart = f"no {cls.noun} takes all of {', '.join(given)}"
            raise refusal(unknown_keys(given, dict.fromkeys(known)) or [((), apart)])
        checked = cls.check_built_in(names[0], given)
        return {key: checked[key] for key in given}

    @property
    def is_open(self) -> bool:
        """Whether its type is still left to the task."""
        return self.usual_type == "auto" and self.is_built_in and self.type == "auto"

    def over(self, default: Any) -> Any:
        """An open section's arguments in the task's default, or else in a type that takes them."""
        if not self.arguments:
            return default
        takers = self._takers(self.arguments)
        usual = {"type": default} if isinstance(default, str) else default or {"type": takers[0]}
        if usual["type"] not in takers:
            raise ConfigError(
                f"{self.noun}: for this data it is {usual['type']}, which does not take "
                f"{', '.join(self.arguments)}. For one that does, add `type: {takers[0]}`."
            )
        return {**usual, **self.arguments}

    @field_validator("type")
    @classmethod
    def _read_type(cls, value: Any, info: ValidationInfo) -> Any:
        if not (cls.takes_code or _is_name(value)):
            raise ValueError(f"expected one of {', '.join(cls.built_in)}")
        if is_reference(value):
            return parse_reference(value, info)
        if value is None or isinstance(value, bool | int | float | list | dict):
            raise ValueError(f"expected a name or file.py:Name, not {brief(value)}")
        return value.lower() if _is_name(value) else value

    @model_validator(mode="wrap")
    @classmethod
    def _read_arguments(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(given, cls):
            return given
        given = given if isinstance(given, dict) else cls.expand(given)
        given = {"type": cls.usual_type} | given if cls.usual_type else given
        own = {key: value for key, value in given.items() if key in cls.model_fields}
        arguments = {key: value for key, value in given.items() if key not in own}
        problems: list[Problem] = []
        try:
            if not _is_name(own.get("type")):
                arguments = with_paths(arguments)
            elif own["type"].lower() == cls.usual_type == "auto":
                arguments = cls._check_open(arguments)
            else:
                arguments = cls.check_built_in(own["type"].lower(), arguments)
        except ValidationError as error:
            problems += problems_of(error)
        try:
            component = handler(own | arguments)
        except ValidationError as error:
            problems += problems_of(error)
        if problems:
            raise refusal(problems)
        return component

    @property
    def arguments(self) -> dict[str, Any]:
        return dict(self.model_extra or {})

    @property
    def is_built_in(self) -> bool:
        return _is_name(self.type)

    def target(self, built_in: Mapping[str, Any] = NOTHING) -> Any:
        """What `type` names."""
        if is_placeholder(self.type):
            key = self.noun.removesuffix(" function")
            key = f'"{key}"' if key in ("loss", "task", "collate") else "its_key"
            given = "model=..." if self.noun == "model" else f"overrides={{{key}: ...}}"
            raise ConfigError(
                f"this run's {self.noun} was the live object {self.type}, which a folder cannot "
                f"hold. Pass it again from Python, as in stoker.load(directory, {given})."
            )
        if isinstance(self.type, Reference):
            return self.type.load()
        return built_in[self.type] if self.is_built_in else self.type

    def build(
        self, built_in: Mapping[str, Any] = NOTHING, facts: Mapping[str, Any] = NOTHING
    ) -> Any:
        """Calls a class or function with the arguments. Any other object is already built."""
        target = self.target(built_in)
        if inspect.isclass(target) or is_function(target):
            return self.call(target, self.arguments, facts)
        if self.arguments:
            names = ", ".join(self.arguments)
            raise ConfigError(f"the {self.noun} is already built, so it cannot take {names}")
        return target

    def bind(self, facts: Mapping[str, Any] = NOTHING) -> Any:
        """Like `build`, where a function is itself the thing wanted, as a loss is."""
        target = self.target()
        if not is_function(target):
            return self.build(facts=facts)
        self._check_names(target, self.arguments)
        return partial(target, **self.arguments) if self.arguments else target

    def call(
        self,
        target: Callable[..., Any],
        arguments: Mapping[str, Any],
        facts: Mapping[str, Any],
        *positional: Any,
    ) -> Any:
        """Facts fill the omitted arguments of the same name."""
        self._check_names(target, arguments)
        signature = inspect.signature(target)
        taken = set(list(signature.parameters)[: len(positional)])
        taken |= set(target.keywords) if isinstance(target, partial) else set()
        filled = {
            name: facts[name] for name in signature.parameters.keys() - taken if name in facts
        }
        try:
            signature.bind(*positional, **{**filled, **arguments})
        except TypeError as error:
            offer = f" The data gives: {', '.join(facts)}." if facts else ""
            raise ConfigError(f"{self.noun} {_title(target)}: {error}.{offer}") from None
        return target(*positional, **{**filled, **arguments})

    def _check_names(self, target: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
        if not arguments:
            return
        parameters = inspect.signature(target).parameters
        if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
            return
        if wrong := [unknown("argument", key, parameters) for key in arguments.keys() - parameters]:
            raise ConfigError(f"{self.noun} {_title(target)}: {' '.join(sorted(wrong))}")


def is_function(target: Any) -> bool:
    return inspect.isroutine(target) or isinstance(target, partial)


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in a written config, with its dotted key."""
    if type(value) in (dict, list) and value:
        for name, item in value.items() if type(value) is dict else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    else:
        yield key, value


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and not is_reference(value) and not is_placeholder(value)


def _title(target: Any) -> str:
    return str(getattr(target, "__name__", target))


def with_paths(value: Any) -> Any:
    """Arguments such as `data/train.npy`, where that exists, as absolute paths."""
    if type(value) is dict:
        return {key: with_paths(item) for key, item in value.items()}
    if type(value) is list:
        return [with_paths(item) for item in value]
    if not isinstance(value, str):
        return value
    # A bare word stays a word: `split: train` must not change because a folder has that name.
    if value.strip("./") and ("." in value or "/" in value) and _exists(value):
        return PathArgument(locate(value))
    return str(value)


def _exists(text: str) -> bool:
    try:
        return locate(text).exists()
    except OSError:
        return False


class PathArgument(str):
    """An argument that names a file or folder, whose content counts towards a run's identity."""
