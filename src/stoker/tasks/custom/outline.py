"""What can be seen of the training data without going through a data set."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset

from stoker.family.training import (
    dataset_of,
    has_columns,
    has_own_sampler,
    has_target,
    is_arrow,
    is_stream,
    label_names,
)
from stoker.tasks.custom.data import (
    inputs_and_labels,
    integer_targets,
    is_whole,
    label_range,
    listed_classes,
    targets_of,
)

_MOST_COLUMNS = 256  # up to which each has a range of its own, as columns of indices need


def specimen_of(inputs: Sequence[Any]) -> Any:
    """Of a few samples' inputs. None if they are not all numbers, in tuples and dicts."""
    try:
        return _described(inputs)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError):  # a sample may be anything
        return None


def _described(values: Sequence[Any]) -> Any:
    first = values[0]
    if isinstance(first, tuple):
        return [_described(parts) for parts in zip(*values, strict=True)]
    if isinstance(first, Mapping):
        return {str(key): _described([value[key] for value in values]) for key in first}
    if not isinstance(first, Tensor | np.ndarray | np.generic | list | int | float):
        raise TypeError
    arrays = [each.numpy(force=True) if isinstance(each, Tensor) else each for each in values]
    arrays = [np.nan_to_num(each, posinf=0, neginf=0) for each in arrays]
    if arrays[0].dtype.kind not in "biuf":
        raise TypeError
    shapes = [list(array.shape) for array in arrays]
    is_table = arrays[0].ndim == 1 and all(shape == shapes[0] for shape in shapes)
    if is_table and shapes[0][0] <= _MOST_COLUMNS:
        seen = np.stack(arrays)
    else:
        seen = np.array([end for a in arrays if a.size for end in (a.min(), a.max())])
    is_array = isinstance(first, np.ndarray | np.generic)
    return {
        "form": "tensor" if isinstance(first, Tensor) else "array" if is_array else "plain",
        "dtype": arrays[0].dtype.name,
        "shapes": shapes,
        "low": seen.min(0).tolist(),
        "high": seen.max(0).tolist(),
    }


_BLOCK = 1 << 22  # labels, counted at once
_LOOKED_AT = 4  # samples
_MOST_CLASSES = 1_000_000  # beyond this, integer targets are amounts


@dataclass(frozen=True)
class Outline:
    facts: dict[str, Any] = field(default_factory=dict)
    target_shape: list[int] | None = None
    """Of one sample's target."""
    whole_numbers: bool = False
    specimen: Any = None
    """The form of the inputs."""
    label_counts: list[int] = field(default_factory=list)
    """By class, over all positions of the training targets, where those are at hand."""
    ones: list[int] = field(default_factory=list)
    """By column, where the target is a row of 0 and 1."""
    columns: list[str] = field(default_factory=list)
    """Of rows that have `labels`, or that may hold more than the model takes."""
    has_fractions: bool = False
    """Whether the targets take more values than two smoothed labels would."""

    @classmethod
    def of(cls, train: Any, whole: Any) -> Self:
        """`whole` is the data before any split was taken from it, and so has every class."""
        if is_stream(train):
            return cls()
        dataset = dataset_of(train)
        if has_own_sampler(train):
            places = next(iter(train.batch_sampler))[:_LOOKED_AT]
        else:  # spread out, as samples may be sorted by their length
            places = sorted({n * len(dataset) // _LOOKED_AT for n in range(_LOOKED_AT)})
        samples = [dataset[place] for place in places]
        is_named = has_columns(train) or label_names(samples[0])
        columns = list(map(str, samples[0])) if is_named else []
        return replace(cls._of_samples(samples, train, whole), columns=columns)

    @classmethod
    def _of_samples(cls, samples: list[Any], train: Any, whole: Any) -> Self:
        inputs, targets = zip(*map(_parts, samples), strict=True)
        target, specimen = targets[0], specimen_of(inputs)
        facts = {"num_samples": len(dataset_of(train))} | _input_facts(inputs[0])
        if not isinstance(target, Tensor | np.ndarray | np.number | np.bool_ | int | float):
            return cls(facts, specimen=specimen)
        if not isinstance(target, Tensor) and np.asarray(target).dtype.kind not in "biuf":
            return cls(facts, specimen=specimen)
        target = target if isinstance(target, Tensor) else torch.tensor(np.asarray(target))
        facts["out_features"] = target.shape[-1] if target.ndim else 1
        if is_whole(target) and target.numel() == 1:
            facts |= _class_facts(train, whole)
        outline = cls(facts, list(target.shape), is_whole(target), specimen, *_counts(train))
        seen = {*chain(*(np.ravel(torch.as_tensor(each).tolist())[:100] for each in targets))}
        return replace(outline, has_fractions=sum(0 < value < 1 for value in seen) > 2)

    def counted(self, *, by_label: bool, ignored: int | None) -> dict[str, Any]:
        """The facts from which a loss balances its classes."""
        if self.ones and (by_label or not self.whole_numbers):
            return {"class_counts": self.ones, "multilabel": True}
        counts = self.facts.get("class_counts", self.label_counts)
        if ignored == len(counts) - 1:  # such as 255, which is no class
            counts = np.trim_zeros(counts[:-1], "b")
        return {"class_counts": counts}

    @property
    def has_labels(self) -> bool:
        """In place of a `target`."""
        return bool(label_names(dict.fromkeys(self.columns, 0)))

    @property
    def has_one_target(self) -> bool:
        return self.target_shape in ([], [1])


def _counts(train: Any) -> tuple[list[int], list[int]]:
    targets = targets_of(train)
    if targets is None and (listed := listed_classes(train)) is not None:
        targets = torch.from_numpy(listed.astype(np.int64)) if listed.dtype.kind != "U" else None
    if targets is None or targets.is_complex() or not 0 <= targets.max().item() < _MOST_CLASSES:
        return [], []
    # The first sample rules most amounts out.
    if not is_whole(targets) and any(((t != 0) & (t != 1)).any() for t in (targets[0], targets)):
        return [], []
    blocks = targets.flatten().split(_BLOCK)
    size = max(int(targets.max()) + 1, 2)
    counts = torch.stack([each[each >= 0].long().bincount(minlength=size) for each in blocks]).sum(
        0
    )
    is_table = targets.ndim == 2 and targets.shape[1] > 1 and size == 2
    return counts.tolist(), (targets == 1).sum(0).tolist() if is_table else []


def _parts(sample: Any) -> tuple[Any, Any]:
    """The inputs, as they would be given to `predict`, and the target."""
    inputs, target = inputs_and_labels(sample)
    if isinstance(inputs, Mapping) or not has_target(sample):
        return inputs, target
    return (inputs[0] if len(inputs) == 1 else tuple(inputs)), target


def _input_facts(inputs: Any) -> dict[str, int]:
    """Of the first input."""
    while isinstance(inputs, Mapping | tuple | list) and inputs:
        inputs = next(iter(inputs.values() if isinstance(inputs, Mapping) else inputs))
    shape = tuple(getattr(inputs, "shape", ()))
    if not shape:
        return {}
    return {"in_features": shape[-1]} | ({"in_channels": shape[0]} if len(shape) > 1 else {})


def _class_facts(train: Any, whole: Any) -> dict[str, Any]:
    labels, ends = integer_targets(train), label_range([whole])
    if labels is not None and ends is not None:
        if ends[1] >= _MOST_CLASSES or ends[1] < 0:
            return {}
        counted = labels[labels >= 0].long()  # a negative label is one to ignore
        counts = counted.bincount(minlength=ends[1] + 1).tolist()
        return {"num_classes": len(counts), "class_counts": counts}
    dataset = dataset_of(whole)
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    classes = getattr(dataset, "classes", None)  # torchvision's convention
    if is_arrow(dataset) and (names := label_names(dataset.features)):
        classes = getattr(dataset.features[names[0]], "names", None)
    return {"num_classes": len(classes)} if isinstance(classes, list | tuple) else {}
