"""Python objects as bytes, for another process of the same run."""

import io
import pickle
from collections.abc import Callable, Sequence
from typing import Any

import cloudpickle
import torch
from torch import Tensor


def classes_in(value: Any) -> list[type]:
    """In the same order in every process that holds such a value."""
    found: dict[type, None] = {}

    def note(part: Any) -> int | None:
        if isinstance(part, type):
            found[part] = None
        return 0 if isinstance(part, type | Tensor) else None

    _pickled(value, note)
    return sorted(found, key=lambda each: (each.__module__, each.__qualname__))


def pack(value: Any, classes: Sequence[type] = ()) -> bytes:
    """The receiver has `classes`. Sent whole, one from a script would overwrite its methods."""
    places = {id(each): place for place, each in enumerate(classes)}
    tensors: list[Tensor] = []

    def place_of(part: Any) -> int | None:
        if isinstance(part, Tensor) and id(part) not in places:
            places[id(part)] = len(places)
            tensors.append(part)
        return places.get(id(part))

    torch.save((_pickled(value, place_of), tensors), buffer := io.BytesIO(), pickle_protocol=5)
    return buffer.getvalue()


def unpack(message: bytes, classes: Sequence[type] = ()) -> Any:
    """What was on the sender's GPU arrives on this process's own."""

    def here(storage: Any, location: str) -> Any:
        return storage.cuda() if location.startswith("cuda") else storage

    rest, tensors = torch.load(io.BytesIO(message), map_location=here, weights_only=False)
    parts = [*classes, *tensors]

    class Reader(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return parts[place]

    return Reader(io.BytesIO(rest)).load()


def _pickled(value: Any, stand_in: Callable[[Any], int | None]) -> bytes:
    class Writer(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, part: Any) -> int | None:
            return stand_in(part)

    Writer(buffer := io.BytesIO()).dump(value)
    return buffer.getvalue()
