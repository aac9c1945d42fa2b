"""Turns a list of samples into a batch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import default_collate

from stoker.data.batches import Batch
from stoker.errors import DataError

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
        return {key: _stack([sample[key] for sample in samples]) for key in first}
    return default_collate(list(samples))
