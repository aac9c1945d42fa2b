"""How pixels of more than 8 bits become grey levels: by one rising curve for all images."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError

_IMAGES = 256
PROBES = 16
"""The number of images by which other data is compared with the training data."""
_PIXELS = 1 << 13  # of each image
_BULK = (0.02, 0.98)
# These distances from the middle of the bulk count in halves of its width.
_NEAR = 3.0  # values up to here need no bend in the curve
_BEND = 1.5
_PER_DOUBLING = 0.25
_HEADROOM = 0.05
_LEAST_SPAN = 1e-3  # of the training values, which even the noise of an empty frame exceeds


class Curve(NamedTuple):
    """As `numpy.interp` takes them."""

    values: tuple[float, ...]
    greys: tuple[float, ...]


Levels = tuple[Curve, ...]
"""One for each channel."""
Depth = Literal["8 bits", "deeper", "any"]
"""What all the training images had."""
White = Callable[[NDArray[Any]], float]


def spread(count: int, most: int = _IMAGES) -> list[int]:
    """The places of the images by which all are judged."""
    return list(np.unique(np.linspace(0, count - 1, min(count, most)).astype(int)).tolist())


def grey_levels(values: NDArray[Any], levels: Levels) -> NDArray[np.uint8]:
    """Of (…, channels). A gap becomes black, and a 16-bit alpha keeps its meaning."""
    colours, alpha = np.split(values, [3 if values.shape[-1] > 2 else 1], axis=-1)
    count = max(colours.shape[-1], len(levels))
    greys = [
        np.interp(colours[..., n % colours.shape[-1]], *levels[n % len(levels)])
        for n in range(count)
    ]
    if alpha.size:
        greys.append(alpha[..., 0] / 257)
    pixels: NDArray[np.uint8] = np.nan_to_num(np.stack(greys, -1)).round().astype(np.uint8)
    return pixels


def overlap(levels: Levels, others: Levels | None) -> bool:
    """Whether the values that suit `levels` keep some contrast under the `others`."""
    if not others:
        return False
    middle = np.stack([np.interp([32, 224], *each[::-1]) for each in levels], -1)
    return bool(np.ptp(grey_levels(middle, others), axis=0).min() >= 8)


def described(levels: Levels | None) -> dict[str, Any]:
    """For an export's contract."""
    if not levels:
        return {}
    meaning = (
        "How values of more than 8 bits are scaled, before any resizing: by the curve of their "
        "channel, as round(numpy.interp(value, values, greys)). NaN becomes 0."
    )
    curves = [{"values": list(values), "greys": list(greys)} for values, greys in levels]
    return {"levels": {"meaning": meaning, "curves": curves}}


def check_unit(
    title: str,
    images: Sequence[NDArray[Any] | None],
    white_of: White,
    levels: Levels | None,
    depth: Depth,
) -> list[str]:
    """Refuses images that the model would see on a wrong scale. None stands for one of 8 bits.

    Returns notes, for those that may only be darker or brighter than its training images.
    """
    deep = [values for values in images if values is not None]
    if not levels:
        whole = [values for values in deep if values.dtype.kind != "f"]
        if not (own := fit_levels(whole, white_of)):
            return []
        little = f"The pixels of {title} use little of their type's range"
        if depth == "8 bits" and np.ptp(ends_of(own)) < white_of(whole[0]) / 3:
            raise DataError(
                f"{little}, and the model was trained on 8 bits, so it cannot be told which value "
                "is white. Convert them to 8 bits, as the training images were."
            )
        return [f"{little}. This model has no levels for them, so they have little contrast."]
    low, high = ends_of(levels)
    unit = f"values from {low:.6g} to {high:.6g}. Give them in that unit"
    if len(deep) < len(images) and depth == "deeper":
        raise DataError(
            f"{title}: there are images of 8 bits, and the model was trained on deeper {unit}, as "
            "uint16, int32 or floats."
        )
    are_foreign = [
        ((values < low) | (values > high)).mean() > 0.8 or span < (high - low) * _LEAST_SPAN
        for values in deep
        if (span := float(values.max()) - float(values.min()))  # a blank image has no unit
    ]
    if are_foreign and all(are_foreign):
        raise DataError(
            f"{title}: the images have hardly any contrast for a model trained on {unit}."
        )
    if lost := sum(not np.ptp(grey_levels(values, levels)) for values in deep):
        return [
            f"Of {len(deep)} images of {title} that were looked at, {lost} are all one grey on "
            "the scale of the training images. Are they in another unit?"
        ]
    return []


def ends_of(levels: Levels) -> tuple[float, float]:
    """The values that are black and white."""
    return min(each.values[0] for each in levels), max(each.values[-1] for each in levels)


def levels_and_depth(
    images: Iterable[NDArray[Any] | None], white_of: White
) -> tuple[Levels | None, Depth]:
    """Of training images, where None stands for one of 8 bits."""
    depths: set[Depth] = set()

    def deep() -> Iterator[NDArray[Any]]:
        for values in images:
            depths.add("8 bits" if values is None else "deeper")
            yield from () if values is None else (values,)

    return fit_levels(deep(), white_of), depths.pop() if len(depths) == 1 else "any"


def fit_levels(images: Iterable[NDArray[Any]], white_of: White) -> Levels | None:
    """To images of (height, width, channels). None if the range from 0 to their white serves."""
    samples, whites, random = [], set(), np.random.RandomState(0)
    for image in images:
        whites.add(white_of(image))
        pixels = image.reshape(-1, image.shape[2])[:, : 3 if image.shape[2] > 2 else 1]
        if len(pixels) > _PIXELS:  # with the ends, which a small bright spot may hold
            ends = np.fmin.reduce(pixels), np.fmax.reduce(pixels)
            pixels = np.vstack([pixels[random.randint(len(pixels), size=_PIXELS)], *ends])
        samples.append(pixels.astype(np.float64))
    if not samples:
        return None
    channels = max(each.shape[1] for each in samples)
    pooled = np.vstack([np.broadcast_to(each, (len(each), channels)) for each in samples])
    if not np.isfinite(pooled).any(0).all():
        raise DataError("the pixels of the images run from nan to nan")
    greys = pooled * (255 / (white := max(whites)))
    is_in_range = len(whites) == 1 and bool(((greys >= 0) & (greys < 255.5)).all())
    if is_in_range and np.allclose(greys, greys.round(), 0, 1e-3 * min(np.ptp(greys), 1)):
        return None  # they are 8 bits in a wider type
    curves = tuple(_curve(each[np.isfinite(each)]) for each in pooled.T)
    fills = all(len(each.values) == 2 and np.ptp(each.values) > white / 2 for each in curves)
    return None if is_in_range and fills else curves


def _curve(values: NDArray[np.float64]) -> Curve:
    """Straight over the bulk of the values. Far ones, such as hot pixels, are drawn in."""
    lowest, highest = values.min(), values.max()
    # The very ends often mark saturation or the lack of data, and may be many.
    inner = values[(values > lowest) & (values < highest)]
    inner = inner if len(inner) and np.ptp(inner) else values
    low, high = np.quantile(inner, _BULK)
    low, high = (low, high) if high > low else (inner.min(), inner.max())
    middle, half = (low + high) / 2, (high - low) / 2 or 1.0
    points = []  # distance, and height on the curve
    for way, ends in ((-1, (lowest, inner.min())), (1, (highest, inner.max()))):
        end, next_to_it = (abs(value - middle) / half for value in ends)
        reach = max(end if end <= _NEAR else next_to_it, 1) * (1 + 2 * _HEADROOM)
        if reach <= _NEAR * (1 + 2 * _HEADROOM):
            points.append((way * reach, way * reach))
            continue
        doublings = math.log2(reach / _BEND)
        for step in np.linspace(0, doublings, min(math.ceil(doublings), 16) + 1):
            rise = _PER_DOUBLING * step * min(1, 8 / doublings)
            points.append((way * _BEND * 2**step, way * (_BEND + rise)))
    distances, heights = np.array(sorted(points)).T
    greys = (heights - heights[0]) / np.ptp(heights) * 255
    return Curve(tuple((middle + half * distances).tolist()), tuple(greys.round(2).tolist()))
