"""A validated config as plain values and as YAML."""

import io
import json
from functools import lru_cache
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from stoker.config.components import Component, Reference
from stoker.config.durations import Duration
from stoker.config.section import Section
from stoker.config.values import Given

_MOST_FIELDS = 64


def plain_config(config: Section) -> Any:
    return plain(config.written())


def without_unset(values: Any, config: Any, *, whole: bool = False) -> Any:
    """The config's plain `values`, less the keys that neither the user nor the task has set.

    A section that was set stays `whole` but for its empty keys: a preset's may not be left out.
    """
    if type(values) is list and type(config) is list:
        pairs = zip(values, config, strict=True)
        return [without_unset(value, each, whole=True) for value, each in pairs]
    if type(values) is not dict or not isinstance(config, Section | dict):
        return values
    parts: Any = config
    unset: set[str] = set()
    if isinstance(config, Section):  # `iter`, or one with a key `keys` would pass for a mapping
        parts, unset = dict(iter(config)), _unset(config)
    return {
        key: without_unset(value, parts.get(key), whole=whole or key != "data")
        for key, value in values.items()
        if key not in unset or (whole and value not in (None, [], {}))
    }


def _unset(section: Section) -> set[str]:
    keys = type(section).model_fields.keys() - section.model_fields_set
    if isinstance(section, Component) and section.is_built_in:  # its options were all filled in
        options = section.built_in.get(section.type, Section).model_fields
        keys |= {key for key, field in options.items() if field.default is None}
    return keys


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


def live_key(value: Any) -> Any:
    """Which object it is. Each setting of a sweep has its own tuple of the same tensors."""
    value = value.data if isinstance(value, Given) else value
    if type(value) is tuple and len(value) <= _MOST_FIELDS:
        return tuple(map(live_key, value))
    if type(value) is dict and len(value) <= _MOST_FIELDS:
        return tuple((key, live_key(each)) for key, each in value.items())
    return id(value)


def config_yaml(config: Section) -> str:
    """The runs of a sweep share nearly every entry, and the YAML writer is slow."""
    return "".join(_entry(key, json.dumps(value)) for key, value in plain_config(config).items())


@lru_cache(maxsize=512)
def _entry(key: str, as_json: str) -> str:
    value = json.loads(as_json)
    return to_yaml({key: value}, inline=type(value) in (dict, list))


def to_yaml(values: Any, *, inline: bool = True) -> str:
    """With `inline`, the innermost lists and mappings take one line each."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None if inline else False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 4096
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()
