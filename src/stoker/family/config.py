"""For a family's keys and its starter. No torch, and no NumPy."""

from stoker.config.components import NOTHING, AnyOptions, Component
from stoker.config.problems import unknown
from stoker.config.schema import ModelSpec
from stoker.config.section import INCIDENTAL, Section, WrittenAs, refusal
from stoker.config.values import Chance, Count, Name, Positive, Several, Source, expecting, listed
from stoker.tasks.spec import (
    PRESET_NAMES,
    BatchingConfig,
    FamilyConfig,
    Fraction,
    LabelledData,
    Option,
    PresetName,
    SplitData,
    preset_name,
)
from stoker.tasks.starters import commented, path_from, scalar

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
    "Positive",
    "PresetName",
    "Section",
    "Several",
    "Source",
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
