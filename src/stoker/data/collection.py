"""Samples with a class each, in any form, before they are decoded. No torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.io.files import digest_text


@dataclass(kw_only=True)
class Collection(ABC):
    noun: ClassVar[str]
    """What messages call one sample."""
    without_columns: ClassVar[str]
    """Advice for one who splits by a column where there are none."""

    title: str
    """What messages call them all."""
    labels: Sequence[Any] | None
    names: Sequence[str] | None = None
    """Each sample's path, as the user knows it."""
    rows: NDArray[np.int64] | None = None
    """Each sample's row in its table, where some were left out."""
    columns: Mapping[str, Callable[[], NDArray[Any]]] = field(default_factory=dict)
    """What else is known about each sample, to split by."""
    notes: list[str] = field(default_factory=list)

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def content(self) -> str:
        """A digest of the samples alone, in their order."""

    def digest(self) -> str:
        """Of all that a run's results depend on."""
        columns = {name: read().tolist() for name, read in self.columns.items()}
        return digest_text(repr([self.content, self.labels, self.names, columns]))

    def column(self, name: str) -> NDArray[Any]:
        if name not in self.columns:
            known = f"Its columns are {', '.join(self.columns)}." if self.columns else ""
            raise DataError(f"{self.title} has no column {name!r}. {known or self.without_columns}")
        return self.columns[name]()
