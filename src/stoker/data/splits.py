"""Which rows train, validate and test. Every task splits its samples here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.config.experiments import Folds, Split
from stoker.errors import DataError
from stoker.io.folders import counting_order
from stoker.io.keys import are_codes, key_of
from stoker.state.seeds import derive_seed

Numbers = NDArray[np.int64]


class TooManyFolds(DataError):
    """Which holds for every fold and seed alike."""


def plain_folds(rows: int, count: int, seed: int) -> Numbers:
    """Each row's fold, as scikit-learn's `KFold(count, shuffle=True, random_state=seed)` has it."""
    sizes = rows // count + (np.arange(count) < rows % count)
    folds = np.empty(rows, np.int64)
    folds[np.random.RandomState(seed).permutation(rows)] = np.repeat(np.arange(count), sizes)
    return folds


def stratified_folds(classes: NDArray[Any], count: int, seed: int) -> Numbers:
    """Dealt like cards, class after class, so folds differ by one row at most in every class."""
    order = np.random.RandomState(seed).permutation(len(classes))
    folds = np.empty(len(classes), np.int64)
    folds[order[np.argsort(classes[order], kind="stable")]] = np.arange(len(classes)) % count
    return folds


def group_folds(groups: Numbers, count: int, seed: int) -> Numbers:
    """The largest groups first, each into the fold that has the fewest rows so far."""
    _, groups, sizes = np.unique(groups, return_inverse=True, return_counts=True)
    _require(len(sizes), count, "groups")
    order = np.random.RandomState(seed).permutation(len(sizes))
    homes, totals = np.empty(len(sizes), np.int64), [0] * count
    for group in order[np.argsort(-sizes[order], kind="stable")].tolist():
        homes[group] = smallest = totals.index(min(totals))
        totals[smallest] += int(sizes[group])
    return homes[groups]


def _require(available: int, count: int, what: str) -> None:
    if available < count:
        raise TooManyFolds(
            f"{count} folds need at least as many {what}, and there are {available}. Lower `folds`."
        )


Flags = NDArray[np.bool_]
Column = Callable[[str], NDArray[Any]]

# With fewer groups or moments than this left, giving one up to validation costs too much.
_TO_SPARE_ONE = 5


@dataclass(frozen=True)
class Ties:
    """What is known of the rows beside their classes. Each has a value for each row."""

    groups: NDArray[Any] | None = None
    """As the data declares them, with None for no group. No split parts one."""
    hashes: NDArray[np.uint64] | None = None
    """No split that is drawn at random parts rows with the same."""
    trained: Flags | None = None
    """The rows that the starting weights have learned from, which are never held out."""


def split_rows(
    count: int,
    *,
    valid: Split | None,
    test: Split | None,
    seed: int,
    classes: NDArray[Any] | None,
    column: Column,
    ties: Ties | None = Ties(),
) -> dict[str, Numbers]:
    """Sorted row indices for `train`, and for each held-out split that is not a file of its own.

    The test rows are taken first, so they do not depend on `valid`. Shares are of all `count` rows.
    A plain `valid` share is taken as the test rows are, in whole groups or from the latest rows:
    weights and intervals chosen on any others would be chosen for the wrong job. A forward fold
    leaves the rows after its span in no split, and its `valid` share is of those before it.

    `classes` holds each row's class, to stratify by. `column(name)` gives a value for each row:
    anything for `by` and `where`, and numbers, `datetime64` or text for `latest`.
    `ties=None` finds the split of a run from 0.1.0 again, which knew less of time.
    """
    if count == 0:
        raise DataError("There are no rows to train on.")
    splitter = _Splitter(count, seed, classes, column, ties)
    rules = {k: v for k, v in (("test", test), ("valid", valid)) if v and v.path is None}
    shares = sum(rule.share or 0 for rule in rules.values())
    free, held = np.ones(count, dtype=bool), {}
    for name, rule in rules.items():
        rows = np.flatnonzero(free)
        if rule.folds and rule.folds.latest:
            later = splitter.spans(name, rule.folds, rows) - (rule.fold or 0)
            held[name] = splitter.untrained(name, rows[later == 0])
            free[rows[later >= 0]], count = False, int((later < 0).sum())
            continue
        if test and name == "valid":
            rule = splitter.like(test, rule, rows)
        portion, shares = (rule.share or 0) / (shares or 1), shares - (rule.share or 0)
        size = max(1, round(count * (rule.share or 0)))
        chosen = splitter.choose(name, rule, rows, size, portion)
        _require_both_sides(name, rule, chosen)
        free[rows[chosen]] = False
        held[name] = splitter.untrained(name, rows[chosen])
    return {"train": np.flatnonzero(free), **dict(reversed(held.items()))}


class _Splitter:
    def __init__(
        self, count: int, seed: int, classes: NDArray[Any] | None, column: Column, ties: Ties | None
    ) -> None:
        self._is_old, ties = ties is None, ties or Ties()
        self._count, self._seed, self._classes, self._column = count, seed, classes, column
        self._names = ties.groups
        self._groups = None if ties.groups is None else _repeating(ties.groups)
        self._units = _joined(self._groups, None if ties.hashes is None else _twins(ties.hashes))
        self._trained = _whole(self._groups, ties.trained)

    def like(self, test: Split, valid: Split, rows: Numbers) -> Split:
        if not valid.share or valid.by or valid.latest:
            return valid
        by, latest = test.by or (test.folds and test.folds.by), not self._is_old and test.ordered_by
        if by and len(np.unique(_groups("test", by, self._column)[rows])) >= _TO_SPARE_ONE:
            return valid.model_copy(update={"by": by})
        fewest = 2 if test.folds else _TO_SPARE_ONE  # an early fold must do as the later ones do
        if latest and len(np.unique(self._column(latest)[rows])) >= fewest:
            return valid.model_copy(update={"latest": latest})
        return valid

    def choose(self, name: str, rule: Split, rows: Numbers, size: int, portion: float) -> Flags:
        """Among these rows. Where few are untrained, it takes at most that `portion` of them."""
        if rule.latest is not None:
            return np.asarray(self._spans(name, rule.latest, rows, [size]) == 0)
        if rule.where is not None:
            return self._stated(name, _matching(name, rule.where, self._column)[rows], rows)
        if rule.folds and rule.folds.column is not None:
            folds = _groups(name, rule.folds.column, self._column)
            return self._stated(name, folds[rows] == rule.fold, rows)

        if rule.groups:
            units = _joined(_groups(name, rule.groups, self._column), self._groups)
        else:  # folds with a seed of their own are those that other programs draw from it
            units = self._groups if rule.folds and rule.folds.seed is not None else self._units
        # A run on its source's own data keeps its source's split, which holds out nothing trained.
        places = self._drawn(name, rule, units, rows, size)
        trained = _whole(units, self._trained)
        if trained is not None and trained[rows[places >= 0]].any():
            new = require_untrained(name, rows, trained[rows])
            size = min(size, max(1, round(portion * len(new))))
            takes_all = not rule.folds and size >= len(new)
            places = np.full(len(rows), -1)
            places[~trained[rows]] = 0 if takes_all else self._drawn(name, rule, units, new, size)
        return np.asarray(places == (rule.fold or 0))

    def spans(self, name: str, folds: Folds, rows: Numbers) -> Numbers:
        """Each row's fold, as scikit-learn's `TimeSeriesSplit` has it where no times are equal."""
        count = count_folds(folds, self._column)
        sizes = len(rows) // (count + 1) * np.arange(count, 0, -1)
        spans = self._spans(name, str(folds.latest), rows, sizes.tolist())
        if (found := len(np.unique(spans))) <= count:
            raise TooManyFolds(
                f"{count} forward folds need {count + 1} different values of {folds.latest!r}, and "
                f"there are {found}{' at which an id ends' * (self._groups is not None)}. "
                "Lower `folds.count`."
            )
        return spans

    def untrained(self, name: str, rows: Numbers) -> Numbers:
        return rows if self._trained is None else require_untrained(name, rows, self._trained[rows])

    def _drawn(
        self, name: str, rule: Split, units: Numbers | None, rows: Numbers, size: int
    ) -> Numbers:
        """Each row's fold; or for a share, 0 where it is held out and else -1."""
        random = np.random.default_rng(derive_seed(self._seed, f"split/{name}"))
        classes = None if self._classes is None else self._classes[rows]
        members: Numbers | slice = slice(None)
        count, what = len(rows), "rows"
        if units is not None and not rule.groups:  # the first row of each stands for it
            _, firsts, members = np.unique(units[rows], return_index=True, return_inverse=True)
            count, what = len(firsts), "groups"
            classes = None if classes is None else classes[firsts]
            size = max(1, round(size * count / len(rows)))
        if not rule.folds:
            if units is not None and rule.groups:
                return _whole_groups(units[rows], size, random) - np.int64(1)
            return _stratified(count, classes, size, random)[members] - np.int64(1)
        folds = count_folds(rule.folds, self._column)
        seed = self._seed % 2**32 if rule.folds.seed is None else rule.folds.seed
        if units is not None and rule.groups:
            return group_folds(units[rows], folds, seed)
        _require(count, folds, what)
        if classes is None:
            return plain_folds(count, folds, seed)[members]
        return stratified_folds(classes, folds, seed)[members]

    def _spans(self, name: str, latest: str, rows: Numbers, sizes: Sequence[int]) -> Numbers:
        """The last cut that each row follows, or -1. About `sizes` rows follow each cut.

        A group is as late as its last row, so nothing that trains is later than a cut.
        """
        _require_values(name, latest, times := self._column(latest)[rows])
        if not self._is_old and isinstance(times[0], str):
            times = _in_order(latest, times)
        own = ends = np.unique(times, return_inverse=True)[1]
        if self._groups is not None:
            last = np.zeros(self._count, np.int64)
            np.maximum.at(last, self._groups[rows], own)
            ends = last[self._groups[rows]]
        moments, members = np.unique(ends, return_counts=True)
        from_here_on = np.cumsum(members[::-1])[::-1]
        # Of the cuts between two moments, the nearest to each size that leaves no span empty.
        places, sizes = [0], sizes[: len(moments) - 1]
        for number, size in enumerate(sizes):
            first, stop = places[-1] + 1, len(moments) - len(sizes) + number + 1
            places.append(first + int(np.abs(from_here_on[first:stop] - size).argmin()))
        cuts = moments[places[1:] or [0]]
        spans = np.searchsorted(cuts, ends, side="right") - 1
        for number, cut in enumerate(cuts):
            if 2 * (own[spans == number] >= cut).sum() < (spans == number).sum():
                self._stated(name, own >= cut, rows)
        return spans

    def _stated(self, name: str, chosen: Flags, rows: Numbers) -> Flags:
        if self._groups is not None and self._names is not None:
            groups = self._groups[rows]
            if len(parted := rows[chosen & np.isin(groups, groups[~chosen])]):
                raise DataError(
                    f"data.{name} holds out some samples of {str(self._names[parted[0]])!r}, and "
                    "leaves others to train on. If those are one thing measured several times, "
                    "hold out all or none of them. If they may be parted, as in a forecast for "
                    "known shops, name that column under data.drop, and not as data.id."
                )
        return chosen


def _in_order(name: str, texts: NDArray[Any]) -> NDArray[Any]:
    """Dates as moments, however they are written. In other texts, 2 comes before 10."""
    import pandas as pd

    from stoker.io.tables import open_table
    from stoker.io.tables.cells import Conventions, read_cells
    from stoker.io.tables.dates import looks_like_date, read_moments

    texts = texts.astype(str)
    if not all(map(looks_like_date, texts[:: len(texts) // 100 + 1].tolist())):
        return np.array([counting_order(text)[0] for text in texts.tolist()])
    return read_moments(*read_cells(open_table(pd.DataFrame({name: texts})), [name], Conventions()))


def require_untrained(name: str, rows: Numbers, trained: Flags) -> Numbers:
    if len(rows) and trained.all():
        raise DataError(
            f"The run that `weights` names has trained on all the {len(rows):,} samples that "
            f"data.{name} could take, so a score on them would mean nothing. Give it data that is "
            f"new to that run, or set data.{name} to null."
        )
    return rows[~trained]


def _repeating(values: NDArray[Any]) -> Numbers | None:
    """A number for each group and for each row in none; or None if no group has two rows."""
    known = ~_gaps(values)
    codes = np.arange(len(values))
    _, firsts, members = np.unique(_codes(values[known]), return_index=True, return_inverse=True)
    codes[known] = codes[known][firsts][members]
    return codes if len(firsts) < known.sum() else None


def _twins(hashes: NDArray[np.uint64]) -> Numbers | None:
    """Like `_repeating`. What very many rows hold, such as a blank image, is not one sample."""
    ordered = np.sort(hashes)
    repeated, copies = np.unique(ordered[1:][ordered[1:] == ordered[:-1]], return_counts=True)
    most = max(10, len(hashes) / 50)
    if len(repeated) >= 10 and 2 * len(repeated) > len(hashes) - copies.sum():
        most = max(most, 2 * np.median(copies))  # most samples have replicates, however many
    repeated = repeated[copies < min(most, len(hashes) / 4)]
    if not len(repeated):
        return None
    codes, rows = np.arange(len(hashes)), np.flatnonzero(is_among(hashes, repeated))
    _, firsts, members = np.unique(hashes[rows], return_index=True, return_inverse=True)
    codes[rows] = rows[firsts][members]
    return codes


def _joined(first: Numbers | None, second: Numbers | None) -> Numbers | None:
    """The smallest groups that keep those of both whole."""
    if first is None or second is None:
        return second if first is None else first
    labels, before = first, first[:0]
    while not np.array_equal(labels, before):
        before = labels
        for groups in (second, first):
            least = np.full(groups.max() + 1, labels.max())
            np.minimum.at(least, groups, labels)
            labels = least[groups]
    return labels


def _whole(groups: Numbers | None, flags: Flags | None) -> Flags | None:
    """Set for all of a group, where they are for any of it."""
    if groups is None or flags is None:
        return flags
    return np.isin(groups, groups[flags])


def count_folds(folds: Folds, column: Column) -> int:
    return folds.stated_count or int(_groups("test", str(folds.column), column).max()) + 1


def is_among(hashes: NDArray[np.uint64], ordered: NDArray[np.uint64]) -> Flags:
    if not len(ordered):
        return np.zeros(len(hashes), dtype=bool)
    return np.asarray(ordered.take(np.searchsorted(ordered, hashes), mode="clip") == hashes)


def is_any_among(
    hashes: Mapping[str, NDArray[np.uint64]], ordered: Mapping[str, NDArray[np.uint64]]
) -> Flags | None:
    """By any kind of hash; or None if there is none."""
    each = [is_among(values, ordered[kind]) for kind, values in hashes.items()]
    return np.logical_or.reduce(each) if each else None


def count_identical(hashes: Mapping[str, NDArray[np.uint64]]) -> dict[tuple[str, str], int]:
    """For each `(later, earlier)` pair of splits with any, the later's samples in the earlier."""
    ordered = {name: np.sort(values) for name, values in hashes.items()}
    pairs = combinations(ordered, 2)
    counts = {(b, a): int(is_among(ordered[b], ordered[a]).sum()) for a, b in pairs}
    return {pair: count for pair, count in counts.items() if count}


def identical_notes(hashes: Mapping[str, NDArray[np.uint64]], noun: str) -> list[str]:
    return [
        f"{count:,} {noun}(s) of {later} are also in {earlier}. If they are the same samples, "
        "that flatters the scores."
        for (later, earlier), count in count_identical(hashes).items()
    ]


def _stratified(
    count: int, classes: NDArray[Any] | None, size: int, random: np.random.Generator
) -> Flags:
    order = random.permutation(count)
    chosen = np.zeros(count, dtype=bool)
    if classes is None:
        chosen[order[:size]] = True
        return chosen
    _, members = np.unique(classes, return_counts=True)
    order = order[np.argsort(classes[order], kind="stable")]  # by class, shuffled within each
    starts = np.cumsum(members) - members
    for start, quota in zip(starts, _quotas(members, size, random), strict=True):
        chosen[order[start : start + quota]] = True
    return chosen


def _quotas(members: Numbers, size: int, random: np.random.Generator) -> Numbers:
    """Deal `size` places among classes by largest remainder, leaving each a row to train on."""
    exact = members * (size / members.sum())
    quotas: Numbers = np.minimum(exact.astype(np.int64), members - 1)
    tie_break = random.random(len(members))
    while (short := size - quotas.sum()) > 0 and (spare := quotas < members - 1).any():
        neediest = np.lexsort((tie_break, quotas - exact))
        quotas[neediest[spare[neediest]][:short]] += 1
    return quotas


def _whole_groups(groups: Numbers, size: int, random: np.random.Generator) -> Flags:
    members = np.bincount(groups)
    order = random.permutation(np.flatnonzero(members))
    taken = np.zeros(len(members), dtype=bool)
    short = size
    for group in order.tolist():
        if members[group] < 2 * short:  # taking it brings the split nearer to its size
            taken[group] = True
            short -= int(members[group])
    if not taken.any():
        taken[order[members[order].argmin()]] = True
    elif taken[order].all():
        taken[order[-1]] = False
    return taken[groups]


def _groups(name: str, by: str, column: Column) -> Numbers:
    values = column(by)
    _require_values(name, by, values)
    return _factorise(values)[1]


def _matching(name: str, where: Mapping[str, Sequence[object]], column: Column) -> Flags:
    matches = []
    for label, wanted in where.items():
        keys, codes, as_code = _factorise(column(label))
        if absent := [value for value in wanted if key_of(value, as_code) not in keys]:
            known = ", ".join(keys[:10]) + (", …" if len(keys) > 10 else "")
            raise DataError(
                f"data.{name}: no row has {absent[0]!r} in column {label!r}. It holds: {known}."
            )
        matches.append(np.isin(codes, [keys.index(key_of(value, as_code)) for value in wanted]))
    return np.asarray(np.logical_and.reduce(matches))


def _codes(values: NDArray[Any]) -> NDArray[Any]:
    """Equal for equal values, and quick to sort."""
    if values.dtype != object:
        return values
    seen: dict[object, int] = {}  # hashing Python objects is far quicker than sorting them
    return np.fromiter((seen.setdefault(v, len(seen)) for v in values), np.int64, len(values))


def _factorise(values: NDArray[Any]) -> tuple[list[str], Numbers, bool]:
    """The sorted distinct keys, each row's place among them, and whether they are codes."""
    _, firsts, codes = np.unique(_codes(values), return_index=True, return_inverse=True)
    as_code = are_codes(values[firsts])
    spelled = [key_of(value, as_code) for value in values[firsts]]
    places = {key: place for place, key in enumerate(sorted(set(spelled), key=_numbers_first))}
    return list(places), np.array([places[key] for key in spelled], dtype=np.int64)[codes], as_code


def _numbers_first(key: str) -> tuple[float, str]:
    """2 comes before 10, and text after both."""
    return int(key) if key.isdecimal() else np.inf, key


def _gaps(values: NDArray[Any]) -> Flags:
    gaps: Flags = values != values  # NaN and NaT
    return gaps | np.equal(values, np.array(None)) if values.dtype == object else gaps


def _require_values(name: str, label: str, values: NDArray[Any]) -> None:
    if (gaps := _gaps(values)).any():
        raise DataError(
            f"data.{name} splits on column {label!r}, which has a gap in {gaps.sum():,} of its "
            "rows. Fill them in, or split on another column."
        )


def _require_both_sides(name: str, split: Split, chosen: Flags) -> None:
    if chosen.any() and not chosen.all():
        return
    if split.where is not None:
        remedy = "Change the values under `where`; test rows are taken first."
    elif label := split.groups or split.ordered_by:
        remedy = f"Column {label!r} needs more distinct values."
    else:
        remedy = f"Add rows, change the share, or set data.{name} to null."
    outcome = "leaves none to train on" if chosen.any() else "gets none"
    raise DataError(f"Of the {len(chosen):,} rows available, data.{name} {outcome}. {remedy}")
