"""From a file or a Pillow image to an upright 8-bit image. No torch."""

import io
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from stoker.errors import Unreadable, needs_extra
from stoker.io.levels import Depth, Levels, grey_levels, levels_and_depth, spread
from stoker.io.text import check_growth

with needs_extra("vision", "reading images"):
    from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

Picture = str | Image.Image

_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")  # by content, whatever the name says
_SIDEWAYS = (5, 6, 7, 8)  # EXIF orientations


def upright(picture: Picture, side: int, levels: Levels | None = None) -> Image.Image:
    """With 8 bits and no transparency. It may be reduced, but not so that `side` pixels blur.

    Deeper values go through `levels`. Without those, they are scaled from their type's range.
    """
    try:
        if levels and (values := deep_values(picture)) is not None:
            return eight_bit(as_image(grey_levels(values, levels)))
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


def levels_of(pictures: Sequence[Picture]) -> tuple[Levels | None, Depth]:
    """From a spread of these training images."""
    found = readable_values(pictures[place] for place in spread(len(pictures)))
    return levels_and_depth(found, white_of)


def readable_values(pictures: Iterable[Picture | NDArray[Any]]) -> Iterator[NDArray[Any] | None]:
    """The `deep_values` of those that can be read. The others are named when they are decoded."""
    for picture in pictures:
        try:
            values = deep_values(picture)
        except Exception:
            continue
        yield values


def deep_values(picture: Picture | NDArray[Any]) -> NDArray[Any] | None:
    """Upright (height, width, channels), of an image with more than 8 bits. Else None."""
    if isinstance(picture, np.ndarray):
        return None if picture.dtype == np.uint8 else np.atleast_3d(picture)
    if isinstance(picture, Image.Image):
        return _values(picture)[..., None] if picture.mode.startswith(("I", "F")) else None
    with open(picture, "rb") as file:  # noqa: PTH123
        image = _opened(picture, file)
        if image.mode.startswith(("I", "F")):
            return deep_values(image)
        if not (tiles := _low_bytes(image)):
            return None
        high = _values(image)
        rest: Any = _opened(picture, file)
        rest.tile = tiles
        values: NDArray[Any] = high.astype(np.uint16) << 8 | _values(rest)
    return values[..., :3] if high[..., 3:].min(initial=255) == 255 else values


def white_of(values: NDArray[Any]) -> int:
    return 1 if values.dtype.kind == "f" else 65535


def _values(image: Image.Image) -> NDArray[Any]:
    return np.asarray(ImageOps.exif_transpose(image))


def _low_bytes(image: Any) -> list[Any]:
    """Pillow keeps the high bytes of 16-bit colour, or the low ones if told the other order."""
    other = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
    tiles = []
    for tile in image.tile:
        layout, *more = tile.args if isinstance(tile.args, tuple) and tile.args else (tile.args,)
        if not (deep := re.fullmatch(r"(RGB[AX]?;16)([BLN])", str(layout))):
            return []
        layout = deep[1] + other[deep[2]]
        tiles.append(tile._replace(args=(layout, *more) if more else layout))
    return tiles


def as_image(pixels: NDArray[np.uint8]) -> Image.Image:
    """Of (height, width, 1 to 4 channels)."""
    return Image.fromarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)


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
        top = white_of(values)
        if not 0 <= values.min() <= values.max() <= top:
            raise ValueError(f"its values are not all between 0 and {top}")
        return Image.fromarray((values * (255 / top)).round().astype(np.uint8))
    if image.has_transparency_data:
        return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image
