"""Reads a map-style Dataset, here or in workers, with the same result either way."""

from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from stoker.data.batches import Batch
from stoker.data.collation import Collate, stack_samples
from stoker.data.order import Share, Update
from stoker.data.placement import Placement
from stoker.data.workers import WorkerStart, for_the_pipe, stop_workers
from stoker.state.randomness import HOST_GENERATORS, seed_host
from stoker.state.randomness import Generator as HostGenerator
from stoker.state.seeds import derive_seed

Ticket = tuple[Update, list[slice]]


@dataclass(frozen=True)
class Loading:
    """How samples become batches."""

    collate: Collate = stack_samples
    workers: int = 0
    start_worker: Callable[[int], None] | None = None
    context: Any = None
    prefetch: int | None = None
    """Updates that each worker reads ahead."""


class Fetcher:
    """Gives each sample randomness of its own, from the seed, the epoch and its index.

    Seeding three generators costs more than reading a small sample. So a generator is seeded per
    sample only once it has been seen to move, and the samples that moved it are then read again.
    """

    def __init__(self, dataset: Any, collate: Collate, seed: int) -> None:
        self._dataset = dataset
        self._collate = collate
        self._seed = seed
        self._used: set[int] = set()
        seed_host(0)
        self._first_draws = [generator.draw() for generator in HOST_GENERATORS]

    def __getitem__(self, ticket: Ticket) -> list[Batch]:
        update, parts = ticket
        pieces = []
        for part in parts:
            samples = self._read(update, part)
            if self._collate is not stack_samples:
                seed_host(derive_seed(self._seed, "collate", update.step, part.start))
            pieces.append(self._collate(samples))
        return pieces

    def _read(self, update: Update, part: slice) -> list[Any]:
        dataset, indices = self._dataset, update.indices[part]
        indices = indices.tolist() if isinstance(indices, np.ndarray) else indices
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
    def __init__(self, dataset: Any, placement: Placement, loading: Loading, seed: int) -> None:
        self._fetcher = Fetcher(dataset, loading.collate, seed)
        self._placement = placement
        self._tickets = _Tickets()
        self._loader: DataLoader[Any] | None = None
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
                multiprocessing_context=loading.context,
                generator=torch.Generator().manual_seed(seed % 2**63),
            )

    def read(self, updates: Iterable[Update], share: Share) -> Generator[list[Batch], None, None]:
        self._tickets.pending = ((update, share.pieces(len(update.indices))) for update in updates)
        fetched = map(self._fetch_here, self._tickets) if self._loader is None else self._loader
        for pieces in fetched:
            yield [self._placement(piece) for piece in pieces]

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


class _Tickets:
    """A sampler whose content is set before each pass, so that the workers can stay."""

    pending: Iterable[Ticket] = ()

    def __iter__(self) -> Iterator[Ticket]:
        return iter(self.pending)
