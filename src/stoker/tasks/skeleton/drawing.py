"""A clip as a strip of stick figures, with the joints coloured by class activation. No torch."""

from collections.abc import Sequence
from typing import Any
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
from numpy.typing import NDArray

from stoker.tasks.skeleton.config import Topology
from stoker.tasks.skeleton.data import bodies_in

_POSES = 6
_CELL, _HEIGHT, _TITLE, _MARGIN = 100, 190, 28, 8
_COLD, _HOT = np.array([190, 200, 215]), np.array([215, 35, 30])


def drawn(
    clip: NDArray[Any], activation: NDArray[Any] | None, topology: Topology, title: str
) -> bytes:
    """SVG of a (frame, body, joint, xyz) clip, with an activation of (frame, joint, body)."""
    present = bodies_in(clip)
    shown = np.flatnonzero(present.any(1))
    frames = shown[np.linspace(0, len(shown) - 1, _POSES).round().astype(int)]
    points = _placed(_projected(clip[frames], present[frames], topology), present[frames])
    heat = np.zeros(clip.shape[:3]) if activation is None else _heat(activation, present)
    size = f"0 0 {_POSES * _CELL} {_HEIGHT}"
    svg = Element("svg", xmlns="http://www.w3.org/2000/svg", viewBox=size)
    SubElement(svg, "rect", width="100%", height="100%", fill="white")
    text = "".join(letter if letter.isprintable() else " " for letter in title)
    SubElement(svg, "text", x="8", y="20", style="font:15px sans-serif;fill:#222").text = text
    for pose, body in np.argwhere(present[frames]):
        _figure(svg, points[pose, body], heat[frames[pose], body], topology.edges)
    content: bytes = tostring(svg, "utf-8")
    return content


def _figure(
    svg: Element, points: NDArray[Any], heat: NDArray[Any], edges: Sequence[tuple[int, int]]
) -> None:
    bones = " ".join(
        "M{:.1f} {:.1f}L{:.1f} {:.1f}".format(*points[a], *points[b]) for a, b in edges
    )
    SubElement(svg, "path", d=bones, style="stroke:#778;stroke-width:1.3")
    for joint in heat.argsort(kind="stable"):
        (x, y), share = points[joint], heat[joint]
        colour = "#" + bytes((_COLD + share * (_HOT - _COLD)).astype(np.uint8)).hex()
        SubElement(
            svg, "circle", cx=f"{x:.1f}", cy=f"{y:.1f}", r=f"{2 + 2.5 * share:.1f}", fill=colour
        )


def _projected(poses: NDArray[Any], present: NDArray[Any], topology: Topology) -> NDArray[Any]:
    """(right, down). Up is along the spine, or else along the axis in which a body is longest."""
    bodies = poses[present]
    extents = np.ptp(bodies, axis=1).mean(0)
    if topology.spine is None:
        up = int(extents.argmax()) if extents[2] else 1
        is_rising = bool(extents[2])  # positions in an image count downwards
    else:
        spine = (bodies[:, topology.spine[1]] - bodies[:, topology.spine[0]]).mean(0)
        up = int(np.abs(spine).argmax())
        is_rising = spine[up] > 0
    across = 1 if up == 0 else 0
    return np.stack([poses[..., across], poses[..., up] * (-1 if is_rising else 1)], axis=-1)


def _placed(points: NDArray[Any], present: NDArray[Any]) -> NDArray[Any]:
    """Each pose in a cell of its own, all at one scale."""
    seen = points[present].reshape(-1, 2)
    low, high = seen.min(0), seen.max(0)
    room = np.array([_CELL, _HEIGHT - _TITLE - _MARGIN]) - _MARGIN
    scale = (room / np.maximum(high - low, 1e-9)).min()
    middles = [((n + 0.5) * _CELL, (_HEIGHT + _TITLE) / 2) for n in range(len(points))]
    placed: NDArray[Any] = (points - (low + high) / 2) * scale + np.array(middles)[:, None, None]
    return placed


def _heat(activation: NDArray[Any], present: NDArray[Any]) -> NDArray[Any]:
    """(frame, body, joint), from 0 at the clip's median to 1 at its peak."""
    scores = np.nan_to_num(activation.swapaxes(1, 2))
    low, high = np.percentile(scores[present], [50, 99])
    heat: NDArray[Any] = ((scores - low) / max(high - low, 1e-9)).clip(0, 1)
    return heat
