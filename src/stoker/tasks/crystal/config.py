"""The config of the crystal task, with its default recipe and its starter. No torch."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final

from pydantic import BeforeValidator, Field, field_validator

from stoker.family.config import (
    INCIDENTAL,
    BatchingConfig,
    Count,
    ModelSpec,
    Name,
    PathOrData,
    Renaming,
    Section,
    SplitData,
    TargetKind,
    commented,
    expecting,
    listed,
    path_from,
    scalar,
)

DEFAULTS: Final[dict[str, Any]] = {
    "model": "mpnn",
    "optimizer": {"type": "adamw", "lr": 3e-3, "weight_decay": 0.05},
    "schedule": {"type": "cosine", "warmup": "5%"},
    "clip_norm": 1.0,
    "ema": 0.99,
}
LOSSES: Final = {"multiclass": "cross_entropy", "multilabel": "bce", "regression": "mae"}


def sized_defaults(count: int) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training structures."""
    batch_size = 16 if count < 300 else 32 if count < 10_000 else 128
    return {"epochs": min(max(round(6_000 / math.sqrt(count)), 30), 200), "batch_size": batch_size}


class CrystalData(SplitData):
    train: PathOrData
    """A table that lists CIF or POSCAR files, an extended XYZ file, or Matbench's JSON."""
    path: Name | None = None
    """The column of files or of structures; by default the one that has them."""
    target: Annotated[
        Annotated[list[Name], BeforeValidator(listed), Field(min_length=1)] | None,
        expecting("a column, or a list of columns"),
    ] = None
    """The column or XYZ key of the labels, or several; by default the only other one."""
    root: Annotated[PathOrData | None, INCIDENTAL] = None
    """The folder of the listed files, where that is not the table's."""
    header: bool | list[Name] = True
    """False if the first row holds data, and the columns are then 0, 1, 2…; or their names."""
    kind: TargetKind = "auto"
    """A class for each structure, any number of tags, or amounts; by default as the labels are."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between the tags in one cell; by default told from them."""
    labels: Renaming = Field({})
    """A renaming of class labels, or a list of names for the labels 0, 1, 2…"""
    neighbours: Count = 12
    """How many of the nearest each atom is joined to. Those that tie share the last places."""
    cutoff: Annotated[float, Field(ge=1, le=20)] = 8.0
    """The distance in ångströms beyond which an atom is no neighbour."""

    @field_validator("train", "valid", "test", mode="before")
    @classmethod
    def _keep_frames(cls, value: Any) -> Any:
        """A list of ASE's Atoms is data, where other lists are mistakes in a config."""
        are_frames = isinstance(value, list) and any(hasattr(each, "info") for each in value)
        return tuple(value) if are_frames else value


class MPNNOptions(Section):
    """A message-passing network on the elements' properties, distances and angles."""

    width: Count = 64
    """Of the state of each atom and edge."""
    layers: Count = 3
    """The rounds of messages."""


class CGCNNOptions(MPNNOptions):
    """The crystal graph convolutional network of Xie and Grossman."""


class CrystalModel(ModelSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = {"mpnn": MPNNOptions, "cgcnn": CGCNNOptions}


class CrystalConfig(BatchingConfig):
    family: ClassVar[str] = "stoker.tasks.crystal.family:CrystalFamily"
    extra: ClassVar[str] = "materials"
    defaults: ClassVar[Mapping[str, Any]] = DEFAULTS
    not_taken: ClassVar[Mapping[str, str]] = {"input_dtype": "a graph has several types"}

    data: CrystalData
    """The structures, their labels, and how they become graphs."""
    model: CrystalModel
    """mpnn, cgcnn, or your own for a batch of `Crystals`."""

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str:
        keys = [commented("  target: target", "a column, or several")]
        if data is not None:
            from stoker.tasks.crystal.source import guessed_labels

            target, others, kind = guessed_labels(CrystalData.model_construct(train=data), data)
            hint = f"or {', '.join(map(scalar, others[:6]))}, or several" if others else "a column"
            keys = [
                commented(f"  target: {scalar(target)}", hint),
                commented(f"  kind: {kind}", "multiclass, multilabel or regression"),
            ]
        lines = [
            "task: crystal",
            "data:",
            f"  train: {path_from(folder, data) if data else 'crystals.csv'}",
            *keys,
            commented("  valid: 0.1", "picks the weights"),
            commented("  test: 0.1", "scored once, at the end"),
            "",
            "# The defaults train a good model. To go further:",
            commented("# seeds: 5", "an ensemble"),
            commented("# model: cgcnn", "the usual baseline"),
        ]
        return "\n".join(lines) + "\n"
