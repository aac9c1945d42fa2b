"""The one map from labels to class numbers, which the training data decides. No torch."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.data.kinds import is_row
from stoker.data.opened import Source, as_list
from stoker.errors import DataError
from stoker.io.folders import counting_order
from stoker.io.keys import key_of, listed, lookalikes, loose_key, typos


@dataclass(frozen=True)
class ClassMap:
    classes: Sequence[Any]
    renaming: Mapping[str, str]

    @classmethod
    def fit(cls, samples: Source, renaming: Mapping[str, str], fewest: int = 2) -> Self:
        found = sorted(_distinct(samples), key=lambda label: counting_order(str(label)))
        renamed = list(_renamed(found, renaming).values())
        is_numbers = all(isinstance(label, int) for label in renamed)
        classes = list(dict.fromkeys(sorted(renamed) if is_numbers else map(str, renamed)))
        if not classes:
            raise DataError(f"{samples.title} has no labels")
        if len(classes) < fewest:
            raise DataError(
                f"{samples.title} has the one class {classes[0]!r}. It takes two or more: if that "
                "folder holds the class folders, name it instead."
            )
        return cls(classes, dict(renaming))

    def numbers(self, samples: Source) -> NDArray[np.int64]:
        """`7` finds the class `07`, and `Cat` the class `cat`, unless they are classes too."""
        renamed = _renamed(_distinct(samples), self.renaming)
        meant = _meant(list(map(str, renamed.values())), list(map(str, self.classes)))
        places = {str(name): place for place, name in enumerate(self.classes)}
        found = {label: places.get(meant.get(str(name), "")) for label, name in renamed.items()}
        if strangers := sorted(str(label) for label, place in found.items() if place is None):
            raise DataError(
                f"{samples.title} has classes that the training data lacks: {listed(strangers)}. "
                f"The known ones are {listed(self.classes)}. data.labels can rename them."
            )
        return np.array([found[label] for label in as_list(samples.labels)], np.int64)


def with_typos(samples: Source, renaming: Mapping[str, str]) -> dict[str, str]:
    """The renaming, and each rare spelling of a common label to that label."""
    renamed = {k: str(name) for k, name in _renamed(_distinct(samples), renaming).items()}
    meant = typos(Counter(renamed[label] for label in as_list(samples.labels) or ()))
    slips = {str(label): meant[name] for label, name in renamed.items() if name in meant}
    return dict(renaming) | dict(sorted(slips.items()))


def lookalike_notes(classes: Iterable[Any]) -> list[str]:
    return [
        f"{listed(group)} count as different classes. If they are one, rename with data.labels."
        for group in lookalikes(map(str, classes))
    ]


def check_renaming(renaming: Mapping[str, str], collections: Iterable[Source]) -> None:
    """A list of names may run past the labels that this data happens to have."""
    found = {str(label) for samples in collections for label in _distinct(samples)}
    keys = set(map(_plain, found))
    strays = [name for name in renaming if _plain(name) not in keys]
    if strays and (len(strays) == len(renaming) or not all(map(str.isdecimal, strays))):
        raise DataError(
            f"data.labels renames {listed(strays)}, but the labels are "
            f"{listed(sorted(found, key=counting_order))}"
        )


def _distinct(samples: Source) -> set[Any]:
    labels = as_list(samples.labels) or ()
    if any(map(is_row, labels)):
        raise DataError(
            f"{samples.title} has several labels for a {samples.noun}, where one class is expected"
        )
    found = set(labels)
    if any(label is None or label != label for label in found):
        raise DataError(f"some {samples.noun}s of {samples.title} have no class. Leave them out.")
    return found


def _renamed(labels: Collection[Any], renaming: Mapping[str, str]) -> dict[Any, Any]:
    meant = _meant(list(map(str, labels)), renaming, loosely=False)
    return {label: renaming.get(meant.get(str(label), ""), label) for label in labels}


def _meant(texts: Sequence[str], names: Collection[str], *, loosely: bool = True) -> dict[str, str]:
    """For each text, the one name that it spells. Where 0117 and 117 both occur, neither stands
    for the other."""
    spellings: list[Any] = [
        str,
        _plain,
        *([lambda text: loose_key(_plain(text))] if loosely else []),
    ]
    paddings = defaultdict(set)
    for text in texts:
        paddings[_plain(text)].add(len(text) - len(text.lstrip("0")))
    meant: dict[str, str] = {}
    for spelled in spellings:
        groups = defaultdict(list)
        for name in names:
            groups[spelled(name)].append(name)
        for text in texts:
            may_differ = spelled is str or len(paddings[_plain(text)]) == 1
            if may_differ and len(group := groups.get(spelled(text), [])) == 1:
                meant.setdefault(text, group[0])
    return meant


def _plain(text: str) -> str:
    """Its key, without the zeros that a spreadsheet drops."""
    return re.sub(r"^0+(?=[0-9]+$)", "", key_of(text))
