"""How images are trained on, unless the config says otherwise. No torch."""

import math
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

TIMM: Final = "timm/"
LITTLE: Final = 64
"""The longest side, in pixels, of a square image that is too small to count as a photo."""

_PRETRAINED = TIMM + "resnet18.a1_in1k"

DEFAULTS: Final[dict[str, Any]] = {
    "model": "resnet",
    "optimizer": {"type": "adamw", "lr": 1e-3, "weight_decay": 0.05},
    "schedule": {"type": "cosine", "warmup": "10%"},
    "loss": {"type": "cross_entropy", "label_smoothing": 0.1},
}


class Columns(NamedTuple):
    """How a table of paths is read."""

    path: str | None = None
    target: str | None = None
    root: str | None = None


class Looks(NamedTuple):
    """What a sample of the images looks like. Sizes are (height, width)."""

    usual: tuple[int, int]
    largest: tuple[int, int]
    is_grey: bool


def is_little(size: tuple[int, int]) -> bool:
    return math.prod(size) <= LITTLE**2


def suited_defaults(given: Mapping[str, Any], looks: Looks | None) -> dict[str, Any]:
    """The defaults for this config as it was written, and for these images if they can be seen."""
    are_photos = looks is not None and not is_little(looks.usual)
    section = given["model"] if isinstance(given.get("model"), dict) else {}
    model = section.get("type") or (_PRETRAINED if are_photos else "resnet")
    name = model.lower() if isinstance(model, str) else ""
    data: dict[str, Any] = {}
    rate = DEFAULTS["optimizer"]["lr"]
    if name in ("cnn", "resnet"):
        rate = 5e-3
        data |= {"size": LITTLE} if are_photos else {}
    elif name.startswith(TIMM) and (section.get("pretrained", True) or given.get("weights")):
        data["like"] = name
        # Networks with BatchNorm throughout take a rate that would wipe out a transformer.
        rate = 1e-3 if name.startswith((TIMM + "resnet", TIMM + "resnext")) else 1e-4
    written = given["data"] if isinstance(given.get("data"), dict) else {}
    # The usual model is known to crop, and the others' ways cannot be looked up without torch.
    if (written.get("like") or data.get("like")) not in (None, _PRETRAINED):
        data["fit"] = "auto"
    if looks is not None and looks.is_grey and not are_photos:
        data["augment"] = ["crop"]  # they are often digits or letters, which a flip would change
    optimizer = DEFAULTS["optimizer"] | {"lr": rate}
    return DEFAULTS | {"model": model, "optimizer": optimizer, "data": data}


def sized_defaults(count: int, size: tuple[int, int], *, is_pretrained: bool) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training images."""
    largest = 128 if is_little(size) else 64
    batch_size = min(max(2 ** round(math.log2(max(count / 64, 1))), 16), largest)
    if is_pretrained:
        return {"epochs": _between(round(180 / math.sqrt(count)), 4, 12), "batch_size": batch_size}
    return {"epochs": _between(round(2400 / math.sqrt(count)), 10, 60), "batch_size": batch_size}


def preset(name: str, stored: tuple[int, int]) -> list[Any]:
    """A preset's steps, for images that are stored at this size."""
    light = ["crop" if is_little(stored) else "resized_crop", "flip"]
    mixes = [{"type": "mixup", "p": 0.25}, {"type": "cutmix", "p": 0.25}]
    strong: list[Any] = [*light, "colour", "erase", *mixes]
    return [] if name == "none" else light if name == "light" else strong


def _between(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
