"""Images as one array: in an IDX, NPZ or NPY file, or in memory. No torch."""

import re
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from stoker.data.cache import file_digests
from stoker.errors import DataError
from stoker.io.arrays import (
    LazyArray,
    check_promise,
    class_labels,
    explained,
    opener_of,
    rows_per_block,
    streamed,
    unbundled,
)
from stoker.tasks.image.decoding import Frame, Pixels, from_pixels
from stoker.tasks.image.images import Images
from stoker.tasks.image.recipe import Looks

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(kw_only=True)
class Arrays(Images):
    source: LazyArray

    def __post_init__(self) -> None:
        shape = self.source.shape
        if len(shape) not in (3, 4) or 0 in shape or self.source.dtype.kind not in "buif":
            raise self._misshapen()
        self._channels_first = len(shape) == 4 and shape[3] > 4
        if self._channels_first and shape[1] > 4:
            raise self._misshapen()

    def __len__(self) -> int:
        return self.source.shape[0]

    @cached_property
    def content(self) -> str:
        if self.source.file is not None:
            path, name = self.source.file
            return f"{file_digests([str(path)], path)[0]}/{name}"
        digest = xxh3_128(f"{self.source.shape} {self.source.dtype}".encode())
        for block in self.source.blocks():
            digest.update(block.tobytes())
        return digest.hexdigest()

    def looks(self) -> Looks:
        height, width, channels = self._upright(np.empty((0, *self.source.shape[1:]))).shape[1:]
        return Looks((height, width), (height, width), channels < 3)

    def blocks(self, frame: Frame) -> Iterator[Pixels]:
        white = self._white()
        for block in map(self._upright, self.source.blocks()):
            pixels = (block if white == 255 else block * (255 / white)).round().astype(np.uint8)
            if pixels.shape[1:] == frame[:3]:
                yield pixels
                continue
            step = rows_per_block((0, *frame[:3]), pixels.dtype)
            for start in range(0, len(pixels), step):
                yield np.stack([from_pixels(each, frame) for each in pixels[start : start + step]])

    def _upright(self, block: NDArray[Any]) -> NDArray[Any]:
        """(images, height, width, channels)."""
        if block.ndim == 3:
            return block[..., None]
        return np.moveaxis(block, 1, 3) if self._channels_first else block

    def _white(self) -> int:
        dtype = self.source.dtype
        if dtype.kind == "u" and dtype.itemsize <= 2:
            return int(np.iinfo(dtype).max)
        ends = np.array([(block.min(), block.max()) for block in self.source.blocks()], float)
        lowest, highest = ends.min(), ends.max()
        if not 0 <= lowest <= highest <= 255:
            raise DataError(
                f"the pixels of {self.title} run from {lowest:g} to {highest:g}. They must lie in "
                "0 to 1 or 0 to 255, or be uint16. Stoker does the normalising."
            )
        return 1 if highest <= 1.001 and dtype.kind in "bf" else 255

    def _misshapen(self) -> DataError:
        return DataError(
            f"{self.title} holds {self.source.dtype} of the shape {self.source.shape}. Images are "
            "numbers, shaped (images, height, width), with any channels second or last."
        )


def is_idx(path: Path) -> bool:
    return re.search(r"[-._]idx\d?([-._]|$)|-ubyte", path.name.lower()) is not None


def idx_images(path: Path, *, labelled: bool) -> Arrays:
    """The labels lie beside them, under MNIST's names: `labels-idx1` for `images-idx3`."""
    source, labels = _idx(path), None
    if labelled and len(source.shape) > 2:
        beside = path.with_name(re.sub(r"idx\d", "idx1", path.name.replace("images", "labels")))
        if beside == path or not beside.is_file():
            wanted = beside.name if beside != path else "a name with `labels` in place of `images`"
            raise DataError(f"the labels of {path} should lie beside it, under {wanted}")
        labels = class_labels(_idx(beside), source.shape[0], str(path))
    return Arrays(title=str(path), source=source, labels=labels)


def named_arrays(
    arrays: Mapping[str, LazyArray], title: str, split: str, *, labelled: bool
) -> Arrays:
    candidates = [name for name, array in arrays.items() if len(array.shape) > 2]
    what = "images, shaped (images, height, width) with any channels second or last"
    source, labels, columns = unbundled(
        arrays, candidates, title=title, what=what, split=split, labelled=labelled
    )
    return Arrays(title=title, source=source, labels=labels, columns=columns)


def _idx(path: Path) -> LazyArray:
    with explained(path), opener_of(path)() as file:
        zeros, code, axes = struct.unpack(">HBB", file.read(4))
        if zeros or code not in _IDX_TYPES or not axes:
            raise ValueError("it is not an IDX file")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
    array = streamed(opener_of(path), (path, ""), 4 + 4 * axes, shape, np.dtype(_IDX_TYPES[code]))
    check_promise(path, [array])
    return array
