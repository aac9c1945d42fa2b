"""Columns of a table that hold the answer, as a label at the end of both views does. No torch."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.tasks.retrieval.items import Items


def giveaways(name: str, views: Mapping[str, Items], labels: NDArray[Any] | None) -> list[int]:
    """Those of this view's first and last features that the labels or the other view have too."""
    answers = [end for view in views.keys() - {name} for end in _whole_ends(views[view]).values()]
    if labels is not None and labels.ndim == 1:
        answers.append(labels)
    ends = _whole_ends(views[name])
    return [place for place, own in ends.items() if any((own == each).all() for each in answers)]


def without(items: Items, features: list[int]) -> Items:
    steps = np.delete(items.steps, features, axis=1)
    return replace(Items.of_vectors(items.title, steps.shape, [steps]), keys=items.keys)


def _whole_ends(items: Items) -> dict[int, NDArray[Any]]:
    """As text, those of the first and last features that are whole numbers, and vary."""
    if items.kind != "vectors" or items.width < 3:
        return {}
    ends = {place: items.steps[:, place] for place in (0, items.width - 1)}
    return {
        place: values.astype(np.int64).astype(str)
        for place, values in ends.items()
        if (values == values.round()).all() and 0 < np.ptp(values) < 2**31
    }
