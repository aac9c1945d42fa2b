"""From stored pixels to what a model sees: size, normalisation and, in training, augmentation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.family.data import Rows
from stoker.family.training import Draws, Fetch, onto, transforms
from stoker.io.levels import Levels
from stoker.tasks.image.config import MIXES, AugmentSpec, ImageData
from stoker.tasks.image.images import Frame
from stoker.tasks.image.models import Inputs, timm_inputs
from stoker.tasks.image.recipe import Looks

_LARGEST_OWN_SIZE = 256  # images beyond this are shrunk to the usual size
_USUAL_SIZE = 224
_MEASURED_PIXELS = 1 << 22


@dataclass(frozen=True)
class View:
    size: tuple[int, int]
    mean: tuple[float, ...]
    """For each of the model's channels, on a scale of 0 to 1. Empty until measured."""
    std: tuple[float, ...]
    stored: Frame
    """With a margin for crops to roam in, or smaller than `size` if the images are."""

    @classmethod
    def choose(cls, data: ImageData, looks: Looks, levels: Levels | None) -> Self:
        channels: int = data.channels if data.channels != "auto" else 1 if looks.is_grey else 3
        own = Inputs(_own_size(looks), kept=1.0, mean=(), std=())
        inputs = own if data.like is None else timm_inputs(data.like)
        size, kept, mean, std, fit, resample, is_fixed = inputs
        channels = min(channels, len(mean) or channels)
        if isinstance(data.size, int):
            size = data.size, data.size
        elif data.size != "auto":
            size = data.size[0], data.size[1]
        elif data.fit == "pad" and looks.is_wide() and not is_fixed:
            # Pretrained networks halve the image five times, and some need 75 pixels.
            size = looks.shaped(size, *((32, 96) if data.like else (1, 16)))
        margin = 1 / kept if data.fit in ("auto", "crop") else 1
        # Enlarging adds nothing, so it is left to the device.
        scale = min(margin, max(looks.largest[0] / size[0], looks.largest[1] / size[1]))
        height, width = (max(round(side * scale), 1) for side in size)
        frame = Frame(height, width, channels, fit if data.fit == "auto" else data.fit, resample)
        if data.fit == "auto" and fit == "pad":  # timm's border is in the mean colour
            frame = frame._replace(fill=tuple(round(255 * part) for part in np.resize(mean, 3)))
        return cls(size, mean, std, frame._replace(levels=levels))

    def adapted(self, data: ImageData, looks: Looks, levels: Levels | None) -> "View":
        """For weights that were trained with it. It changes only where new images would suffer."""
        size = list(self.size) if data.size == "auto" else data.size
        own = View.choose(data.model_copy(update={"size": size}), looks, levels)
        is_alike = own.size == self.size and data.fit in ("auto", "crop", self.stored.fit)
        frame = self.stored._replace(levels=levels) if is_alike else own.stored
        channels = min(max(own.stored.channels, self.stored.channels), len(self.mean))
        return View(own.size, self.mean, self.std, frame._replace(channels=channels))

    def measured(self, rows: Rows, train: Any) -> Self:
        """With the mean and deviation of a spread of the training images, if it has none yet."""
        if self.mean:
            return self
        count = min(len(train), max(_MEASURED_PIXELS // math.prod(self.stored[:2]), 64))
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


@dataclass(frozen=True)
class Augmenter:
    """Draws are made for the whole update, so a sample's do not depend on who takes it."""

    view: View
    steps: Sequence[AugmentSpec]
    num_classes: int | None
    """None where the targets are rows already, of tags or amounts."""

    def __call__(
        self, fetch: Fetch, count: int, part: slice, random: np.random.RandomState
    ) -> tuple[Tensor, Tensor]:
        changes = [step for step in self.steps if step.type not in MIXES]
        mixes = [step for step in self.steps if step.type in MIXES]
        # A sample is mixed with the next of its update, so a part needs only one more.
        positions = np.arange(part.start, part.stop + bool(mixes)) % count
        draws = random.random_sample((len(changes), count, transforms.DRAWS))[:, positions]
        pixels, labels = fetch(positions)
        images = self._changed(planes(pixels), changes, draws)
        if mixes:
            blend, cut, middles = (values[part] for values in _mixing(mixes, count, random))
            images, theirs = _mixed(images, blend, cut, middles)
            rows = F.one_hot(labels, self.num_classes).float() if self.num_classes else labels
            shares = transforms.each(theirs, images)[..., 0, 0]
            labels = rows[:-1].lerp(rows[1:], shares)
            if (
                not self.num_classes
            ):  # a gap in the next one's amounts counts only if it is mixed in
                labels = labels.where(shares > 0, rows[:-1])
        return self.view.normalised(images), labels

    def _changed(self, images: Tensor, steps: Sequence[AugmentSpec], draws: Draws) -> Tensor:
        if all(step.type != "resized_crop" for step in steps):
            images = self.view.centre(images)
        extras: dict[str, dict[str, Any]] = {
            "resized_crop": {"size": self.view.size},
            "erase": {"fill": self.view.mean[: images.shape[1]]},
        }
        for step, own in zip(steps, draws, strict=True):
            transform = getattr(transforms, step.type)
            images = transform(images, own, **extras.get(step.type, {}), **step.arguments)
        return images


def _mixing(
    steps: Sequence[AugmentSpec], count: int, random: np.random.RandomState
) -> tuple[Draws, Draws, Draws]:
    """For each sample, the share to blend and the share to cut in, and where. One share is 0."""
    chances = np.cumsum([step.arguments["p"] for step in steps])
    chosen = np.searchsorted(chances / max(chances[-1], 1), random.random_sample(count), "right")
    shares = {name: np.zeros(count) for name in MIXES}
    for number, step in enumerate(steps):
        alpha = step.arguments["alpha"]
        shares[step.type] += random.beta(alpha, alpha, count) * (chosen == number)
    # Were it free to be the larger share, some images would come twice and others never.
    blend = np.minimum(shares["mixup"], 1 - shares["mixup"])
    return blend, shares["cutmix"], random.random_sample((count, 2))


def _mixed(images: Tensor, blend: Draws, cut: Draws, middles: Draws) -> tuple[Tensor, Draws]:
    """All but the last image, each mixed with the next; and the share that the next one has."""
    mixed, others, size = images[:-1], images[1:], np.array(images.shape[2:])
    reach = np.sqrt(cut)[:, None] / 2
    starts, stops = ((np.clip(middles + way * reach, 0, 1) * size).round() for way in (-1, 1))
    if blend.any():
        mixed = mixed.lerp(others, transforms.each(blend, images))
    if cut.any():
        mixed = torch.where(transforms.boxes(starts, stops, images), others, mixed)
    return mixed, blend + (stops - starts).prod(1) / size.prod()
