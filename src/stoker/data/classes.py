"""The one map from labels to class numbers, which the training data decides. No torch."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.data.opened import Source, as_list
from stoker.errors import DataError
from stoker.io.folders import counting_order
from stoker.io.keys import by_loose_key, key_of, listed, lookalikes, loose_key


@dataclass(frozen=True)
class ClassMap:
    classes: Sequence[Any]
    renaming: Mapping[str, str]

    @classmethod
    def fit(cls, samples: Source, renaming: Mapping[str, str]) -> Self:
        found = sorted(_distinct(samples), key=lambda label: counting_order(str(label)))
        renamed = [_renamed(label, renaming) for label in found]
        is_numbers = all(isinstance(label, int) for label in renamed)
        classes = list(dict.fromkeys(sorted(renamed) if is_numbers else map(str, renamed)))
        if len(classes) < 2:
            raise DataError(
                f"{samples.title} has the one class {classes[0]!r}. It takes two or more: if that "
                "folder holds the class folders, name it instead."
            )
        return cls(classes, dict(renaming))

    def numbers(self, samples: Source) -> NDArray[np.int64]:
        """`7` finds the class `07`, and `Cat` the class `cat`, unless they are classes too."""
        places = {key_of(name): place for place, name in enumerate(self.classes)}
        places |= {str(name): place for place, name in enumerate(self.classes)}
        loose = by_loose_key({str(name): place for place, name in enumerate(self.classes)})
        found = {}
        for label in _distinct(samples):
            name = str(_renamed(label, self.renaming))
            found[label] = places.get(name, places.get(key_of(name), loose.get(loose_key(name))))
        if strangers := sorted(str(label) for label, place in found.items() if place is None):
            raise DataError(
                f"{samples.title} has classes that the training data lacks: {listed(strangers)}. "
                f"The known ones are {listed(self.classes)}. data.labels can rename them."
            )
        return np.array([found[label] for label in as_list(samples.labels)], np.int64)


def lookalike_notes(classes: Iterable[Any]) -> list[str]:
    return [
        f"{listed(group)} count as different classes. If they are one, rename with data.labels."
        for group in lookalikes(map(str, classes))
    ]


def check_renaming(renaming: Mapping[str, str], collections: Iterable[Source]) -> None:
    """A list of names may run past the labels that this data happens to have."""
    found = {key_of(label) for samples in collections for label in _distinct(samples)}
    strays = [name for name in renaming if key_of(name) not in found]
    if strays and (len(strays) == len(renaming) or not all(map(str.isdecimal, strays))):
        raise DataError(
            f"data.labels renames {listed(strays)}, but the labels are "
            f"{listed(sorted(found, key=counting_order))}"
        )


def _distinct(samples: Source) -> set[Any]:
    found = set(as_list(samples.labels) or ())
    if any(label is None or label != label for label in found):
        raise DataError(f"some {samples.noun}s of {samples.title} have no class. Leave them out.")
    return found


def _renamed(label: Any, renaming: Mapping[str, str]) -> Any:
    return renaming.get(str(label), renaming.get(key_of(label), label))
