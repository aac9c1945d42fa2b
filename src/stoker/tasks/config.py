"""What the configs of the families have in common, and pieces of their starters. No torch."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any, ClassVar, Final, Literal

from pydantic import Field, field_validator, model_validator

from stoker.config.experiments import Split
from stoker.config.optimization import optimizer_defaults
from stoker.config.problems import unknown
from stoker.config.schema import ExperimentConfig
from stoker.config.section import INCIDENTAL, Problem, Section
from stoker.config.values import Name, PathOrData, Renaming
from stoker.errors import needs_extra
from stoker.tasks.registry import Option

PRESET_NAMES: Final = ("none", "light", "strong")

Fraction = Annotated[float, Field(ge=0, lt=1)]
PresetName = Literal["none", "light", "strong", False] | None
TargetKind = Literal["auto", "multiclass", "binary", "multilabel", "regression"]


def preset_name(shorthand: Any) -> Any:
    """Null and false turn augmentation off, as `none` does."""
    return "none" if shorthand is None or shorthand is False else shorthand


class Presettable(Section):
    """Augmentation, written as a mapping or as the name of a preset."""

    bare_type = PresetName
    presets: ClassVar[Mapping[str, Mapping[str, float]]]

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        if (name := preset_name(shorthand)) not in PRESET_NAMES:
            raise ValueError(unknown("preset", str(name), PRESET_NAMES))
        return dict(cls.presets[name])

    @model_validator(mode="wrap")
    @classmethod
    def _over_preset(cls, given: Any, handler: Any) -> Any:
        """A key adds to a preset, as `data.augment.rotate=5` does to `augment: strong`."""
        if not (isinstance(given, dict) and "preset" in given):
            return handler(given)
        changes = dict(given)
        return handler(cls.expand(changes.pop("preset")) | changes)


class SplitData(Section):
    train: PathOrData
    valid: Split | None = Field(default_factory=lambda: Split(share=0.1))
    """Picks the weights. With null, the last are kept."""
    test: Split | None = None
    """Scored once, with the chosen weights."""
    split_seed: int = 0
    """Decides the splits, so that runs with different seeds can be paired."""
    positive: Name | None = None
    """Of two classes, the one that F1 and the like are about; by default 1, true or yes, or else
    the rarer."""

    def sources(self) -> dict[str, Any]:
        """Each split that has data of its own."""
        held = {"valid": self.valid, "test": self.test}
        own = {name: split.path for name, split in held.items() if split and split.path is not None}
        return {"train": self.train} | own


def source_key(split: str) -> str:
    """Where a config names this split's own data."""
    return "data.train" if split == "train" else f"data.{split}.path"


class LabelledData(SplitData):
    """For samples that are decoded into the cache, and have a class each."""

    labels: Renaming = Field({})
    """A renaming of class labels, or a list of names for the labels 0, 1, 2…"""
    resident_limit: Annotated[Annotated[float, Field(ge=0)] | None, INCIDENTAL] = None
    """The most gigabytes of decoded samples to hold in memory; by default a quarter of the free."""

    @field_validator("train", "valid", "test", mode="before")
    @classmethod
    def _keep_pairs(cls, value: Any) -> Any:
        """Reading a config has made a list of `(samples, labels)`."""
        is_pair = isinstance(value, list) and len(value) == 2
        return tuple(value) if is_pair and not isinstance(value[0], str | int | float) else value


class FamilyConfig(ExperimentConfig):
    """All that is known of a family without importing it, and so without torch."""

    family: ClassVar[str]
    """Its `Family`, as `package.module:Name`."""
    extra: ClassVar[str | None] = None
    """The extra of Stoker's that installs what it imports."""
    options: ClassVar[Mapping[str, Option]] = {}
    """For `Family.query` and `Family.answer`."""
    caption: ClassVar[str] = "Some {split} samples."
    """Above the pictures that a run has drawn, in the report."""
    previewed: ClassVar[Any] = None
    """A class method of (data, source, split), as `Family.open`, if its `Source` has thumbnails."""

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str | None:
        """The YAML that `stoker init` writes into this folder, if the family has any."""
        return None

    @classmethod
    def needs(cls, name: str) -> AbstractContextManager[None]:
        """Around the imports of the family with this name."""
        return needs_extra(cls.extra, f"the {name} task") if cls.extra else nullcontext()

    def optimizer_space(self, rate: float | None = None, spread: float = 5) -> dict[str, Any]:
        """For `search_space`: rates around the config's, or else this one, and AdamW's decay."""
        if self.optimizer is None or not self.optimizer.is_built_in:
            return {}
        given, space = self.optimizer.arguments, {}
        if rate := given.get("lr", rate or optimizer_defaults(self.optimizer.type).get("lr")):
            space["optimizer.lr"] = _around(rate, spread)
        if self.optimizer.type == "adamw":
            space["optimizer.weight_decay"] = _around((given.get("weight_decay") or 0.02) / 2, 10)
        return space

    def family_class(self) -> Any:
        module, _, member = self.family.partition(":")
        with self.needs(str(self.task.type)):
            return getattr(import_module(module), member)

    def family_data(self, data: Any, *, saved: bool = False) -> Any:
        """This config's `data`, or that of another fold, as the family takes it."""
        return data


def _around(value: float, spread: float) -> dict[str, Any]:
    return {
        "min": float(f"{value / spread:.2g}"),
        "max": float(f"{value * spread:.2g}"),
        "log": True,
    }


class BatchingConfig(FamilyConfig):
    """For a family that makes its own batches."""

    not_taken: ClassVar[Mapping[str, str]] = {}
    """Further keys that would have no effect, each with the reason."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        for key, reason in {"collate": "this task makes its own batches", **cls.not_taken}.items():
            if given.get(key) is not None:
                yield (key,), f"{reason}. Remove this key."


_NOT_TEXT = ("true", "false", "null")


def scalar(text: str) -> str:
    """YAML for exactly this text."""
    is_plain = re.fullmatch(r"[A-Za-z_/][\w./-]*", text) and text.lower() not in _NOT_TEXT
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def path_from(folder: Path, path: Path) -> str:
    """Relative where the data lies in or just above the config's folder, so both can move."""
    relative = Path(os.path.relpath(path, folder))
    return scalar((path.absolute() if relative.parts.count("..") > 1 else relative).as_posix())


def commented(line: str, comment: str) -> str:
    return f"{line:<36} # {comment}"
