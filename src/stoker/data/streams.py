"""Data that can only be iterated."""

from collections.abc import Callable, Generator, Iterable, Iterator
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64

from stoker.data.batches import Batch, Collate, Placement, cut, length_of, map_leaves
from stoker.data.loaders import set_epoch
from stoker.data.order import Shard
from stoker.data.workers import stop_workers
from stoker.errors import DataError
from stoker.state.randomness import seed_host
from stoker.state.seeds import derive_seed
from stoker.state.tree import Stateful

Gather = Callable[[Any], list[Any]]
"""Every process's value."""


class StreamBatches:
    """Updates from a stream of samples or, without a `batch_size`, of ready-made batches.

    Every process reads the whole stream and keeps its shard. Nothing is read ahead, so a stream's
    own `state_dict` always stands at the step that is saved.
    """

    steps_per_epoch = None

    def __init__(
        self,
        stream: Iterable[Any],
        batch_size: int | None,
        collate: Collate,
        placement: Placement,
        shard: Shard,
        seed: int,
        gather: Gather | None = None,
    ) -> None:
        self._stream = stream
        self._batch_size = batch_size
        self._collate = collate
        self._placement = placement
        self._shard = shard
        self._seed = seed
        self._gather = gather
        self._items: Iterator[Any] | None = None
        self.passes = 0
        """Those that have ended. They are a stream's epochs."""
        self._begun: int | None = None
        self._last: tuple[int, list[Any], Iterator[Any]] | None = None  # step, its items, the rest

    @property
    def inexact(self) -> str | None:
        if isinstance(self._stream, Stateful):
            return None
        return "the stream has no state_dict and load_state_dict, so a resumed run starts it anew"

    def state_dict(self) -> Any:
        return self._stream.state_dict() if isinstance(self._stream, Stateful) else None

    def load_state_dict(self, state: Any) -> None:
        if isinstance(self._stream, Stateful):
            self._stream.load_state_dict(state)

    def begin_pass(self, passes: int) -> None:
        """Before a saved position is loaded, since `set_epoch` may rewind the stream."""
        if passes != self._begun:
            self.passes = self._begun = passes
            set_epoch(self._stream, passes)

    def batches(
        self, start: int, stop: int, micro_batch: int | None = None
    ) -> Generator[list[Batch], None, None]:
        items, shard = self._endlessly(), self._shard.cut_to(micro_batch)
        if micro_batch and self._last and self._last[0] == start:
            items = chain(*self._last[1:])
        for step in range(start, stop):
            seed_host(derive_seed(self._seed, "stream", step))
            taken = self._take(items)
            self._last = step, taken, items
            if len(taken) < (self._batch_size or 1):
                raise DataError(f"the stream ran dry after {step} of {stop} steps. Lower `steps`.")
            yield self._micro_batches(taken, shard, step)

    def once(self) -> Iterator[tuple[int, Batch]]:
        """One pass for evaluation: this process's batches, with their numbers."""
        seed_host(derive_seed(self._seed, "stream"))
        self._items = iter(self._stream)
        for number in count():
            seed_host(derive_seed(self._seed, "stream", number))
            if not (taken := self._take(self._items)):
                return
            if number % self._shard.ranks == self._shard.rank:
                yield number, self._micro_batches(taken, Shard(), number)[0]

    def close(self) -> None:
        stop_workers(self._items)

    def _take(self, items: Iterator[Any]) -> list[Any]:
        taken = list(islice(items, self._batch_size or 1))
        gather, self._gather = self._gather, None  # the first batch tells
        if gather and self._shard.ranks > 1 and len(set(gather(_digest(taken)))) > 1:
            raise DataError(
                "the stream differs between the processes. Each keeps only its shard of what it "
                "reads, so samples would be lost. Do not shard it by rank, and seed any generator "
                "of its own alike in all."
            )
        return taken

    def _endlessly(self) -> Iterator[Any]:
        empty_passes = 0
        while empty_passes < 2:  # a restored stream may stand at the very end of a pass
            empty_passes += 1
            self.begin_pass(self.passes)
            self._items = iter(self._stream)
            for item in self._items:
                empty_passes = 0
                yield item
            self.passes += 1

    def _micro_batches(self, taken: list[Any], shard: Shard, step: int) -> list[Batch]:
        if self._batch_size:
            batches = []
            for part in shard.micro_batches(len(taken)):
                seed_host(derive_seed(self._seed, "collate", step, part.start))
                batches.append(self._collate(taken[part]))
        else:
            batches = [map_leaves(_as_tensor, taken[0])]
            if shard.ranks > 1 or shard.micro_batch:
                length = length_of(batches[0])
                batches = [cut(batches[0], part, length) for part in shard.micro_batches(length)]
        return [self._placement(batch) for batch in batches]


def _digest(items: list[Any]) -> int:
    digest = xxh3_64()

    def add(leaf: Any) -> None:
        if isinstance(leaf := _as_tensor(leaf), torch.Tensor) and not leaf.is_sparse:
            leaf = leaf.flatten()[:: leaf.numel() // 64 + 1].tolist()  # a few values will do
        if isinstance(leaf, list | str | float | int):
            digest.update(ascii(leaf).encode())

    map_leaves(add, items)
    return digest.intdigest()


def _as_tensor(leaf: Any) -> Any:
    is_numeric = isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf"
    return torch.from_numpy(leaf.copy()) if is_numeric else leaf
