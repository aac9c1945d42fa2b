"""The size and normalisation of what a model sees, and how they are chosen."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.data.cache import Rows
from stoker.data.cached import onto
from stoker.tasks.image.decoding import Frame
from stoker.tasks.image.pretrained import Inputs, timm_inputs
from stoker.tasks.image.recipe import Looks
from stoker.tasks.image.spec import ImageData

_LARGEST_OWN_SIZE = 256  # images beyond this are shrunk to the usual size
_USUAL_SIZE = 224
_MEASURED_PIXELS = 1 << 22


@dataclass(frozen=True)
class View:
    frame: Frame
    """As stored: with a margin for crops to roam in, or smaller than `size` if the images are."""
    size: tuple[int, int]
    mean: tuple[float, ...] = ()
    """For each of the model's channels, on a scale of 0 to 1. Empty until measured."""
    std: tuple[float, ...] = ()

    @classmethod
    def choose(cls, data: ImageData, looks: Looks) -> Self:
        channels: int = data.channels if data.channels != "auto" else 1 if looks.is_grey else 3
        own = Inputs(_own_size(looks), kept=1.0, mean=(), std=())
        size, kept, mean, std, fit, resample = own if data.like is None else timm_inputs(data.like)
        channels = min(channels, len(mean) or channels)
        if isinstance(data.size, int):
            size = data.size, data.size
        elif data.size != "auto":
            size = data.size[0], data.size[1]
        margin = 1 / kept if data.fit in ("auto", "crop") else 1
        # Enlarging adds nothing, so it is left to the device.
        scale = min(margin, max(looks.largest[0] / size[0], looks.largest[1] / size[1]))
        height, width = (max(round(side * scale), 1) for side in size)
        frame = Frame(height, width, channels, fit if data.fit == "auto" else data.fit, resample)
        if data.fit == "auto" and fit == "pad":  # timm's border is in the mean colour
            frame = frame._replace(fill=tuple(round(255 * part) for part in np.resize(mean, 3)))
        return cls(frame, size, mean, std)

    @classmethod
    def from_json(cls, saved: Any) -> Self:
        parts = (tuple(saved[key]) for key in ("size", "mean", "std"))
        frame = Frame(**saved["stored"])
        return cls(frame._replace(fill=tuple(frame.fill)), *parts)

    def to_json(self) -> dict[str, Any]:
        parts = {"size": list(self.size), "mean": list(self.mean), "std": list(self.std)}
        return parts | {"stored": self.frame._asdict() | {"fill": list(self.frame.fill)}}

    def measured(self, rows: Rows, train: Any) -> Self:
        """With the mean and deviation of a spread of the training images, if it has none yet."""
        if self.mean:
            return self
        count = min(len(train), max(_MEASURED_PIXELS // math.prod(self.frame[:2]), 64))
        pixels = rows.take(train[np.linspace(0, len(train) - 1, count).astype(int)])
        shades = np.arange(256) / 255
        shares = [np.bincount(each.ravel(), minlength=256) / each.size for each in pixels.T]
        mean = [float(share @ shades) for share in shares]
        std = [math.sqrt(share @ (shades - m) ** 2) for share, m in zip(shares, mean, strict=True)]
        rounded = tuple(round(m, 4) for m in mean), tuple(max(round(s, 4), 0.004) for s in std)
        return replace(self, mean=rounded[0], std=rounded[1])

    def __call__(self, pixels: Tensor) -> Tensor:
        """From stored (batch, height, width, channel) to a model's input."""
        return self.normalised(self.centre(planes(pixels)))

    def centre(self, images: Tensor) -> Tensor:
        (height, width), (stored_height, stored_width) = self.size, images.shape[2:]
        if stored_height < height or stored_width < width:
            enlarged: Tensor = F.interpolate(images, self.size, mode="bilinear")
            return enlarged
        top, left = (stored_height - height) // 2, (stored_width - width) // 2
        return images[:, :, top : top + height, left : left + width]

    def normalised(self, images: Tensor) -> Tensor:
        """A grey image is spread over the model's channels here, so it is stored once."""
        mean, std = np.array([self.mean, self.std], np.float32)[:, :, None, None]
        scale, shift = onto(np.stack([1 / std, -mean / std]), images.device)
        return torch.mul(images, scale).add_(shift).contiguous()


def planes(pixels: Tensor) -> Tensor:
    """(batch, channel, height, width), from 0 to 1."""
    batch, height, width, channels = pixels.shape
    images = pixels.new_empty((batch, channels, height, width), dtype=torch.float32)
    return images.copy_(pixels.permute(0, 3, 1, 2)).div_(255)


def _own_size(looks: Looks) -> tuple[int, int]:
    height, width = looks.usual
    if (side := math.sqrt(height * width)) <= _LARGEST_OWN_SIZE:
        return height, width
    return max(round(height * _USUAL_SIZE / side), 1), max(round(width * _USUAL_SIZE / side), 1)
