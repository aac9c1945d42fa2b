"""Which samples make up each update, as a function of the step, and who works on which."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple, Protocol, Self

import numpy as np
import torch

from stoker.errors import DataError
from stoker.state.randomness import seed_host
from stoker.state.seeds import derive_seed

Indices = Any  # an integer array, or a list of whatever a user's sampler yields


class Update(NamedTuple):
    step: int
    epoch: int
    indices: Indices
    repeats: Sequence[int] = ()
    """How often each has come before in this epoch, where a sampler may draw one again."""


class Order(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    def updates(self, start: int, stop: int) -> Iterator[Update]: ...


@dataclass(frozen=True)
class EpochOrder:
    """Every sample once an epoch."""

    count: int
    batch_size: int
    seed: int = 0
    shuffle: bool = False
    drop_last: bool = False
    least: int = 1
    """A last batch smaller than this joins the one before: BatchNorm cannot train on one sample."""

    @property
    def steps_per_epoch(self) -> int:
        whole, rest = divmod(self.count, self.batch_size)
        return whole if self.drop_last else max(whole + (rest >= self.least), 1)

    def updates(self, start: int, stop: int) -> Iterator[Update]:
        size, steps, samples = self.batch_size, self.steps_per_epoch, None
        for step in range(start, stop):
            epoch, position = divmod(step, steps)
            if samples is None or position == 0:
                samples = self._samples(epoch)
            takes_rest = position == steps - 1 and not self.drop_last
            end = None if takes_rest else (position + 1) * size
            yield Update(step, epoch, samples[position * size : end])

    def _samples(self, epoch: int) -> Indices:
        samples = np.arange(self.count, dtype=np.int32 if self.count < 2**31 else np.int64)
        if self.shuffle:
            # RandomState, unlike Generator, promises the same stream in every NumPy release.
            bits = np.random.PCG64(derive_seed(self.seed, "order", epoch))
            np.random.RandomState(bits).shuffle(samples)
        return samples


@dataclass(frozen=True)
class SamplerOrder:
    """A user's own batch sampler, made a function of the epoch by seeding all that it may use."""

    batches: Iterable[Sequence[Any]]
    steps_per_epoch: int
    seed: int

    def updates(self, start: int, stop: int) -> Iterator[Update]:
        updates: list[Update] = []
        for step in range(start, stop):
            epoch, position = divmod(step, self.steps_per_epoch)
            if not updates or position == 0:
                updates = list(self._epoch(epoch))
            yield updates[position]

    def _epoch(self, epoch: int) -> Iterator[Update]:
        seen: Counter[Any] = Counter()
        for step, indices in enumerate(self._draw(epoch), epoch * self.steps_per_epoch):
            repeats = []
            for index in map(str, indices):
                repeats.append(seen[index])
                seen[index] += 1
            yield Update(step, epoch, indices, repeats)

    def _draw(self, epoch: int) -> list[Sequence[Any]]:
        seed = derive_seed(self.seed, "order", epoch)
        seed_host(seed)
        with ExitStack() as borrowed:
            for sampler in (self.batches, getattr(self.batches, "sampler", None)):
                if isinstance(own := getattr(sampler, "generator", None), torch.Generator):
                    borrowed.callback(own.set_state, own.get_state())
                    own.manual_seed(seed)
                if set_epoch := getattr(sampler, "set_epoch", None):
                    set_epoch(epoch)
            batches: list[Sequence[Any]] = [list(map(_plain, batch)) for batch in self.batches]
        if len(batches) != self.steps_per_epoch:
            raise DataError(
                f"the loader's sampler gave {len(batches)} batches in epoch {epoch + 1}, but its "
                f"length is {self.steps_per_epoch}. Epochs must be equally long."
            )
        return batches


@dataclass(frozen=True)
class Shard:
    """One process's part of each update, in micro-batches."""

    rank: int = 0
    ranks: int = 1
    micro_batch: int | None = None
    least: int = 1
    """A process gets this many samples or none."""
    every_rank: bool = False

    @property
    def is_whole(self) -> bool:
        return self.ranks == 1 and self.micro_batch is None

    def cut_to(self, micro_batch: int | None) -> Self:
        return replace(self, micro_batch=micro_batch or self.micro_batch)

    def micro_batches(self, count: int) -> list[slice]:
        """Pieces are as even as can be. There are none if the samples do not go round."""
        if self.is_whole:
            return [slice(0, count)]
        if self.every_rank and count < self.ranks:
            raise DataError(
                f"this run needs a sample for each of the {self.ranks} devices, but a batch has "
                f"only {count}. Use larger batches, or drop the last one."
            )
        busy = self.ranks if self.every_rank else min(self.ranks, max(count // self.least, 1))
        if self.rank >= busy:
            return []
        shares = _evenly(slice(0, count), busy)
        if self.micro_batch is None:
            return [shares[self.rank]]
        pace = shares[0 if self.every_rank else self.rank]  # together, all make as many passes
        return _evenly(shares[self.rank], -(-(pace.stop - pace.start) // self.micro_batch))


def _evenly(whole: slice, parts: int) -> list[slice]:
    size, larger = divmod(whole.stop - whole.start, parts)
    starts = [whole.start + n * size + min(n, larger) for n in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(starts)]


def _plain(index: Any) -> Any:
    """A sampler over an array or a tensor yields its scalars."""
    return index.item() if getattr(index, "ndim", None) == 0 else index
