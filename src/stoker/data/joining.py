"""The results of many batches as one, each tensor joined along the axis that counts its samples."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from stoker.data.batches import length_of, parts_of, rebuilt, tensors_of
from stoker.errors import DataError

Trial = Callable[[], Any]
"""The first batch's result with one sample more or less, or None if that cannot be had."""


class Joined:
    """Tuples, mappings and dataclasses keep their type. A list holds an item for each sample.

    What is not by sample, such as a scalar or a model's cache, comes once for each batch.
    """

    def __init__(self) -> None:
        self._form: Any = None
        self._fields: dict[Any, Joined] = {}
        self._parts: list[Any] = []
        self._shapes: list[tuple[int, ...]] = []
        self._counts: list[int] = []

    def __bool__(self) -> bool:
        return bool(self._counts)

    def add(self, value: Any, count: int) -> None:
        """What came of a batch of `count` samples."""
        self._counts.append(count)
        if (fields := _fields_of(value)) is not None:
            if self._form is None:
                self._form = rebuilt(value, dict.fromkeys(fields))
            for key, field in fields.items():
                self._fields.setdefault(key, Joined()).add(field, count)
            return
        self._parts.append(value)
        if isinstance(value, Tensor | np.ndarray):
            self._shapes.append(tuple(value.shape))
            self._compact()

    def merge(self, other: Self) -> None:
        self._form = other._form if self._form is None else self._form
        for key, field in other._fields.items():
            self._fields.setdefault(key, Joined()).merge(field)
        self._parts += other._parts
        self._shapes += other._shapes
        self._counts += other._counts

    def whole(self, trial: Trial = lambda: None, *, is_field: bool = False) -> Any:
        if self._form is not None:
            fields = self._fields.items()
            wholes = {k: v.whole(partial(_field, trial, k), is_field=True) for k, v in fields}
            return rebuilt(self._form, wholes)
        if len(self._shapes) == len(self._counts):
            return self._tensors(self._batch_axis(trial, is_field))
        if not all(isinstance(part, list | tuple) for part in self._parts):
            return None if all(part is None for part in self._parts) else self._parts
        if not self._are_heads(trial):
            return [sample for part in self._parts for sample in part]
        heads = Joined()
        for part, count in zip(self._parts, self._counts, strict=True):
            heads.add(tuple(part), count)
        return heads.whole(trial)

    def _compact(self) -> None:
        """Keeps the parts few: each would stop the allocator from reusing a batch's activations."""
        while len(self._parts) > 1:
            older, newer = self._parts[-2:]
            are_rows = all(isinstance(part, Tensor) and part.ndim for part in (older, newer))
            if not (are_rows and older.shape[1:] == newer.shape[1:] and len(older) <= len(newer)):
                return
            self._parts[-2:] = [torch.cat([older, newer])]

    def _batches(self) -> Iterator[Any]:
        """The tensors as they were added."""
        shapes = iter(self._shapes)
        for part in self._parts:
            if not (shape := next(shapes)):
                yield part
                continue
            yield part[: (stop := shape[0])]
            while stop < len(part):
                yield part[stop : (stop := stop + next(shapes)[0])]

    def _batch_axis(self, trial: Trial, is_field: bool) -> int | None:
        ndim = max(map(len, self._shapes))
        seen = [
            pair for pair in zip(self._shapes, self._counts, strict=True) if len(pair[0]) == ndim
        ]
        fits = [axis for axis in range(ndim) if all(shape[axis] == n for shape, n in seen)]
        is_plain = fits == [0] and not is_field and self._counts[0] > 1
        is_shown = len(fits) == 1 and len({count for _, count in seen}) > 1
        if len(self._counts) == 1 or is_plain or is_shown or not ndim:
            return fits[0] if fits else 0
        if not isinstance(other := trial(), Tensor | np.ndarray):
            return fits[0] if fits else 0
        if other.ndim > ndim:  # squeeze() took the axis from batches of one
            return -1
        sizes = enumerate(zip(self._shapes[0], other.shape, strict=False))
        changed = [axis for axis, (before, after) in sizes if before != after]
        return next(iter([axis for axis in changed if axis in fits] or changed), None)

    def _tensors(self, axis: int | None) -> Any:
        """An `axis` of -1 is a new first one."""
        parts = list(self._batches())
        if axis is None:
            return parts[0] if all(_are_equal(parts[0], part) for part in parts) else parts
        # A model that ends in squeeze() takes the axis from a last batch of one.
        ndim = max(1, *(part.ndim + (axis < 0) for part in parts))
        axis = max(axis, 0)
        parts = [p if p.ndim == ndim else p[(*[slice(None)] * axis, None)] for p in parts]
        if len({part.shape[:axis] + part.shape[axis + 1 :] for part in parts}) > 1:
            return [sample for part in parts for sample in _library(part).moveaxis(part, axis, 0)]
        return _library(parts[0]).concatenate(parts, axis)

    def _are_heads(self, trial: Trial) -> bool:
        """Whether the lists hold several outputs, each of them for the whole batch."""
        lengths = set(map(len, self._parts))
        if len(lengths) > 1 or not all(isinstance(x, Tensor) for p in self._parts for x in p):
            return False
        if lengths != set(self._counts):
            return lengths != {0}
        pairs = zip(self._parts, self._counts, strict=True)
        may_be = len(self._parts) > 1 and all(n in x.shape for part, n in pairs for x in part)
        return may_be and isinstance(other := trial(), list) and {len(other)} == lengths


def count_of(batch: Any) -> int:
    """Its samples, or 0 if that cannot be told."""
    try:
        return len(batch) if type(batch) is list and not tensors_of(batch) else length_of(batch)
    except DataError:
        return 0


def _fields_of(value: Any) -> dict[Any, Any] | None:
    is_text = type(value) is tuple and {type(item) for item in value} == {str}
    return None if is_text or isinstance(value, list) else parts_of(value)


def _field(trial: Trial, key: Any) -> Any:
    return (parts_of(trial()) or {}).get(key)


def _library(values: Any) -> Any:
    return torch if isinstance(values, Tensor) else np


def _are_equal(one: Any, other: Any) -> bool:
    return one.shape == other.shape and bool((one == other).all())
