"""The config of the detection task, with its default recipe. No torch."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Annotated, Any, ClassVar, Final, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    ModelWrapValidatorHandler,
    PlainValidator,
    ValidationInfo,
    model_validator,
)

from stoker.errors import DataError
from stoker.family.config import (
    INCIDENTAL,
    BatchingConfig,
    Chance,
    Count,
    ModelSpec,
    Option,
    PathOrData,
    Presettable,
    Problem,
    Renaming,
    Section,
    SplitData,
    existing,
    expecting,
    is_reference,
    listed,
    locate,
)
from stoker.tasks.detection import OPTIONS

_UPDATES = 2500

PRESETS: Final[dict[str, dict[str, float]]] = {
    "none": {"colour": 0, "zoom_out": 0, "crop": 0, "flip": 0},
    "light": {},
    "strong": {"zoom_out": 0.5, "max_zoom": 4, "crop": 0.8, "min_crop": 0.3},
}

DEFAULTS: Final[dict[str, Any]] = {
    "model": "rtdetr",
    "optimizer": {"type": "adamw", "lr": 3e-4, "weight_decay": 1e-4},
    "schedule": {"type": "cosine", "warmup": "5%"},
    "clip_norm": 0.1,
    "ema": 0.99,
    "find_unused_parameters": True,  # a batch with no boxes has nothing to denoise
}


def names_a_checkpoint(model: Any) -> bool:
    return isinstance(model, str) and "/" in model and not is_reference(model)


def sized_defaults(count: int, batch_size: int | str) -> dict[str, int]:
    """A DETR learns by its updates, so few images get small batches and many epochs."""
    if isinstance(batch_size, str):
        batch_size = 4 if count <= 2_000 else 8 if count <= 20_000 else 16
    epochs = min(max(round(_UPDATES * batch_size / count), 12), 200)
    return {"batch_size": batch_size, "epochs": epochs}


def usual_size(sizes: Sequence[tuple[int, int]]) -> tuple[int, int]:
    """The images' median height and width, within 160 to 640, as multiples of 32."""
    sides = [median(side) for side in zip(*sizes, strict=True)]
    shrink = min(640 / max(sides), 1)
    height, width = (max(round(side * shrink / 32), 5) * 32 for side in sides)
    return height, width


def scaled(size: Sequence[int], longer: int) -> list[int]:
    return [max(round(side * longer / max(size) / 32), 1) * 32 for side in size]


Format = Literal["coco", "voc", "yolo"]
Side = Annotated[int, Field(gt=0, multiple_of=32)]


class Augment(Presettable):
    """The chance of each change, in the order in which they are made. Omitted ones are `light`."""

    colour: Chance = 0.5
    """The chance of a change in brightness, contrast, saturation and hue."""
    zoom_out: Chance = 0.3
    """The chance of a black canvas around the image."""
    max_zoom: Annotated[float, Field(ge=1)] = 1.5
    """How many times as wide and high as the image the canvas may be."""
    crop: Chance = 0.5
    """The chance of SSD's IoU crop. A box stays if its centre does."""
    min_crop: Annotated[float, Field(gt=0, le=1)] = 0.6
    """The least share of each side that a crop keeps."""
    flip: Chance = 0.5
    """The chance of swapping left and right."""
    vertical_flip: Chance = 0.0
    """The chance of swapping top and bottom."""

    presets = PRESETS


class DetectionData(SplitData):
    train: PathOrData
    """A COCO file, a data.yaml, a folder of VOC or YOLO data, or a list of its images."""
    positive: ClassVar[None] = None  # type: ignore[misc]
    format: Annotated[Format | Literal["auto"], expecting("coco, voc, yolo or auto")] = "auto"
    """By default told from the path."""
    root: Annotated[PathOrData | None, INCIDENTAL] = None
    """Where the images are, if not in the format's usual place."""
    box_format: Literal["auto", "xywh", "xyxy", "cxcywh", "polygon"] = "auto"
    """What a box's numbers are, if not what its format says, or where that is in doubt."""
    box_unit: Literal["auto", "pixel", "fraction", "percent"] = "auto"
    """Their unit, likewise."""
    box_frame: Literal["auto", "upright", "stored"] = "auto"
    """Whether boxes were drawn on photos as EXIF turns them, or on the pixels as stored."""
    labels: Renaming = Field({})
    """A renaming of classes, or a list of names for YOLO's classes 0, 1, 2…"""
    size: Annotated[
        Side | Annotated[list[Side], Field(min_length=2, max_length=2)] | Literal["auto"],
        expecting("a multiple of 32 pixels, [height, width] or auto"),
    ] = "auto"
    """What every image is squashed to. By default the images' usual size, up to 640 a side."""
    scales: Annotated[list[Side], BeforeValidator(listed)] = Field([])
    """Lengths of the longer side, of which each training batch gets one."""
    augment: Augment = Field(default_factory=Augment)
    """A preset, or a mapping of changes to `light`."""

    @model_validator(mode="before")
    @classmethod
    def _valid_as_described(cls, given: Any) -> Any:
        """A data.yaml's own `val` takes the place of the default share."""
        train = given.get("train") if isinstance(given, dict) and "valid" not in given else None
        if not isinstance(train, str | Path):
            return given
        from stoker.tasks.detection.formats.descriptions import Description, is_description

        file = locate(train if isinstance(train, str) else str(train))
        with suppress(DataError):  # which is raised when the data is read
            if is_description(file) and Description.read(file).holds_out("valid"):
                return given | {"valid": train}
        return given


class RTDetrOptions(Section):
    """RT-DETR, as published."""

    backbone: Literal["resnet18", "resnet34", "resnet50"] = "resnet18"
    """The ResNet that reads the image."""
    pretrained: bool = True
    """Start the backbone from ImageNet weights."""
    queries: Count = 300
    """The most objects that can be found in an image."""
    denoising: Annotated[int, Field(ge=0)] = 100
    """Noisy copies of true boxes, which are extra queries in training."""
    decoder_layers: Count | None = None
    """By default 3, 4 or 6, as published for the backbone."""


def _name_or_folder(value: Any) -> Path | str:
    if not isinstance(value, str | Path):
        raise ValueError(f"expected a name on the hub or a folder, not {value!r}")
    text = value if isinstance(value, str) else str(value)
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", text) and not locate(text).exists()
    return str(text) if is_name else locate(text)


class CheckpointOptions(Section):
    """A name on the hub or a folder: short for `transformers` with that `name`."""

    settings: dict[str, Any] = Field({})
    """Changes to the model's own config, such as `num_queries`."""


class TransformersOptions(CheckpointOptions):
    """A detector of transformers, whose class layers start afresh where their number differs."""

    name: Annotated[Path | str, PlainValidator(_name_or_folder)]
    """On the Hugging Face hub, or a folder that `save_pretrained` wrote."""


class DetectionModel(ModelSpec):
    built_in: ClassVar[Mapping[str, type[Section]]] = {
        "rtdetr": RTDetrOptions,
        "transformers": TransformersOptions,
    }
    open_names: ClassVar[Mapping[str, type[Section]]] = {"OWNER/NAME": CheckpointOptions}

    @model_validator(mode="wrap")
    @classmethod
    def _name_as_type(cls, given: Any, handler: ModelWrapValidatorHandler[Self]) -> Self:
        """`model: facebook/detr-resnet-50` is short for the type `transformers` with that name."""
        if isinstance(given, str):
            given = cls.expand(given)
        if isinstance(given, dict) and names_a_checkpoint(given.get("type")):
            given = given | {"type": "transformers", "name": given["type"]}
        return handler(given)

    @model_validator(mode="after")
    def _find_folder(self, info: ValidationInfo) -> Self:
        if self.type == "transformers" and isinstance(name := self.arguments["name"], Path):
            existing(str(name), info)
        return self


class DetectionConfig(BatchingConfig):
    family: ClassVar[str] = "stoker.tasks.detection.family:DetectionFamily"
    defaults: ClassVar[Mapping[str, Any]] = DEFAULTS
    extra: ClassVar[str] = "detection"
    options: ClassVar[Mapping[str, Option]] = OPTIONS
    caption: ClassVar[str] = (
        "Some {split} images, evenly spread. True boxes are thin and white, and those found are "
        "in colour, with their scores."
    )
    not_taken: ClassVar[Mapping[str, str]] = {
        "loss": "a detector brings its own loss, which takes no class weights or other options",
        "optimizers": "a detector has one loss, and so one `optimizer`",
        "input_dtype": "images take the model's dtype",
        "target_dtype": "boxes take the model's dtype",
    }

    data: DetectionData
    model: DetectionModel

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        yield from super().conflicts(given)
        metrics = listed(given.get("metrics")) or []
        if any(isinstance(name, str) and not is_reference(name) for name in metrics):
            yield ("metrics",), "COCO's figures are always given. List only metrics of your own."

    @classmethod
    def defaults_for(cls, given: Mapping[str, Any]) -> Mapping[str, Any]:
        """A detector that is already trained takes a lower rate than one whose head is all new."""
        model = given["model"].get("type") if isinstance(given.get("model"), dict) else None
        if names_a_checkpoint(model) or model == "transformers" or given.get("weights"):
            return DEFAULTS | {"optimizer": DEFAULTS["optimizer"] | {"lr": 5e-5}}
        return DEFAULTS

    @classmethod
    def starter(cls, data: Path | None, folder: Path) -> str:
        from stoker.tasks.detection.starter import starter

        return starter(data, folder)
