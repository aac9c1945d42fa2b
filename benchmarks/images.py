"""The image workloads. Their contenders are in `image_contenders`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import MappingProxyType
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.workloads import Pair, Workload

CLASSES = 10
PHOTO_SHAPE = (3, 240, 320)


@dataclass(frozen=True, kw_only=True)
class ImageWorkload(Workload):
    """Little images lie in `images.npz` and are shifted by up to 2 pixels. Photos lie in class
    folders under `photos` and get a resized crop. Both are flipped.
    """

    package: ClassVar[str] = "benchmarks.image_contenders"

    count: int
    shape: tuple[int, int, int]
    """On the disk."""
    size: int
    """What the model sees."""

    @property
    def are_photos(self) -> bool:
        return self.shape == PHOTO_SHAPE

    def write_files(self, directory: Path) -> None:
        from PIL import Image

        images, labels = pictures(self.count, self.shape)
        if not self.are_photos:
            np.savez(directory / "images.npz", images=images[:, 0].numpy(), labels=labels.numpy())
            return
        for number, (image, label) in enumerate(zip(images, labels.tolist(), strict=True)):
            (folder := directory / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.permute(1, 2, 0).numpy()).save(folder / f"{number}.jpg")


def pictures(count: int, shape: tuple[int, int, int]) -> Pair:
    """Noisy stripes, whose spacing and strength tell the class however they are cropped.

    A third of the labels are random, and cannot be learned by heart, as a class's images are all
    alike. That gives every contender the same loss to reach.
    """
    generator = torch.Generator().manual_seed(0)
    kinds, classes = torch.arange(CLASSES), torch.arange(count) % CLASSES
    rows = torch.linspace(0, 1, shape[1])[:, None]
    waves = torch.sin(2 * torch.pi * rows * (1 + kinds[:, None, None, None] % 5))
    bright = torch.where(kinds < 5, 0.3, 0.7)[:, None, None, None]
    noise = torch.randint(-24, 25, (CLASSES, *shape), generator=generator, dtype=torch.int16)
    images = noise.add_((255 * (bright + 0.2 * waves)).short()).byte()[classes]
    others = torch.randint(CLASSES, (count,), generator=generator)
    return images, torch.where(torch.rand(count, generator=generator) < 1 / 3, others, classes)


def normalised(count: int, shape: tuple[int, int, int], size: int) -> Pair:
    images, labels = pictures(count, shape)
    side = min(shape[1:])
    centre: Tensor = F.interpolate(images[..., :side, :side], size, mode="bilinear").float()
    return (centre - centre.mean()) / centre.std(), labels


def small_cnn() -> nn.Module:
    def block(before: int, after: int) -> list[nn.Module]:
        convolution = nn.Conv2d(before, after, 3, padding=1)
        return [convolution, nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 32), *block(32, 64), nn.Flatten(), nn.Linear(64 * 49, CLASSES))


def resnet(depth: int) -> nn.Module:
    from torchvision.models import get_model

    return get_model(f"resnet{depth}", num_classes=CLASSES)


def image_workload(count: int, shape: tuple[int, int, int], size: int, **rest) -> ImageWorkload:
    data = partial(normalised, count, shape, size)
    return ImageWorkload(
        data=data, loss="cross_entropy", count=count, shape=shape, size=size, **rest
    )


IMAGE_WORKLOADS: Mapping[str, Workload] = MappingProxyType(
    {
        "cnn": image_workload(
            3_200, (1, 28, 28), 28, model=small_cnn, batch_size=128, epochs=6, lr=2e-4
        ),
        "resnet18": image_workload(
            384, PHOTO_SHAPE, 128, model=partial(resnet, 18), batch_size=32, epochs=5, lr=1e-4
        ),
    }
)
