"""What a batch is, and how samples become one on the model's device.

A batch is tensors, or anything else, in nested tuples, lists, dicts and dataclasses.
"""

import copy
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence, Sized
from contextlib import suppress
from dataclasses import dataclass, is_dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import default_collate

from stoker.config.problems import unknown
from stoker.errors import ConfigError, DataError

Batch = Any


def map_leaves(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """An object that moves itself with `to`, such as a packed sequence or a graph, is a leaf."""
    if type(batch) is Tensor or isinstance(batch, PackedSequence):
        return function(batch)
    if isinstance(batch, tuple | list):
        items = [map_leaves(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if type(batch) is dict:
        return {key: map_leaves(function, item) for key, item in batch.items()}
    if (parts := parts_of(batch)) is None:
        return function(batch)
    mapped = rebuilt(batch, {key: map_leaves(function, item) for key, item in parts.items()})
    if isinstance(mapped, dict | UserDict):  # which may hold more than its items
        held = getattr(mapped, "__dict__", {})
        for name in sorted(held.keys() - parts.keys() - {"data"}):
            if held[name] is not None or not name.startswith("_"):
                held[name] = map_leaves(function, held[name])
    return mapped


def parts_of(batch: Batch) -> dict[Any, Any] | None:
    """By key, field or place. None for a leaf."""
    if isinstance(batch, Mapping):
        return dict(batch.items())
    if isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):
        return dict(enumerate(batch))
    if _is_record(batch):
        return {name: getattr(batch, name) for name in batch.__dataclass_fields__}
    return None


def rebuilt(batch: Batch, parts: dict[Any, Any]) -> Batch:
    """Another of its type, with these parts in place of its own."""
    if isinstance(batch, tuple | list):
        items = list(parts.values())
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if not isinstance(batch, Mapping):
        twin = copy.copy(batch)
        for name, part in parts.items():
            object.__setattr__(twin, name, part)
        return twin
    if type(batch) is dict:
        return parts
    if isinstance(batch, dict | UserDict):  # a copy of any other would share its items
        with suppress(TypeError):  # it is read-only
            twin = copy.copy(batch)
            for key, part in parts.items():
                twin[key] = part
            if isinstance(twin, dict) and (held := getattr(twin, "__dict__", None)):
                held.update({key: parts[key] for key in held if key in parts})
            return twin
    with suppress(TypeError):
        return type(batch)(parts)  # type: ignore[call-arg]
    return parts


def _is_record(batch: Batch) -> bool:
    return is_dataclass(batch) and not isinstance(batch, type) and not hasattr(batch, "to")


def tensors_of(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []
    map_leaves(lambda leaf: found.append(leaf) if isinstance(leaf, Tensor) else None, batch)
    return found


def at_own_start(batch: Batch) -> Batch:
    """Copies a GPU's slices. Where one starts decides which kernel it gets, and so the rounding."""

    def copied(leaf: Any) -> Any:
        is_plain = type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested
        is_slice = is_plain and leaf.is_cuda and leaf.nbytes != leaf.untyped_storage().nbytes()
        return leaf.clone() if is_slice else leaf

    return map_leaves(copied, batch) if torch.cuda.is_initialized() else batch


def copy_into(target: Tensor, values: Tensor) -> Tensor:
    """`copy_`, for an expanded target too: that has one place for many values."""
    once = tuple(slice(None if stride else 1) for stride in target.stride())
    target[once].copy_(values[once])
    return target


def inputs_and_target(batch: Batch) -> tuple[Batch, Any]:
    """A tuple's last item is the target, and so is a dict's `target`."""
    if isinstance(batch, tuple | list) and len(batch) > 1:
        return batch[:-1], batch[-1]
    if isinstance(batch, Mapping) and "target" in batch:
        return {key: item for key, item in batch.items() if key != "target"}, batch["target"]
    found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else "a single item"
    raise DataError(
        f"the data has no target, only {found}. Give (inputs, target) or a dict with 'target' "
        "or 'labels', or write a stoker.Task for a loss that needs none."
    )


def has_target(batch: Batch) -> bool:
    if isinstance(batch, Mapping):
        return "target" in batch
    return isinstance(batch, tuple | list) and len(batch) > 1


def call(model: Callable[..., Any], inputs: Batch) -> Any:
    """A tuple holds positional inputs, and a dict keywords."""
    try:
        if isinstance(inputs, tuple | list) and not isinstance(inputs, PackedSequence):
            return model(*inputs)
        return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)
    except RuntimeError as error:
        if "type" in str(error) and not all(t.is_floating_point() for t in tensors_of(inputs)):
            error.add_note("Integer inputs stay integers. For floats, set input_dtype: float32.")
        raise


def length_of(batch: Batch) -> int:
    """The number of samples in a ready-made batch. Below its top level, a list is ragged data."""
    fields = (parts_of(batch) or {0: batch}).values()
    for field in fields:
        if isinstance(field, Tensor) and field.ndim:
            return len(field)
    for field in fields:
        if isinstance(field, Mapping) or _is_record(field):
            return length_of(field)
        if isinstance(field, Sized) and not isinstance(field, Tensor | str):
            return len(field)
    raise DataError("cannot tell how many samples a batch holds: it has no tensor and no list")


def cut(batch: Batch, part: slice, length: int) -> Batch:
    """Some of the samples of a ready-made batch. What is the same for all of them stays."""

    def cut_field(field: Any) -> Any:
        if isinstance(field, Mapping) or _is_record(field):
            return cut_fields(field)
        if field is None or isinstance(field, str | float | int) or getattr(field, "ndim", 1) == 0:
            return field
        is_nested = isinstance(field, tuple | list) and not isinstance(field, PackedSequence)
        if is_nested and (len(field) != length or hasattr(field, "_fields")) and tensors_of(field):
            return cut_fields(field)
        if not (hasattr(field, "__getitem__") and isinstance(field, Sized)) or len(field) != length:
            raise DataError(
                f"cannot share out a batch of {length} samples, as one field, a "
                f"{type(field).__name__}, does not hold that many along its first axis. "
                "Let the stream yield samples, and set `collate`."
            )
        return field[part]  # type: ignore[index]

    def cut_fields(fields: Any) -> Any:
        parts = parts_of(fields) or {}
        return rebuilt(fields, {key: cut_field(field) for key, field in parts.items()})

    return cut_fields(batch) if isinstance(batch, tuple | list) else cut_field(batch)


Collate = Callable[[list[Any]], Batch]


class Ragged(dict[str, Any]):
    """A part of a sample whose size varies, such as its boxes. A batch holds a list of them."""


class Deferred(NamedTuple):
    """Stands for a sample of a data set that builds each batch as a whole."""

    build: Callable[[NDArray[np.int64]], Batch]
    position: int


def stack_samples(samples: list[Any]) -> Batch:
    """As torch's default_collate, but tuples stay tuples, and NumPy samples are stacked at once."""
    if isinstance(first := samples[0], Deferred):
        return first.build(np.array([sample.position for sample in samples], np.int64))
    try:
        return _stack(samples)
    except (KeyError, RuntimeError, TypeError, ValueError) as error:
        reason = f"some lack the key {error}" if isinstance(error, KeyError) else error
        raise DataError(
            f"cannot stack the samples into a batch: {reason}. If they differ in size, or are not "
            "arrays, set `collate` to a function that turns a list of samples into a batch."
        ) from error


def _stack(samples: Sequence[Any]) -> Batch:
    first = samples[0]
    if type(first) is Tensor:
        return torch.stack(samples)  # type: ignore[arg-type]
    if type(first) is tuple:
        return tuple(map(_stack, zip(*samples, strict=True)))
    if isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc":
        array = np.array(samples, order="C")
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    if isinstance(first, Ragged):
        return list(samples)
    if isinstance(first, Mapping):
        return rebuilt(first, {key: _stack([sample[key] for sample in samples]) for key in first})
    if _is_record(first):
        names = first.__dataclass_fields__
        return rebuilt(first, {n: _stack([getattr(each, n) for each in samples]) for n in names})
    return default_collate(list(samples))


_LARGE_BYTES = 1 << 20


@dataclass(frozen=True)
class Placement:
    """Floats take the model's dtype and integers stay, unless the config names a dtype."""

    device: torch.device
    floats: torch.dtype = torch.float32
    input_dtype: Any = None
    target_dtype: Any = None
    labelled: bool = True

    def __call__(self, batch: Batch) -> Batch:
        if self.input_dtype is None and self.target_dtype is None:
            return map_leaves(self._place, batch)
        if not (self.labelled and has_target(batch)):
            return self._cast(batch, self.input_dtype, "input_dtype")
        inputs, target = inputs_and_target(batch)
        inputs = self._cast(inputs, self.input_dtype, "input_dtype")
        target = self._cast(target, self.target_dtype, "target_dtype")
        if isinstance(inputs, dict):
            return rebuilt(batch, {**inputs, "target": target})
        return rebuilt(batch, dict(enumerate((*inputs, target))))

    def unlabelled(self) -> Self:
        return replace(self, labelled=False)

    def move(self, tensor: Tensor) -> Tensor:
        """The host does not wait for the copy, and a large one runs beside the GPU's other work.

        Only CUDA allows it: MPS would read the source once it is freed (pytorch/pytorch#189690).
        """
        if self.device.type != "cuda" or not tensor.is_cpu or tensor.layout != torch.strided:
            lacks_doubles = self.device.type == "mps" and tensor.dtype == torch.float64
            return tensor.to(self.device, torch.float32 if lacks_doubles else None)
        pinned = (tensor.contiguous() if 0 in tensor.stride() else tensor).pin_memory()
        if tensor.nbytes < _LARGE_BYTES:
            return pinned.to(self.device, non_blocking=True)
        working = torch.cuda.current_stream(self.device)
        with torch.cuda.stream(self._copying):
            moved = pinned.to(self.device, non_blocking=True)
        working.wait_stream(self._copying)
        moved.record_stream(working)
        return moved

    @cached_property
    def _copying(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self.device)

    def _cast(self, fields: Batch, dtypes: Any, key: str) -> Batch:
        if isinstance(dtypes, dict):
            parts = {} if isinstance(fields, tuple | list) else parts_of(fields) or {}
            names = list(parts)
            if strays := dtypes.keys() - names:
                raise ConfigError(f"{key}: {unknown('field', min(strays), names)}")
            return rebuilt(fields, {n: self._cast(parts[n], dtypes.get(n), key) for n in names})
        if isinstance(dtypes, list):
            fields = fields if isinstance(fields, tuple | list) else (fields,)
            if len(fields) != len(dtypes):
                raise ConfigError(f"{key} lists {len(dtypes)} dtypes for {len(fields)} fields")
            return tuple(self._cast(*pair, key) for pair in zip(fields, dtypes, strict=True))
        dtype = getattr(torch, dtypes) if dtypes else None
        return map_leaves(lambda leaf: self._place(leaf, dtype), fields)

    def _place(self, leaf: Any, dtype: torch.dtype | None = None) -> Any:
        if not isinstance(leaf, Tensor):  # such as a graph that knows how to move itself
            return leaf.to(self.device) if callable(getattr(leaf, "to", None)) else leaf
        dtype = dtype or (self.floats if leaf.is_floating_point() else leaf.dtype)
        if leaf.dtype == dtype and leaf.device == self.device:
            return leaf
        if self.device.type == "cuda":
            leaf = self.move(leaf)
        return leaf.to(self.device, dtype)


def cloned(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
