"""A collection of images in any form, before it is decoded. No torch."""

import os
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_128

from stoker.data.digests import file_digests
from stoker.data.pictures import Picture, Unreadable, glance
from stoker.errors import DataError
from stoker.files import digest_text
from stoker.tasks.image.decoding import Frame, Pixels, decode
from stoker.tasks.image.recipe import Looks

_GLANCES = 256
_IMAGES_PER_TASK = 16
_MOST_DECODERS = 16


class UnreadableImages(DataError):
    def __init__(self, faults: Sequence[str]) -> None:
        self.faults = faults
        lead = "1 image" if len(faults) == 1 else f"{len(faults):,} images"
        super().__init__("\n  ".join([f"{lead} cannot be read. Repair or remove:", *faults]))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.faults,)


@dataclass(kw_only=True)
class Images(ABC):
    title: str
    """What messages call them."""
    labels: Sequence[Any] | None
    names: Sequence[str] | None = None
    """Each image's path, as the user knows it."""
    rows: NDArray[np.int64] | None = None
    """Each image's row in its table, where some were left out."""
    columns: Mapping[str, Callable[[], NDArray[Any]]] = field(default_factory=dict)
    """What else is known about each image, to split by."""
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def content(self) -> str:
        """A digest of the images alone, in their order."""

    @abstractmethod
    def looks(self) -> Looks: ...

    @abstractmethod
    def blocks(self, frame: Frame) -> Iterator[Pixels]:
        """All the images in order, a few at a time: (images, height, width, channels)."""

    def digest(self) -> str:
        """Of all that a run's results depend on."""
        columns = {name: read().tolist() for name, read in self.columns.items()}
        return digest_text(repr([self.content, self.labels, self.names, columns]))

    def column(self, name: str) -> NDArray[Any]:
        if name not in self.columns:
            known = f"Its columns are {', '.join(self.columns)}." if self.columns else ""
            advice = known or "To split by a column, list the images in a table."
            raise DataError(f"{self.title} has no column {name!r}. {advice}")
        return self.columns[name]()


@dataclass(kw_only=True)
class Pictures(Images):
    """Files, or images that Pillow has opened."""

    pictures: Sequence[Picture]

    def __len__(self) -> int:
        return len(self.pictures)

    @cached_property
    def content(self) -> str:
        paths = [picture for picture in self.pictures if isinstance(picture, str)]
        assert len(paths) == len(self), "only files are trained on"
        return xxh3_128(file_digests(paths, self.title).data).hexdigest()

    def looks(self) -> Looks:
        places = np.unique(np.linspace(0, len(self) - 1, _GLANCES).astype(int))
        glances = [glance(self.pictures[place]) for place in places]
        # With nothing readable, any size will do: decoding is about to name every file.
        seen = np.array([each for each in glances if each] or [(8, 8, False)])
        (height, width), (tallest, widest) = np.median(seen[:, :2], 0), seen[:, :2].max(0)
        return Looks((int(height), int(width)), (int(tallest), int(widest)), bool(seen[:, 2].all()))

    def blocks(self, frame: Frame) -> Iterator[Pixels]:
        faults: list[str] = []
        for block, found in self._decoded(frame):
            faults += found
            yield block
        if faults:
            raise UnreadableImages(faults)

    def _decoded(self, frame: Frame) -> Iterator[tuple[Pixels, list[str]]]:
        """Threads serve, since Pillow decodes and resizes without the interpreter's lock."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        threads = min(cores or 1, _MOST_DECODERS)
        waiting: deque[Future[tuple[Pixels, list[str]]]] = deque()
        with ThreadPoolExecutor(threads) as pool:
            for start in range(0, len(self), _IMAGES_PER_TASK):
                waiting.append(pool.submit(self._block, start, frame))
                if len(waiting) > 2 * threads:  # so that a slow disk does not fill the memory
                    yield waiting.popleft().result()
            yield from (task.result() for task in waiting)

    def _block(self, start: int, frame: Frame) -> tuple[Pixels, list[str]]:
        pictures, faults = self.pictures[start : start + _IMAGES_PER_TASK], []
        block = np.zeros((len(pictures), *frame[:3]), np.uint8)
        for place, picture in enumerate(pictures):
            try:
                block[place] = decode(picture, frame)
            except Unreadable as error:
                name = picture if isinstance(picture, str) else f"image {start + place}"
                faults.append(f"{name}: {error}")
        return block, faults
