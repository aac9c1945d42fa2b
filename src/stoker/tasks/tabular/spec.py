"""The `data` section of a table's config. No torch."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, model_validator

from stoker.family.config import (
    Name,
    Names,
    PathOrData,
    Problem,
    Several,
    Split,
    SplitData,
    expecting,
    listed,
)

ColumnType = Literal[
    "number", "category", "date", "time", "duration", "formula", "composition", "text"
]

BAGS = 4


class TabularData(SplitData):
    train: PathOrData
    """A table's file or, from Python, a pandas or polars frame."""
    target: Annotated[Names, Field(min_length=1)]
    """The column to predict, or several number columns."""
    kind: Literal["auto", "regression", "binary", "multiclass"] = "auto"
    """By default told from the target's values."""
    features: Names | None = None
    """The only columns to learn from; by default all that are of use."""
    drop: Several[Name] = Field([])
    """Columns to ignore."""
    id: Name | None = None
    """A column that is copied to the predictions, and not learned from."""
    types: dict[str, ColumnType] = Field({})
    """The types of columns, in place of those that are inferred."""
    header: Annotated[bool | list[Name], expecting("true, false or a list of names")] = True
    """false numbers the columns from 0. A list names them, for a file without a header."""
    missing: Several[Name] = Field([])
    """Further texts that mean a gap."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numbers such as 1,234, where no other number in their file shows it."""
    day_first: bool | None = None
    """Whether 01/02/2024 is in February, where no other date in its column shows it."""
    labels: dict[str, Name] = Field({})
    """A renaming of class labels."""
    bags: Annotated[int, Field(ge=1, le=100)] = 1
    """How many different shares the ensemble's members hold out, of which `valid` is the first; by
    default 4, or 1 where `valid` is given."""

    @model_validator(mode="before")
    @classmethod
    def _bag_unless_told(cls, given: Any) -> Any:
        """Rows that the user has set aside are never trained on."""
        return {"bags": BAGS} | given if isinstance(given, dict) and "valid" not in given else given

    def held_out(self) -> dict[str, Split]:
        splits = {"valid": self.valid, "test": self.test}
        return {name: split for name, split in splits.items() if split is not None}

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        targets = set(map(str, listed(given.get("target")) or ()))
        for key in ("features", "drop", "id"):
            if both := targets & set(map(str, listed(given.get(key)) or ())):
                yield (key,), f"{min(both)!r} is the target, so it cannot be in `{key}` too"
