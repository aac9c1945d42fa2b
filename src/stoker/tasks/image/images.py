"""A collection of images in any form, before it is decoded. No torch."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from stoker.data.cache import (
    Earlier,
    Layout,
    Rows,
    cached_files,
    cached_rows,
    decoded_blocks,
    file_digests,
)
from stoker.data.collection import Collection
from stoker.io.files import digest_text
from stoker.io.pictures import Picture, glance
from stoker.tasks.image.decoding import VERSION, Frame, Pixels, decode
from stoker.tasks.image.recipe import Looks

_GLANCES = 256


class Images(Collection):
    noun = "image"
    without_columns = "To split by a column, list the images in a table."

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


@dataclass(kw_only=True)
class Pictures(Images):
    """Files, or images that Pillow has opened."""

    pictures: Sequence[Picture]

    def __len__(self) -> int:
        return len(self.pictures)

    @cached_property
    def digests(self) -> NDArray[np.uint64]:
        paths = [picture for picture in self.pictures if isinstance(picture, str)]
        assert len(paths) == len(self), "only files are trained on"
        return file_digests(paths, self.title)

    @property
    def content(self) -> str:
        return xxh3_128(self.digests.data).hexdigest()

    def looks(self) -> Looks:
        places = np.unique(np.linspace(0, len(self) - 1, _GLANCES).astype(int))
        glances = [glance(self.pictures[place]) for place in places]
        # With nothing readable, any size will do: decoding is about to name every file.
        seen = np.array([each for each in glances if each] or [(8, 8, False)])
        (height, width), (tallest, widest) = np.median(seen[:, :2], 0), seen[:, :2].max(0)
        return Looks((int(height), int(width)), (int(tallest), int(widest)), bool(seen[:, 2].all()))

    def blocks(self, frame: Frame, earlier: Earlier | None = None) -> Iterator[Pixels]:
        one = partial(decode, frame=frame)
        return decoded_blocks(self.pictures, one, self.layout(frame), self.noun, earlier)

    def cached(self, frame: Frame) -> Rows:
        kind, blocks = f"image {VERSION} {frame}", partial(self.blocks, frame)
        return cached_files(kind, self.digests, self.layout(frame), blocks, "images")
