"""Scenes as samples: an image (3, height, width) from 0 to 1, and a target."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from stoker.data.batches import Ragged
from stoker.data.transforms import Draws, colour
from stoker.tasks.detection.augment import View, draw_view, whole
from stoker.tasks.detection.scenes import Scene
from stoker.tasks.detection.spec import Augment

_JITTER = {"brightness": 0.125, "contrast": 0.5, "saturation": 0.5, "hue": 0.05}  # SSD's


@dataclass(frozen=True)
class Scenes:
    is_self_contained: ClassVar[bool] = True
    """A worker needs none of the user's code to read it."""

    scenes: list[Scene]
    size: tuple[int, int]
    augment: Augment | None = None
    labelled: bool = True

    def __len__(self) -> int:
        return len(self.scenes)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        scene = self.scenes[index]
        if self.augment is None:
            image = render(scene, whole(scene.size), self.size)
            return (image, target_of(scene, index)) if self.labelled else (image,)
        # The engine has seeded torch's generator from the run's seed, the epoch and the index.
        random = np.random.default_rng(int(torch.randint(2**62, ())))
        boxes, labels = scene.boxes[~scene.crowd], scene.labels[~scene.crowd]
        view = draw_view(scene.size, boxes, self.augment, random)
        draws = random.random((1, 4)) if random.random() < self.augment.colour else None
        boxes, shown = view.place(boxes, self.size)
        target = _arrays(boxes=boxes[shown], labels=labels[shown], size=self.size)
        return render(scene, view, self.size, draws), target


def target_of(scene: Scene, index: int) -> Ragged:
    """With the keys that torchvision and torchmetrics use."""
    return _arrays(
        boxes=scene.boxes,
        labels=scene.labels,
        size=scene.size,
        iscrowd=scene.crowd.astype(np.int64),
        difficult=scene.difficult,
        area=scene.areas,
        index=index,
    )


def _arrays(**values: Any) -> Ragged:
    """Arrays stay on the host, where the task joins them before they go to the device."""
    return Ragged({key: np.array(value) for key, value in values.items()})


def render(scene: Scene, view: View, size: tuple[int, int], draws: Draws | None = None) -> Tensor:
    """What lies outside the image is black. `draws` change the colours."""
    extent, sides = np.array(scene.size[::-1]), np.array(size[::-1])
    start, scale = view.window[:2], sides / (view.window[2:] - view.window[:2])
    # The whole pixels of the picture that the image covers, and the part of it that they show.
    covered = ((np.stack([0 * extent, extent]) - start) * scale).round().clip(0, sides)
    part = (covered / scale + start).clip(0, extent)
    (left, top), (right, bottom) = covered.astype(int).tolist()
    canvas = torch.zeros(3, *size)
    if left < right and top < bottom:
        # A whole image is decoded by the plain rule that an exported model's contract states.
        is_whole = np.array_equal(view.window, [0, 0, *extent])
        image = scene.picture(max(size) if is_whole else math.ceil(min(extent) * max(scale)))
        box = (part * image.size / extent).ravel().tolist()
        image = image.resize((right - left, bottom - top), Image.Resampling.BILINEAR, box)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
        if draws is not None:
            pixels = colour(pixels[None], draws, **_JITTER)[0]
        canvas[:, top:bottom, left:right] = pixels
    axes = [axis for axis, flips in zip((2, 1), view.flips, strict=True) if flips]
    return canvas.flip(axes) if axes else canvas
