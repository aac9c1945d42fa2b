"""Finds the family that a config's `task` names. No torch."""

import logging
import re
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

from stoker.config.components import Reference, is_reference
from stoker.config.document import Node
from stoker.config.problems import unknown
from stoker.config.schema import TaskSpec
from stoker.config.values import is_placeholder
from stoker.errors import ConfigError
from stoker.tasks.config import FamilyConfig, commented, path_from
from stoker.tasks.discovery import Installed, installed, is_family, names_a_family
from stoker.tasks.registry import BUILT_IN, CUSTOM, Option

log = logging.getLogger(__name__)


def family_names() -> list[str]:
    return list(dict.fromkeys([*BUILT_IN, *installed()]))


def schema_of(name: str) -> type[FamilyConfig] | None:
    """Of the family with this name, if there is one. An installed `Family` is not imported."""
    schema: Any
    if name in BUILT_IN:
        module, _, member = BUILT_IN[name].partition(":")
        schema = getattr(import_module(module), member)
    elif (entry := installed().get(name)) is None:
        return None
    elif names_a_family(entry.module, entry.name) or is_family(schema := _loaded(entry)):
        return _plugin_config()
    if not (isinstance(schema, type) and issubclass(schema, FamilyConfig)):
        raise ConfigError(f"the entry point {name} names neither a stoker.Family nor its config")
    return schema


def schemas() -> dict[str, type[FamilyConfig]]:
    """A package that is broken is no reason to fail those who do not use it."""
    found = {}
    for name in family_names():
        try:
            found[name] = schema_of(name)
        except ConfigError as error:
            log.warning("%s", error)
    return {name: schema for name, schema in found.items() if schema}


def schemas_of_code() -> list[type[FamilyConfig]]:
    """What `task: file.py:Name` may stand for: a Task, or a Family."""
    return [*filter(None, [schema_of(CUSTOM)]), _plugin_config()]


def schema_for(document: Node) -> type[FamilyConfig]:
    """Of a config that has not been validated yet."""
    section = document.child("task")
    task = section.child("type") if section else None
    if section is None or task is None or task.value is None:
        families = ", ".join(family_names())
        raise document.origin.error(f"`task` is required: one of {families}, or file.py:YourTask")
    name = task.value
    if not isinstance(name, str) or is_reference(name) or is_placeholder(name):
        if section.child("is_family") or is_family(name) or _is_family_file(task):
            return _plugin_config()
        name = CUSTOM
    if (schema := schema_of(name.lower())) is None:
        known = family_names()
        raise task.origin.error(f"{unknown('task', name, known)} Your own is file.py:Name.")
    return schema


def family_name(task: TaskSpec) -> str:
    if task.is_built_in or isinstance(task.type, Installed):
        return str(task.type)
    if not getattr(task, "is_family", False):
        return CUSTOM
    return task.type.name if isinstance(task.type, Reference) else str(task.type.__name__)


def starter(name: str, data: Path | None, folder: Path) -> str:
    """The YAML that `stoker init` writes into this folder."""
    if (schema := schema_of(name)) is None:
        raise ConfigError(f"{unknown('task', name, family_names())} Run: stoker init TASK [DATA]")
    with schema.needs(name):
        if text := schema.starter(data, folder):
            return text
    lines = [
        f"task: {name}",
        "data:",
        f"  train: {path_from(folder, data) if data else 'data'}",
        commented("  valid: 0.1", "picks the weights"),
        commented("  test: 0.1", "scored once, at the end"),
    ]
    return "\n".join(lines) + "\n"


def all_options() -> dict[str, tuple[str, Option]]:
    """Of `predict`, each with the family that has it."""
    return {k: (name, each) for name, own in schemas().items() for k, each in own.options.items()}


def given_options(config: Any, options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are not None, which must be this family's own."""
    given = {name: value for name, value in options.items() if value is not None}
    for name in given.keys() - config.options.keys():
        if name not in (known := all_options()):
            raise ConfigError(f"predict: {unknown('option', name, ['interval', *config.options])}")
        owner = known[name][0]
        names = [f"`{key}`" for key in known if known[key][0] == owner]
        verb = "are" if len(names) > 1 else "is"
        raise ConfigError(f"{' and '.join(names)} {verb} for the {owner} task")
    return given


def _plugin_config() -> type[FamilyConfig]:
    from stoker.tasks.plugins import PluginConfig  # which would slow every other config's check

    return PluginConfig


def _is_family_file(task: Node) -> bool:
    if not is_reference(task.value):
        return False
    try:
        reference = TaskSpec.model_validate(task.value, context={"saved": True}).type
        source = reference.file.read_text("utf-8") if reference.file else ""
    except (ValueError, OSError):  # told in full by validation
        return False
    module, name, roots = reference.module, reference.name, reference.roots
    if not re.search(rf"\b{name.partition('.')[0]}\b|import \*", source):
        # Or each of the family's keys would be reported as a mistake, and the name would not.
        classes = re.findall(r"^class (\w+)", source, re.MULTILINE)
        if families := [each for each in classes if names_a_family(module, each, roots)]:
            raise task.origin.error(f"task: {unknown('name', name, families)}")
    return names_a_family(module, name, roots)


def _loaded(entry: Installed) -> Any:
    try:
        return entry.load()
    except ImportError as error:
        raise ConfigError(f"the family {entry} cannot be imported: {error}") from error
