"""What callbacks log, as the row that the metric log takes."""

import io
import json
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from stoker.errors import ConfigError, needs_extra

_LONGEST_NAME = 200
_BINS = 64
_CHANNELS = (1, 3, 4)


class Logged:
    """Since the last hook. A file is held as its suffix and its content."""

    def __init__(self) -> None:
        self.parts: dict[str, dict[str, Any]] = {}

    def add(self, part: str, name: str, value: float | tuple[str, bytes]) -> None:
        if not (isinstance(name, str) and 0 < len(name) <= _LONGEST_NAME and name.isprintable()):
            raise ConfigError(
                f"a callback logs under a name of 1 to {_LONGEST_NAME} printable characters, not "
                f"{name!r:.60}"
            )
        self.parts.setdefault(part, {})[name] = value

    def take(self, evaluated: str | None) -> dict[str, Any]:
        """One step may evaluate several splits, whose values must not run into one curve."""
        parts, self.parts = self.parts, {}
        if evaluated and evaluated != "valid":
            for part, values in parts.items():
                parts[part] = {
                    name if evaluated in re.split(r"[/ ]", name) else f"{evaluated}/{name}": value
                    for name, value in values.items()
                }
        return {"metrics": {}, "system": {}} | parts


def as_number(name: str, value: Any) -> float:
    array = _numbers(name, value)
    if array.size != 1:
        raise ConfigError(
            f"event.log: {name} has {array.size} values. Take their mean, or use log_histogram."
        )
    return float(array.item())


def as_histogram(name: str, values: Any) -> bytes:
    array = _numbers(name, values).astype(np.float64).ravel()
    finite = array[np.isfinite(array)]
    low, high = (finite.min(), finite.max()) if finite.size else (0.0, 0.0)
    room = 1e-6 * abs(high) if high else 0.5 * (low == high)
    limits = (low, high) if high - low > room else (low - room, high + room)
    counts, edges = np.histogram(finite, _BINS, limits)
    content = {"edges": edges.tolist(), "counts": counts.tolist()}
    return json.dumps(content | {"not_finite": array.size - finite.size}).encode()


def as_png(name: str, image: Any) -> bytes:
    with needs_extra("vision", "event.log_image"):
        from PIL import Image

    file = io.BytesIO()
    if hasattr(image, "savefig"):
        image.savefig(file, format="png")
    elif isinstance(image, Image.Image):
        kept = image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        (image if kept else image.convert("RGB")).save(file, "PNG")
    else:
        Image.fromarray(_pixels(name, image)).save(file, "PNG")
    return file.getvalue()


def _pixels(name: str, image: Any) -> NDArray[np.uint8]:
    array = _numbers(name, image)
    shape = array.shape
    if array.ndim == 2:
        array = array[..., None]
    elif array.ndim in (3, 4) and shape[-3] in _CHANNELS:
        # Where both would fit, a tensor has its channels first and an array last.
        is_first = isinstance(image, Tensor) or shape[-1] not in _CHANNELS
        array = np.moveaxis(array, -3, -1) if is_first else array
    if array.ndim not in (3, 4) or array.shape[-1] not in _CHANNELS or not array.size:
        raise ConfigError(
            f"event.log_image: {name} has the shape {shape}. Give (H, W), (C, H, W) or (H, W, C) "
            "with 1, 3 or 4 channels, or a batch of the last two."
        )
    array = np.concatenate(list(array), axis=1) if array.ndim == 4 else array  # (H, W, C)
    if array.dtype.kind in "fb":
        array = (255 * np.nan_to_num(array.astype(float)).clip(0, 1)).round()
    pixels: NDArray[np.uint8] = array.clip(0, 255).astype(np.uint8)
    return pixels[..., 0] if pixels.shape[-1] == 1 else pixels


def _numbers(name: str, value: Any) -> NDArray[Any]:
    if isinstance(value, Tensor):
        value = value.detach().cpu()
        value = value.double() if value.is_floating_point() else value  # NumPy has no bf16
    array = np.asarray(value)
    if array.dtype.kind not in "biuf":
        raise ConfigError(f"a callback logs {name} as numbers, but gives {value!r:.60}")
    return array
