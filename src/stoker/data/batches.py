"""What a batch is: tensors, or anything else, in nested tuples, lists, dicts and dataclasses."""

import copy
from collections.abc import Callable, Mapping, Sized
from dataclasses import is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stoker.errors import DataError

Batch = Any


def map_leaves(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """An object that moves itself with `to`, such as a packed sequence or a graph, is a leaf."""
    if type(batch) is Tensor or isinstance(batch, PackedSequence):
        return function(batch)
    if isinstance(batch, tuple | list):
        items = [map_leaves(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, item) for key, item in batch.items()}
    if _is_record(batch):
        mapped = copy.copy(batch)
        for name in batch.__dataclass_fields__:
            object.__setattr__(mapped, name, map_leaves(function, getattr(batch, name)))
        return mapped
    return function(batch)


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
        f"the data has no target, only {found}. Give (inputs, target) or a dict with a 'target' "
        "key, or write a stoker.Task for a loss that needs none."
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
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    fields = fields if isinstance(fields, tuple | list) else [fields]
    for field in fields:
        if isinstance(field, Tensor) and field.ndim:
            return len(field)
    for field in fields:
        if isinstance(field, Mapping):
            return length_of(field)
        if isinstance(field, Sized) and not isinstance(field, Tensor | str):
            return len(field)
    raise DataError("cannot tell how many samples a batch holds: it has no tensor and no list")


def cut(batch: Batch, part: slice, length: int) -> Batch:
    """Some of the samples of a ready-made batch. What is the same for all of them stays."""

    def cut_field(field: Any) -> Any:
        if isinstance(field, Mapping):
            return {key: cut_field(item) for key, item in field.items()}
        if field is None or isinstance(field, str | float | int) or getattr(field, "ndim", 1) == 0:
            return field
        if type(field) in (tuple, list) and len(field) != length and tensors_of(field):
            return type(field)(map(cut_field, field))
        if not (hasattr(field, "__getitem__") and isinstance(field, Sized)) or len(field) != length:
            raise DataError(
                f"cannot share out a batch of {length} samples, as one field, a "
                f"{type(field).__name__}, does not hold that many along its first axis. "
                "Let the stream yield samples, and set `collate`."
            )
        return field[part]  # type: ignore[index]

    if isinstance(batch, tuple | list):
        items = [cut_field(field) for field in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
    return cut_field(batch)
