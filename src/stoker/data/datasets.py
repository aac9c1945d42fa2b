"""Reads a map-style Dataset, here or in workers, with the same result either way."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Set
from dataclasses import dataclass
from itertools import tee
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from stoker.data.batches import Batch, Collate, Placement, stack_samples
from stoker.data.loaders import set_epoch
from stoker.data.order import Shard, Update
from stoker.data.own_state import own_state, reach_of, reading_undone
from stoker.data.workers import WorkerStart, for_the_pipe, stop_workers, worker_context
from stoker.state.randomness import HOST_GENERATORS, seed_host
from stoker.state.randomness import Generator as HostGenerator
from stoker.state.seeds import derive_seed
from stoker.state.snapshot import Snapshot

Ticket = tuple[Update, list[slice]]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loading:
    """How samples become batches."""

    collate: Collate = stack_samples
    workers: int = 0
    start_worker: Callable[[int], None] | None = None
    context: Any = None
    prefetch: int | None = None
    """Updates that each worker reads ahead."""
    is_training: bool = False


@dataclass(frozen=True)
class Sharing:
    """What other code can change, as keys of `Reach.holdings`."""

    callbacks: Set[Any] = frozenset()
    step: Set[Any] = frozenset()
    """The model's and the task's."""


class Fetcher:
    """Gives each sample randomness of its own, from the seed, the epoch and its index.

    Seeding three generators costs more than reading a small sample. So a generator is seeded per
    sample only once it has been seen to move, and the samples that moved it are then read again.
    """

    def __init__(self, dataset: Any, loading: Loading, seed: int) -> None:
        self._dataset = dataset
        self._collate = loading.collate
        self._is_training = loading.is_training
        self.epoch: int | None = None
        self._seed = seed
        self._used: set[int] = set()
        seed_host(0)
        self._first_draws = [generator.draw() for generator in HOST_GENERATORS]

    def __getitem__(self, ticket: Ticket) -> list[Batch]:
        update, parts = ticket
        self.begin(update.epoch)
        batches = []
        for part in parts:
            samples = self._read(update, part)
            if self._collate is not stack_samples:
                seed_host(derive_seed(self._seed, "collate", update.step, part.start))
            batches.append(self._collate(samples))
        return batches

    def begin(self, epoch: int) -> None:
        if self._is_training and epoch != self.epoch:
            self.epoch = epoch
            seed_host(derive_seed(self._seed, "epoch", epoch))
            set_epoch(self._dataset, epoch)

    def _read(self, update: Update, part: slice) -> list[Any]:
        dataset, indices = self._dataset, _listed(update.indices[part])
        while True:
            seed_host(0)
            if used := [HOST_GENERATORS[number] for number in self._used]:
                repeats = update.repeats[part] if update.repeats else [0] * len(indices)
                samples = [
                    self._read_seeded(used, update.epoch, index, repeat)
                    for index, repeat in zip(indices, repeats, strict=True)
                ]
            elif read_many := getattr(dataset, "__getitems__", None):
                samples = read_many(indices)
            else:
                samples = [dataset[index] for index in indices]
            moved = {
                number
                for number, generator in enumerate(HOST_GENERATORS)
                if number not in self._used and generator.draw() != self._first_draws[number]
            }
            if not moved:
                return samples
            self._used |= moved

    def _read_seeded(self, used: list[HostGenerator], epoch: int, index: Any, repeat: int) -> Any:
        seed = derive_seed(self._seed, "sample", epoch, index, repeat)
        for generator in used:
            generator.seed(seed)
        return self._dataset[index]


class DatasetReader:
    """A worker has a copy of the data set. So workers read only while a copy is as good as it."""

    def __init__(
        self, dataset: Any, placement: Placement, loading: Loading, seed: int, sharing: Sharing
    ) -> None:
        self._fetcher = Fetcher(dataset, loading, seed)
        self._dataset, self._collate, self._sharing = dataset, loading.collate, sharing
        self._placement = placement
        self._tickets = _Tickets()
        self._loader: DataLoader[Any] | None = None
        self._is_unchanged: Callable[[], bool] | None = None
        if loading.workers:
            self._loader = DataLoader(
                self._fetcher,  # type: ignore[arg-type]
                sampler=self._tickets,
                batch_size=None,
                collate_fn=for_the_pipe,
                num_workers=loading.workers,
                prefetch_factor=loading.prefetch,
                persistent_workers=True,
                pin_memory=placement.device.type == "cuda",
                worker_init_fn=WorkerStart(loading.start_worker),
                multiprocessing_context=loading.context or worker_context(dataset),
                generator=torch.Generator().manual_seed(seed % 2**63),
            )

    def read(self, updates: Iterable[Update], shard: Shard) -> Generator[list[Batch], None, None]:
        tickets: Iterator[Ticket] = ((u, shard.micro_batches(len(u.indices))) for u in updates)
        if self._loader is not None:
            self._tickets.pending, tickets = tee(tickets)
        fetched: Iterator[list[Batch]] | None = None
        for ticket in tickets:
            if self._loader is not None and (reason := self._against_workers(ticket[0])):
                log.info("The data is read in this process, not by workers: %s.", reason)
                self.close()
                self._loader, self._tickets.pending = None, ()
            if self._loader is None:
                batches = self._fetch_here(ticket)
            else:
                fetched = iter(self._loader) if fetched is None else fetched
                batches = next(fetched)
                self._fetcher.begin(ticket[0].epoch)  # as the user's own object would be told
            yield [self._placement(batch) for batch in batches]

    def _against_workers(self, update: Update) -> str | None:
        if self._is_unchanged is not None:
            return None if self._is_unchanged() else "the data set is changed during the run"
        reach = reach_of(self._dataset, self._collate)
        holdings = reach.holdings()
        if shared := [path for key, path in holdings.items() if key in self._sharing.callbacks]:
            return f"a callback can change {shared[0]}"
        self._is_unchanged = Snapshot(reach, self._sharing.step).watch()
        return self.own_state(update)

    def own_state(self, update: Update) -> str | None:
        return own_state(self._dataset, self._collate, _listed(update.indices[:1])[0])

    def peek(self, update: Update, shard: Shard) -> list[Batch]:
        with reading_undone(self._dataset, self._collate):
            batches = self._fetch_here((update, shard.micro_batches(len(update.indices))))
        self._fetcher.epoch = None
        return [self._placement(batch) for batch in batches]

    def close(self) -> None:
        if self._loader is not None:
            stop_workers(self._loader._iterator)

    def _fetch_here(self, ticket: Ticket) -> list[Batch]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # as in a worker: the thread count changes the bits of a sum
        try:
            return self._fetcher[ticket]
        finally:
            torch.set_num_threads(threads)


def _listed(indices: Any) -> Any:
    return indices.tolist() if isinstance(indices, np.ndarray) else indices


class _Tickets:
    """A sampler whose content is set before each pass, so that the workers can stay."""

    pending: Iterable[Ticket] = ()

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self.pending)
