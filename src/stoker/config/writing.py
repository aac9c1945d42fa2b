"""A validated config as plain values and as YAML."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from stoker.config.durations import Duration
from stoker.config.references import Reference
from stoker.config.section import Section

_UNQUOTED = re.compile(
    r"(?!(?i:null|true|false)\Z)"
    r"(?:[^\W\d_]|\.{0,2}/|<\w|\d[\d.]*(?: [a-z]|%))"  # no number or date starts like this
    r"(?:[\w/<>.%@=+()-]|:(?=[\w/])| (?=\w))*"
)
_LONGEST_KEY = 1000  # YAML wants a longer one announced by `?`


def plain_config(config: Section) -> Any:
    return plain(config.written())


def plain(value: Any) -> Any:
    """A live object, which a file cannot hold, becomes `<its name>`."""
    if type(value) is dict:
        return {str(key): plain(item) for key, item in value.items()}
    if type(value) is list:
        return [plain(item) for item in value]
    if isinstance(value, str | Path | Duration | Reference):
        return str(value)
    if value is None or type(value) in (bool, int, float):
        return value
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def is_live(value: Any) -> bool:
    simple = (str, Path, Duration, Reference, bool, int, float, type(None))
    return not isinstance(value, simple) and type(value) not in (dict, list)


def to_yaml(values: Any, *, inline: bool = True) -> str:
    """With `inline`, the innermost lists and mappings take one line each.

    ruamel's emitter would take a quarter of the time of a small run.
    """
    return (_one_line(values, inline) or "\n".join(_lines(values, inline))) + "\n"


def _lines(values: Any, inline: bool) -> Iterator[str]:
    if not isinstance(values, dict):
        for item in values:
            first, *rest = [line] if (line := _one_line(item, inline)) else _lines(item, inline)
            yield f"- {first}"
            yield from (f"  {line}" for line in rest)
        return
    for key, item in values.items():
        if len(name := _scalar(key)) > _LONGEST_KEY:
            yield f"? {name}"
            name = ""
        if line := _one_line(item, inline):
            yield f"{name}: {line}"
        else:
            yield f"{name}:"
            yield from ("  " * isinstance(item, dict) + line for line in _lines(item, inline))


def _one_line(value: Any, inline: bool) -> str | None:
    if not isinstance(value, dict | list | tuple):
        return _scalar(value)
    items = value.values() if isinstance(value, dict) else value
    if any(not inline or isinstance(item, dict | list | tuple) for item in items):
        return None
    if not isinstance(value, dict):
        return f"[{', '.join(map(_scalar, value))}]"
    pairs = {_scalar(key): _scalar(item) for key, item in value.items()}
    if any(len(name) > _LONGEST_KEY for name in pairs):
        return None
    return "{" + ", ".join(map(": ".join, pairs.items())) + "}"


def _scalar(value: Any) -> str:
    if not isinstance(value, str):
        text = str(value).lower()
        return {"none": "null", "inf": ".inf", "-inf": "-.inf", "nan": ".nan"}.get(text, text)
    if _UNQUOTED.fullmatch(value):
        return value
    if value.isprintable():
        return "'" + value.replace("'", "''") + "'"
    return '"' + value.encode("unicode_escape").decode().replace('"', r"\"") + '"'
