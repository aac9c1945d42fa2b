"""For a family's keys and its starter. No torch, and no NumPy."""

from stoker.config.components import NOTHING, AnyOptions, Component
from stoker.config.problems import unknown
from stoker.config.schema import ModelSpec
from stoker.config.section import INCIDENTAL, Section, WrittenAs, refusal
from stoker.config.values import (
    Chance,
    Count,
    Name,
    PathOrData,
    Positive,
    Several,
    expecting,
    listed,
)
from stoker.tasks.config import (
    PRESET_NAMES,
    BatchingConfig,
    FamilyConfig,
    Fraction,
    LabelledData,
    Option,
    PresetName,
    SplitData,
    commented,
    path_from,
    preset_name,
    scalar,
)

__all__ = [
    "INCIDENTAL",
    "NOTHING",
    "PRESET_NAMES",
    "AnyOptions",
    "BatchingConfig",
    "Chance",
    "Component",
    "Count",
    "FamilyConfig",
    "Fraction",
    "LabelledData",
    "ModelSpec",
    "Name",
    "Option",
    "PathOrData",
    "Positive",
    "PresetName",
    "Section",
    "Several",
    "SplitData",
    "WrittenAs",
    "commented",
    "expecting",
    "listed",
    "path_from",
    "preset_name",
    "refusal",
    "scalar",
    "unknown",
]
