"""A column of a table, and how the whole of it spells its numbers and dates."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self, TypeVar

import pyarrow as pa

from stoker.io.tables import Table
from stoker.io.tables.numbers import are_plain_decimals, shown_mark, telling_cells
from stoker.tasks.tabular.spec import TabularData

T = TypeVar("T")


@dataclass(frozen=True)
class Conventions:
    """What the config says of all tables' cells."""

    missing: Sequence[str] = ()
    decimal: str | None = None
    day_first: bool | None = None

    @classmethod
    def of(cls, spec: TabularData) -> Self:
        return cls(list(spec.missing), spec.decimal, spec.day_first)


class Column:
    """Its blocks are read one at a time, and must all be read alike."""

    def __init__(self, table: Table, name: str, conventions: Conventions) -> None:
        self.table, self.name, self.conventions = table, name, conventions
        self._verdicts: dict[object, Any] = {}

    @cached_property
    def proven_mark(self) -> str | None:
        """The decimal mark, where the first rows show it."""
        return self.table.decimal_mark or shown_mark(self.table.first_cells(self.name))

    @cached_property
    def early_mark(self) -> str | None:
        """The decimal mark, where the first rows show it or give no cause to doubt a point."""
        return self.proven_mark or self._usual_mark(self.table.first_cells(self.name))

    @property
    def decimal_mark(self) -> str | None:
        """None if no cell settles it, nor the config. It may take a pass over the table."""
        return self.early_mark or self.settled(self._mark_in) or self.conventions.decimal

    def settled(self, judge: Callable[[pa.Array], T | None]) -> T | None:
        """The first verdict that the judge reaches on a block of the column's text."""
        if judge not in self._verdicts:
            blocks = (cells for _, (cells,) in self.table.blocks([self.name]))
            verdicts = (each for each in map(judge, blocks) if each is not None)
            self._verdicts[judge] = next(verdicts, None)
        verdict: T | None = self._verdicts[judge]
        return verdict

    def _mark_in(self, cells: pa.Array) -> str | None:
        shown = shown_mark(telling_cells(cells))
        return shown or self._usual_mark(cells.drop_null().unique().to_pylist())

    def _usual_mark(self, cells: list[str]) -> str | None:
        is_doubted = self.table.doubts_points or self.conventions.decimal == ","
        return "." if not is_doubted and are_plain_decimals(cells) else None
