"""The form of a sample's inputs, as JSON, from which an export makes up others like it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

_MOST_COLUMNS = 256  # up to which each has a range of its own, as columns of indices need


def specimen_of(inputs: Sequence[Any]) -> Any:
    """Of a few samples' inputs. None if they are not all numbers, in tuples and dicts."""
    try:
        return _described(inputs)
    except (KeyError, IndexError, TypeError, ValueError, RuntimeError):  # a sample may be anything
        return None


def made_up(specimen: Any, turn: int, random: np.random.Generator) -> Any:
    """A sample with the shapes of one that was seen, and values within the range of them all."""
    if isinstance(specimen, list):
        return tuple(made_up(part, turn, random) for part in specimen)
    if not isinstance(specimen.get("dtype"), str):
        return {key: made_up(part, turn, random) for key, part in specimen.items()}
    dtype, shapes = np.dtype(specimen["dtype"]), specimen["shapes"]
    ends, shape = (specimen["low"], specimen["high"]), shapes[turn % len(shapes)]
    if dtype.kind == "f":
        values = random.uniform(*ends, shape)
    else:
        low, high = np.array(ends, np.int64)
        values = random.integers(low, high, shape, endpoint=True)
    array = np.asarray(values, dtype)
    forms = {"tensor": torch.from_numpy(array), "array": array, "plain": array.tolist()}
    return forms[specimen["form"]]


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
    has_columns = arrays[0].ndim == 1 and all(shape == shapes[0] for shape in shapes)
    if has_columns and shapes[0][0] <= _MOST_COLUMNS:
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
