"""The user's data as a source. Arrays and frames become tensors, bound by name."""

import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import GeneratorType
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from stoker.errors import DataError
from stoker.family.config import Given, unknown
from stoker.family.data import Hashes, Index, Source
from stoker.family.training import (
    Tensors,
    as_rows,
    as_tensors,
    column_of,
    count_samples,
    dataset_of,
    has_target,
    inputs_and_target,
    is_arrow,
    is_stream,
    label_names,
    map_leaves,
    read_tensors,
)
from stoker.io.arrays import explained, open_arrays
from stoker.tasks.custom.config import MOST_FIELDS, DataSpec
from stoker.tasks.custom.signatures import KINDS, TELLING, fitting_kind, place_hashes, row_hashes

TARGET = "target"
_READINGS = 6  # of one sample. A flip may well fall the same way twice.
_TRAINING = "the train data"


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
        return _sample(self.fields, index)


@dataclass(kw_only=True, eq=False)
class OwnData(Source):
    raw: Any
    """As it was given or built."""
    data: Any
    """Converted."""
    vocabulary: Vocabulary

    @classmethod
    def of(cls, split: str, source: Any, vocabulary: Vocabulary) -> Self:
        """The training data fills the vocabulary."""
        raw = obtain(source)
        data = convert(raw, vocabulary, labelled=True, fit=split == "train")
        if split == "valid" and isinstance(data, GeneratorType):
            raise DataError(
                "valid is read at each evaluation, and a generator can be read only once. "
                "Pass an object with __iter__."
            )
        if not is_stream(data) and count_samples(data) == 0:
            raise DataError(f"the {split} data is empty")
        return cls(title=f"the {split} data", raw=raw, data=data, vocabulary=vocabulary)

    @property
    def can_be_split(self) -> bool:
        return not (is_stream(self.data) or isinstance(self.data, DataLoader))

    def __len__(self) -> int:
        """The samples of a stream or a loader are not counted."""
        return len(self.data) if self.can_be_split else 0

    def column(self, name: str) -> Any:
        """A field of a dict, a column of a data frame, or an attribute of a data set."""
        raw = self.raw
        names: list[str] = list(raw.column_names) if is_arrow(raw) else []
        if name in names:
            return column_of(raw, name)
        for part in raw if isinstance(raw, tuple) else (raw,):
            keys = part.columns if _is_frame(part) else part if isinstance(part, Mapping) else ()
            if name in keys:
                return np.asarray(part[name])
            names += map(str, keys)
        values = getattr(raw, name, None)
        if isinstance(values, Sized) and len(values) == len(raw):
            return np.asarray(values)
        raise DataError(f"cannot split by an {unknown('column', name, names)}")

    def strata(self) -> Any:
        """A data set shows its classes as `targets`, as torchvision's do."""
        data = self.data
        labels = integer_targets(data)
        listed = _listed(data) if labels is None else labels.cpu()
        if listed is None or (classes := _one_each(listed, len(data))) is None:
            return None
        # Integer amounts, such as prices, have about as many values as rows, and are not classes.
        return classes if 2 * len(np.unique(classes)) < len(classes) else None

    def hashes(self) -> Hashes | None:
        return next((each for kind, each in self._signatures.items() if kind in TELLING), None)

    def signatures(self, kinds: Collection[str] | None = None) -> dict[str, Hashes]:
        if kinds is None:
            return self._signatures
        if self.can_be_split and (tensors := as_tensors(self.data)):
            return {kind: row_hashes(tensors.fields, kind) for kind in KINDS if kind in kinds}
        # Sets of one length are too common for a held-out one to be refused on that alone.
        is_training = self.title == _TRAINING
        return {k: v for k, v in self._signatures.items() if k in kinds and is_training}

    @cached_property
    def _signatures(self) -> dict[str, Hashes]:
        if not self.can_be_split:
            return {}
        if not (tensors := as_tensors(self.data)):
            return place_hashes(self.data)
        kind = fitting_kind(tensors.fields)
        return {kind: row_hashes(tensors.fields, kind)}

    def in_order(self, columns: Mapping[str, list[str]]) -> Self:
        """With its frames' columns in that order, where they are the same ones."""
        own = self.vocabulary.columns
        moved = {k: v for k, v in columns.items() if v != own.get(k) and {*v} == {*own.get(k, ())}}
        if not moved:
            return self
        vocabulary = replace(self.vocabulary, columns=own | moved)
        data = convert(self.raw, vocabulary, labelled=True)
        return replace(self, data=data, vocabulary=vocabulary)

    def varies(self, index: Index) -> bool:
        """Whether the first of these samples is drawn anew at each reading."""
        if as_tensors(self.data) or isinstance(self.data, Zipped) or not len(index):
            return False
        leaves: list[Any] = []
        map_leaves(leaves.append, [self.data[int(index[0])] for _ in range(_READINGS)])
        arrays = [x.double().numpy(force=True) if _is_dense(x) else x for x in leaves]
        seen = [x.tobytes() for x in arrays if isinstance(x, np.ndarray) and x.dtype != object]
        return seen != seen[: len(seen) // _READINGS] * _READINGS

    def view(self, index: Index) -> Any:
        """These samples, without a copy. All of them are the data itself."""
        if len(index) == len(self):
            return self.data
        places: Any = index if as_tensors(self.data) else index.tolist()
        return Subset(self.data, places)

    def subset(self, index: Index) -> Any:
        """These samples, as `Tensors` where the data is tensors."""
        if len(index) == len(self) or not (tensors := as_tensors(self.data)):
            return self.view(index)
        rows = torch.from_numpy(index)
        return replace(tensors, fields=map_leaves(lambda field: field[rows], tensors.fields))


@dataclass(frozen=True)
class _Replayed:
    """A stream from a generator function, which is called again for each pass."""

    start: Callable[[], Iterator[Any]]

    def __iter__(self) -> Iterator[Any]:
        return self.start()


def obtain(source: Any) -> Any:
    if not isinstance(source, DataSpec):
        return source.data if isinstance(source, Given) else source
    data = source.build()
    return _Replayed(source.build) if isinstance(data, GeneratorType) else data


def integer_targets(data: Any) -> Tensor | None:
    """All the targets, where they are at hand and are integers."""
    targets = targets_of(data)
    return targets if targets is not None and is_whole(targets) else None


def label_range(splits: list[Any]) -> tuple[int, int] | None:
    """The whole numbers between which the targets lie, where all of them are at hand."""
    ends = []
    for split in splits:
        if (targets := targets_of(split)) is None or targets.is_complex():
            return None
        ends += [targets.min().item(), targets.max().item()]
    return (math.floor(min(ends)), math.ceil(max(ends))) if all(map(math.isfinite, ends)) else None


def targets_of(data: Any) -> Tensor | None:
    held = as_tensors(data) or dataset_of(data)
    if isinstance(held, Subset) and (targets := targets_of(held.dataset)) is not None:
        return targets[torch.as_tensor(held.indices, dtype=torch.int64)]
    if not (as_tensors(data) or isinstance(held, Zipped)):
        return None
    target = inputs_and_labels(held.fields)[1]
    return target if isinstance(target, Tensor) and target.numel() else None


def inputs_and_labels(fields: Any) -> tuple[Any, Any]:
    """The target is None where there is none, or two that make a span."""
    if has_target(fields):
        return inputs_and_target(fields)
    if not (names := label_names(fields)):
        return fields, None
    inputs = {name: value for name, value in fields.items() if name not in names}
    return inputs, fields[names[0]] if len(names) == 1 else None


def listed_classes(data: Any) -> Any:
    """A data set's `targets`, as torchvision's have them, if they are one label a sample."""
    data = dataset_of(data)
    if isinstance(data, Subset):
        listed = listed_classes(data.dataset)
        return None if listed is None else listed[np.asarray(data.indices)]
    return _one_each(_listed(data), len(data))


def _listed(data: Any) -> Any:
    if not is_arrow(data):
        return getattr(data, "targets", None)
    names = label_names(data.features) or {TARGET} & data.features.keys()
    is_one = len(names) == 1 and not hasattr(data.features[min(names)], "feature")  # not a list
    return column_of(data, min(names)) if is_one else None


def _one_each(listed: Any, count: int) -> Any:
    if not isinstance(listed, list | np.ndarray | Tensor) or len(listed) != count:
        return None
    if np.size(listed[0]) != 1 if isinstance(listed, list) else listed.shape[1:] not in ((), (1,)):
        return None
    classes = np.asarray(listed).reshape(-1)
    return classes if classes.dtype.kind in "biuU" else None


def is_whole(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def convert(data: Any, vocabulary: Vocabulary, *, labelled: bool, fit: bool = False) -> Any:
    """`Tensors` for data that is held in memory. Data sets, loaders and streams pass through."""
    data = as_rows(data)
    if isinstance(data, str | Path):
        data = _read_arrays(Path(data), labelled=labelled)
    if labelled:
        data = _as_fields(data)
    converter = _Converter(vocabulary, fit)
    if isinstance(data, Mapping):
        return _together({key: converter.field(item, str(key)) for key, item in data.items()})
    if isinstance(data, tuple):
        names = [str(place) for place in range(len(data))]
        if labelled and len(data) > 1:
            names[-1] = TARGET
        return _together(tuple(map(converter.field, data, names)))
    if hasattr(data, "__array__") or hasattr(data, "toarray") or _is_nested_numbers(data):
        only = converter.field(data, "0")
        return only if isinstance(only, list) else _together(only)
    if hasattr(data, "__getitem__") or hasattr(data, "__iter__"):
        return data
    raise DataError(f"expected arrays, a Dataset or a stream, not a {type(data).__name__}")


def _is_dense(value: Any) -> bool:
    return type(value) is Tensor and value.layout is torch.strided and not value.is_complex()


def _is_frame(value: Any) -> bool:
    return hasattr(value, "columns") and hasattr(value, "to_numpy")


def _as_fields(data: Any) -> Any:
    """A frame with a `target` column, and `[X, y]`, stand for `(X, y)`."""
    if _is_frame(data) and TARGET in data.columns:
        return data[[name for name in data.columns if name != TARGET]], data[TARGET]
    if type(data) is list and 1 < len(data) <= MOST_FIELDS:
        lengths = {tuple(getattr(item, "shape", ()))[:1] for item in data}
        return tuple(data) if len(lengths) == 1 and lengths != {()} else data
    return data


def _together(fields: Any) -> Tensors | Zipped:
    parts = list(_parts(fields))
    lengths = [len(part) for part in parts]
    if len(set(lengths)) > 1:
        raise DataError(f"the data's fields differ in their number of samples: {lengths}")
    if not any(lengths):
        raise DataError("the data is empty")
    is_ragged = any(isinstance(part, list) for part in parts)
    return Zipped(fields, lengths[0]) if is_ragged else Tensors(fields)


def _parts(fields: Any) -> Iterator[Tensor | list[Any]]:
    if isinstance(fields, dict | tuple):
        for part in fields.values() if isinstance(fields, dict) else fields:
            yield from _parts(part)
    else:
        yield fields


def _sample(fields: Any, index: int) -> Any:
    if isinstance(fields, dict):
        return {key: _sample(part, index) for key, part in fields.items()}
    if isinstance(fields, tuple):
        return tuple(_sample(part, index) for part in fields)
    return fields[index]


@dataclass(frozen=True)
class _Converter:
    vocabulary: Vocabulary
    fit: bool

    def field(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return {key: self.field(item, f"{name}.{key}") for key, item in value.items()}
        if isinstance(value, tuple) and all(getattr(item, "ndim", 0) for item in value):
            return tuple(self.field(item, f"{name}.{n}") for n, item in enumerate(value))
        if hasattr(value, "toarray") or getattr(value, "layout", torch.strided) != torch.strided:
            raise DataError(f"{_title(name)} is sparse. Make it dense, or pass a Dataset.")
        if isinstance(value, Tensor) and value.ndim:
            return value.detach()
        if _is_frame(value):
            return self._array(self._frame(value, name), name)
        if isinstance(value, list | tuple) and not _is_regular(value):
            return list(value)  # for `collate` to deal with
        return self._array(np.asarray(value), name)

    def _array(self, array: Any, name: str) -> Any:
        if array.ndim == 0:
            raise DataError(f"{_title(name)} is a single value, not one for each sample")
        if array.dtype.kind in "biufc":
            return _tensor(array)
        is_text = all(isinstance(item, str) for item in array.flat)
        if is_text and name == TARGET:
            return self._class_numbers(array)
        if array.ndim == 1 and (is_text or all(np.ndim(item) for item in array)):
            return array.tolist()
        return _tensor(_numbers(array, _title(name)))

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


def _is_regular(samples: Sequence[Any]) -> bool:
    """Whether a list of samples makes one array."""
    try:
        return np.asarray(samples).dtype.kind != "O" or all(map(_is_scalar, samples))
    except (RuntimeError, TypeError, ValueError):
        return False


def _is_scalar(value: Any) -> bool:
    return value is None or np.isscalar(value)


def _is_nested_numbers(data: Any) -> bool:
    while type(data) is list and data:
        data = data[0]
        if isinstance(data, int | float):
            return True
    return False


def _title(name: str) -> str:
    return "the target" if name == TARGET else f"the input {name}"


def _read_arrays(path: Path, *, labelled: bool) -> Any:
    """`target` or `y` is the target. One other array is a positional input; more are keywords."""
    inputs = _read(path)
    target = inputs.pop("target" if "target" in inputs else "y", None)
    if not inputs:
        raise DataError(f"{path} holds no array of inputs")
    if target is None or not labelled:
        return inputs if len(inputs) > 1 else inputs.popitem()[1]
    return inputs | {"target": target} if len(inputs) > 1 else (inputs.popitem()[1], target)


def _read(path: Path) -> dict[str, Any]:
    if path.suffix == ".safetensors":
        with explained(path):
            return read_tensors(path)[0]
    if path.suffix.lower() not in (".npy", ".npz", ".mat", ".h5", ".hdf5"):
        raise DataError(
            f"cannot read {path}: expected .npz, .npy, .mat, .h5 or .safetensors. For a table, use "
            "`task: tabular`, and for anything else a Dataset."
        )
    return {name or "inputs": array.whole() for name, array in open_arrays(path).items()}
