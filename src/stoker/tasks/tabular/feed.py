"""What an exported model is fed for a table's cells. No torch: its reader carries this code."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from stoker.io.tables.cells import Cells
from stoker.io.tables.dates import date_parts
from stoker.io.tables.times import time_parts
from stoker.tasks.tabular.columns import Category, Quantity
from stoker.tasks.tabular.formulas import ELEMENTS
from stoker.tasks.tabular.inputs import Inputs
from stoker.tasks.tabular.words import Text

T = TypeVar("T")

PARTS = {
    "number": ["value"],
    "date": [*date_parts(0.0)],
    "time": [*time_parts(0.0)],
    "duration": ["seconds"],
    "formula": sorted(ELEMENTS),
}
"""Of the roles that are fed unscaled, and so can be fed from any language."""


@dataclass(frozen=True)
class Feed:
    runs: list[Inputs]
    """All that share the inputs. Folds differ in the columns, levels and terms that they saw."""

    @cached_property
    def names(self) -> list[str]:
        return [*dict.fromkeys(column.name for run in self.runs for column in run.columns)]

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(ascii(self).encode()).hexdigest()[:16]

    def quantities(self, role: str | None = None) -> list[Quantity]:
        every = (quantity for run in self.runs for quantity in run.quantities)
        return list({(q.name, q.role): q for q in every if role in (None, q.role)}.values())

    @cached_property
    def categories(self) -> list[Category]:
        """With the levels of all the runs."""
        levels: dict[str, dict[str | None, None]] = {}
        every = [category for run in self.runs for category in run.categories]
        for category in every:
            levels.setdefault(category.name, {}).update(dict.fromkeys(category.levels))
        coded = {category.name for category in every if category.as_codes}
        return [Category(k, [*filter(None, seen), None], k in coded) for k, seen in levels.items()]

    @cached_property
    def described(self) -> list[Quantity | Category]:
        """Those that are fed as their scaled numbers: compositions, and categories with means."""
        compositions = [q for run in self.runs for q in run.quantities if q.role not in PARTS]
        return _distinct([*compositions, *(c for run in self.runs for c, _ in run.means())])

    @cached_property
    def texts(self) -> list[Text]:
        return _distinct([text for run in self.runs for text in run.texts])

    def arrays(self, cells: Mapping[str, Cells]) -> dict[str, NDArray[Any]]:
        """By the names of the model's inputs."""
        arrays = {
            f"{role}s": np.stack([_unscaled(q, cells[q.name]) for q in quantities], 1)
            for role in PARTS
            if (quantities := self.quantities(role))
        }
        if codes := [category.encode(cells[category.name]) for category in self.categories]:
            arrays["categories"] = np.stack(codes, 1).astype(np.int64)
        if self.described:
            blocks = [
                (each.encode if isinstance(each, Quantity) else each.numbers)(cells[each.name])
                for each in self.described
            ]
            arrays["descriptors"] = np.ascontiguousarray(np.hstack(blocks))
        if terms := [text.encode(cells[text.name]) for text in self.texts]:
            arrays["terms"] = np.hstack(terms).astype(np.int64)
        return arrays


def _distinct(columns: Sequence[T]) -> list[T]:
    return [column for place, column in enumerate(columns) if columns.index(column) == place]


def _unscaled(quantity: Quantity, cells: Cells) -> Any:
    """The model derives the cycles of dates and times by itself."""
    parts, gaps = quantity.parts(cells)
    if quantity.role != "formula":
        return parts[PARTS[quantity.role][0]]
    absent = np.where(gaps, np.nan, 0)
    return np.stack([parts.get(element, absent) for element in PARTS["formula"]], 1)
