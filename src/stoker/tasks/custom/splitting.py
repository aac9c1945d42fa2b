"""Takes held-out splits from the training data."""

from collections.abc import Mapping, Sized
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Subset

from stoker.config.experiments import Split
from stoker.config.section import unknown
from stoker.data.batches import map_leaves
from stoker.data.loaders import as_tensors, is_stream
from stoker.data.splits import split_rows
from stoker.errors import ConfigError, DataError
from stoker.tasks.custom.conversion import is_frame
from stoker.tasks.custom.outline import labels_of
from stoker.tasks.family import Samples


def carve(raw: Any, data: Any, rules: Mapping[str, Split], seed: int) -> dict[str, Samples]:
    """`data` is `raw` converted. A split's origin is its rows in the whole."""
    if not rules:
        return {"train": Samples(data)}
    if is_stream(data) or isinstance(data, DataLoader):
        raise ConfigError("a stream or a loader cannot be split. Give valid and test as data.")
    rows = split_rows(
        len(data),
        valid=rules.get("valid"),
        test=rules.get("test"),
        seed=seed,
        classes=_classes(data),
        column=lambda name: column_of(raw, name),
    )
    return {name: Samples(_subset(data, chosen), chosen) for name, chosen in rows.items()}


def column_of(raw: Any, name: str) -> Any:
    """A field of a dict, a column of a data frame, or an attribute of a data set."""
    names: list[str] = []
    for part in raw if isinstance(raw, tuple) else (raw,):
        keys = part.columns if is_frame(part) else part if isinstance(part, Mapping) else ()
        if name in keys:
            return np.asarray(part[name])
        names += map(str, keys)
    values = getattr(raw, name, None)
    if isinstance(values, Sized) and len(values) == len(raw):
        return np.asarray(values)
    raise DataError(f"cannot split by an {unknown('column', name, names)}")


def _classes(data: Any) -> Any:
    """To stratify by. A data set shows them as `targets`, as torchvision's do."""
    labels = labels_of(data)
    listed = getattr(data, "targets", None) if labels is None else labels.cpu()
    if not isinstance(listed, list | np.ndarray | torch.Tensor) or len(listed) != len(data):
        return None
    if np.size(listed[0]) != 1 if isinstance(listed, list) else listed.shape[1:] not in ((), (1,)):
        return None
    classes = np.asarray(listed).reshape(-1)
    # Integer amounts, such as prices, have about as many values as rows, and are not classes.
    is_class = classes.dtype.kind in "biuU" and 2 * len(np.unique(classes)) < len(classes)
    return classes if is_class else None


def _subset(data: Any, rows: Any) -> Any:
    if tensors := as_tensors(data):
        index = torch.from_numpy(rows)
        return replace(tensors, fields=map_leaves(lambda field: field[index], tensors.fields))
    return Subset(data, rows.tolist())
