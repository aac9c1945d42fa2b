"""NTU RGB+D's .skeleton files, their names, and the published protocols. No torch."""

import codecs
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Final, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError, Unreadable
from stoker.io.text import most_unpacked, read_bytes
from stoker.tasks.skeleton.patterns import Pattern

NAMES: Final = Pattern("S{setup:3d}C{camera:3d}P{subject:3d}R{repetition:3d}A{label:3d}*")

_MOST_BYTES = 64 << 20
_MOST_BODIES = 4
_SUBJECTS_60 = (1, 2, 4, 5, 8, 9, 13, 14, 15, 16, 17, 18, 19, 25, 27, 28, 31, 34, 35, 38)
_SUBJECTS_120 = (
    *(45, 46, 47, 49, 50, 52, 53, 54, 55, 56, 57, 58, 59, 70, 74, 78, 80, 81, 82, 83, 84, 85),
    *(86, 89, 91, 92, 93, 94, 95, 97, 98, 100, 103),
)


class Protocol(NamedTuple):
    actions: int
    column: str
    trained: Sequence[int]
    """The column's values on the training side. All others are for evaluation."""


PROTOCOLS: Final[Mapping[str, Protocol]] = {
    "xsub": Protocol(60, "subject", _SUBJECTS_60),
    "xview": Protocol(60, "camera", (2, 3)),
    "xsub120": Protocol(120, "subject", _SUBJECTS_60 + _SUBJECTS_120),
    "xset120": Protocol(120, "setup", range(2, 33, 2)),
}


def read_skeleton(path: str, joints: int) -> NDArray[np.float32]:
    """(frame, body, joint, xyz), with zeros where a frame has fewer bodies than others."""
    try:
        text = bytes(read_bytes(Path(path), _MOST_BYTES, "clip")).removeprefix(codecs.BOM_UTF8)
    except DataError as error:
        reason = str(error).removeprefix(f"cannot read the clip {Path(path)}: ")
        raise Unreadable(reason.replace(str(Path(path)), "it")) from None
    lines = _Lines(text)
    frames = lines.count("the number of frames") if lines.are_left() else 0
    places, rows = [], []
    for frame in range(frames):
        for body in range(lines.count("the number of bodies")):
            lines.take(1)  # the body's id, and the state of its hands
            if (count := lines.count("the number of joints")) not in (0, joints):
                raise lines.fault(f"a body has {count} joints, and the layout has {joints}")
            own = lines.take(count)
            if own and body < _MOST_BODIES:
                places.append((frame, body))
                rows += own
    if lines.are_left():
        lines.take(1)
        raise lines.fault(f"there is more than the {frames} frames that the first line announces")
    if not places:
        return np.zeros((0, 1, joints, 3), np.float32)
    at_frames, at_bodies = np.array(places).T
    shape = (frames, int(at_bodies.max()) + 1, joints, 3)
    if 4 * math.prod(shape) > most_unpacked(len(text)):
        raise Unreadable(f"nearly all of its {frames:,} frames are empty")
    clip = np.zeros(shape, np.float32)
    clip[at_frames, at_bodies] = _positions(rows, lines).reshape(-1, joints, 3)
    return clip


class _Lines:
    """Those that are not blank, taken in order."""

    def __init__(self, text: bytes) -> None:
        self._all = text.splitlines()
        self._lines, self._taken = list(filter(bytes.strip, self._all)), 0

    def are_left(self) -> bool:
        return self._taken < len(self._lines)

    def take(self, count: int) -> list[bytes]:
        self._taken += count
        if self._taken > len(self._lines):
            raise Unreadable(f"it is cut short, at line {len(self._all)}")
        return self._lines[self._taken - count : self._taken]

    def count(self, what: str) -> int:
        (line,) = self.take(1)
        if not line.strip().isdigit():
            raise self.fault(f"expected {what}, not {_shown(line)}")
        return int(line)

    def fault(self, reason: str, line: bytes | None = None) -> Unreadable:
        """In this line, or else in the last one taken."""
        place = self._taken - 1 if line is None else self._lines.index(line)
        numbers = [number for number, each in enumerate(self._all, 1) if each.strip()]
        return Unreadable(f"line {numbers[place]}: {reason}")


def _positions(rows: list[bytes], lines: _Lines) -> NDArray[np.float32]:
    """The first three of each row's twelve numbers. Arrow lets other threads run as it parses."""
    import pyarrow as pa
    from pyarrow import csv

    types = dict.fromkeys(("f0", "f1", "f2"), pa.float32())
    try:
        table = csv.read_csv(
            pa.BufferReader(b"\n".join([*rows, b""])),
            csv.ReadOptions(use_threads=False, autogenerate_column_names=True),
            csv.ParseOptions(delimiter=" ", quote_char=False),
            csv.ConvertOptions(column_types=types, include_columns=list(types), null_values=[]),
        )
        return np.stack([column.to_numpy() for column in table.columns], axis=1)
    except pa.ArrowException:  # uneven spacing, or a fault whose line must be found
        return np.array([_position(row, lines) for row in rows], np.float32)


def _position(row: bytes, lines: _Lines) -> tuple[float, float, float]:
    try:
        x, y, z = map(float, row.split()[:3])
    except ValueError:
        raise lines.fault(f"expected a joint's x y z, not {_shown(row)}", row) from None
    return x, y, z


def _shown(line: bytes) -> str:
    return repr(line[:40].decode(errors="replace").strip())
