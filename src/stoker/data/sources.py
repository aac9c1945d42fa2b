"""Chooses how any kind of data is turned into batches, for training and for one pass."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
from torch.utils.data import BatchSampler, DataLoader, IterableDataset, default_collate

from stoker.data.batches import Batch, Collate, Placement, stack_samples, tensors_of
from stoker.data.cached import CachedDataset, CachedReader
from stoker.data.datasets import DatasetReader, Loading, Sharing
from stoker.data.huggingface import as_rows
from stoker.data.loaders import (
    as_tensors,
    count_samples,
    dataset_of,
    has_own_sampler,
    is_stream,
    only_batches_a_stream,
    picks_samples,
)
from stoker.data.order import EpochOrder, Order, SamplerOrder, Shard, Update
from stoker.data.own_state import own_randomness, reach_of
from stoker.data.resident import ResidentReader
from stoker.data.streams import Gather, StreamBatches
from stoker.errors import ConfigError, DataError
from stoker.state.reach import memory_of
from stoker.state.seeds import derive_seed


class BatchSource(Protocol):
    """What the loop trains on."""

    @property
    def steps_per_epoch(self) -> int | None: ...

    @property
    def inexact(self) -> str | None:
        """Why a resumed run may see other batches."""

    def batches(
        self, start: int, stop: int, micro_batch: int | None = None
    ) -> Generator[list[Batch], None, None]:
        """For each of these steps, this process's micro-batches of the update.

        With another `micro_batch` than it was built for, `start` may be the step last given.
        """

    def close(self) -> None: ...


class Pass(Protocol):
    """What is evaluated. Over all processes, each sample comes once."""

    def once(self) -> Iterator[tuple[int, Batch]]:
        """This process's batches, with their numbers among all the batches."""

    def close(self) -> None: ...


class Reader(Protocol):
    def read(
        self, updates: Iterable[Update], shard: Shard
    ) -> Generator[list[Batch], None, None]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class IndexedBatches:
    reader: Reader
    order: Order
    shard: Shard
    inexact: str | None = None

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    def batches(
        self, start: int, stop: int, micro_batch: int | None = None
    ) -> Generator[list[Batch], None, None]:
        return self.reader.read(self.order.updates(start, stop), self.shard.cut_to(micro_batch))

    def peek(self, step: int) -> list[Batch]:
        """That step's micro-batches, in a way that leaves the data as it is."""
        updates = self.order.updates(step, step + 1)
        if isinstance(self.reader, DatasetReader):
            return self.reader.peek(next(updates), self.shard)
        with closing(self.reader.read(updates, self.shard)) as batches:
            return next(batches)

    def size_of(self, number: int) -> int | None:
        """How many samples that batch of a pass holds, unless a sampler decides."""
        if not isinstance(order := self.order, EpochOrder):
            return None
        return min(order.batch_size, order.count - number * order.batch_size)

    def first_with_one_more(self) -> Batch:
        """Its first sample comes twice, so that padding stays the same."""
        first = next(self.order.updates(0, 1))
        indices = [*first.indices, first.indices[0]]
        is_array = isinstance(first.indices, np.ndarray)
        longer = Update(0, 0, np.array(indices) if is_array else indices)
        if isinstance(self.reader, DatasetReader):
            return self.reader.peek(longer, Shard())[0]
        with closing(self.reader.read([longer], Shard())) as batches:
            return next(batches)[0]

    def own_state(self) -> str | None:
        """Why a sample may depend on those that were read before it."""
        reader = self.reader
        return (
            reader.own_state(next(self.order.updates(0, 1)))
            if isinstance(reader, DatasetReader)
            else None
        )

    def once(self) -> Iterator[tuple[int, Batch]]:
        # Whole batches are dealt out, so each is the same with any number of processes.
        rank, ranks, count = self.shard.rank, self.shard.ranks, self.steps_per_epoch
        mine = islice(self.order.updates(0, count), rank, None, ranks)
        batches = (parts[0] for parts in self.reader.read(mine, Shard()))
        return zip(range(rank, count, ranks), batches, strict=True)

    def close(self) -> None:
        self.reader.close()


@dataclass(frozen=True)
class LoaderFactory:
    """What all of a run's sources have in common."""

    placement: Placement
    shard: Shard
    seed: int
    workers: int = 0
    collate: Collate | None = None
    gather: Gather | None = None
    sharing: Sharing = field(default_factory=Sharing)
    narrowing: Callable[[Collate, Any], Collate] | None = None
    """Makes a collate function leave out the columns of this data that are not needed."""

    def training(
        self,
        data: Any,
        batch_size: int | None,
        *,
        shuffle: bool,
        drop_last: bool,
        least: int = 1,
        every_rank: bool = False,
    ) -> BatchSource:
        """A forward pass needs `least` samples. With `every_rank`, no process may sit one out."""
        least = 1 if batch_size and batch_size < least else least
        shard = replace(self.shard, least=least, every_rank=every_rank)
        if batch_size and batch_size < least * shard.ranks:
            shard = replace(shard, least=1)  # asked for, so the model must be one that allows it
        if is_stream(data):
            directly = only_batches_a_stream(data) and not data.num_workers
            return self._stream(data, batch_size, shard, self.seed, directly=directly)
        order: Order
        if has_own_sampler(data):
            order = SamplerOrder(data.batch_sampler, len(data), self.seed)
        else:
            assert batch_size is not None
            smallest = max(least, shard.ranks) if every_rank else least
            count = count_samples(data)
            order = EpochOrder(count, batch_size, self.seed, shuffle, drop_last, smallest)
        if order.steps_per_epoch == 0:
            raise DataError(
                f"there is not one whole batch of {batch_size} among the {count_samples(data)} "
                "training samples. Lower `batch_size`, or turn `drop_last` off."
            )
        reader = self._reader(data, batch_size or 1, self.seed, training=True)
        is_users = isinstance(reader, DatasetReader)
        inexact = (
            own_randomness(reach_of(dataset_of(data), self._collate_for(data)))
            if is_users
            else None
        )
        return IndexedBatches(reader, order, shard, inexact)

    def evaluation(self, data: Any, batch_size: int, *, stream_of_samples: bool = False) -> Pass:
        """A loader keeps its batch size, but not its `shuffle` and `drop_last`."""
        seed = derive_seed(self.seed, "evaluation")
        if isinstance(data, DataLoader):
            batch_size = data.batch_size or batch_size
        if is_stream(data):
            size = batch_size if stream_of_samples or isinstance(data, IterableDataset) else None
            directly = only_batches_a_stream(data) and data.drop_last
            return self._stream(data, size, self.shard, seed, directly=directly)
        order: Order = EpochOrder(count_samples(data), batch_size)
        if picks_samples(data):
            batches = data.batch_sampler
            if type(batches) is BatchSampler:
                batches = BatchSampler(batches.sampler, batches.batch_size, drop_last=False)
            order = SamplerOrder(batches, len(batches), seed)
        return IndexedBatches(self._reader(data, batch_size, seed), order, self.shard)

    def _stream(
        self, data: Any, size: int | None, shard: Shard, seed: int, *, directly: bool
    ) -> StreamBatches:
        """`directly` reads a loader's stream in place of the loader."""
        collate = self.collate
        if directly:
            data, size, collate = as_rows(data.dataset), data.batch_size, self._collate_for(data)
        elif isinstance(data, DataLoader):
            size = None
        if collate and size is None:
            raise ConfigError("`collate` has no effect on a stream that yields whole batches")
        collate = self._narrowed(collate, data)
        return StreamBatches(data, size, collate, self.placement, shard, seed, self.gather)

    def _reader(self, data: Any, batch_size: int, seed: int, *, training: bool = False) -> Reader:
        collate = self._collate_for(data)
        if isinstance(data, CachedDataset):
            if collate is not None:
                raise ConfigError("`collate` has no effect, as this task makes its own batches")
            return CachedReader(data, self.placement, seed if training else None)
        if collate is None and (tensors := as_tensors(data)):
            may_change = any(
                memory_of(t) in self.sharing.callbacks for t in tensors_of(tensors.fields)
            )
            return ResidentReader(tensors, self.placement, batch_size, may_change=may_change)
        loading = Loading(self._narrowed(collate, data), self.workers, is_training=training)
        if isinstance(data, DataLoader):
            loading = replace(
                loading,
                start_worker=data.worker_init_fn,
                context=data.multiprocessing_context,
                prefetch=data.prefetch_factor,
            )
        return DatasetReader(dataset_of(data), self.placement, loading, seed, self.sharing)

    def _narrowed(self, collate: Collate | None, data: Any) -> Collate:
        collate = collate or stack_samples
        return self.narrowing(collate, data) if self.narrowing else collate

    def _collate_for(self, data: Any) -> Collate | None:
        if not isinstance(data, DataLoader) or data.collate_fn is default_collate:
            return self.collate
        if self.collate not in (None, data.collate_fn):
            raise ConfigError("the loader has a collate_fn of its own. Remove it, or `collate`.")
        return data.collate_fn
