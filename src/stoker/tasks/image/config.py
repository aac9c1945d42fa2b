"""The config of the image task. No torch."""

from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    WrapValidator,
    model_validator,
)

from stoker.errors import StokerError
from stoker.family.config import (
    INCIDENTAL,
    NOTHING,
    PRESET_NAMES,
    AnyOptions,
    BatchingConfig,
    Chance,
    Component,
    Count,
    Fraction,
    LabelledData,
    ModelSpec,
    Name,
    PathOrData,
    Positive,
    PresetName,
    Problem,
    Section,
    Several,
    TargetKind,
    WrittenAs,
    expecting,
    listed,
    preset_name,
    refusal,
    unknown,
)
from stoker.tasks.image.recipe import DEFAULTS, TIMM, Columns, suited_defaults

MIXES = ("mixup", "cutmix")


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
    """The least and the most of the image's area."""
    ratio: Range = Field([0.75, 1.33])
    """The least and the most width over height."""


class ShrinkOptions(Section):
    scale: AreaRange = Field([0.7, 1.0])
    """The least and the most of the area that the whole image then takes."""


class FlipOptions(Section):
    horizontal: Chance = 0.5
    """The chance of swapping left and right."""
    vertical: Chance = 0.0
    """The chance of swapping top and bottom."""


class ColourOptions(Section):
    brightness: Chance = 0.3
    """The largest change, as a share."""
    contrast: Chance = 0.3
    """The largest change, as a share."""
    saturation: Chance = 0.3
    """The largest change, as a share."""
    hue: Annotated[float, Field(ge=0, le=0.5)] = 0.0
    """The largest turn, as a share of the colour wheel."""


class EraseOptions(Section):
    p: Chance = 0.25
    """The chance that a rectangle is erased."""
    scale: AreaRange = Field([0.02, 0.33])
    """The least and the most of the image's area."""
    ratio: Range = Field([0.3, 3.3])
    """The least and the most width over height."""


class MixUpOptions(Section):
    alpha: Positive = 0.2
    """Of the Beta distribution from which the two images' shares are drawn."""
    p: Chance = 1.0
    """The chance that a sample is mixed."""


class CutMixOptions(MixUpOptions):
    alpha: Positive = 1.0


class AugmentSpec(Component):
    noun: ClassVar[str] = "augmentation"
    takes_code: ClassVar[bool] = False
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "crop": CropOptions,
        "resized_crop": ResizedCropOptions,
        "shrink": ShrinkOptions,
        "flip": FlipOptions,
        "colour": ColourOptions,
        "erase": EraseOptions,
        "mixup": MixUpOptions,
        "cutmix": CutMixOptions,
    }

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if name not in cls.built_in:
            hint = f"In place of a list, give one of {', '.join(PRESET_NAMES)}."
            raise refusal([(("type",), f"{unknown(cls.noun, name, cls.built_in)} {hint}")])
        return super().check_built_in(name, given)


def _preset_or_steps(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    name = preset_name(value)
    return str(name) if name in PRESET_NAMES else handler(listed(value))


Augmentation = Annotated[
    list[AugmentSpec],
    WrapValidator(_preset_or_steps),
    WrittenAs(PresetName | Several[AugmentSpec]),
]


def _not_a_switch(value: Any) -> Any:
    """A Literal would take true for 1."""
    return None if value is True else value


class ImageData(LabelledData):
    train: PathOrData
    """Class folders, a table of paths and labels, an IDX file of images, or an NPZ file."""
    path: Name | None = None
    """A table's column of file names; by default the only one."""
    target: Annotated[
        Name | Annotated[list[Name], Field(min_length=1)] | None,
        expecting("a column, or a list of columns"),
    ] = None
    """A table's column of labels, or several; by default the only other one, or `label`."""
    kind: TargetKind = "auto"
    """One class for each image, any number of tags, or amounts; by default told from the labels."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between the tags in one cell; by default told from them."""
    root: Annotated[PathOrData | None, INCIDENTAL] = None
    """The folder from which a table's paths start; by default the table's own."""
    size: Annotated[
        Count | Annotated[list[Count], Field(min_length=2, max_length=2)] | Literal["auto"],
        expecting("a number of pixels, [height, width] or auto"),
    ] = "auto"
    """In pixels, or [height, width]; by default the pretrained model's, or the images' own."""
    channels: Annotated[
        Literal[1, 3, "auto"], BeforeValidator(_not_a_switch), expecting("1, 3 or auto")
    ] = "auto"
    """As stored; by default 1 if the images are grey, and else 3."""
    fit: Literal["crop", "pad", "stretch", "auto"] = "crop"
    """What is done to an image of other proportions. Wide ones get `pad`, others a model's way.
    Images with tags or amounts are kept whole too, unless you write `crop`."""
    like: Annotated[str, Field(pattern=f"^{TIMM}.")] | None = None
    """A timm model, whose way of preparing images to use; by default the one that is trained."""
    augment: Augmentation = "light"  # type: ignore[assignment]
    """The name of a preset, or a list of steps."""

    _auto: str = "auto"
    """What `kind: auto` stands for."""

    @model_validator(mode="after")
    def _keep_classes(self, info: ValidationInfo) -> Self:
        """A run that was saved without `kind` took any labels for classes."""
        if (info.context or {}).get("saved") and "kind" not in self.model_fields_set:
            self._auto = "multiclass"
        return self

    def written(self, *, deciding_only: bool = False) -> Any:
        keys = super().written(deciding_only=deciding_only)
        if self._auto != "auto":  # so that it still does when it is saved again
            keys.pop("kind", None)
        return keys

    def columns(self) -> Columns:
        root = None if self.root is None else str(self.root)
        auto = "multilabel" if self.separator else self._auto
        return Columns(self.path, self.target, root, auto if self.kind == "auto" else self.kind)

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        if given.get("separator") and given.get("kind") not in (None, "auto", "multilabel"):
            yield ("separator",), f"this is for tags, and data.kind is {given['kind']}"


class CNNOptions(Section):
    """Blocks of convolution and BatchNorm, and then linear layers."""

    channels: Annotated[list[Count], BeforeValidator(listed), Field(min_length=1)] = Field([32, 64])
    """The width of each block of convolution."""
    hidden: Annotated[list[Count], BeforeValidator(listed)] = Field([128])
    """The width of each linear layer after them."""
    dropout: Fraction = 0.0
    """The chance that a unit is dropped in training."""


class ResNetOptions(Section):
    """A small residual network, for little images."""

    width: Count = 32
    """The channels of the first block."""
    dropout: Fraction = 0.0
    """The chance that a unit is dropped in training."""


class TimmOptions(AnyOptions):
    """A model of timm. Further keys go to `timm.create_model`."""

    pretrained: bool = True
    """Start from the published weights."""


class ImageModel(ModelSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = {"cnn": CNNOptions, "resnet": ResNetOptions}
    open_names: ClassVar[Mapping[str, type[Section]]] = {f"{TIMM}NAME": TimmOptions}

    @classmethod
    def check_built_in(cls, name: str, given: dict[str, Any]) -> dict[str, Any]:
        if name.startswith(TIMM):
            TimmOptions.model_validate(given)
            return given
        if name not in cls.built_in:
            hint = f"One of timm's is written {TIMM}resnet18.a1_in1k, and your own file.py:Name."
            raise refusal([(("type",), f"{unknown(cls.noun, name, cls.built_in)} {hint}")])
        return super().check_built_in(name, given)

    def target(self, built_in: Mapping[str, Any] = NOTHING) -> Any:
        if self.is_built_in and self.type.startswith(TIMM):
            return partial(built_in[TIMM], self.type)
        return super().target(built_in)


class ImageConfig(BatchingConfig):
    family: ClassVar[str] = "stoker.tasks.image.family:ImageFamily"
    extra: ClassVar[str] = "vision"
    defaults: ClassVar[Mapping[str, Any]] = DEFAULTS

    data: ImageData
    model: ImageModel

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        from stoker.tasks.image.sources import open_images

        try:
            data = ImageData.model_validate(given.get("data"))
            images = open_images(data.train, data.columns(), "train")
            return suited_defaults(given, images.looks(), images.kind)
        except (ValidationError, StokerError):  # told in full by validation, or with the data
            return suited_defaults(given, None)

    def search_space(self) -> Mapping[str, Any]:
        space = self.optimizer_space()
        if self.model.type in ("cnn", "resnet"):
            space["model.dropout"] = {"min": 0.0, "max": 0.4}
        if self.data.augment == "light":  # type: ignore[comparison-overlap]
            space["data.augment"] = ["light", "strong"]
        return space

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str:
        from stoker.tasks.image.starter import starter

        return starter(data, folder)

    @classmethod
    def previewed(cls, data: ImageData, source: Any, split: str) -> Any:
        from stoker.tasks.image.sources import open_splits

        return open_splits(data.sources(), data.columns())[split]
