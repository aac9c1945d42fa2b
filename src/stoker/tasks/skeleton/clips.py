"""A collection of clips, in files or in memory, and how they become rows. No torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from stoker.data.cache import (
    Earlier,
    Layout,
    Rows,
    Unreadable,
    UnreadableSamples,
    cached_files,
    cached_rows,
    decoded_blocks,
    file_digests,
)
from stoker.data.collection import Collection
from stoker.errors import DataError
from stoker.io.arrays import read_array
from stoker.io.files import digest_text
from stoker.tasks.skeleton.arrays import arranged
from stoker.tasks.skeleton.fitting import Clip, fitted
from stoker.tasks.skeleton.ntu import read_skeleton
from stoker.tasks.skeleton.patterns import NTU_SUFFIX

VERSION = 2
"""Of what `decode` gives, so that the cache never serves an older kind."""

_MOST_ALIKE = 3
_SUSPICIOUS = 0.85  # where this share of the clips fails, the config is more likely at fault


class Form(NamedTuple):
    """All that decides a clip's row, besides the clip."""

    variable: str | None
    axes: Sequence[str]
    frames: int
    bodies: int
    joints: int
    fit: str

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.frames, self.bodies, self.joints, 3


@dataclass(kw_only=True)
class Clips(Collection):
    noun = "clip"
    without_columns = "To split by a column, name it in data.pattern, as in {label}_s{subject}.npy."

    items: Sequence[str] | Sequence[NDArray[Any]]
    """Paths, or arrays."""

    def __len__(self) -> int:
        return len(self.items)

    @property
    def suffixes(self) -> list[str]:
        return sorted({name[name.rfind(".") :].lower() for name in self.names or ()})

    @cached_property
    def digests(self) -> NDArray[np.uint64] | None:
        """Of each file."""
        paths = [item for item in self.items if isinstance(item, str)]
        return file_digests(paths, self.title) if paths else None

    @cached_property
    def content(self) -> str:
        if self.digests is not None:
            return xxh3_128(self.digests.data).hexdigest()
        digest = xxh3_128()
        for array in self.items:
            assert not isinstance(array, str)
            digest.update(f"{array.shape} {array.dtype}".encode() + array.tobytes())
        return digest.hexdigest()

    def layout(self, form: Form) -> Layout:
        return Layout((len(self), *form.shape), "float32")

    def cached(self, form: Form) -> Rows:
        kind, layout = f"skeleton {VERSION} {self.suffixes} {form}", self.layout(form)
        if self.digests is None:
            return cached_rows(digest_text(kind + self.content), layout, self.blocks(form), "clips")
        return cached_files(kind, self.digests, layout, partial(self.blocks, form), "clips")

    def blocks(self, form: Form, earlier: Earlier | None = None) -> Iterator[NDArray[Any]]:
        one = partial(decode, form=form)
        try:
            yield from decoded_blocks(self.items, one, self.layout(form), self.noun, earlier)
        except UnreadableSamples as error:
            if len(error.faults) < _SUSPICIOUS * len(self):
                raise
            lead = (
                f"{len(error.faults):,} of the {len(self):,} clips of {self.title} cannot be read:"
            )
            lines = [lead, *error.faults[:_MOST_ALIKE]]
            raise DataError("\n  ".join(lines)) from None


def decode(item: str | NDArray[Any], form: Form) -> Clip:
    if isinstance(item, str) and item.lower().endswith(NTU_SUFFIX):
        clip = read_skeleton(item, form.joints)
    else:
        array = _array_in(item, form.variable) if isinstance(item, str) else item
        clip = arranged(array, form.axes, form.joints)
    return fitted(clip, form.frames, form.bodies, form.fit)


def _array_in(path: str, variable: str | None) -> NDArray[Any]:
    try:
        return read_array(Path(path), variable)
    except DataError as error:
        reason = str(error).removeprefix(f"cannot read {path}: ").replace(path, "it")
        advice = ". Set data.variable." if reason.startswith("it needs the name") else ""
        raise Unreadable(reason + advice) from None
