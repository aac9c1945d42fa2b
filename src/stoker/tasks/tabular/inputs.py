"""All of a table's input columns together: from their cells to scaled numbers and codes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.io.tables.cells import Cells
from stoker.tasks.tabular.columns import Category, Quantity, Remarks
from stoker.tasks.tabular.words import Text

Fitted = Quantity | Category | Text


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """A model sees the numbers, then each category in one-hot form, then each text's terms."""

    quantities: list[Quantity]
    categories: list[Category]
    texts: list[Text] = field(default_factory=list)

    @property
    def columns(self) -> list[Fitted]:
        return [*self.quantities, *self.categories, *self.texts]

    @property
    def number_count(self) -> int:
        return sum(q.width for q in self.quantities) + sum(c.width for c in self.categories)

    @property
    def cardinalities(self) -> list[int]:
        """The number of codes of each category and text, 0 included."""
        return [c.cardinality for c in self.categories] + [t.cardinality for t in self.texts]

    @property
    def width(self) -> int:
        """The model's `in_features`."""
        return self.number_count + sum(self.cardinalities)

    def empty(self, rows: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Room for the numbers and the codes of so many rows."""
        code_type = np.int8 if max(self.cardinalities, default=0) <= 128 else np.int16
        slots = len(self.categories) + sum(text.slots for text in self.texts)
        return np.empty((rows, self.number_count), np.float32), np.empty((rows, slots), code_type)

    def fill(
        self,
        cells: Mapping[str, Cells],
        numbers: NDArray[Any],
        codes: NDArray[Any],
        remarks: Remarks | None = None,
    ) -> None:
        start = 0
        for quantity in self.quantities:
            part = slice(start, start := start + quantity.width)
            numbers[:, part] = quantity.encode(cells[quantity.name], remarks)
        for place, category in enumerate(self.categories):
            codes[:, place] = category.encode(cells[category.name], remarks)
        for category, part in self.means():
            numbers[:, part] = category.numbers(cells[category.name])
        start = len(self.categories)
        for text in self.texts:
            part = slice(start, start := start + text.slots)
            codes[:, part] = text.encode(cells[text.name], remarks)

    def places(self) -> dict[str, tuple[list[int], list[int]]]:
        """Where each of the table's columns lies, among the numbers and among the codes."""
        scaled: list[Quantity | Category] = [*self.quantities, *self.categories]
        numbers = [c.name for c in scaled for _ in range(c.width)]
        codes = [c.name for c in self.categories] + [
            t.name for t in self.texts for _ in range(t.slots)
        ]
        found: dict[str, tuple[list[int], list[int]]] = {c.name: ([], []) for c in self.columns}
        for side, names in enumerate((numbers, codes)):
            for place, name in enumerate(names):
                found[name][side].append(place)
        return found

    def named(self, numbers: NDArray[Any], codes: NDArray[Any]) -> Iterator[tuple[str, Any]]:
        """The numbers and the categories' flags, under names that hold from one run to another."""
        names = [
            f"{quantity.name}:{part}"
            for quantity in self.quantities
            for part in [*dict(quantity.scalers), *["gap"] * quantity.flags_gaps]
        ]
        names += [f"{each.name}:{n}" for each in self.categories for n in range(each.width)]
        yield from zip(names, numbers.T, strict=True)
        for category, own in zip(self.categories, codes.T, strict=False):
            for code, level in enumerate(category.levels, 1):
                yield f"{category.name}={level}", own == code

    def means(self) -> list[tuple[Category, slice]]:
        """The categories that have means, and where those lie among the numbers."""
        start, found = sum(quantity.width for quantity in self.quantities), []
        for category in self.categories:
            if category.width:
                found.append((category, slice(start, start := start + category.width)))
        return found


def by_kind(columns: list[Fitted]) -> dict[str, Any]:
    """As the fields of `Inputs`."""
    kinds = {"quantities": Quantity, "categories": Category, "texts": Text}
    return {key: [c for c in columns if isinstance(c, kind)] for key, kind in kinds.items()}
