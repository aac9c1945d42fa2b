"""All the samples in one array, with their labels and columns in others beside it. No torch."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stoker.data.array_files import LazyArray, contents
from stoker.errors import DataError

_LABEL_WORDS = {"y", "label", "labels", "target", "targets"}


class Bundle(NamedTuple):
    samples: LazyArray
    labels: list[Any] | None
    columns: dict[str, Callable[[], NDArray[Any]]]


def unbundled(
    arrays: Mapping[str, LazyArray],
    candidates: Collection[str],
    *,
    title: str,
    what: str,
    split: str,
    labelled: bool,
) -> Bundle:
    """Of several `candidates` for the samples, as x_train and x_test, `split` takes its own."""
    word, held = {"valid": "val"}.get(split, split), contents(arrays)
    if len(candidates) > 1:
        arrays = {name: array for name, array in arrays.items() if word in name.lower()}
    if len(found := [name for name in arrays if name in candidates]) != 1:
        raise DataError(
            f"cannot tell which array of {title} holds the {split} {what}. It has: {held}"
        )
    samples = arrays[found[0]]
    beside = {
        name: array
        for name, array in arrays.items()
        if name not in candidates and samples.shape[0] in (array.shape[:1] + _length_of(array))
    }
    labels = None
    if labelled:
        usual = [name for name in arrays if _LABEL_WORDS & set(re.split(r"[\W_]", name.lower()))]
        if len(names := usual if len(usual) == 1 else list(beside)) != 1:
            raise DataError(f"{title} needs one array called `labels`, or `y`. It has: {held}")
        labels = class_labels(arrays[names[0]], samples.shape[0], title)
    columns = {name: _as_column(array) for name, array in beside.items() if _length_of(array)}
    return Bundle(samples, labels, columns)


def class_labels(array: LazyArray, count: int, title: str) -> list[Any]:
    """Whole numbers or text for `count` samples, from those or from one-hot rows."""
    values = array.whole()
    if values.ndim == 2 and values.shape[1] > 1 and _length_of(array) != (count,):
        if not (np.isin(values, (0, 1)).all() and (values.sum(1) == 1).all()):
            raise DataError(f"{title} has several labels for a sample. This task takes one.")
        values = values.argmax(1)
    if values.size != count:
        raise DataError(f"{title} has {count:,} samples but {values.size:,} labels")
    if values.dtype.kind == "f":
        if not (np.isfinite(values) & (values == values.round())).all():
            raise DataError(f"the labels of {title} are not all whole numbers, so not classes")
        values = values.astype(np.int64)
    labels = values.astype(int if values.dtype.kind in "biu" else str).reshape(-1)
    # MATLAB pads the rows of a matrix of text with spaces.
    return list((np.char.rstrip(labels) if labels.dtype.kind == "U" else labels).tolist())


def _length_of(array: LazyArray) -> tuple[int, ...]:
    """Of a vector, which MATLAB saves as a row or a column. Any other array has none."""
    return (max(array.shape),) if array.shape[:-1] in ((), (1,)) or array.shape[1:] == (1,) else ()


def _as_column(array: LazyArray) -> Callable[[], NDArray[Any]]:
    return lambda: array.whole().reshape(-1)
