"""The data sets of `datasets` and the collators of `transformers`, without importing either."""

import copy
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, IterableDataset, Subset

from stoker.data.batches import Batch, Collate, stack_samples
from stoker.data.loaders import dataset_of
from stoker.errors import DataError
from stoker.state.reach import Reach

LABELS = ("labels", "label", "label_ids")
SPANS = ("start_positions", "end_positions")
_FOR_COLLATORS = ("special_tokens_mask", "offset_mapping")


def is_a(value: Any, module: str, *classes: str) -> bool:
    """Nothing is of a class that has not been imported."""
    members = getattr(sys.modules.get(module), "__dict__", {})
    return isinstance(value, tuple(members[name] for name in classes if name in members))


def is_arrow(data: Any) -> bool:
    return is_a(data, "datasets.arrow_dataset", "Dataset")


def has_columns(data: Any) -> bool:
    """Whether it comes from `datasets`, where a row may hold more than a model takes."""
    data = dataset_of(data)
    if isinstance(data, Subset | ConcatDataset):
        return has_columns(data.dataset if isinstance(data, Subset) else data.datasets[0])
    return is_arrow(data) or isinstance(data, RowStream)


def label_names(fields: Any) -> tuple[str, ...]:
    """Where a sample or a batch has no `target`, the fields that stand for it."""
    if not isinstance(fields, Mapping) or "target" in fields:
        return ()
    if all(name in fields for name in SPANS):
        return SPANS
    return next(((name,) for name in LABELS if fields.get(name) is not None), ())


def as_rows(data: Any) -> Any:
    """Data of `datasets`, in a form that gives a mapping for each sample. Other data as it is."""
    if is_a(data, "datasets.dataset_dict", "DatasetDict", "IterableDatasetDict"):
        raise DataError(
            f"the data is a {type(data).__name__} with the splits {', '.join(map(str, data))}. "
            f"Pass each by itself, as in data[{str(next(iter(data), 'train'))!r}]."
        )
    if is_a(data, "datasets.iterable_dataset", "IterableDataset"):
        return RowStream(data)
    if is_arrow(data) and data.format["type"] not in (None, "torch", "numpy", "custom"):
        return data.with_format(None, data.format["columns"])
    return data


def column_of(data: Any, name: str) -> Any:
    """As it is stored, whatever the format."""
    return np.asarray(data.with_format("arrow")[name].to_numpy())


class RowStream(IterableDataset[Any]):
    """An IterableDataset of `datasets`. Each pass reads a copy, so the user's stays at its start.

    Its own state leaves out what a shuffle holds in its buffer. Such a one is saved as a count of
    rows, which a resumed run reads again.
    """

    def __init__(self, rows: Any) -> None:
        self.rows = rows
        stages = Reach({"rows": rows}, widest=100).instances
        self._shuffles = any("Shuffled" in type(stage).__name__ for stage in stages)
        self._epoch, self._read = 0, 0
        self._pass: Any = None
        self._saved: Any = None

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __iter__(self) -> Iterator[Any]:
        saved, self._saved = self._saved or {"read": 0, "own": None}, None
        self._pass, self._read = copy.deepcopy(self.rows), saved["read"]
        self._pass.set_epoch(self._epoch)
        if saved["own"]:
            self._pass.load_state_dict(saved["own"])
        for row in islice(self._pass, 0 if saved["own"] else self._read, None):
            self._read += 1
            yield row

    def state_dict(self) -> Any:
        if self._saved or self._pass is None:
            return self._saved
        return {"read": self._read, "own": None if self._shuffles else self._pass.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        self._saved = state


@dataclass(frozen=True)
class Columns:
    """Collates rows without the columns that neither the model nor the collator takes."""

    collate: Collate
    taken: Collection[str] | None
    """The model's arguments. None if it takes any."""
    has_columns: bool

    @classmethod
    def around(cls, collate: Collate, taken: Collection[str] | None, data: Any) -> "Columns":
        if _is_transformers(collate) and getattr(collate, "seed", None) is not None:
            collate = copy.copy(collate)  # its own generator could not follow the step
            vars(collate).update(seed=None, generator=None)
        return cls(collate, taken, has_columns(data))

    def __call__(self, rows: list[Any]) -> Batch:
        is_theirs = _is_transformers(self.collate)
        may_have_more = self.has_columns or is_theirs or label_names(rows[0])
        if not (may_have_more and isinstance(rows[0], Mapping)):
            return self.collate(rows)
        if self.collate is stack_samples:
            return stack_samples([_with_arrays(row) for row in self._narrowed(rows)])
        if is_theirs:
            return self.collate(self._narrowed(rows, *_FOR_COLLATORS))
        try:  # the user's may well read the raw text
            return self.collate([copy.copy(row) for row in rows])
        except Exception:
            with suppress(Exception):
                return self.collate(self._narrowed(rows, *_FOR_COLLATORS))
            raise

    def _narrowed(self, rows: list[Any], *more: str) -> list[dict[str, Any]]:
        if texts := [name for name in label_names(rows[0]) if _is_text(rows[0][name])]:
            raise DataError(
                f"the column {texts[0]} is text. Number it, as class_encode_column does."
            )
        if self.taken is None:
            unused = {name for name, value in rows[0].items() if _is_text(value)}
        else:
            unused = rows[0].keys() - {*self.taken, *LABELS, *SPANS, "target", *more}
        if unused and rows[0].keys() <= {*unused, *LABELS, *SPANS, "target"}:
            raise DataError(
                f"the model takes none of the columns {', '.join(rows[0])}. Name them as the "
                "arguments of its forward. Text must be tokenised first."
            )
        return [{k: v for k, v in row.items() if k not in unused} for row in rows]


def _is_text(value: Any) -> bool:
    while isinstance(value, list) and value:
        value = value[0]
    return isinstance(value, str) or (isinstance(value, np.ndarray) and value.dtype.kind == "U")


def _is_transformers(collate: Collate) -> bool:
    return str(getattr(collate, "__module__", "")).startswith("transformers.")


def _with_arrays(row: dict[str, Any]) -> dict[str, Any]:
    """torch would take each list for several fields."""
    return {k: np.asarray(v) if type(v) is list and not _is_text(v) else v for k, v in row.items()}
