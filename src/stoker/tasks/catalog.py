"""The task families by name. Each is a package with `spec`, `pipeline` and `starter` modules."""

from contextlib import nullcontext
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

from stoker.config.schema import ExperimentConfig
from stoker.errors import needs_extra

if TYPE_CHECKING:
    from stoker.tasks.family import Pipeline

CUSTOM = "custom"
FAMILIES = ("tabular", "image", "skeleton", "detection", "retrieval", CUSTOM)

_EXTRAS = {"image": "vision", "detection": "detection"}


def family_of(task: Any) -> str:
    """A user's own Task goes with the user's own data."""
    return task.lower() if isinstance(task, str) and task.lower() in FAMILIES else CUSTOM


def schema_of(family: str) -> type[ExperimentConfig]:
    schema: type[ExperimentConfig] = _member(family, "spec", "Config")
    return schema


def pipeline_of(config: ExperimentConfig) -> "type[Pipeline]":
    pipeline: type[Pipeline] = _member(family_of(config.task.type), "pipeline", "Pipeline")
    return pipeline


def starter_of(family: str) -> Any:
    """A function of the data's path, or None, and the config's folder. It returns YAML text."""
    return _module(family, "starter").starter


def _member(family: str, module: str, suffix: str) -> Any:
    return getattr(_module(family, module), family.title() + suffix)


def _module(family: str, name: str) -> ModuleType:
    extra = _EXTRAS.get(family)
    with needs_extra(extra, f"the {family} task") if extra else nullcontext():
        return import_module(f"stoker.tasks.{family}.{name}")
