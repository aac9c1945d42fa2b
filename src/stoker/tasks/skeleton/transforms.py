"""From a batch of clips, (batch, frame, body, joint, xyz), to what a model sees."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional as F

from stoker.family.training import Draws, Fetch, onto
from stoker.tasks.skeleton.config import Augment, Topology

CHANNELS = 6


@dataclass(frozen=True)
class Preprocessing:
    layout: Topology
    normalise: str
    inputs: Sequence[str]

    def __call__(self, clips: Tensor) -> Tensor:
        return self.features(self.normalised(clips))

    def normalised(self, clips: Tensor) -> Tensor:
        """By the first body, in the first frame that shows it. Absent bodies stay at zero."""
        if self.normalise == "none":
            return clips
        present = presence(clips)
        first = present[:, :, :1].float().argmax(1, keepdim=True)
        pose = clips[:, :, :1].gather(1, first.expand(-1, -1, -1, *clips.shape[3:]))
        origin = self._centre(pose)
        if self.normalise == "origin":
            return (clips - origin) * present
        origins = torch.where(present[:, :, :1], self._centre(clips[:, :, :1]), origin)
        return turned((clips - origins) * present, self._upright(pose[:, 0, 0]))

    def features(self, clips: Tensor) -> Tensor:
        """(batch, input, channel, frame, joint, body)"""
        x = clips.permute(0, 4, 1, 3, 2).contiguous()  # (batch, xyz, frame, joint, body)
        ways = {"joint": self._joint, "velocity": _velocity, "bone": self._bone}
        halves = [half for name in self.inputs for half in ways[name](x)]
        return torch.unflatten(torch.cat(halves, dim=1), 1, (len(self.inputs), CHANNELS))

    def _joint(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x - self._centre(x)

    def _bone(self, x: Tensor) -> tuple[Tensor, Tensor]:
        bones = x - x.index_select(3, onto(self._parents, x.device))
        lengths = bones.square().sum(1, keepdim=True).sqrt() + 1e-4
        # In large units, such as millimetres, the 1e-4 is lost and rounding can pass 1.
        return bones, (bones / lengths).clamp(-1, 1).acos()

    def _centre(self, values: Tensor) -> Tensor:
        return values.narrow(3, self.layout.centre, 1)

    @cached_property
    def _parents(self) -> NDArray[np.int64]:
        return np.array(self.layout.parents())

    def _upright(self, pose: Tensor) -> Tensor:
        """The rotations that lay the spine along z, and then the shoulders along x."""
        assert self.layout.spine is not None and self.layout.shoulders is not None
        (lower, upper), (left, right) = self.layout.spine, self.layout.shoulders
        axes = torch.eye(3, device=pose.device)
        first = _aligning(pose[:, upper] - pose[:, lower], axes[2])
        return _aligning(turned(pose[:, right] - pose[:, left], first), axes[0]) @ first


def presence(clips: Tensor) -> Tensor:
    """Whether each body is in each frame: (batch, frame, body, 1, 1)."""
    return clips.abs().sum((3, 4), keepdim=True) > 0


def turned(points: Tensor, matrices: Tensor) -> Tensor:
    """Each sample's points, (batch, ..., xyz), under its own (3, 3) matrix."""
    return (points.reshape(points.shape[0], -1, 3) @ matrices.mT).view_as(points)


def _velocity(x: Tensor) -> tuple[Tensor, Tensor]:
    """Over one frame and over two. Both are zero in the last two frames."""
    start, last_two = x[:, :, :-2], (0, 0, 0, 0, 0, 2)
    return F.pad(x[:, :, 1:-1] - start, last_two), F.pad(x[:, :, 2:] - start, last_two)


def _aligning(vectors: Tensor, target: Tensor) -> Tensor:
    """The least rotation of each vector onto a unit vector, by Rodrigues' formula."""
    units, identity = F.normalize(vectors, dim=1), torch.eye(3, device=vectors.device)
    outer = target[:, None] * units[:, None]
    skew = outer - outer.mT  # the cross product with the axis, times the angle's sine
    sine = (skew.square().sum((1, 2), keepdim=True) / 2).sqrt()
    cosine = (units * target).sum(1)[:, None, None]
    about = skew / sine.clamp_min(1e-12)
    return identity + skew + (1 - cosine) * (about @ about)


@dataclass(frozen=True)
class Augmenter:
    """Draws are made for the whole update, so a clip's do not depend on who takes it."""

    preprocessing: Preprocessing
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
        clips = self.preprocessing.normalised(clips)
        if np.any(self.limits.rotate) or self.limits.scale:
            clips = turned(clips, onto(self._matrices(2 * draws[:, 2:] - 1), clips.device))
        return self.preprocessing.features(clips), labels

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
