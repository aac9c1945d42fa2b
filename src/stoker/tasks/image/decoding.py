"""From a file or a Pillow image to upright 8-bit pixels of one shape. No torch."""

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import needs_extra
from stoker.io.pictures import Picture, eight_bit, upright

with needs_extra("vision", "the image task"):
    from PIL import Image, ImageOps

VERSION = 1
"""Part of every cache key. It goes up with any change to the pixels that a file gives."""

Pixels = NDArray[np.uint8]
Fit = Literal["crop", "pad", "stretch"]


class Frame(NamedTuple):
    """The shape in which images are stored, and how they get it."""

    height: int
    width: int
    channels: int
    fit: Fit
    resample: str = "bicubic"
    """The name of one of Pillow's filters."""
    fill: tuple[int, ...] = (0, 0, 0)
    """The colour that `pad` puts around an image."""

    @property
    def mode(self) -> str:
        return "L" if self.channels == 1 else "RGB"

    def blank(self) -> Image.Image:
        return Image.new("RGB", (self.width, self.height), self.fill).convert(self.mode)


def decode(picture: Picture, frame: Frame) -> Pixels:
    """(height, width, channels)."""
    return framed(upright(picture, max(frame[:2])), frame)


def framed(image: Image.Image, frame: Frame) -> Pixels:
    mode, size = frame.mode, (frame.width, frame.height)
    image = image if image.mode == mode else image.convert(mode)
    if image.size != size:
        padded = partial(_padded, frame)
        resize: Any = {"crop": ImageOps.fit, "pad": padded, "stretch": Image.Image.resize}
        image = resize[frame.fit](image, size, Image.Resampling[frame.resample.upper()])
    return np.asarray(image).reshape(frame[:3])


def from_pixels(pixels: Pixels, frame: Frame) -> Pixels:
    """Of an array (height, width, 1 to 4 channels)."""
    return framed(
        eight_bit(Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)), frame
    )


def _padded(
    frame: Frame, image: Image.Image, size: tuple[int, int], method: Image.Resampling
) -> Image.Image:
    scale = min(size[0] / image.width, size[1] / image.height)
    inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    padded = frame.blank()
    padded.paste(
        image.resize(inner, method), ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2)
    )
    return padded
