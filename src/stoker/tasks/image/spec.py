"""The config of the image task. No torch."""

from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from stoker.config.components import NOTHING, Component
from stoker.config.problems import unknown
from stoker.config.schema import ExperimentConfig, ModelSpec
from stoker.config.section import INCIDENTAL, Section, refusal
from stoker.config.splits import Split
from stoker.config.values import Chance, Count, Name, Positive, Renaming, Source, expecting, listed
from stoker.errors import StokerError
from stoker.tasks.image.recipe import DEFAULTS, TIMM, suited_defaults

PRESETS = ("none", "light", "strong")
MIXES = ("mixup", "cutmix")

Dropout = Annotated[float, Field(ge=0, lt=1)]


def _rising(pair: list[float]) -> list[float]:
    if len(pair) != 2 or pair[0] > pair[1]:
        raise ValueError(f"expected [lowest, highest], not {pair}")
    return pair


Range = Annotated[list[Positive], AfterValidator(_rising)]
AreaRange = Annotated[list[Annotated[float, Field(gt=0, le=1)]], AfterValidator(_rising)]


class CropOptions(Section):
    padding: Count | None = None
    """The furthest shift in pixels; by default an eighth of the shorter side."""


class ResizedCropOptions(Section):
    scale: AreaRange = Field([0.35, 1.0])
    ratio: Range = Field([0.75, 1.33])


class FlipOptions(Section):
    horizontal: Chance = 0.5
    vertical: Chance = 0.0


class ColourOptions(Section):
    brightness: Chance = 0.3
    contrast: Chance = 0.3
    saturation: Chance = 0.3
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0


class EraseOptions(Section):
    p: Chance = 0.25
    scale: AreaRange = Field([0.02, 0.33])
    ratio: Range = Field([0.3, 3.3])


class MixUpOptions(Section):
    alpha: Positive = 0.2
    p: Chance = 1.0


class CutMixOptions(MixUpOptions):
    alpha: Positive = 1.0


class AugmentSpec(Component):
    noun: ClassVar[str] = "augmentation"
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "crop": CropOptions,
        "resized_crop": ResizedCropOptions,
        "flip": FlipOptions,
        "colour": ColourOptions,
        "erase": EraseOptions,
        "mixup": MixUpOptions,
        "cutmix": CutMixOptions,
    }

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if name not in cls.built_in:
            hint = f"In place of a list, give one of {', '.join(PRESETS)}."
            raise refusal([(("type",), f"{unknown(cls.noun, name, cls.built_in)} {hint}")])
        return super().check_built_in(name, given)

    @model_validator(mode="after")
    def _refuse_code(self) -> Self:
        if not self.is_built_in:
            raise ValueError(f"expected one of {', '.join(self.built_in)}")
        return self


def _preset_or_steps(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    if value is None or value is False:
        return "none"
    return str(value) if value in PRESETS else handler(listed(value))


class Columns(NamedTuple):
    """How a table of paths is read."""

    path: str | None = None
    target: str | None = None
    root: str | None = None


class ImageData(Section):
    train: Source
    """Class folders, a table of paths and labels, an IDX file of images, or an NPZ file."""
    valid: Split | None = Field(default_factory=lambda: Split(share=0.1))
    test: Split | None = None
    """Scored once, with the chosen weights."""
    split_seed: int = 0
    """Decides the splits, so that runs with different seeds can be paired."""
    path: Name | None = None
    """A table's column of file names; by default the only one."""
    target: Name | None = None
    """A table's column of labels; by default the only other one, or one called `label`."""
    root: Annotated[Source | None, INCIDENTAL] = None
    """The folder from which a table's paths start; by default the table's own."""
    labels: Renaming = Field({})
    """A renaming of class labels, or a list of names for the labels 0, 1, 2…"""
    size: Annotated[
        Count | Annotated[list[Count], Field(min_length=2, max_length=2)] | Literal["auto"],
        expecting("a number of pixels, [height, width] or auto"),
    ] = "auto"
    channels: Annotated[Literal[1, 3, "auto"], expecting("1, 3 or auto")] = "auto"
    fit: Literal["crop", "pad", "stretch"] = "crop"
    """What is done to an image whose proportions are not those of `size`."""
    like: Annotated[str, Field(pattern=f"^{TIMM}.")] | None = None
    """A timm model, whose size and normalisation to use; by default the one that is trained."""
    augment: Annotated[list[AugmentSpec], WrapValidator(_preset_or_steps)] = "light"  # type: ignore[assignment]
    """The name of a preset, or a list of steps."""
    resident_limit: Annotated[Annotated[float, Field(ge=0)] | None, INCIDENTAL] = None
    """The most gigabytes of decoded images to hold in memory; by default a quarter of the free."""

    def columns(self) -> Columns:
        return Columns(self.path, self.target, None if self.root is None else str(self.root))

    def sources(self) -> dict[str, Any]:
        """Each split that has data of its own."""
        held = {"valid": self.valid, "test": self.test}
        own = {name: split.path for name, split in held.items() if split and split.path is not None}
        return {"train": self.train} | own


class CNNOptions(Section):
    channels: Annotated[list[Count], BeforeValidator(listed), Field(min_length=1)] = Field([32, 64])
    hidden: Annotated[list[Count], BeforeValidator(listed)] = Field([128])
    dropout: Dropout = 0.0


class ResNetOptions(Section):
    width: Count = 32
    dropout: Dropout = 0.0


class ImageModel(ModelSpec):
    """Besides the built-in names there is `timm/NAME`, whose arguments go to timm."""

    built_in: ClassVar[Mapping[str, type[Section]]] = {"cnn": CNNOptions, "resnet": ResNetOptions}

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if name.startswith(TIMM):
            if not isinstance(given.get("pretrained", True), bool):
                raise refusal([(("pretrained",), "expected true or false")])
            return given
        if name not in cls.built_in:
            hint = f"One of timm's is written {TIMM}resnet18.a1_in1k, and your own file.py:Name."
            raise refusal([(("type",), f"{unknown(cls.noun, name, cls.built_in)} {hint}")])
        return super().check_built_in(name, given)

    def target(self, built_in: Mapping[str, Any] = NOTHING) -> Any:
        if self.is_built_in and self.type.startswith(TIMM):
            return partial(built_in[TIMM], self.type)
        return super().target(built_in)


class ImageConfig(ExperimentConfig):
    defaults: ClassVar[Mapping[str, Any]] = DEFAULTS

    data: ImageData
    model: ImageModel

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        from stoker.tasks.image.sources import open_images

        try:
            data = ImageData.model_validate(given.get("data"))
            looks = open_images(data.train, data.columns(), "train").looks()
        except (ValidationError, StokerError):  # told in full by validation, or with the data
            looks = None
        return suited_defaults(given, looks)

    def data_digests(self) -> dict[str, str]:
        from stoker.tasks.image.sources import open_images

        keys = {"train": "data.train", "valid": "data.valid.path", "test": "data.test.path"}
        return {
            keys[name]: open_images(source, self.data.columns(), name).digest()
            for name, source in self.data.sources().items()
        }
