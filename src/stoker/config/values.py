"""Small value types that the schema's sections share."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BeforeValidator,
    Field,
    PlainValidator,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from stoker.config.document import Text
from stoker.config.problems import brief, suggestion
from stoker.config.section import Wording, WrittenAs
from stoker.io.spreadsheets import split_sheet

T = TypeVar("T")


def expecting(description: str) -> WrapValidator:
    """One message for a union, in place of one for each of its members."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {description}, not {brief(value)}") from None

    return WrapValidator(validate)


def listed(value: Any) -> Any:
    """One item stands for a list of one."""
    return value if value is None or isinstance(value, list) else [value]


def is_saved(info: ValidationInfo) -> bool:
    """A run folder's own config may name files that are not on this machine."""
    return bool(info.context and info.context.get("saved"))


def is_placeholder(value: Any) -> bool:
    """A saved config shows a live object, which it cannot hold, as `<its name>`."""
    return isinstance(value, str) and value.startswith("<") and value.endswith(">")


def folder_of(text: str) -> Path:
    return text.folder if isinstance(text, Text) else Path.cwd()


def locate(text: str, folder: Path | None = None) -> Path:
    """A path as an absolute one, starting from the file that names it."""
    # Path.expanduser raises on a name such as ~old.csv, which is nobody's home.
    expanded = os.path.expanduser(text)  # noqa: PTH111
    # A config from Windows must find its files elsewhere too.
    return Path(os.path.normpath((folder or folder_of(text)) / expanded.replace("\\", "/")))


def existing(text: str, info: ValidationInfo) -> Path:
    path = locate(text)
    if not is_saved(info) and re.search(r"[\0-\x1f]", text):
        raise ValueError(
            f"{str(text)!r} is no path. In double quotes a backslash changes the letter after it: "
            "use single quotes, or /."
        )
    try:
        if is_saved(info) or split_sheet(path)[0].exists():
            return path
        beside = list(path.parent.iterdir()) if path.parent.is_dir() else []
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    if os.name != "nt" and re.match(r"[A-Za-z]:[\\/]", text):
        raise ValueError(f"{text} is a path on Windows. Write it relative to the config's folder.")
    neighbours = [file.name for file in beside if file.suffix == path.suffix]
    hint = f" {suggestion(path.name, neighbours)}" if neighbours else ""
    raise ValueError(f"{path} does not exist.{hint}")


def _source(value: Any, info: ValidationInfo) -> Any:
    if isinstance(value, str):
        return value if is_placeholder(value) else existing(value, info)
    if value is None or isinstance(value, bool | int | float | list):
        raise ValueError(f"expected the path of a file or folder, not {brief(value)}")
    return value


def _name(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | str) else value


def _by_number(labels: Any) -> Any:
    return {str(n): name for n, name in enumerate(labels)} if isinstance(labels, list) else labels


def _whole(value: Any) -> Any:
    """`steps: 1e5` is a float to YAML and to Python."""
    return int(value) if type(value) is float and value.is_integer() else value


Auto = Literal["auto"]
Count = Annotated[int, Field(gt=0), BeforeValidator(_whole)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(gt=0, lt=1)]
Chance = Annotated[float, Field(ge=0, le=1)]
CountOrAuto = Annotated[Count | Auto, expecting("a whole number above 0, or auto")]
Switch = Annotated[bool | Auto, expecting("true, false or auto")]

Several = Annotated[
    list[T], BeforeValidator(listed), BeforeValidator(lambda value: [] if value is None else value)
]
"""A list that may be empty, so null clears it."""

Name = Annotated[
    str, BeforeValidator(_name), WrittenAs(Annotated[str | float | bool, Wording("name")])
]
"""A column or a label, which YAML may have read as a number."""
Names = Annotated[list[Name], BeforeValidator(listed)]
Renaming = Annotated[
    dict[str, Name], BeforeValidator(_by_number), WrittenAs(dict[str, Name] | list[Name])
]
"""New names for labels, or a list of names for the labels 0, 1, 2…"""
Source = Annotated[Any, PlainValidator(_source), WrittenAs(Path)]
"""An absolute `Path` or, from Python, the data itself."""
