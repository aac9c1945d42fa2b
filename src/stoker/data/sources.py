"""Chooses how any kind of data is turned into batches, for training and for one pass."""

import random
from collections.abc import Generator, Iterable, Iterator, Sized
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any, Protocol

import numpy as np
import torch
from torch.utils import data as torch_data

from stoker.data.batches import Batch
from stoker.data.datasets import Collate, DatasetReader, Loading, stack_samples
from stoker.data.order import EpochOrder, Order, SamplerOrder, Share, Update
from stoker.data.placement import Placement
from stoker.data.resident import ResidentReader, Tensors
from stoker.data.streams import StreamBatches
from stoker.errors import ConfigError, DataError
from stoker.state.seeds import derive_seed

_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class BatchSource(Protocol):
    """What the loop trains on."""

    @property
    def steps_per_epoch(self) -> int | None: ...

    @property
    def inexact(self) -> str | None:
        """Why a resumed run may see other batches."""

    def batches(self, start: int, stop: int) -> Generator[list[Batch], None, None]:
        """For each of these steps, this process's pieces of the update."""

    def close(self) -> None: ...


class Pass(Protocol):
    """What is evaluated. Over all processes, each sample comes once."""

    def once(self) -> Iterator[tuple[int, Batch]]:
        """This process's batches, with their numbers among all the batches."""

    def close(self) -> None: ...


class Reader(Protocol):
    def read(
        self, updates: Iterable[Update], share: Share
    ) -> Generator[list[Batch], None, None]: ...

    def close(self) -> None: ...


@dataclass(frozen=True)
class IndexedBatches:
    reader: Reader
    order: Order
    share: Share
    inexact: str | None = None

    @property
    def steps_per_epoch(self) -> int:
        return self.order.steps_per_epoch

    def batches(self, start: int, stop: int) -> Generator[list[Batch], None, None]:
        return self.reader.read(self.order.updates(start, stop), self.share)

    def once(self) -> Iterator[tuple[int, Batch]]:
        # Whole batches are dealt out, so each is the same with any number of processes.
        rank, ranks, count = self.share.rank, self.share.ranks, self.steps_per_epoch
        mine = islice(self.order.updates(0, count), rank, None, ranks)
        batches = (pieces[0] for pieces in self.reader.read(mine, Share()))
        return zip(range(rank, count, ranks), batches, strict=True)

    def close(self) -> None:
        self.reader.close()


@dataclass(frozen=True)
class Feed:
    """What all of a run's sources have in common."""

    placement: Placement
    share: Share
    seed: int
    workers: int = 0
    collate: Collate | None = None

    def training(
        self, data: Any, batch_size: int | None, *, shuffle: bool, drop_last: bool, least: int = 1
    ) -> BatchSource:
        if is_stream(data):
            return self._stream(data, batch_size, self.seed)
        order: Order
        if has_own_sampler(data):
            order = SamplerOrder(data.batch_sampler, len(data), self.seed)
        else:
            assert batch_size is not None
            order = EpochOrder(
                count_samples(data), batch_size, self.seed, shuffle, drop_last, least
            )
        if order.steps_per_epoch == 0:
            raise DataError(
                f"there is not one whole batch of {batch_size} among the {count_samples(data)} "
                "training samples. Lower `batch_size`, or turn `drop_last` off."
            )
        reader = self._reader(data, batch_size or 1, self.seed)
        return IndexedBatches(reader, order, self.share, _own_generator(dataset_of(data)))

    def evaluation(self, data: Any, batch_size: int, *, stream_of_samples: bool = False) -> Pass:
        """A loader's `shuffle` and `drop_last` are passed over: each sample is scored once."""
        seed = derive_seed(self.seed, "evaluation")
        if is_stream(data):
            of_samples = stream_of_samples or isinstance(data, torch_data.IterableDataset)
            if isinstance(data, torch_data.DataLoader) and data.drop_last:
                return self._with_collate_of(data)._stream(data.dataset, data.batch_size, seed)
            return self._stream(data, batch_size if of_samples else None, seed)
        order: Order = EpochOrder(count_samples(data), batch_size)
        if has_own_sampler(data):
            batches = data.batch_sampler
            if type(batches) is torch_data.BatchSampler:
                batches = torch_data.BatchSampler(batches.sampler, batch_size, drop_last=False)
            order = SamplerOrder(batches, len(batches), seed)
        return IndexedBatches(self._reader(data, batch_size, seed), order, self.share)

    def _stream(self, data: Any, batch_size: int | None, seed: int) -> StreamBatches:
        if isinstance(data, torch_data.DataLoader):
            batch_size = None
        if self.collate and batch_size is None:
            raise ConfigError("`collate` has no effect on a stream that yields whole batches")
        collate = self.collate or stack_samples
        return StreamBatches(data, batch_size, collate, self.placement, self.share, seed)

    def _reader(self, data: Any, batch_size: int, seed: int) -> Reader:
        dataset, collate = dataset_of(data), self._with_collate_of(data).collate
        if collate is None and (tensors := as_tensors(data)):
            return ResidentReader(tensors, self.placement, batch_size)
        loading = Loading(collate or stack_samples, self.workers)
        if isinstance(data, torch_data.DataLoader):
            context = data.multiprocessing_context
            loading = replace(loading, start_worker=data.worker_init_fn, context=context)
        return DatasetReader(dataset, self.placement, loading, seed)

    def _with_collate_of(self, data: Any) -> "Feed":
        own = data.collate_fn if isinstance(data, torch_data.DataLoader) else None
        if own is None or own is torch_data.default_collate:
            return self
        if self.collate is not None and self.collate is not own:
            raise ConfigError("the loader has a collate_fn of its own. Remove it, or `collate`.")
        return replace(self, collate=own)


def dataset_of(data: Any) -> Any:
    return data.dataset if isinstance(data, torch_data.DataLoader) else data


def as_tensors(data: Any) -> Tensors | None:
    """The data's tensors, where it is nothing but tensors."""
    dataset = dataset_of(data)
    if type(dataset) is torch_data.TensorDataset:
        return Tensors(dataset.tensors)
    return dataset if isinstance(dataset, Tensors) else None


def is_stream(data: Any) -> bool:
    """A loader that leaves batching to its data set can only be taken as it comes."""
    if isinstance(data, torch_data.DataLoader):
        unsized = not isinstance(getattr(data.batch_sampler, "sampler", data.batch_sampler), Sized)
        return unsized or is_stream(data.dataset)
    indexable = hasattr(data, "__getitem__") and isinstance(data, Sized)
    return isinstance(data, torch_data.IterableDataset) or not indexable


def count_samples(data: Any) -> int:
    return len(dataset_of(data))


def has_own_sampler(data: Any) -> bool:
    """Whether a loader does more than go through its data set, in order or shuffled."""
    if not isinstance(data, torch_data.DataLoader):
        return False
    sampler: Any = data.sampler
    if data.batch_size is None:
        return True
    if type(sampler) is torch_data.RandomSampler and sampler.replacement:
        return True
    if type(sampler) in (torch_data.RandomSampler, torch_data.SequentialSampler):
        return len(sampler) != count_samples(data)
    return type(sampler) is not torch_data.DistributedSampler  # the sharing out is done here


def loader_shuffles(loader: torch_data.DataLoader[Any]) -> bool:
    sampler = loader.sampler
    return isinstance(sampler, torch_data.RandomSampler) or getattr(sampler, "shuffle", False)


def _own_generator(dataset: Any) -> str | None:
    while isinstance(dataset, torch_data.Subset):
        dataset = dataset.dataset
    for name, value in getattr(dataset, "__dict__", {}).items():
        if isinstance(value, _GENERATORS):
            return f"the data set draws from a generator of its own, {name}"
    return None
