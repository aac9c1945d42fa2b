"""Random changes to a batch of images, (batch, channel, height, width) from 0 to 1.

Each takes `draws`, (batch, DRAWS) uniform numbers, so every image is changed in its own way and
none depends on the others. What follows from the draws is worked out on the host, where it is
a few microseconds of NumPy, and the device is never waited for.
"""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from stoker.data.cached import onto

DRAWS = 5

Draws = NDArray[np.float64]

_LUMA = np.array([0.299, 0.587, 0.114])
_TO_YIQ = np.array([_LUMA, [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])


def crop(images: Tensor, draws: Draws, padding: int | None) -> Tensor:
    """A shift of up to `padding` pixels each way, which brings in black."""
    count, _, height, width = images.shape
    padding = padding or max(min(height, width) // 8, 1)
    corners = (draws[:, :2].T * (2 * padding + 1)).astype(np.int64)
    every, top, left = onto(np.vstack([np.arange(count), corners]), images.device)
    padded = F.pad(images, (padding,) * 4)
    return padded.unfold(2, height, 1).unfold(3, width, 1)[every, :, top, left]


def resized_crop(
    images: Tensor,
    draws: Draws,
    size: tuple[int, int],
    scale: Sequence[float],
    ratio: Sequence[float],
) -> Tensor:
    """A box with this share of the area and this change of proportions, brought to `size`."""
    return _sampled(images, _sides(draws, scale, ratio), draws, size)


def shrink(images: Tensor, draws: Draws, scale: Sequence[float]) -> Tensor:
    """The whole image at this share of the area, in any place, with its edges drawn out."""
    sides = 1 / _sides(draws, scale, (1, 1))
    return _sampled(images, sides, draws, images.shape[2:])


def _sampled(images: Tensor, sides: Draws, draws: Draws, size: Sequence[int]) -> Tensor:
    """Boxes with these `sides`, (batch, 2) shares of height and width, brought to `size`."""
    middles = (1 - sides) * (2 * draws[:, 2:4] - 1)  # the image runs from -1 to 1
    lines = (
        middles[:, [axis]] + sides[:, [axis]] * ((2 * np.arange(n) + 1) / n - 1)
        for axis, n in enumerate(size)
    )
    ys, xs = (onto(line.clip(-1, 1).astype("f"), images.device) for line in lines)
    grid = torch.stack(torch.broadcast_tensors(xs[:, None, :], ys[:, :, None]), dim=3)
    # Within half a pixel of the edge, reflecting is repeating, and every device has it.
    return F.grid_sample(images, grid, padding_mode="reflection", align_corners=False)


def flip(images: Tensor, draws: Draws, horizontal: float, vertical: float) -> Tensor:
    for axis, chance in ((3, horizontal), (2, vertical)):
        if chance:
            images = torch.where(each(draws[:, axis] < chance, images), images.flip(axis), images)
    return images


def colour(
    images: Tensor, draws: Draws, brightness: float, contrast: float, saturation: float, hue: float
) -> Tensor:
    """Factors within 1 ± each amount, and a turn of the hue by up to this share of a circle."""
    swings = (2 * draws[:, :4] - 1) * [brightness, contrast, saturation, hue]
    bright, stark, vivid = (1 + swings[:, :3]).T
    if images.shape[1] == 1:
        mixing, luma = np.ones((len(draws), 1, 1)), np.ones(1)
    else:  # saturation and hue scale and turn the two axes of YIQ that carry colour
        cos, sin = (vivid * part(2 * np.pi * swings[:, 3]) for part in (np.cos, np.sin))
        turn = np.zeros((len(draws), 3, 3))
        turn[:, 0, 0], turn[:, 1:, 1:] = 1, np.array([[cos, -sin], [sin, cos]]).T
        mixing, luma = np.linalg.inv(_TO_YIQ) @ turn @ _TO_YIQ, _LUMA
    grey = (images.mean((2, 3)) * onto(luma.astype("f"), images.device)).sum(1)
    matrices = onto((mixing * (bright * stark)[:, None, None]).astype("f"), images.device)
    offsets = grey[:, None, None, None] * each(bright * (1 - stark), images)
    return (
        torch.baddbmm(offsets[..., 0], matrices, images.flatten(2)).clamp_(0, 1).view(images.shape)
    )


def erase(
    images: Tensor,
    draws: Draws,
    fill: Sequence[float],
    p: float,
    scale: Sequence[float],
    ratio: Sequence[float],
) -> Tensor:
    """A box is painted in the mean colour, which normalising turns into zeros."""
    size = np.array(images.shape[2:])
    sides = (_sides(draws, scale, ratio) * size).round() * (draws[:, [4]] < p)
    starts = np.floor(draws[:, 2:4] * (size - sides + 1))
    colours = onto(np.array(fill, np.float32)[:, None, None], images.device)
    return torch.where(boxes(starts, starts + sides, images), colours, images)


def boxes(starts: Draws, stops: Draws, images: Tensor) -> Tensor:
    """A mask (batch, 1, height, width) from corners (batch, 2), given as row and column."""
    rows, columns = (
        onto((np.arange(n) >= starts[:, [axis]]) & (np.arange(n) < stops[:, [axis]]), images.device)
        for axis, n in enumerate(images.shape[2:])
    )
    return rows[:, None, :, None] & columns[:, None, None, :]


def each(values: NDArray[np.generic], images: Tensor) -> Tensor:
    """A value for each image, shaped to broadcast over it."""
    values = values if values.dtype == bool else values.astype(np.float32)
    return onto(values.reshape(-1, 1, 1, 1), images.device)


def _sides(draws: Draws, scale: Sequence[float], ratio: Sequence[float]) -> Draws:
    area = scale[0] + draws[:, 0] * (scale[1] - scale[0])
    # Proportions give way where the box would not fit, so that the area is the one drawn.
    shape = np.clip(ratio[0] * (ratio[1] / ratio[0]) ** draws[:, 1], area, 1 / area)
    sides: Draws = np.sqrt(np.stack([area / shape, area * shape], axis=1))
    return sides
