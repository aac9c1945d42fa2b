"""A training batch from stored pixels: the configured transforms, and then MixUp or CutMix."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from stoker.data import transforms
from stoker.data.cached import Fetch
from stoker.data.transforms import DRAWS, Draws, boxes, each
from stoker.tasks.image.spec import MIXES, AugmentSpec
from stoker.tasks.image.view import View, planes


@dataclass(frozen=True)
class Augmenter:
    """Draws are made for the whole update, so a sample's do not depend on who takes it."""

    view: View
    steps: Sequence[AugmentSpec]
    num_classes: int

    def __call__(
        self, fetch: Fetch, count: int, part: slice, random: np.random.RandomState
    ) -> tuple[Tensor, Tensor]:
        changes = [step for step in self.steps if step.type not in MIXES]
        mixes = [step for step in self.steps if step.type in MIXES]
        # A sample is mixed with the next of its update, so a part needs only one more.
        positions = np.arange(part.start, part.stop + bool(mixes)) % count
        draws = random.random_sample((len(changes), count, DRAWS))[:, positions]
        pixels, labels = fetch(positions)
        images = self._changed(planes(pixels), changes, draws)
        if mixes:
            blend, cut, middles = (values[part] for values in _mixing(mixes, count, random))
            images, theirs = _mixed(images, blend, cut, middles)
            hot = F.one_hot(labels, self.num_classes).float()
            labels = hot[:-1].lerp(hot[1:], each(theirs, images)[..., 0, 0])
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
        mixed = mixed.lerp(others, each(blend, images))
    if cut.any():
        mixed = torch.where(boxes(starts, stops, images), others, mixed)
    return mixed, blend + (stops - starts).prod(1) / size.prod()
