"""Arrays, tensors and data frames as tensors, with columns and labels bound by name."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.data.batches import tensors_of
from stoker.data.resident import Tensors
from stoker.errors import DataError
from stoker.state.weights import read_tensors

TARGET = "target"


@dataclass
class Vocabulary:
    """Filled by the training data, and binding on all that comes after."""

    columns: dict[str, list[str]] = field(default_factory=dict)
    """For each field that came as a data frame."""
    classes: list[str] | None = None
    """Where the target came as text."""


class Zipped:
    """Fields of which some are ragged, as a map-style data set."""

    def __init__(self, fields: tuple[Any, ...] | dict[str, Any], length: int) -> None:
        self.fields = fields
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        if isinstance(self.fields, dict):
            return {key: items[index] for key, items in self.fields.items()}
        return tuple(items[index] for items in self.fields)


def convert(data: Any, vocabulary: Vocabulary, *, labelled: bool, fit: bool = False) -> Any:
    """`Tensors` for data that is held in memory. Data sets, loaders and streams pass through."""
    if isinstance(data, str | Path):
        data = _read_arrays(Path(data), labelled)
    if is_frame(data) and labelled and TARGET in data.columns:
        data = (data[[name for name in data.columns if name != TARGET]], data[TARGET])
    if type(data) is list and labelled and 1 < len(data) < 9 and _are_fields(data):
        data = tuple(data)
    converter = _Converter(vocabulary, fit)
    if isinstance(data, Mapping):
        fields: Any = {key: converter.field(item, str(key)) for key, item in data.items()}
    elif isinstance(data, tuple):
        names = [*map(str, range(len(data)))]
        names[-1:] = [TARGET] if labelled and len(data) > 1 else names[-1:]
        fields = tuple(converter.field(*pair) for pair in zip(data, names, strict=True))
    elif hasattr(data, "__array__") or is_frame(data) or _is_nested_numbers(data):
        fields = converter.field(data, "0")
    elif hasattr(data, "__getitem__") or hasattr(data, "__iter__"):
        return data
    else:
        raise DataError(f"expected arrays, a Dataset or a stream, not a {type(data).__name__}")
    return _together(fields)


def is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def _together(fields: Any) -> Any:
    parts = list(fields.values()) if isinstance(fields, dict) else fields
    parts = [parts] if isinstance(fields, Tensor | list) else parts
    ragged = [part for part in parts if isinstance(part, list)]
    regular = tensors_of([part for part in parts if not isinstance(part, list)])
    lengths = [*map(len, regular), *map(len, ragged)]
    if len(set(lengths)) > 1:
        raise DataError(f"the data's fields differ in their number of samples: {lengths}")
    if not any(lengths):
        raise DataError("the data is empty")
    if isinstance(fields, list):
        return fields
    return Zipped(fields, lengths[0]) if ragged else Tensors(fields)


@dataclass(frozen=True)
class _Converter:
    vocabulary: Vocabulary
    fit: bool

    def field(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: self.field(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, tuple) and all(
            hasattr(item, "shape") and item.shape for item in value
        ):
            return tuple(self.field(item, f"{name}.{n}") for n, item in enumerate(value))
        if isinstance(value, Tensor) and value.ndim:
            return value.detach()
        if hasattr(value, "toarray"):
            raise DataError(
                f"{_title(name)} is a sparse matrix. Pass its .toarray(), or a Dataset."
            )
        try:
            array = self._frame(value, name) if is_frame(value) else np.asarray(value)
        except ValueError as error:
            if isinstance(error, DataError):
                raise
            return list(value)  # ragged, for `collate` to deal with
        if array.ndim == 0:
            raise DataError(f"{_title(name)} is a single value, not one for each sample")
        if array.dtype.kind in "biufc":
            return _tensor(array)
        if name == TARGET and all(isinstance(label, str) for label in array.flat):
            return self._class_numbers(array)
        return list(value) if type(value) is list else _tensor(_numbers(array, _title(name)))

    def _frame(self, frame: Any, name: str) -> Any:
        by_name = {str(column): column for column in frame.columns}
        if self.fit:
            self.vocabulary.columns[name] = list(by_name)
        wanted = self.vocabulary.columns.get(name, list(by_name))
        if len(by_name) < len(frame.columns):
            raise DataError(f"{_title(name)} has two columns of the same name")
        if missing := [column for column in wanted if column not in by_name]:
            raise DataError(f"{_title(name)} lacks the columns {missing}, which training had")
        columns = [np.asarray(frame[by_name[column]]) for column in wanted]
        if name == TARGET and len(columns) == 1 and columns[0].dtype.kind not in "biuf":
            return columns[0]
        numbers = [
            _numbers(values, f"the column {key!r}")
            for key, values in zip(wanted, columns, strict=True)
        ]
        table = np.stack(numbers, axis=1)
        # Integer columns are quantities. For an embedding's indices there is `input_dtype`.
        return table if name == TARGET or table.dtype.kind == "f" else table.astype(np.float64)

    def _class_numbers(self, labels: Any) -> Tensor:
        found, places = np.unique(labels.astype(str), return_inverse=True)
        if self.fit:
            self.vocabulary.classes = found.tolist()
        known = self.vocabulary.classes or []
        if strays := [label for label in found.tolist() if label not in known]:
            raise DataError(f"unknown label {strays[0]!r}. The training labels are {known}.")
        numbers = np.searchsorted(known, found)
        return _tensor(numbers[places].reshape(labels.shape))


def _numbers(array: Any, title: str) -> Any:
    if array.dtype.kind in "biuf":
        return array
    if array.dtype.kind == "O" and not any(isinstance(value, str) for value in array.flat):
        try:
            return array.astype(np.float64)
        except (TypeError, ValueError):
            pass
    raise DataError(
        f"{title} holds values that are not numbers, or gaps among text. Encode them, or use "
        "stoker.train with `task: tabular`, which does."
    )


def _tensor(array: Any) -> Tensor:
    if array.dtype.kind in "iu" and array.dtype.itemsize > 1:
        array = array.astype(np.int64, copy=False)
    array = np.ascontiguousarray(array, array.dtype.newbyteorder("="))
    with warnings.catch_warnings(action="ignore"):  # about read-only arrays, which are only read
        return torch.from_numpy(array)


def _read_arrays(path: Path, labelled: bool) -> Any:
    """One array, or several: `target` or `y` is the target, and a lone other one is positional."""
    try:
        if path.suffix == ".safetensors":
            arrays: Any = read_tensors(path)[0]
        elif path.suffix == ".npz":
            with np.load(path) as archive:
                arrays = dict(archive)
        elif path.suffix == ".npy":
            return np.load(path)
        else:
            raise ValueError(
                "expected .npz, .npy or .safetensors. For a table, use `task: tabular`"
            )
    except (OSError, ValueError, EOFError) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    target = arrays.pop(TARGET if TARGET in arrays else "y", None)
    targets = [target] if labelled and target is not None else []
    if len(arrays) == 1:
        return (*arrays.values(), *targets) if targets else next(iter(arrays.values()))
    return arrays | dict(zip([TARGET], targets, strict=False))


def _are_fields(items: list[Any]) -> bool:
    """`[X, y]` for `(X, y)`."""
    shapes = [tuple(getattr(item, "shape", ())) for item in items]
    return all(shapes) and len({shape[0] for shape in shapes}) == 1 and len(set(shapes)) > 1


def _is_nested_numbers(data: Any) -> bool:
    while type(data) is list and data:
        data = data[0]
        if isinstance(data, int | float):
            return True
    return False


def _title(name: str) -> str:
    return "the target" if name == TARGET else f"the input {name}"
