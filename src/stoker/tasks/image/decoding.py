"""From a file or a Pillow image to upright 8-bit pixels of one shape. No torch."""

import io
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import needs_extra

with needs_extra("vision", "the image task"):
    from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

VERSION = 1
"""Part of every cache key. It goes up with any change to the pixels that a file gives."""
SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")

Pixels = NDArray[np.uint8]
Fit = Literal["crop", "pad", "stretch"]
Picture = str | Image.Image

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")  # by content, whatever the name says
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


class Frame(NamedTuple):
    """The shape in which images are stored, and how they get it."""

    height: int
    width: int
    channels: int
    fit: Fit


class Unreadable(Exception):
    """Says why."""


def decode(picture: Picture, frame: Frame) -> Pixels:
    """(height, width, channels)."""
    try:
        if isinstance(picture, Image.Image):
            return framed(_eight_bit(ImageOps.exif_transpose(picture)), frame)
        with open(picture, "rb") as file:  # noqa: PTH123
            image = Image.open(io.BytesIO(file.read()), formats=_FORMATS)
        # A JPEG can be decoded at a fraction of its size. Twice what is needed loses no sharpness.
        image.draft(None, (2 * max(frame[:2]),) * 2)
        ImageOps.exif_transpose(image, in_place=True)
        return framed(_eight_bit(image), frame)
    except UnidentifiedImageError:
        raise Unreadable("empty, or not an image") from None
    except Exception as error:  # Pillow's decoders raise errors of many unrelated classes
        raise Unreadable(getattr(error, "strerror", None) or str(error)) from None


def framed(image: Image.Image, frame: Frame) -> Pixels:
    mode, size = "L" if frame.channels == 1 else "RGB", (frame.width, frame.height)
    image = image if image.mode == mode else image.convert(mode)
    if image.size != size:
        resize: Any = {"crop": ImageOps.fit, "pad": _padded, "stretch": Image.Image.resize}
        image = resize[frame.fit](image, size, Image.Resampling.BICUBIC)
    return np.asarray(image).reshape(frame[:3])


def from_pixels(pixels: Pixels, frame: Frame) -> Pixels:
    """Of an array (height, width, 1 to 4 channels)."""
    return framed(
        _eight_bit(Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)), frame
    )


def glance(picture: Picture) -> tuple[int, int, bool] | None:
    """The upright height and width, and whether it is grey, from the header alone."""
    try:
        if isinstance(picture, Image.Image):
            return _glance(picture)
        with Image.open(picture, formats=_FORMATS) as image:
            return _glance(image)
    except Exception:  # named when it is decoded
        return None


def _glance(image: Image.Image) -> tuple[int, int, bool]:
    width, height = image.size
    # Asked of a PNG that has none in its header, Pillow would decode it all to look for more.
    if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
        width, height = height, width
    return height, width, image.mode != "P" and Image.getmodebase(image.mode) == "L"


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion would clip deep images to white, and show what alpha hides."""
    if image.mode.startswith(("I", "F")):
        values = np.asarray(image)
        top = 1 if image.mode == "F" else 65535
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values are not all between 0 and {top}")
        return Image.fromarray((values * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image


def _padded(image: Image.Image, size: tuple[int, int], method: Image.Resampling) -> Image.Image:
    scale = min(size[0] / image.width, size[1] / image.height)
    inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    padded = Image.new(image.mode, size)
    padded.paste(
        image.resize(inner, method), ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2)
    )
    return padded
