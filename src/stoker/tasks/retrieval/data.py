"""What is learned of each view from the training data, and how its items become batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from stoker.errors import DataError
from stoker.family.training import Batch, Deferred, Tensors
from stoker.tasks.retrieval.features import MEMORY_BYTES, Floats, Ints, Items, Kind, thinned
from stoker.tasks.retrieval.model import Features, Packing, Sequences, Stories
from stoker.tasks.retrieval.tables import Columns

_MEASURED_STEPS = 100_000


@dataclass(frozen=True)
class Preprocessor:
    """How one view's items become a model's input, in training, prediction and export alike."""

    kind: Kind
    features: int
    max_steps: int
    columns: Columns | None
    mean: list[float] | None = None
    deviation: list[float] | None = None

    @classmethod
    def fit(
        cls, items: Items, index: Ints, max_steps: int, columns: Columns | None, standardise: bool
    ) -> Self:
        """To the items at `index`."""
        if not standardise:
            return cls(items.kind, items.width, max_steps, columns)
        rows = index if items.spans is None else thinned(items.spans[index], max_steps)[0]
        rows = np.sort(np.random.RandomState(0).permutation(rows)[:_MEASURED_STEPS])
        mean: Any = sum(block.sum(0, np.float64) for block in items.blocks(rows)) / len(rows)
        squares = sum(np.square(block - mean).sum(0) for block in items.blocks(rows))
        deviation = np.sqrt(squares / len(rows))
        deviation[deviation <= 1e-6 * np.abs(mean)] = 1  # a constant
        scaling = np.array([mean, deviation], np.float32).tolist()
        return cls(items.kind, items.width, max_steps, columns, *scaling)

    @cached_property
    def scaling(self) -> tuple[Floats, Floats] | None:
        """The mean and the deviation."""
        if self.mean is None:
            return None
        return np.array(self.mean, np.float32), np.array(self.deviation, np.float32)

    def conform(self, name: str, items: Items, *, is_paired: bool) -> Items:
        if items.width != self.features:
            raise DataError(
                f"{items.title} has {items.width:,} features, where {name} had "
                f"{self.features:,} in training"
            )
        if is_paired and items.kind == "vectors" != self.kind:
            raise DataError(f"{items.title} holds vectors, where {name} had sequences in training")
        return items.as_kind(self.kind)

    def scaled(self, steps: Tensor) -> Tensor:
        """In place."""
        if self.scaling is None:
            return steps
        mean, deviation = map(torch.from_numpy, self.scaling)
        return steps.sub_(mean).div_(deviation)

    def batch(self, items: Items, index: Ints, *, is_raw: bool = False) -> Features:
        def rows(numbers: Ints) -> Tensor:
            taken = torch.from_numpy(items.fetch(numbers))
            return taken if is_raw else self.scaled(taken)

        def sequences(spans: Ints) -> Sequences:
            numbers, lengths = thinned(spans, self.max_steps)
            return Sequences(rows(numbers), Packing.of(lengths))

        if items.spans is None:
            return rows(index)
        if items.parts is None:
            return sequences(items.spans[index])
        parts = [items.parts[number] for number in index]
        packing = Packing.of(np.array([len(each) for each in parts]))
        return Stories(sequences(items.spans[index]), sequences(np.concatenate(parts)), packing)


@dataclass(frozen=True)
class Batches:
    """A data set whose batches are built whole. Without a target, a view may be short or absent."""

    views: Mapping[str, Preprocessor]
    items: Mapping[str, Items]
    target: Ints | None = None

    def __len__(self) -> int:
        return max(map(len, self.items.values()))

    def __getitem__(self, position: int) -> Deferred:
        return Deferred(self._batch, position)

    def _batch(self, index: Ints) -> Batch:
        features = []
        for name, view in self.views.items():
            own = index[index < len(self.items.get(name, ()))]
            features.append(view.batch(self.items[name], own) if len(own) else None)
        return (*features, *([] if self.target is None else [torch.from_numpy(self.target[index])]))


def dataset(
    views: Mapping[str, Preprocessor],
    items: Mapping[str, Items],
    target: Ints,
    *,
    is_trained_on: bool,
) -> Tensors | Batches:
    """Pairs of vectors are plain tensors, which can stay on the device and be stacked.

    A large gallery is read from the disk as it is needed, and leaves nothing in memory.
    """
    is_small = all(each.steps.nbytes <= MEMORY_BYTES for each in items.values())
    if all(view.kind == "vectors" for view in views.values()) and (is_trained_on or is_small):
        features = [view.batch(items[name], np.arange(len(target))) for name, view in views.items()]
        return Tensors((*features, torch.from_numpy(target)))
    if is_trained_on:  # the next epoch needs the same pages
        items = {name: each.without_store() for name, each in items.items()}
    return Batches(views, items, target)
