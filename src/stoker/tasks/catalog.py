"""The task families by name."""

from collections.abc import Mapping
from contextlib import nullcontext
from importlib import import_module
from typing import TYPE_CHECKING, Any

from stoker.config.schema import ExperimentConfig
from stoker.config.section import unknown
from stoker.errors import ConfigError, needs_extra
from stoker.tasks.spec import FamilyConfig, Option

if TYPE_CHECKING:
    from stoker.tasks.family import Family

CUSTOM = "custom"
# Each is what an entry point of `stoker.families` would name.
_BUILT_IN = {
    "tabular": "stoker.tasks.tabular.config:TabularConfig",
    # ---
    "image": "stoker.tasks.image.config:ImageConfig",
    # ---
    "skeleton": "stoker.tasks.skeleton.spec:SkeletonConfig",
    "detection": "stoker.tasks.detection.spec:DetectionConfig",
    # ---
    "retrieval": "stoker.tasks.retrieval.spec:RetrievalConfig",
    # ---
    CUSTOM: "stoker.tasks.custom.config:CustomConfig",
}
FAMILIES = tuple(_BUILT_IN)

_EXTRAS = {"image": "vision", "detection": "detection"}


def family_of(task: Any) -> str:
    """A user's own Task goes with the user's own data."""
    return task.lower() if isinstance(task, str) and task.lower() in FAMILIES else CUSTOM


def schema_of(family: str) -> type[FamilyConfig]:
    with _needs(family):
        schema: type[FamilyConfig] = _load(_BUILT_IN[family])
    return schema


def family_class(config: ExperimentConfig) -> "type[Family[Any]]":
    name = family_of(config.task.type)
    old = f"stoker.tasks.{name}.pipeline:{name.title()}Pipeline"
    with _needs(name):
        family: type[Family[Any]] = _load(getattr(schema_of(name), "family", old))
    return family


def starter_of(family: str) -> Any:
    """A function of the data's path, or None, and the config's folder. It returns YAML text."""

    def starter(*given: Any) -> Any:
        with _needs(family):
            text = schema_of(family).starter(*given)
            return text or _load(f"stoker.tasks.{family}.starter:starter")(*given)

    return starter


def all_options() -> dict[str, tuple[str, Option]]:
    """Of `predict`, each with the family that has it."""
    return {k: (name, each) for name in FAMILIES for k, each in schema_of(name).options.items()}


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


def _load(reference: str) -> Any:
    module, _, name = reference.partition(":")
    return getattr(import_module(module), name)


def _needs(family: str) -> Any:
    extra = _EXTRAS.get(family)
    return needs_extra(extra, f"the {family} task") if extra else nullcontext()
