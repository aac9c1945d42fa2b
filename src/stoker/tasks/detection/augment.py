"""Changes an image and its boxes alike.

Zooming out and cropping only move a window over the image. So the window is chosen first, from
the boxes alone, and the pixels are resampled once, straight to the size at which they are needed.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.tasks.detection.annotations import Boxes
from stoker.tasks.detection.spec import Augment

_LEAST_OVERLAPS = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9, None)  # SSD's; None is no crop
_TRIALS = 40
_MOST_STRETCH = 2.0


class View(NamedTuple):
    """What is shown of an image."""

    window: NDArray[np.float64]
    """Left, top, right and bottom, in the image's pixels. It may reach beyond them."""
    flips: tuple[bool, bool] = (False, False)
    """Horizontal and vertical."""

    def place(self, boxes: Boxes, size: tuple[int, int]) -> tuple[Boxes, NDArray[np.bool_]]:
        """The boxes in a picture of this height and width, and which of them it still shows."""
        start, stop, sides = self.window[:2], self.window[2:], np.array(size[::-1])
        corners = ((boxes.reshape(-1, 2, 2) - start) / (stop - start)).clip(0, 1)
        corners = np.where(self.flips, 1 - corners[:, ::-1], corners) * sides
        is_seen = (corners[:, 1] - corners[:, 0] >= 1).all(1)
        return corners.reshape(-1, 4), is_seen & _hold_centres(self.window[None], boxes)[0]


def whole(size: tuple[int, int]) -> View:
    return View(np.array([0.0, 0.0, size[1], size[0]]))


def draw_view(
    size: tuple[int, int], boxes: Boxes, augment: Augment, random: np.random.Generator
) -> View:
    window = whole(size).window
    if random.random() < augment.zoom_out:
        sides = window[2:] * random.uniform(1, augment.max_zoom)
        start = (window[2:] - sides) * random.random(2)
        window = np.concatenate([start, start + sides])
    if random.random() < augment.crop:
        window = _crop(window, boxes, augment.min_crop, random)
    return View(window, (random.random() < augment.flip, random.random() < augment.vertical_flip))


def _crop(
    window: NDArray[np.float64], boxes: Boxes, least: float, random: np.random.Generator
) -> NDArray[np.float64]:
    """SSD's crop: it holds the centre of a box, and overlaps one such by a share that is drawn."""
    while (overlap := _LEAST_OVERLAPS[random.integers(len(_LEAST_OVERLAPS))]) is not None:
        whole_sides = window[2:] - window[:2]
        shares = random.uniform(least, 1, (_TRIALS, 2))
        starts = window[:2] + whole_sides * (1 - shares) * random.random((_TRIALS, 2))
        crops = np.hstack([starts, starts + whole_sides * shares])
        is_fit = shares.max(1) <= _MOST_STRETCH * shares.min(1)
        if len(boxes):
            is_fit &= (_hold_centres(crops, boxes) & (_overlaps(crops, boxes) >= overlap)).any(1)
        if is_fit.any():
            return np.asarray(crops[is_fit.argmax()])
    return window


def _hold_centres(windows: Boxes, boxes: Boxes) -> NDArray[np.bool_]:
    """(window, box)."""
    centres = (boxes[:, :2] + boxes[:, 2:]) / 2
    return np.asarray(((windows[:, None, :2] < centres) & (centres < windows[:, None, 2:])).all(2))


def _overlaps(windows: Boxes, boxes: Boxes) -> NDArray[np.float64]:
    """Intersection over union, (window, box)."""
    one, other = windows[:, None], boxes[None]
    sides = np.minimum(one[..., 2:], other[..., 2:]) - np.maximum(one[..., :2], other[..., :2])
    shared = sides.clip(0).prod(2)
    areas = [(each[..., 2:] - each[..., :2]).prod(2) for each in (one, other)]
    return np.asarray(shared / (areas[0] + areas[1] - shared))
