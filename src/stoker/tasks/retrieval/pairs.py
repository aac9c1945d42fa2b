"""Reads the files of a split, and finds which of their rows belong together. No torch."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Final, Self

import numpy as np
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.family.config import unknown
from stoker.family.data import Source
from stoker.io.keys import are_codes
from stoker.io.tables import listed
from stoker.tasks.retrieval.features import (
    Ints,
    Items,
    read_meta,
    read_paragraphs,
    read_videos,
    video_of,
)
from stoker.tasks.retrieval.locators import PairFiles
from stoker.tasks.retrieval.tables import Columns, Values, as_keys, is_table, read_values, read_view

# The columns of a target, which has a row for each pair.
POSITION: Final = 0
GROUP: Final = 1
IS_NEW: Final = slice(2, 4)
"""For each view: that no earlier pair has this item."""
CLASSES: Final = slice(4, None)
"""None without labels, one class number, or a 0 or 1 for each class."""

MANY: Final = 20
"""From this count on, keys are no classes."""
_LABELS = b"labels"
_REPEATED = 0.2  # the share of a view's rows that repeat others, from which that is no accident


@dataclass(kw_only=True, eq=False)
class Pairs(Source):
    """Two views whose rows belong together. `labels` has a class each, or a row of 0 and 1."""

    noun: ClassVar[str] = "pair"

    views: Mapping[str, Items]
    """With their keys."""
    matches: Ints
    """Pairs with one number match each other, as five captions of one image do."""
    owners: NDArray[Any] | None = None
    """Keys that name no item but a subject or the like, whose pairs do not match."""
    labels: Any = None
    feature_columns: Mapping[str, Columns | None] = field(default_factory=dict)
    """By view, where it came from a table."""

    def __len__(self) -> int:
        return len(self.matches)

    @property
    def classes(self) -> Ints | None:
        """Each pair's class number, if it has just one."""
        return None if self.labels is None or self.labels.ndim > 1 else numbered(self.labels)

    def strata(self) -> Ints | None:
        """Labels that nearly each pair has to itself would all be kept for training."""
        classes = self.classes
        return classes if classes is not None and 2 * (classes.max() + 1) <= len(self) else None

    def groups(self) -> NDArray[Any] | None:
        keys = self.column("key") if self.owners is None else self.owners
        return None if _are_classes(keys) else keys

    def hashes(self) -> NDArray[np.uint64]:
        """Equal for pairs that share an item of either view, however few do."""
        views = [numbered(hashes) for hashes in self.signatures().values()]
        tied, before = np.arange(len(self)), np.arange(0)
        while not np.array_equal(tied, before):
            before = tied
            for items in views:
                np.minimum.at(least := np.full(len(self), len(self)), items, tied)
                tied = least[items]
        return tied.astype(np.uint64)

    def signatures(self, kinds: Collection[str] | None = None) -> dict[str, NDArray[np.uint64]]:
        found = {f"{name} item": items.hashes for name, items in self.views.items()}
        if kinds is None:
            return {kind: hashes for kind, hashes in found.items() if not _are_classes(hashes)}
        return {kind: hashes for kind, hashes in found.items() if kind in kinds}

    def column(self, name: str) -> NDArray[Any]:
        if name not in self.columns:
            raise DataError(
                f"{unknown('column', name, self.columns)} Add it to data.train.columns."
            )
        return super().column(name)

    def take(self, index: Ints) -> Self:
        views = {name: items.take(index) for name, items in self.views.items()}
        labels = None if self.labels is None else self.labels[index]
        return replace(
            self, views=views, matches=self.matches[index], labels=labels, columns={}, owners=None
        )

    def targets(self) -> Ints:
        fresh = [are_new(self.matches, items) for items in self.views.values()]
        classes = self.labels if self.classes is None else self.classes
        columns = [
            np.arange(len(self)),
            self.matches,
            *fresh,
            *([] if classes is None else [classes]),
        ]
        return np.column_stack(columns).astype(np.int64)


def numbered(values: NDArray[Any]) -> Ints:
    return np.unique(values, return_inverse=True)[1].astype(np.int64)


def _are_classes(keys: NDArray[Any]) -> bool:
    """Few, with many pairs each. A gallery needs all of those, so splits may part them."""
    distinct = len(np.unique(keys))
    return distinct < MANY and len(keys) >= distinct * MANY


def are_new(groups: NDArray[Any], items: Items) -> NDArray[np.bool_]:
    """Rows of one group with the same features are one item."""
    identities = numbered(groups) * len(items) + numbered(items.hashes)
    is_new = np.zeros(len(items), bool)
    is_new[np.unique(identities, return_index=True)[1]] = True
    return is_new


@dataclass
class PairReader:
    """Of one split's files."""

    files: PairFiles
    columns: dict[str, Columns | None]
    """By view. Those that are not known yet are filled in."""
    add_stop_frame: int
    keep: bool = False
    """Whether sequences stay in the cache."""
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._inferred = [
            name
            for name, locator in self.files.views.items()
            if name not in self.columns and locator.select is None
        ]
        self._labels: tuple[str, Values] | None = None
        self._key_names: dict[str, Sequence[str]] = {}
        meta = self.files.meta
        self._meta = meta and read_meta(meta, self.files.split)

    def views(self) -> dict[str, Items]:
        """Each as it is stored, whether or not they make pairs."""
        views = {name: self._view(name) for name in self.files.views}
        for name, locator in self.files.keys.items():
            values = read_values(locator)
            for view in [name] if name else views:
                is_listed = is_table(self.files.views[view].path)
                views[view] = _keyed(view, views[view], values, has_names=not is_listed)
        return views

    def pairs(self) -> Pairs:
        stored = self.views()
        rows, keys = self._join(stored)
        views = {name: items.take(rows[name]) for name, items in stored.items()}
        count = len(next(iter(views.values())))

        def aligned(values: Values) -> NDArray[Any]:
            return _aligned(values, rows, stored, count)

        labels = None
        if self.files.labels is not None:
            labels = aligned(read_values(self.files.labels, may_be_matrix=True))
        elif self._labels is not None:
            labels = self._labels[1].cells[rows[self._labels[0]]]
        if labels is not None and labels.ndim == 1:
            labels = as_keys(labels, "the labels")
        columns = {k: _typed(aligned(read_values(each))) for k, each in self.files.columns.items()}
        if self._meta:
            keys = np.array([video_of(*pair) for pair in self._meta.items()])
        views = self._without_leaks(views, labels)
        owners = None
        if keys is not None and not (self.files.keys or self._meta or _name_items(keys, views)):
            is_id = any(self._key_names.values()) and len(np.unique(keys)) < count
            owners = keys if is_id else None
            views, keys = self._without_false_keys(views, keys), None
        views = {name: with_keys(items, keys) for name, items in views.items()}
        groups = self._groups(views) if keys is None else numbered(keys)
        if keys is not None and (distinct := groups.max() + 1) < count:
            self.notes.append(
                f"The {count:,} pairs have {distinct:,} keys, and those with one key match."
            )
        own: dict[str, Any] = {"row": np.arange(count), "key": groups}
        if labels is not None and labels.ndim == 1:
            own["label"] = labels
        own |= columns
        if keys is not None:
            own["key"] = keys
        return Pairs(
            title=" and ".join(items.title for items in views.values()),
            views=views,
            matches=groups,
            owners=owners,
            labels=labels,
            columns=own,
            feature_columns=self.columns,
            notes=self.notes,
        )

    def _without_false_keys(self, views: dict[str, Items], keys: NDArray[Any]) -> dict[str, Items]:
        """A column such as `category` or `subject_id` names no item. Distinct keys still do."""
        distinct, counts = np.unique(keys, return_counts=True)
        if counts.max() == 1:
            return views
        self.notes.append(
            f"Keys such as {str(distinct[counts.argmax()])!r} repeat in rows that differ in both "
            f"{' and '.join(views)}, so each pair stands alone. To have such rows match each "
            "other, name their column as `keys` or `labels`."
        )
        return {name: replace(items, keys=None) for name, items in views.items()}

    def _view(self, name: str) -> Items:
        files, locator = self.files, self.files.views[name]
        if self._meta and name == "video":
            return read_videos(locator, self._meta, self.add_stop_frame, keep=self.keep)
        if self._meta:
            return read_paragraphs(locator, self._meta, keep=self.keep)
        others = filter(None, [files.labels, *files.keys.values(), *files.columns.values()])
        read = read_view(locator, self.columns.get(name), others, keep=self.keep)
        self.columns.setdefault(name, read.columns)
        if read.labels is not None and self._labels is None:
            self._labels = name, read.labels
        self._key_names[name] = () if self.files.keys.keys() & {"", name} else read.key_names
        return read.items

    def _join(self, views: Mapping[str, Items]) -> tuple[dict[str, Ints], NDArray[Any] | None]:
        """Each pair's row in each view, and its key: by key if the views share theirs."""
        given = {name: items.keys for name, items in views.items() if items.keys is not None}
        keys = {n: as_keys(own, views[n].title, *given.values()) for n, own in given.items()}
        (first, one), (second, other) = views.items()
        if len(keys) == 2 and not np.array_equal(keys[first], keys[second]):
            for name, found in self._key_names.items():
                if len(found) > 1:
                    raise DataError(
                        f"cannot tell which of {listed(found)} pairs the rows of "
                        f"{views[name].title}. Write keys: {{{name}: table.csv:{found[-1]}}}."
                    )
            are_lists = all(
                is_table(self.files.views[name].path) or name in self.files.keys for name in views
            )
            if np.isin(keys[first], keys[second]).any() or not are_lists:
                return self._join_by_key(views, keys)
        if len(keys) < 2:
            for items in views.values():
                _require_order(items, "the rows of the other view")
        if len(one) != len(other):
            raise DataError(
                f"{first} has {len(one):,} items in {one.title}, but {second} has {len(other):,} "
                f"in {other.title}. Rows are paired in order, unless `keys` gives one for each "
                "view. Or set `header` for a table, or `transpose` for an array of columns."
            )
        fewest = min(keys.values(), key=lambda own: len(set(own.tolist())), default=None)
        return dict.fromkeys(views, np.arange(len(one))), fewest

    def _join_by_key(
        self, views: Mapping[str, Items], keys: Mapping[str, NDArray[Any]]
    ) -> tuple[dict[str, Ints], NDArray[Any]]:
        """Each row of one view finds the other's row with its key."""
        first, second = views
        for leader, follower in ((first, second), (second, first)):
            if (rows := _find(keys[leader], keys[follower])) is None:
                continue
            spare = len(keys[follower]) - len(set(rows.tolist()))
            if spare and len(set(rows.tolist())) == len(rows) and _are_numbers(keys[follower]):
                break  # two files that each count their own rows
            if spare:
                self.notes.append(f"{spare:,} item(s) of {views[follower].title} are in no pair.")
            return {leader: np.arange(len(rows)), follower: rows}, keys[leader]
        alone = np.setxor1d(keys[first], keys[second]).tolist()
        problem = f"only one has {listed(alone, 5)}" if alone else "both have some several times"
        raise DataError(
            f"cannot pair {views[first].title} with {views[second].title} by their keys: "
            f"{problem}. Make them agree or, to pair rows in order, give `keys` for the pairs."
        )

    def _groups(self, views: Mapping[str, Items]) -> Ints:
        name, items = min(views.items(), key=lambda view: len(np.unique(view[1].hashes)))
        if not _repeats(items):
            return np.arange(len(items))
        groups = numbered(items.hashes)
        self.notes.append(
            f"The {len(items):,} rows of {items.title} are {groups.max() + 1:,} items that repeat, "
            f"so pairs with the same {name} match each other. Give `keys` to decide that yourself."
        )
        return groups

    def _without_leaks(
        self, views: dict[str, Items], labels: NDArray[Any] | None
    ) -> dict[str, Items]:
        kept = dict(views)
        for name in self._inferred:
            if (columns := self.columns.get(name)) and (
                found := _leaky_columns(name, views, labels)
            ):
                kept[name], self.columns[name] = (
                    _without(views[name], found),
                    columns.without(found),
                )
                self.notes.append(
                    f"Column {listed([columns.places[n] for n in found])} of {views[name].title} "
                    "is no feature: the labels or the other view have it too, which gives it away."
                )
        return kept


def with_keys(items: Items, keys: NDArray[Any] | None = None) -> Items:
    """Its own, or else these, or else its row numbers."""
    if items.keys is not None:
        return items
    return replace(items, keys=np.arange(len(items)) if keys is None else keys)


def _keyed(view: str, items: Items, values: Values, *, has_names: bool) -> Items:
    """Keys that are the names of its arrays or files pick those out. Others go to rows in order."""
    if has_names and items.keys is not None:
        wanted = as_keys(values.cells, values.title, items.keys)
        rows = _find(wanted, as_keys(items.keys, items.title, values.cells))
        # One for each row, with repeats: those are groups, which happen to be numbered alike.
        if rows is not None and not len(set(rows.tolist())) < len(rows) == len(items):
            return replace(items.take(rows), has_order=True)
        _require_order(items, f"{values.title}, which does not hold their names")
    return replace(items, keys=_fitting(values, len(items), f"rows of {view}"))


def _require_order(items: Items, other: str) -> None:
    if not items.has_order:
        assert items.keys is not None
        raise DataError(
            f"the items of {items.title} have names, such as {listed(items.keys[:2].tolist())}, "
            f"but no order in which to meet {other}. Give `keys`: those names, row by row."
        )


def _name_items(keys: NDArray[Any], views: Mapping[str, Items]) -> bool:
    """Whether keys that were only found in the files tell which rows hold one item."""
    distinct = len(np.unique(keys))
    if distinct == len(keys):
        return not any(map(_repeats, views.values()))
    return any(are_new(keys, items).sum() == distinct for items in views.values())


def _repeats(items: Items) -> bool:
    return len(np.unique(items.hashes)) <= (1 - _REPEATED) * len(items)


def _aligned(
    values: Values, rows: Mapping[str, Ints], views: Mapping[str, Items], count: int
) -> NDArray[Any]:
    """A value for each pair: found by key, or through a view with as many rows, or in order."""
    for name, items in views.items():
        if values.keys is not None and items.keys is not None:
            own = as_keys(items.keys, items.title, values.keys)
            theirs = as_keys(values.keys, values.title, items.keys)
            places = np.arange(len(own)) if np.array_equal(own, theirs) else _find(own, theirs)
            if places is not None:
                return values.cells[places[rows[name]]]
    alike = [k for k, items in views.items() if items.has_order and len(items) == len(values.cells)]
    if alike and not any(np.array_equal(rows[name], np.arange(count)) for name in alike):
        return values.cells[rows[alike[0]]]
    if not any(items.has_order for items in views.values()):
        _require_order(next(iter(views.values())), values.title)
    return _fitting(values, count, "pairs")


def _fitting(values: Values, count: int, what: str) -> NDArray[Any]:
    if len(values.cells) != count:
        hint = " Set `header` to say whether its first row is a name."
        raise DataError(
            f"{values.title} has {len(values.cells):,} values, for {count:,} {what}."
            + hint * (abs(len(values.cells) - count) == 1)
        )
    return values.cells


def _find(wanted: NDArray[Any], keys: NDArray[Any]) -> Ints | None:
    """Where each is among `keys`, if all are there and no key is there twice."""
    places = {key: place for place, key in enumerate(keys.tolist())}
    rows = np.array([places.get(key, -1) for key in wanted.tolist()], np.int64)
    return rows if len(places) == len(keys) and (rows >= 0).all() else None


def _are_numbers(keys: NDArray[Any]) -> bool:
    return bool(np.char.isdecimal(keys).all())


def _typed(cells: NDArray[Any]) -> NDArray[Any]:
    """Numbers as numbers, for `latest` to put in order."""
    with suppress(ValueError, OverflowError):
        if not are_codes(cells.tolist()):
            return cells.astype(np.int64 if _are_numbers(cells) else np.float64)
    return np.where(cells == "", None, cells)  # type: ignore[call-overload,no-any-return]


def _leaky_columns(name: str, views: Mapping[str, Items], labels: NDArray[Any] | None) -> list[int]:
    """Those of this view's features that the labels or the other view have too."""
    answers = {each for view in views.keys() - {name} for each in _numbering(views[view]).values()}
    own = _numbering(views[name], labels if labels is not None and labels.ndim == 1 else None)
    return [place for place, cells in own.items() if cells in answers or cells == _LABELS]


def _without(items: Items, features: list[int]) -> Items:
    steps = np.delete(items.steps, features, axis=1)
    return replace(Items.of_vectors(items.title, steps.shape, [steps]), keys=items.keys)


def _numbering(items: Items, labels: NDArray[Any] | None = None) -> dict[int, bytes]:
    """The features that are whole numbers and may number the rows, or else are the `labels`.

    Counts of one word may be equal in two views, so in the middle only varied ones are taken.
    """
    if items.kind != "vectors" or items.width < 3:
        return {}
    found, first = {}, items.steps[:100]
    for place in np.flatnonzero((first == first.round()).all(0)).tolist():
        is_label = (
            labels is not None and (first[:, place].astype(int).astype(str) == labels[:100]).all()
        )
        is_varied = 2 * len(np.unique(first[:, place])) > len(first)
        if not (is_label or is_varied or place in (0, items.width - 1)):
            continue
        values = items.steps[:, place]
        if (values == values.round()).all() and 0 < np.ptp(values) < 2**31:
            is_label = is_label and (values.astype(np.int64).astype(str) == labels).all()
            found[place] = _LABELS if is_label else values.astype(np.int64).tobytes()
    return found
