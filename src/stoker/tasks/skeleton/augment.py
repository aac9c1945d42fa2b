"""A training batch from stored clips: cropped in time, rotated and scaled."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from stoker.data.cached import Fetch, onto
from stoker.data.transforms import Draws
from stoker.tasks.skeleton.spec import Augment
from stoker.tasks.skeleton.view import View, presence, turned


@dataclass(frozen=True)
class Augmenter:
    """Draws are made for the whole update, so a clip's do not depend on who takes it."""

    view: View
    limits: Augment
    is_flat: bool
    """Clips that have no depth turn only within their plane."""

    def __call__(
        self, fetch: Fetch, count: int, part: slice, random: np.random.RandomState
    ) -> tuple[Tensor, Tensor]:
        draws = random.random_sample((count, 8))[part]
        clips, labels = fetch(np.arange(part.start, part.stop))
        if self.limits.crop:
            cuts = (draws[:, :2] * self.limits.crop / 2).astype(np.float32)
            clips = cropped(clips, onto(cuts, clips.device))
        clips = self.view.normalised(clips)
        if np.any(self.limits.rotate) or self.limits.scale:
            clips = turned(clips, onto(self._matrices(2 * draws[:, 2:] - 1), clips.device))
        return self.view.features(clips), labels

    def _matrices(self, draws: Draws) -> NDArray[np.float32]:
        """From draws between -1 and 1: a scaling of each axis, then turns about x, y and z."""
        matrices = np.eye(3) * (1 + self.limits.scale * draws[:, None, 3:])
        angles = np.radians(self.limits.rotate) * draws[:, :3]
        for axis in (2,) if self.is_flat else range(3):
            a, b = (axis + 1) % 3, (axis + 2) % 3
            cos, sin = np.cos(angles[:, axis, None]), np.sin(angles[:, axis, None])
            first, second = matrices[:, a], matrices[:, b]
            matrices[:, a], matrices[:, b] = cos * first - sin * second, sin * first + cos * second
        return matrices.astype(np.float32)


def cropped(clips: Tensor, cuts: Tensor) -> Tensor:
    """Less these (batch, 2) shares at the start and the end. Padding stays where it is."""
    steps = torch.arange(clips.shape[1], device=clips.device)
    samples = torch.arange(len(clips), device=clips.device)[:, None]
    last = (presence(clips).flatten(2).any(2) * steps).amax(1, keepdim=True)  # (batch, 1)
    times = (cuts[:, :1] * last + (1 - cuts.sum(1, keepdim=True)) * steps).minimum(last)
    before = times.long()
    first, second = clips[samples, before], clips[samples, (before + 1).minimum(last)]
    share = (times - before)[..., None, None, None]
    share = torch.where(presence(first) & presence(second), share, share.round())
    return first.lerp(second, share) * (steps <= last)[..., None, None, None]
