"""How detectors are trained, unless the config says otherwise. No torch."""

from collections.abc import Mapping, Sequence
from statistics import median
from typing import Any, Final

from stoker.config.components import is_reference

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


def suited_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """A detector that is already trained takes a lower rate than one whose head is all new."""
    model = given["model"].get("type") if isinstance(given.get("model"), dict) else None
    if names_a_checkpoint(model) or model == "transformers" or given.get("weights"):
        return DEFAULTS | {"optimizer": DEFAULTS["optimizer"] | {"lr": 5e-5}}
    return DEFAULTS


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
