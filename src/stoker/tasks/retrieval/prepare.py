"""Reads and splits the pairs of a config."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from stoker.config.experiments import Split
from stoker.data.splits import identical_notes, split_rows
from stoker.errors import DataError
from stoker.tasks.retrieval.items import Ints
from stoker.tasks.retrieval.joining import Reader
from stoker.tasks.retrieval.locators import PairFiles
from stoker.tasks.retrieval.pairs import Pairs
from stoker.tasks.retrieval.recipe import COOT_FRAMES, LONGEST_SEQUENCE
from stoker.tasks.retrieval.spec import RetrievalData
from stoker.tasks.retrieval.views import View

_GROUPS_TO_KEEP_WHOLE = 20  # fewer are classes of a kind, of which a gallery needs all


@dataclass(frozen=True)
class Parts:
    views: dict[str, View]
    splits: dict[str, Pairs]
    notes: list[str]


def prepare(data: RetrievalData, views: Mapping[str, View] | None) -> Parts:
    columns = {name: view.columns for name, view in (views or {}).items()}
    read, notes = {}, []
    for name, files in data.files().items():
        reader = Reader(files, columns, data.add_stop_frame, keep=True)
        read[name] = reader.pairs()
        notes += reader.notes
    train = read["train"]
    shared = split_rows(
        len(train),
        valid=_held(data.valid, train),
        test=_held(data.test, train),
        seed=data.split_seed,
        classes=_strata(train),
        column=train.column,
    )
    read |= {name: train.take(rows) for name, rows in shared.items()}
    for name, pairs in read.items():
        require_rivals(pairs, f"data.{name}", by_class=data.relevance == "class")
    is_coot = data.train.meta is not None
    standardise = not is_coot if data.standardise == "auto" else data.standardise
    views = views or {
        name: View.fit(items, _max_steps(data, name), columns.get(name), standardise)
        for name, items in read["train"].views.items()
    }
    names: list[str] = [name for name in ("train", "valid", "test") if name in read]
    splits = {name: admitted(read[name], views) for name in names}
    return Parts(dict(views), splits, notes + _remarks(splits, views))


def require_rivals(pairs: Pairs, title: str, *, by_class: bool) -> None:
    """Where every item is a hit, any model would score 1."""
    remedy = "A pair needs others to be told from."
    if len(pairs) < 2:
        raise DataError(f"{title} has one pair. {remedy}")
    if not np.ptp(pairs.groups):
        raise DataError(f"the pairs of {title} all have one key, or one item. {remedy}")
    if by_class and pairs.classes is not None and not pairs.classes.any():
        raise DataError(f"the pairs of {title} are all of one class. {remedy}")


def admitted(pairs: Pairs, views: Mapping[str, View]) -> Pairs:
    """Checked against the training data, and with its views in that order."""
    items = {name: v.admit(name, pairs.views[name], is_paired=True) for name, v in views.items()}
    return replace(pairs, views=items)


def _strata(pairs: Pairs) -> Ints | None:
    """Labels that nearly each pair has to itself would all be kept for training."""
    classes = pairs.classes
    return classes if classes is not None and 2 * (classes.max() + 1) <= len(pairs) else None


def _held(split: Split | PairFiles | None, train: Pairs) -> Split | None:
    """A plain share or fold takes whole groups, or an image would be on both sides."""
    if not isinstance(split, Split):
        return None
    if split.path is not None:
        raise DataError("write a split's own data as {views: {image: …, text: …}}")
    has_groups = _GROUPS_TO_KEEP_WHOLE <= len(np.unique(train.groups)) < len(train)
    if not has_groups or split.groups or split.latest or split.where:
        return split
    if split.folds is not None:
        return split.model_copy(update={"folds": split.folds.model_copy(update={"by": "key"})})
    return split.model_copy(update={"by": "key"})


def _max_steps(data: RetrievalData, view: str) -> int:
    if data.max_steps != "auto":
        return data.max_steps
    return COOT_FRAMES if data.train.meta and view == "video" else LONGEST_SEQUENCE


def _remarks(splits: Mapping[str, Pairs], views: Mapping[str, View]) -> list[str]:
    remarks = []
    for name, view in views.items():
        hashes = {split: pairs.views[name].hashes for split, pairs in splits.items()}
        remarks += identical_notes(hashes, f"{name} item")
        spans = splits["train"].views[name].spans
        if spans is not None and (long := (np.diff(spans) > view.max_steps).sum()):
            remarks.append(
                f"{long:,} {name} sequence(s) are thinned to data.max_steps, {view.max_steps}."
            )
    return remarks
