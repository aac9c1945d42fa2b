"""How images are trained on, unless the config says otherwise. No torch."""

import math
import os
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from stoker.family.config import locate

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

# The longer side over the shorter, above which an image is kept whole.
_WIDE = 1.52  # beyond 3:2
_WIDE_IF_PRETRAINED = 1.8  # beyond 16:9, as such weights do best on the crops that they know
_WIDE_IF_LIKE = 2.0  # a model's own way was asked for, and keeps half


class Columns(NamedTuple):
    """How a table of paths is read, and what the labels of any source are."""

    path: str | None = None
    target: str | list[str] | None = None
    root: str | None = None
    kind: str = "auto"


class Looks(NamedTuple):
    """What a sample of the images looks like. Sizes are (height, width)."""

    usual: tuple[int, int]
    largest: tuple[int, int]
    is_grey: bool
    proportions: tuple[float, float]
    """The least and the most width over height, but for a twentieth of the images each way."""
    extremes: tuple[float, float]
    """The same, of them all."""

    def is_wide(self, limit: float = _WIDE, frame: float = 1.0) -> bool:
        """Or tall, against a frame of this width over height."""
        return max(frame / self.proportions[0], self.proportions[1] / frame) > limit

    def shaped(self, size: tuple[int, int], step: int, least: int) -> tuple[int, int]:
        """About the same area, in the proportions that waste the least of it."""
        area, ratio = math.prod(size), math.sqrt(math.prod(self.proportions))
        short = min(max(math.sqrt(area / max(ratio, 1 / ratio)), least), min(size))
        sides = [step * max(round(side / step), 1) for side in (short, area / short)]
        return (sides[0], sides[1]) if ratio > 1 else (sides[1], sides[0])


def is_little(size: tuple[int, int]) -> bool:
    return math.prod(size) <= LITTLE**2


def suited_defaults(
    given: Mapping[str, Any], looks: Looks | None, kind: str = "multiclass"
) -> dict[str, Any]:
    """The defaults for this config as it was written, and for these images if they can be seen."""
    are_photos = looks is not None and not is_little(looks.usual)
    section = given["model"] if isinstance(given.get("model"), dict) else {}
    model = section.get("type") or (_PRETRAINED if are_photos else "resnet")
    name = model.lower() if isinstance(model, str) else ""
    data: dict[str, Any] = {}
    rate = DEFAULTS["optimizer"]["lr"]
    if name in ("cnn", "resnet"):
        rate = 5e-3
        data |= {"size": LITTLE} if are_photos and not _is_run(given.get("weights")) else {}
    elif name.startswith(TIMM) and (section.get("pretrained", True) or given.get("weights")):
        data["like"] = name
        # Networks with BatchNorm throughout take a rate that would wipe out a transformer.
        rate = 1e-3 if name.startswith((TIMM + "resnet", TIMM + "resnext")) else 1e-4
    written = given["data"] if isinstance(given.get("data"), dict) else {}
    # The usual model is known to crop, and the others' ways cannot be looked up without torch.
    if (written.get("like") or data.get("like")) not in (None, _PRETRAINED):
        data["fit"] = "auto"
    is_whole = looks is not None and _is_kept_whole(looks, written, "like" in data)
    if looks and is_whole:
        data["fit"] = "pad"
        if "size" in data:
            data["size"] = list(looks.shaped((LITTLE, LITTLE), step=4, least=16))
    elif kind != "multiclass":
        data["fit"] = "pad"  # what a crop leaves out may carry a tag, or count
    if looks is not None and looks.is_grey and not are_photos:
        # They are often digits or letters, which a flip would change.
        data["augment"] = ["shrink" if is_whole or kind == "multilabel" else "crop"]
    if kind == "regression":
        data["augment"] = "none"  # any step may change a size, a place or a brightness
    optimizer = DEFAULTS["optimizer"] | {"lr": rate}
    usual = {key: value for key, value in DEFAULTS.items() if key != "loss" or kind == "multiclass"}
    return usual | {"model": model, "optimizer": optimizer, "data": data}


def _is_run(weights: Any) -> bool:
    """Which brings its size."""
    return isinstance(weights, str) and os.path.isfile(locate(weights) / "inputs.json")  # noqa: PTH113


def _is_kept_whole(looks: Looks, written: Mapping[str, Any], is_pretrained: bool) -> bool:
    """Whether a crop would lose much, be it for augmentation or to the size that was given."""
    if written.get("fit") in ("crop", "auto"):
        return False
    usual = _WIDE_IF_PRETRAINED if is_pretrained else _WIDE
    limit = _WIDE_IF_LIKE if written.get("like") else usual
    size = written.get("size")
    frame = size[1] / size[0] if isinstance(size, list) else 1.0
    return looks.is_wide(limit) or looks.is_wide(limit, frame)


def sized_defaults(count: int, size: tuple[int, int], *, is_pretrained: bool) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training images."""
    largest = 128 if is_little(size) else 64
    batch_size = min(max(2 ** round(math.log2(max(count / 64, 1))), 16), largest)
    if is_pretrained:
        return {"epochs": _between(round(180 / math.sqrt(count)), 4, 12), "batch_size": batch_size}
    return {"epochs": _between(round(2400 / math.sqrt(count)), 10, 60), "batch_size": batch_size}


def preset(name: str, stored: tuple[int, int], *, keeps_whole: bool) -> list[Any]:
    """A preset's steps, for images that are stored at this size."""
    light = ["shrink" if keeps_whole else "crop" if is_little(stored) else "resized_crop", "flip"]
    mixes = [{"type": "mixup", "p": 0.25}, {"type": "cutmix", "p": 0.25}]
    strong: list[Any] = [*light, "colour", "erase", *mixes]
    return [] if name == "none" else light if name == "light" else strong


def _between(value: int, least: int, most: int) -> int:
    return min(max(value, least), most)
