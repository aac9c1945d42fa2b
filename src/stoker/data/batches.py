"""What a batch is: tensors, or anything else, in nested tuples, lists and dicts."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from stoker.errors import DataError

Batch = Any


def map_leaves(function: Callable[[Any], Any], batch: Batch) -> Batch:
    if isinstance(batch, tuple | list):
        items = [map_leaves(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if isinstance(batch, Mapping):
        return {key: map_leaves(function, item) for key, item in batch.items()}
    return function(batch)


def tensors_of(batch: Batch) -> list[Tensor]:
    found: list[Tensor] = []
    map_leaves(lambda leaf: found.append(leaf) if isinstance(leaf, Tensor) else None, batch)
    return found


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
    if isinstance(inputs, tuple | list):
        return model(*inputs)
    return model(**inputs) if isinstance(inputs, Mapping) else model(inputs)


def length_of(batch: Batch) -> int:
    """The number of samples in a ready-made batch. Below its top level, a list is ragged data."""
    fields = list(batch.values()) if isinstance(batch, Mapping) else batch
    first = fields[0] if isinstance(fields, tuple | list) else fields
    return length_of(first) if isinstance(first, Mapping) else len(first)


def cut(batch: Batch, part: slice, length: int) -> Batch:
    """Some of the samples of a ready-made batch."""

    def cut_field(field: Any) -> Any:
        if isinstance(field, Mapping):
            return {key: cut_field(item) for key, item in field.items()}
        if not isinstance(field, Tensor | list | tuple) or getattr(field, "ndim", 1) == 0:
            return field
        if len(field) != length:
            raise DataError(
                f"cannot share out a batch whose fields hold {length} and {len(field)} samples. "
                "Let the stream yield samples, and set `collate`."
            )
        return field[part]

    if isinstance(batch, tuple | list):
        return tuple(cut_field(field) for field in batch)
    return cut_field(batch)
