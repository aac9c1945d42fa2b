"""Images in files or arrays, and how they become 8-bit pixels of one shape. No torch."""

import math
import re
import struct
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest, xxh3_128

from stoker.errors import DataError, needs_extra
from stoker.family.data import (
    Decodable,
    Earlier,
    Files,
    Layout,
    Rows,
    TwoReadings,
    cached_files,
    cached_rows,
    decoded_blocks,
    file_digests,
    kind_of_labels,
)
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
from stoker.io.files import digest_text
from stoker.io.levels import Depth, Levels, grey_levels, levels_and_depth, spread
from stoker.io.pictures import (
    Picture,
    as_image,
    eight_bit,
    glance,
    readable_values,
    upright,
    white_of,
)
from stoker.tasks.image.recipe import Looks

with needs_extra("vision", "the image task"):
    from PIL import Image, ImageOps

VERSION = 1
"""Part of every cache key. It goes up with any change to the pixels that a file gives."""

_FEW_CLASSES = 20

Pixels = NDArray[np.uint8]
Fit = Literal["crop", "pad", "stretch"]


class Frame(NamedTuple):
    """The shape in which images are stored, and how they get it."""

    height: int
    width: int
    channels: int
    fit: Fit
    resample: str = "bicubic"
    """The name of one of Pillow's filters."""
    fill: tuple[int, ...] = (0, 0, 0)
    """The colour that `pad` puts around an image."""
    levels: Levels | None = None
    """For pixels of more than 8 bits. Without them, those are scaled from their type's range."""

    @property
    def mode(self) -> str:
        return "L" if self.channels == 1 else "RGB"

    def blank(self) -> Image.Image:
        return Image.new("RGB", (self.width, self.height), self.fill).convert(self.mode)


def decode(picture: Picture, frame: Frame) -> Pixels:
    """(height, width, channels)."""
    return framed(upright(picture, max(frame[:2]), frame.levels), frame)


def framed(image: Image.Image, frame: Frame) -> Pixels:
    mode, size = frame.mode, (frame.width, frame.height)
    image = image if image.mode == mode else image.convert(mode)
    if image.size != size:
        padded = partial(_padded, frame)
        resize: Any = {"crop": ImageOps.fit, "pad": padded, "stretch": Image.Image.resize}
        image = resize[frame.fit](image, size, Image.Resampling[frame.resample.upper()])
    return np.asarray(image).reshape(frame[:3])


def from_pixels(pixels: Pixels, frame: Frame) -> Pixels:
    """Of an array (height, width, 1 to 4 channels)."""
    return framed(eight_bit(as_image(pixels)), frame)


def _padded(
    frame: Frame, image: Image.Image, size: tuple[int, int], method: Image.Resampling
) -> Image.Image:
    scale = min(size[0] / image.width, size[1] / image.height)
    inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
    padded = frame.blank()
    padded.paste(
        image.resize(inner, method), ((size[0] - inner[0]) // 2, (size[1] - inner[1]) // 2)
    )
    return padded


@dataclass(kw_only=True, eq=False)
class Images(Decodable):
    noun = "image"
    without_columns = "To split by a column, list the images in a table."

    kind: str = "multiclass"
    """Of the labels."""

    @abstractmethod
    def deep_values(self, places: Sequence[int]) -> Iterator[NDArray[Any] | None]:
        """Of each of these images, (height, width, channels), or None if it has 8 bits."""

    @abstractmethod
    def white(self, values: NDArray[Any]) -> float:
        """Where there are no levels. NaN if the values have no such range."""

    def are_grey(self) -> bool:
        """All of them, and not only those that `looks` has seen."""
        return self.looks().is_grey

    def depth(self, places: Sequence[int]) -> tuple[Levels | None, Depth]:
        return levels_and_depth(self.deep_values(places), self.white)

    @abstractmethod
    def looks(self) -> Looks: ...

    @abstractmethod
    def blocks(self, frame: Frame) -> Iterator[Pixels]:
        """All the images in order, a few at a time: (images, height, width, channels)."""

    def layout(self, frame: Frame) -> Layout:
        return Layout((len(self), *frame[:3]))

    def cached(self, frame: Frame) -> Rows:
        key = digest_text(f"image {VERSION} {self.content} {frame}")
        return cached_rows(key, self.layout(frame), self.blocks(frame), "images")

    def thumbnails(self, places: Sequence[int], side: int) -> list[Pixels]:
        height, width = (min(each, side) for each in self.looks().usual)
        frame = Frame(height, width, 3, "pad", levels=self.depth(places)[0])
        every = (each for block in self.blocks(frame) for each in block)
        needed = zip(range(max(places) + 1), every, strict=False)
        found = {place: pixels for place, pixels in needed if place in places}
        return [found[place] for place in places]


@dataclass(kw_only=True, eq=False)
class Pictures(Images, Files):
    """Files, or images that Pillow has opened, which are never trained on."""

    without_labels = "Put each class in a folder of its own, or list paths and labels in a table."

    def looks(self) -> Looks:
        return self._looks

    @cached_property
    def _looks(self) -> Looks:
        glances = [glance(self.paths[place]) for place in spread(len(self))]
        # With nothing readable, any size will do: decoding is about to name every file.
        seen = np.array([each for each in glances if each] or [(8, 8, False)])
        (height, width), (tallest, widest) = np.median(seen[:, :2], 0), seen[:, :2].max(0)
        ratios, rare = np.sort(seen[:, 1] / seen[:, 0]).tolist(), len(seen) // 20
        sizes = (int(height), int(width)), (int(tallest), int(widest))
        proportions = [(ratios[place], ratios[-1 - place]) for place in (rare, 0)]
        return Looks(*sizes, bool(seen[:, 2].all()), proportions[0], proportions[1])

    def are_grey(self) -> bool:
        if not self.looks().is_grey or len(spread(len(self))) == len(self):
            return self.looks().is_grey

        def has_colour(path: Picture) -> Pixels:
            return np.array([(seen := glance(path)) is not None and not seen[2]], np.uint8)

        layout = Layout((len(self), 1))
        blocks = partial(decoded_blocks, self.paths, has_colour, layout, self.noun)
        return not cached_files("colours", self.digests, layout, blocks, "headers").array.any()

    def deep_values(self, places: Sequence[int]) -> Iterator[NDArray[Any] | None]:
        return readable_values(self.paths[place] for place in places)

    def white(self, values: NDArray[Any]) -> float:
        return white_of(values)

    def blocks(self, frame: Frame, earlier: Earlier | None = None) -> Iterator[Pixels]:
        one = partial(decode, frame=frame)
        return decoded_blocks(self.paths, one, self.layout(frame), self.noun, earlier)

    def cached(self, frame: Frame) -> Rows:
        kind, blocks = f"image {VERSION} {frame}", partial(self.blocks, frame)
        return cached_files(kind, self.digests, self.layout(frame), blocks, "images")

    def thumbnails(self, places: Sequence[int], side: int) -> list[Pixels]:
        frame = Frame(side, side, 3, "pad", levels=self.depth(places)[0])
        frame = frame if self.looks().is_wide() else frame._replace(fit="crop")
        return [decode(self.paths[place], frame) for place in places]


_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


@dataclass(kw_only=True, eq=False)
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
        size, ratios = (height, width), (width / height,) * 2
        return Looks(size, size, channels < 3, ratios, ratios)

    def hashes(self) -> NDArray[np.uint64]:
        return self._hashes

    @cached_property
    def _hashes(self) -> NDArray[np.uint64]:
        images = (image for block in self.source.blocks() for image in block)
        return np.array([xxh3_64_intdigest(image.tobytes()) for image in images], np.uint64)

    def deep_values(self, places: Sequence[int]) -> Iterator[NDArray[Any] | None]:
        if self._has_8_bits:
            return iter([None] * len(places))
        wanted = set(places)
        every = (image for block in self.source.blocks() for image in self._upright(block))
        return (image for place, image in enumerate(every) if place in wanted)

    def white(self, values: NDArray[Any]) -> float:
        dtype = self.source.dtype
        if dtype.kind == "u" and dtype.itemsize <= 2:
            return int(np.iinfo(dtype).max)
        lowest, highest = self._ends
        if not 0 <= lowest <= highest <= 255:
            return math.nan
        return 1 if highest <= 1.001 and dtype.kind in "bf" else 255

    def blocks(self, frame: Frame) -> Iterator[Pixels]:
        for block in map(self._upright, self.source.blocks()):
            pixels = self._pixels(block, None if self._has_8_bits else frame.levels)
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

    @property
    def _has_8_bits(self) -> bool:
        return self.source.dtype in (np.uint8, np.bool_)

    @cached_property
    def _ends(self) -> tuple[float, float]:
        ends = np.array([(block.min(), block.max()) for block in self.source.blocks()], float)
        return ends.min(), ends.max()

    def _pixels(self, block: NDArray[Any], levels: Levels | None) -> Pixels:
        if levels and block.shape[3] in (2, 4):
            raise DataError(
                f"{self.title} has {block.shape[3]} channels of {block.dtype}, of which the last "
                "may be a band or the transparency. Keep one or three."
            )
        if levels:
            return grey_levels(block, levels)
        if math.isnan(white := self.white(block)):
            raise DataError(
                f"the pixels of {self.title} run from {self._ends[0]:g} to {self._ends[1]:g}. Like "
                "those of the training images, they must lie in 0 to 1 or 0 to 255, or be uint16."
            )
        return (block if white == 255 else block * (255 / white)).round().astype(np.uint8)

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
    arrays: Mapping[str, LazyArray], title: str, split: str, kind: str | None
) -> Arrays:
    """`kind` is None where no labels are wanted."""

    def read(array: LazyArray, count: int, title: str) -> list[Any]:
        nonlocal kind
        values = array.whole()
        are_rows = values.ndim == 2 and len(values) == count and values.shape[1] > 1
        is_one_hot = are_rows and np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()
        if not (are_rows or values.size == count) or (kind == "auto" and is_one_hot):
            kind = "multiclass"
        values = values.astype(str) if values.dtype.kind == "S" else values
        labels = (values if are_rows else values.ravel()).tolist()
        try:
            kind = kind_of_labels(title, labels) if kind == "auto" else kind
        except TwoReadings as doubt:  # an array has no other way to name a few classes
            are_few = not are_rows and len(set(labels)) <= min(_FEW_CLASSES, count / 3)
            if not (doubt.guess == "multiclass" or (doubt.guess == "regression" and are_few)):
                raise
            kind = "multiclass"
        is_class = kind in ("multiclass", "binary")
        return class_labels(array, count, title) if is_class else list(labels)

    candidates = [name for name, array in arrays.items() if len(array.shape) > 2]
    what = "images, shaped (images, height, width) with any channels second or last"
    source, labels, columns = unbundled(
        arrays,
        candidates,
        title=title,
        what=what,
        split=split,
        labelled=kind is not None,
        read_labels=read,
    )
    return Arrays(title=title, source=source, labels=labels, columns=columns, kind=kind or "auto")


def _idx(path: Path) -> LazyArray:
    with explained(path), opener_of(path)() as file:
        zeros, code, axes = struct.unpack(">HBB", file.read(4))
        if zeros or code not in _IDX_TYPES or not axes:
            raise ValueError("it is not an IDX file")
        shape = struct.unpack(f">{axes}I", file.read(4 * axes))
    array = streamed(opener_of(path), (path, ""), 4 + 4 * axes, shape, np.dtype(_IDX_TYPES[code]))
    check_promise(path, [array])
    return array
