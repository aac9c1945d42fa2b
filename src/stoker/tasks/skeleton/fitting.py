"""Brings clips of any length, with any number of bodies, to one shape. No torch.

A clip is (frame, body, joint, xyz), and a body that is absent from a frame is all zeros there.
"""

import numpy as np
from numpy.typing import NDArray

Clip = NDArray[np.float32]


def fitted(clip: Clip, frames: int, bodies: int, fit: str) -> Clip:
    """All zeros, if the clip shows nobody."""
    clip = _liveliest(_without_gaps(clip), bodies)
    filled = np.zeros((frames, bodies, *clip.shape[2:]), np.float32)
    if not (shown := np.any(bodies_in(clip), axis=1)).any():
        return filled
    if fit == "pad":
        # A clip whose first frames are all empty must not be cut down to nothing.
        clip = clip[0 if shown[:frames].any() else shown.argmax() :][:frames]
    elif fit == "loop":
        clip = clip[shown][np.arange(frames) % shown.sum()]
    else:
        clip = _resampled(clip[shown], frames)
    filled[: len(clip), : clip.shape[1]] = clip
    return filled


def bodies_in(clip: Clip) -> NDArray[np.bool_]:
    """Whether each is present: (frame, body)."""
    return np.asarray(clip.any((2, 3)))


def _without_gaps(clip: Clip) -> Clip:
    """A joint that the tracker lost, which is NaN, moves in a line to where it is next seen."""
    lost = np.asarray(~np.isfinite(clip).all(3))
    if not lost.any():
        return clip
    clip = np.where(lost[..., None], 0, clip)
    present = bodies_in(clip)
    known = present[..., None] & ~lost
    middles = clip.sum(2) / np.maximum(known.sum(2), 1)[..., None]
    for body, joint in np.argwhere((lost & present[..., None]).any(0)):
        seen = np.flatnonzero(known[:, body, joint])
        gaps = np.flatnonzero(lost[:, body, joint] & present[:, body])
        if len(seen):
            lines = [np.interp(gaps, seen, values) for values in clip[seen, body, joint].T]
            clip[gaps, body, joint] = np.transpose(lines)
        else:
            clip[gaps, body, joint] = middles[gaps, body]
    return clip


def _liveliest(clip: Clip, count: int) -> Clip:
    """The bodies with the largest sum of the deviations of x, y and z, largest first."""
    if clip.shape[1] == 1:
        return clip
    tracks = [track[track.any((1, 2))] for track in clip.swapaxes(0, 1)]
    spreads = [sum(axis.std() for axis in track.T) if len(track) else -1 for track in tracks]
    return clip[:, np.argsort(np.negative(spreads), kind="stable")[:count]]


def _resampled(clip: Clip, frames: int) -> Clip:
    """Where a body enters or leaves, the nearer frame is taken: a blend would shrink it."""
    times = np.linspace(0, len(clip) - 1, frames)
    before = times.astype(int)
    first, second = clip[before], clip[np.minimum(before + 1, len(clip) - 1)]
    share = (times - before).astype(np.float32)[:, None]
    share = np.where(bodies_in(first) & bodies_in(second), share, share.round())[..., None, None]
    blended: Clip = first + share * (second - first)
    return blended
