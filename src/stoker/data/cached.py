"""Samples in the decoded cache, which become batches on the device, augmented for training."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import psutil
import torch
from numpy.random import PCG64, RandomState
from numpy.typing import NDArray
from torch import Tensor

from stoker.data.batches import Batch, Placement
from stoker.data.cache import Rows
from stoker.data.opened import Part
from stoker.data.order import Shard, Update
from stoker.data.resident import fits
from stoker.state.seeds import derive_seed

Positions = NDArray[np.int64]
Fetch = Callable[[Positions], tuple[Tensor, ...]]
"""The rows, and labels if there are any, at these positions of an update, on the device."""

_HOST_SHARE = 0.25  # of the memory that is available
_UPLOAD_BYTES = 64 << 20


class Augment(Protocol):
    def __call__(self, fetch: Fetch, count: int, part: slice, random: RandomState) -> Batch:
        """This part of an update of `count` samples, the same however the update is cut up."""


@dataclass(frozen=True)
class CachedDataset:
    rows: Rows
    index: NDArray[np.int64]
    """Each sample's row. Splits share their rows, and differ in this."""
    labels: NDArray[Any] | None
    view: Callable[[Tensor], Tensor]
    """Turns rows into what the model takes."""
    augment: Augment | None = None
    """Takes the place of `view` in training."""
    resident_limit: float | None = None
    """The most bytes to hold in memory; by default a share of what is free."""

    @classmethod
    def of(
        cls,
        part: Part,
        rows: Rows,
        view: Callable[[Tensor], Tensor],
        augment: Augment | None,
        gigabytes: float | None,
    ) -> Self:
        """`rows` are those of the part's source. New data is read once, and so is not held."""
        limit = 0 if part.split is None else None if gigabytes is None else gigabytes * 1e9
        return cls(rows, part.index, part.targets, view, augment, limit)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, position: int) -> Batch:
        inputs = self.view(torch.from_numpy(self.rows.take(self.index[position, None])))[0]
        return (inputs,) if self.labels is None else (inputs, torch.tensor(self.labels[position]))


class CachedReader:
    """`seed` is None for evaluation, which is never augmented."""

    def __init__(self, data: CachedDataset, placement: Placement, seed: int | None) -> None:
        self._data, self._placement, self._seed = data, placement, seed
        self._device = device = placement.device
        row_bytes, limit = data.rows.array[0].nbytes, data.resident_limit
        self._uploaded: Tensor | None = None
        if device.type == "cuda":
            size = len(data) * row_bytes
            if fits(size, device) if limit is None else size <= limit:
                self._uploaded = _upload(data, device)
        if limit is None:
            limit = _HOST_SHARE * psutil.virtual_memory().available
        # The mapped pages are themselves the host's copy, so to be resident is to keep them.
        self._keeps_pages = data.rows.array.nbytes <= limit

    def read(self, updates: Iterable[Update], shard: Shard) -> Generator[list[Batch], None, None]:
        for update in updates:
            parts = shard.micro_batches(len(update.indices))
            yield [self._placement(self._micro_batch(update, part)) for part in parts]

    def close(self) -> None:
        self._uploaded = None

    def _micro_batch(self, update: Update, part: slice) -> Batch:
        samples, augment = update.indices, self._data.augment
        if augment is None or self._seed is None:
            rows, *labels = self._fetch(samples[part])
            return self._data.view(rows), *labels
        # RandomState, unlike Generator, promises the same stream in every NumPy release.
        random = RandomState(PCG64(derive_seed(self._seed, "augment", update.step)))
        return augment(lambda places: self._fetch(samples[places]), len(samples), part, random)

    def _fetch(self, samples: Positions) -> tuple[Tensor, ...]:
        data = self._data
        if self._uploaded is not None:
            rows = self._uploaded.index_select(0, onto(samples, self._device))
        else:
            taken = data.rows.take(data.index[samples], keep_pages=self._keeps_pages)
            rows = self._placement.move(torch.from_numpy(taken))
        return (rows,) if data.labels is None else (rows, onto(data.labels[samples], self._device))


def onto(array: NDArray[np.generic], device: torch.device) -> Tensor:
    """A copy from pinned memory does not make the host wait for the GPU's queue."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _upload(data: CachedDataset, device: torch.device) -> Tensor:
    first = torch.from_numpy(data.rows.take(data.index[:1]))
    uploaded = first.new_empty((len(data), *first.shape[1:]), device=device)
    step = max(_UPLOAD_BYTES // first.nbytes, 1)
    for start in range(0, len(data), step):
        block = data.rows.take(data.index[start : start + step])
        uploaded[start : start + step] = torch.from_numpy(block)
    return uploaded
