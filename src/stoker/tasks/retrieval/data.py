"""What is learned of each view from the training data, and how its items become batches."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from stoker.config.experiments import Split
from stoker.data.batches import Batch, Deferred
from stoker.data.resident import Tensors
from stoker.data.splits import identical_notes, split_rows
from stoker.errors import DataError
from stoker.tasks.retrieval.features import MEMORY_BYTES, Floats, Ints, Items, Kind, thinned
from stoker.tasks.retrieval.locators import PairFiles
from stoker.tasks.retrieval.model import Features, Packing, Sequences, Stories
from stoker.tasks.retrieval.pairs import PairReader, Pairs
from stoker.tasks.retrieval.spec import COOT_FRAMES, LONGEST_SEQUENCE, RetrievalData
from stoker.tasks.retrieval.tables import Columns

_MEASURED_STEPS = 100_000
_GROUPS_TO_KEEP_WHOLE = 20  # fewer are classes of a kind, of which a gallery needs all


@dataclass(frozen=True)
class Preprocessor:
    kind: Kind
    width: int
    max_steps: int
    columns: Columns | None
    mean: Floats | None = None
    deviation: Floats | None = None

    @classmethod
    def fit(cls, items: Items, max_steps: int, columns: Columns | None, standardise: bool) -> Self:
        if not standardise:
            return cls(items.kind, items.width, max_steps, columns)
        rows = np.arange(len(items)) if items.spans is None else thinned(items.spans, max_steps)[0]
        rows = np.sort(np.random.RandomState(0).permutation(rows)[:_MEASURED_STEPS])
        mean: Any = sum(block.sum(0, np.float64) for block in items.blocks(rows)) / len(rows)
        squares = sum(np.square(block - mean).sum(0) for block in items.blocks(rows))
        deviation = np.sqrt(squares / len(rows))
        deviation[deviation <= 1e-6 * np.abs(mean)] = 1  # a constant
        scaling = mean.astype(np.float32), deviation.astype(np.float32)
        return cls(items.kind, items.width, max_steps, columns, *scaling)

    @classmethod
    def from_json(cls, saved: Mapping[str, Any]) -> Self:
        columns = saved["columns"] and Columns(**saved["columns"])
        scaling = [np.array(saved[k], np.float32) for k in ("mean", "deviation") if k in saved]
        return cls(saved["kind"], saved["features"], saved["max_steps"], columns, *scaling)

    def to_json(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"kind": self.kind, "features": self.width}
        saved["max_steps"] = self.max_steps
        saved["columns"] = self.columns and self.columns._asdict()
        if self.mean is not None and self.deviation is not None:
            saved |= {"mean": self.mean.tolist(), "deviation": self.deviation.tolist()}
        return saved

    def conform(self, name: str, items: Items, *, is_paired: bool) -> Items:
        if items.width != self.width:
            raise DataError(
                f"{items.title} has {items.width:,} features, where {name} had {self.width:,} in "
                "training"
            )
        if is_paired and items.kind == "vectors" != self.kind:
            raise DataError(f"{items.title} holds vectors, where {name} had sequences in training")
        return items.as_kind(self.kind)

    def scaled(self, steps: Tensor) -> Tensor:
        """In place."""
        if self.mean is None:
            return steps
        return steps.sub_(torch.from_numpy(self.mean)).div_(torch.from_numpy(self.deviation))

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


@dataclass(frozen=True)
class Parts:
    views: dict[str, Preprocessor]
    splits: dict[str, Pairs]
    notes: list[str]


def prepare(data: RetrievalData, views: Mapping[str, Preprocessor] | None) -> Parts:
    columns = {name: view.columns for name, view in (views or {}).items()}
    read, notes = {}, []
    for name, files in data.files().items():
        reader = PairReader(files, columns, data.add_stop_frame, keep=True)
        read[name] = reader.pairs()
        notes += reader.notes
    train = read["train"]
    shared = split_rows(
        len(train),
        valid=_held(data.valid, train),
        test=_held(data.test, train),
        seed=data.split_seed,
        classes=_strata(train),
        column=train.column,
    )
    read |= {name: train.take(rows) for name, rows in shared.items()}
    for name, pairs in read.items():
        require_negatives(pairs, f"data.{name}", by_class=data.relevance == "class")
    is_coot = data.train.meta is not None
    standardise = not is_coot if data.standardise == "auto" else data.standardise
    views = views or {
        name: Preprocessor.fit(items, _max_steps(data, name), columns.get(name), standardise)
        for name, items in read["train"].views.items()
    }
    names: list[str] = [name for name in ("train", "valid", "test") if name in read]
    splits = {name: conformed(read[name], views) for name in names}
    return Parts(dict(views), splits, notes + _remarks(splits, views))


def require_negatives(pairs: Pairs, title: str, *, by_class: bool) -> None:
    """Where every item is a hit, any model would score 1."""
    remedy = "A pair needs others to be told from."
    if len(pairs) < 2:
        raise DataError(f"{title} has one pair. {remedy}")
    if not np.ptp(pairs.groups):
        raise DataError(f"the pairs of {title} all have one key, or one item. {remedy}")
    if by_class and pairs.classes is not None and not pairs.classes.any():
        raise DataError(f"the pairs of {title} are all of one class. {remedy}")


def conformed(pairs: Pairs, views: Mapping[str, Preprocessor]) -> Pairs:
    """Checked against the training data, and with its views in that order."""
    items = {name: v.conform(name, pairs.views[name], is_paired=True) for name, v in views.items()}
    return replace(pairs, views=items)


def _strata(pairs: Pairs) -> Ints | None:
    """Labels that nearly each pair has to itself would all be kept for training."""
    classes = pairs.classes
    return classes if classes is not None and 2 * (classes.max() + 1) <= len(pairs) else None


def _held(split: Split | PairFiles | None, train: Pairs) -> Split | None:
    """A plain share or fold takes whole groups, or an image would be on both sides."""
    if not isinstance(split, Split):
        return None
    if split.path is not None:
        raise DataError("write a split's own data as {views: {image: …, text: …}}")
    has_groups = _GROUPS_TO_KEEP_WHOLE <= len(np.unique(train.groups)) < len(train)
    if not has_groups or split.groups or split.latest or split.where:
        return split
    if split.folds is not None:
        return split.model_copy(update={"folds": split.folds.model_copy(update={"by": "key"})})
    return split.model_copy(update={"by": "key"})


def _max_steps(data: RetrievalData, view: str) -> int:
    if data.max_steps != "auto":
        return data.max_steps
    return COOT_FRAMES if data.train.meta and view == "video" else LONGEST_SEQUENCE


def _remarks(splits: Mapping[str, Pairs], views: Mapping[str, Preprocessor]) -> list[str]:
    remarks = []
    for name, view in views.items():
        hashes = {split: pairs.views[name].hashes for split, pairs in splits.items()}
        remarks += identical_notes(hashes, f"{name} item")
        spans = splits["train"].views[name].spans
        if spans is not None and (long := (np.diff(spans) > view.max_steps).sum()):
            remarks.append(
                f"{long:,} {name} sequence(s) are thinned to data.max_steps, {view.max_steps}."
            )
    return remarks
