"""Two views whose rows belong together, with their classes and groups. No torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray

from stoker.config.section import unknown
from stoker.errors import DataError
from stoker.tasks.retrieval.items import Ints, Items

# The columns of a target, which has a row for each pair.
POSITION: Final = 0
GROUP: Final = 1
IS_NEW: Final = slice(2, 4)
"""For each view: that no earlier pair has this item."""
CLASSES: Final = slice(4, None)
"""None without labels, one class number, or a 0 or 1 for each class."""


@dataclass(frozen=True)
class Pairs:
    views: Mapping[str, Items]
    """With their keys."""
    groups: Ints
    """Pairs of one group match each other, as five captions of one image do."""
    labels: NDArray[Any] | None = None
    columns: Mapping[str, NDArray[Any]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.groups)

    @property
    def classes(self) -> Ints | None:
        """Each pair's class number, if it has just one."""
        return None if self.labels is None or self.labels.ndim > 1 else numbered(self.labels)

    def take(self, index: Ints) -> Self:
        views = {name: items.take(index) for name, items in self.views.items()}
        labels = None if self.labels is None else self.labels[index]
        return type(self)(views, self.groups[index], labels)

    def column(self, name: str) -> NDArray[Any]:
        columns = {"row": np.arange(len(self)), "key": self.groups}
        columns |= {} if self.labels is None or self.labels.ndim > 1 else {"label": self.labels}
        columns |= self.columns
        if name not in columns:
            raise DataError(f"{unknown('column', name, columns)} Add it to data.train.columns.")
        return columns[name]

    def targets(self) -> Ints:
        fresh = [are_new(self.groups, items) for items in self.views.values()]
        classes = self.labels if self.classes is None else self.classes
        columns = [
            np.arange(len(self)),
            self.groups,
            *fresh,
            *([] if classes is None else [classes]),
        ]
        return np.column_stack(columns).astype(np.int64)


def numbered(values: NDArray[Any]) -> Ints:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def are_new(groups: NDArray[Any], items: Items) -> NDArray[np.bool_]:
    """Rows of one group with the same features are one item."""
    identities = numbered(groups) * len(items) + numbered(items.hashes)
    is_new = np.zeros(len(items), bool)
    is_new[np.unique(identities, return_index=True)[1]] = True
    return is_new
