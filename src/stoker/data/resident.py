"""Data that is held in tensors, from which batches are gathered many steps at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from operator import methodcaller
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.data.batches import Batch, Placement, map_leaves, tensors_of
from stoker.data.order import Shard, Update

_BLOCK_BYTES = 1 << 20  # a gathered block stays in the cache until its batches are used
_BLOCK_STEPS = 256
_DEVICE_SHARE = 0.25  # of an accelerator's free memory


@dataclass(frozen=True)
class Tensors:
    """Samples along the first axis of every tensor in `fields`, which is shaped like a batch."""

    fields: Batch
    expand: Callable[[Batch], Batch] | None = None
    """Turns rows from a compact form into what the task takes. It treats each row on its own."""
    growth: float = 1.0
    """How many times larger `expand` makes a row."""

    def __len__(self) -> int:
        return len(tensors_of(self.fields)[0])

    def __getitem__(self, index: int) -> Batch:
        rows = map_leaves(lambda field: field[index, None], self.fields)
        return map_leaves(lambda field: field[0], self.expand(rows) if self.expand else rows)

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in tensors_of(self.fields))


class ResidentReader:
    def __init__(
        self, data: Tensors, placement: Placement, batch_size: int, *, may_change: bool = False
    ) -> None:
        """Data that `may_change`, as a callback can change it, is neither copied nor read ahead."""
        self._expand = data.expand
        self._placement = placement
        self._fields = data.fields
        device = placement.device
        if not may_change and fits(data.nbytes, device):
            # Pinning it all would take as much of the host's memory again.
            upload = methodcaller("to", device) if device.type == "cuda" else placement.move
            self._fields = map_leaves(upload, data.fields)
        batch_bytes = max(data.nbytes * data.growth / len(data) * batch_size, 1)
        block_bytes = _BLOCK_BYTES * (1 if device.type == "cpu" else 16)
        self._block_steps = int(
            np.clip(block_bytes // batch_bytes, 1, 1 if may_change else _BLOCK_STEPS)
        )

    def read(self, updates: Iterable[Update], shard: Shard) -> Generator[list[Batch], None, None]:
        updates = iter(updates)
        while block := list(islice(updates, self._block_steps)):
            if shard.is_whole:
                yield from [[batch] for batch in self._gather([u.indices for u in block])]
                continue
            parts = [
                [u.indices[part] for part in shard.micro_batches(len(u.indices))] for u in block
            ]
            batches = self._gather([indices for update in parts for indices in update])
            for update in parts:
                yield list(islice(batches, len(update)))

    def close(self) -> None:
        pass

    def _gather(self, batches: list[Any]) -> Iterator[Batch]:
        """Copies, so a model that changes its input in place leaves the data alone."""
        if not batches:
            return iter(())
        index = torch.from_numpy(np.concatenate(batches))
        if not tensors_of(self._fields)[0].is_cpu:
            index = self._placement.move(index)
        block = map_leaves(lambda field: field.index_select(0, index), self._fields)
        if self._expand:
            block = self._expand(map_leaves(self._placement.move, block))
        return _split(self._placement(block), [len(batch) for batch in batches])


def _split(block: Batch, sizes: list[int]) -> Iterator[Batch]:
    if isinstance(block, Tensor):
        # With no shared version counter, a change to one batch cannot upset another's graph.
        return iter(block.unsafe_split_with_sizes(sizes))
    if isinstance(block, dict):
        return (dict(zip(block, row, strict=True)) for row in _split(tuple(block.values()), sizes))
    rows = zip(*(_split(field, sizes) for field in block), strict=True)
    return map(block._make, rows) if hasattr(block, "_make") else rows


def fits(size: int, device: torch.device) -> bool:
    if device.type != "cuda":
        return True  # host memory, or memory that the host shares
    return size < _DEVICE_SHARE * torch.cuda.mem_get_info(device)[0]
