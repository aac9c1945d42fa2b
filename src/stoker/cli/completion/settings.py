"""The overrides that a config takes: its task's keys, and their values."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stoker.cli.completion.paths import paths
from stoker.config.components import Component
from stoker.config.compose import compose, with_defaults
from stoker.config.description.forms import Constant, Forms, Nested, Scalar
from stoker.config.description.keys import Keys, bare_forms, keys_of, named_options
from stoker.config.schema import ExperimentConfig
from stoker.errors import StokerError
from stoker.runs.names import find_run
from stoker.runs.selection import runs_root
from stoker.tasks.catalog import schema_for


def saved_config(run: str, root: str | None) -> Path | None:
    try:
        return find_run(run, runs_root(root), to_resume=True).config
    except StokerError:
        return None


def overrides_for(config: Path | None, earlier: Sequence[str], typed: str) -> dict[str, str]:
    schema, values = _read(config, earlier)
    dotted, equals, value = typed.partition("=")
    *parents, last = dotted.split(".")
    keys, prefix = keys_of(schema), "".join(f"{parent}." for parent in parents)
    holder: Forms = ()
    for parent in parents[1:] if parents[:1] == ["sweep"] else parents:
        values = values.get(parent) if isinstance(values, dict) else None
        holder = keys[parent].forms if parent in keys else ()
        keys = _inner_keys(holder, values)
    if equals:
        forms = holder if last == "type" else keys[last].forms if last in keys else ()
        words = paths(value) if _takes_a_path(forms) else []
        return {f"{dotted}={word}": "" for word in (*_words(forms), *words)}
    offers = {}
    for name, key in keys.items():
        about = re.split(r"(?<=[.;]) ", key.meaning.replace("`", ""))[0].rstrip(".;")
        sections = [form.section for form in key.forms if isinstance(form, Nested)]
        if len(sections) != 1 or bare_forms(sections[0]):
            offers[f"{prefix}{name}="] = about
        if sections:
            offers[f"{prefix}{name}."] = about
    return offers


def _read(config: Path | None, overrides: Sequence[str]) -> tuple[type[ExperimentConfig], Any]:
    """Neither validated nor looking at the data, so that it is quick and serves a draft."""
    try:
        document = compose(config or {}, overrides)
        schema = schema_for(document)
    except StokerError:
        return ExperimentConfig, {}
    return schema, with_defaults(document, schema.defaults).plain()


def _inner_keys(forms: Forms, value: Any) -> Keys:
    keys: Keys = {}
    for section in (form.section for form in forms if isinstance(form, Nested)):
        keys |= keys_of(section)
        if issubclass(section, Component) and isinstance(value, dict):
            options = named_options(section).get(str(value.get("type")).lower())
            keys |= keys_of(options) if options else {}
    return keys


def _takes_a_path(forms: Forms) -> bool:
    bare = [each for form in forms if isinstance(form, Nested) for each in bare_forms(form.section)]
    return any(isinstance(form, Scalar) and form.noun == "path" for form in (*forms, *bare))


def _words(forms: Forms) -> list[str]:
    words = []
    for form in forms:
        match form:
            case Constant(value) if value is not None:
                words.append(str(value).lower())
            case Scalar("boolean", noun=None):
                words += ["true", "false"]
            case Nested(section) if issubclass(section, Component):
                words += named_options(section)
            case Nested(section):
                words += _words(bare_forms(section))
    return words
