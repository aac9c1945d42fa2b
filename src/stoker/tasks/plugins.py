"""The config of a `Family` in a file or an installed package. No torch.

Reading a config runs none of the user's code, so such a family's own keys are taken as they come,
and are checked against its `Data` when it is loaded.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import ConfigDict, ValidationError, field_validator, model_validator

from stoker.config.components import NOTHING, AnyOptions, NoOptions, with_paths
from stoker.config.problems import unknown
from stoker.config.schema import ModelSpec, TaskSpec
from stoker.config.section import Section, problems_of
from stoker.errors import ConfigError
from stoker.tasks.config import FamilyConfig, SplitData
from stoker.tasks.discovery import Installed, installed, is_family

_FIRST = "auto"


class PluginTask(TaskSpec):
    model_config = ConfigDict(extra="ignore")
    open_names: ClassVar[Mapping[str, type[Section]]] = {"NAME": NoOptions}

    is_family: Literal[True] = True
    """Saved with a run, whose config must be read even if the file is gone."""

    @field_validator("type")
    @classmethod
    def _find_entry(cls, value: Any) -> Any:
        return installed().get(value, value) if isinstance(value, str) else value


class PluginData(SplitData):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="before")
    @classmethod
    def _find_paths(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {k: v if k in cls.model_fields else with_paths(v) for k, v in given.items()}


class PluginModel(ModelSpec):
    """A name among the family's `models`, which are as much the user's code as any other."""

    open_names: ClassVar[Mapping[str, type[Section]]] = {"NAME": AnyOptions}

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        return dict(with_paths(given))

    @property
    def is_built_in(self) -> bool:
        return False

    def target(self, built_in: Mapping[str, Any] = NOTHING) -> Any:
        if not super().is_built_in:
            return super().target()
        models = {name.lower(): model for name, model in built_in.items()}
        if self.type == _FIRST and models:
            return next(iter(models.values()))
        if self.type not in models:
            hint = "Your own is written file.py:Name."
            raise ConfigError(f"model: {unknown('model', self.type, models)} {hint}")
        return models[self.type]


class PluginConfig(FamilyConfig):
    defaults: ClassVar[Mapping[str, Any]] = {"model": _FIRST, "optimizer": {"type": "adamw"}}
    has_own_datasets: ClassVar[bool] = True

    task: PluginTask
    """A `stoker.Family`, by the name of its entry point or as `file.py:Name`."""
    data: PluginData
    model: PluginModel

    def runs_code_for_data(self) -> bool:
        return not isinstance(self.task.type, Installed)

    def family_class(self) -> Any:
        if not is_family(family := self.task.target()):
            raise ConfigError(f"task: {self.task.type} is not a subclass of stoker.Family")
        return family

    def family_data(self, data: Any, *, saved: bool = False) -> Any:
        try:
            return self.family_class().Data.model_validate(dict(data), context={"saved": saved})
        except ValidationError as error:
            found = [(".".join(map(str, ("data", *key))), text) for key, text in problems_of(error)]
        raise ConfigError("\n".join(f"{key}: {text}" for key, text in found))
