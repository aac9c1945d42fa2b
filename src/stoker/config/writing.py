"""A validated config as plain values and as YAML."""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from stoker.config.components import Reference
from stoker.config.durations import Duration
from stoker.config.section import Section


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
    """With `inline`, the innermost lists and mappings take one line each."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = None if inline else False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 4096
    text = io.StringIO()
    yaml.dump(values, text)
    return text.getvalue()
