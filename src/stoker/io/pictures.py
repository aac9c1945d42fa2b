"""From a file or a Pillow image to an upright 8-bit image. No torch."""

import io
from typing import IO

import numpy as np

from stoker.errors import Unreadable, needs_extra
from stoker.io.text import check_growth

with needs_extra("vision", "reading images"):
    from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

SUFFIXES = (".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff")

Picture = str | Image.Image

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")  # by content, whatever the name says
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def upright(picture: Picture, side: int) -> Image.Image:
    """With 8 bits and no transparency. It may be reduced, but not so that `side` pixels blur."""
    try:
        if isinstance(picture, Image.Image):
            return eight_bit(ImageOps.exif_transpose(picture))
        with open(picture, "rb") as file:  # noqa: PTH123
            image = _opened(picture, io.BytesIO(file.read()))
        # A JPEG can be decoded at a fraction of its size. Twice what is needed loses no sharpness.
        image.draft(None, (2 * side, 2 * side))
        ImageOps.exif_transpose(image, in_place=True)
        return eight_bit(image)
    except UnidentifiedImageError:
        raise Unreadable("empty, or not an image") from None
    except Exception as error:  # Pillow's decoders raise errors of many unrelated classes
        reason = getattr(error, "strerror", None) or str(error).replace(str(picture), "it")
        raise Unreadable(reason) from None


def orientation(path: str) -> int:
    """EXIF's number for how the stored pixels are to be turned."""
    with open(path, "rb") as file, _opened(path, file) as image:  # noqa: PTH123
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))


def glance(picture: Picture) -> tuple[int, int, bool] | None:
    """The upright height and width, and whether it is grey, from the header alone."""
    try:
        if isinstance(picture, Image.Image):
            return _glance(picture)
        with open(picture, "rb") as file, _opened(picture, file) as image:  # noqa: PTH123
            return _glance(image)
    except Exception:  # named when it is decoded
        return None


def _opened(path: str, file: IO[bytes]) -> Image.Image:
    """With its header read, and none of its pixels."""
    packed = file.seek(0, io.SEEK_END)
    file.seek(0)
    image = Image.open(file, formats=_FORMATS)
    bits = 1 if image.mode == "1" else 8 * len(image.getbands())
    check_growth(path, packed, image.width * image.height * bits // 8)
    return image


def _glance(image: Image.Image) -> tuple[int, int, bool]:
    width, height = image.size
    # Asked of a PNG that has none in its header, Pillow would decode it all to look for more.
    if "exif" in image.info and image.getexif().get(ExifTags.Base.Orientation) in _SIDEWAYS:
        width, height = height, width
    return height, width, image.mode != "P" and Image.getmodebase(image.mode) == "L"


def eight_bit(image: Image.Image) -> Image.Image:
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
