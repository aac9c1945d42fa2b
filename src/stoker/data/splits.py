"""Which rows train, validate and test. Every task splits its samples here."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stoker.config.experiments import Folds, Split
from stoker.errors import DataError
from stoker.io.keys import key_of
from stoker.state.seeds import derive_seed

Numbers = NDArray[np.int64]


class TooManyFolds(DataError):
    """Which holds for every fold and seed alike."""


def plain_folds(rows: int, count: int, seed: int) -> Numbers:
    """Each row's fold, as scikit-learn's `KFold(count, shuffle=True, random_state=seed)` has it."""
    _require(rows, count, "rows")
    sizes = rows // count + (np.arange(count) < rows % count)
    folds = np.empty(rows, np.int64)
    folds[np.random.RandomState(seed).permutation(rows)] = np.repeat(np.arange(count), sizes)
    return folds


def stratified_folds(classes: NDArray[Any], count: int, seed: int) -> Numbers:
    """Dealt like cards, class after class, so folds differ by one row at most in every class."""
    _require(len(classes), count, "rows")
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


Rows = NDArray[np.int64]
Column = Callable[[str], NDArray[Any]]

# With fewer groups than this left, giving one up for validation costs too much training data.
_GROUPS_TO_SPARE_ONE = 5


def split_rows(
    count: int,
    *,
    valid: Split | None,
    test: Split | None,
    seed: int,
    classes: NDArray[Any] | None,
    column: Column,
) -> dict[str, Rows]:
    """Sorted row indices for `train`, and for each held-out split that is not a file of its own.

    The test rows are taken first, so they never depend on `valid`. Shares are of all `count` rows.
    Where the test rows are whole groups, a plain `valid` share takes whole groups too, if at least
    five are left: weights chosen on rows of known groups would be chosen for the wrong job.

    `classes` holds each row's class, to stratify by. `column(name)` gives a value for each row:
    anything for `by` and `where`, and numbers, `datetime64` or sortable text for `latest`.
    """
    if count == 0:
        raise DataError("There are no rows to train on.")
    free = np.ones(count, dtype=bool)
    held: dict[str, Rows] = {}
    for name, split in (("test", test), ("valid", valid)):
        if split is None or split.path is not None:
            continue
        rows = np.flatnonzero(free)
        random = np.random.default_rng(derive_seed(seed, f"split/{name}"))
        size = max(1, round(count * (split.share or 0)))
        if split.folds is not None:
            chosen = _folds(split.folds, count, seed, classes, column)[rows] == split.fold
        elif split.where is not None:
            chosen = _matching(name, split.where, column)[rows]
        elif split.latest is not None:
            chosen = _latest(name, split.latest, column(split.latest)[rows], size)
        elif split.by is not None:
            chosen = _whole_groups(_groups(name, split.by, column)[rows], size, random)
        elif (groups := _groups_like_test(test, column, rows)) is not None:
            chosen = _whole_groups(groups, size, random)
        else:
            chosen = _stratified(
                len(rows), None if classes is None else classes[rows], size, random
            )
        _require_both_sides(name, split, chosen)
        held[name] = rows[chosen]
        free[held[name]] = False
    return {"train": np.flatnonzero(free), **dict(reversed(held.items()))}


def count_folds(folds: Folds, column: Column) -> int:
    return folds.stated_count or int(_groups("test", str(folds.column), column).max()) + 1


def count_identical(hashes: Mapping[str, NDArray[np.uint64]]) -> dict[tuple[str, str], int]:
    """For each `(later, earlier)` pair of splits with any, the later's samples in the earlier."""
    ordered = {name: np.sort(values) for name, values in hashes.items() if len(values)}
    counts = {}
    for earlier, later in combinations(ordered, 2):
        places = np.searchsorted(ordered[earlier], ordered[later])
        if found := int((ordered[earlier].take(places, mode="clip") == ordered[later]).sum()):
            counts[later, earlier] = found
    return counts


def identical_notes(hashes: Mapping[str, NDArray[np.uint64]], noun: str) -> list[str]:
    return [
        f"{count:,} {noun}(s) of {later} are also in {earlier}, which flatters the scores."
        for (later, earlier), count in count_identical(hashes).items()
    ]


def _folds(
    folds: Folds, rows: int, split_seed: int, classes: NDArray[Any] | None, column: Column
) -> Rows:
    """Each row's fold."""
    if folds.column is not None:
        return _groups("test", folds.column, column)
    count = count_folds(folds, column)
    seed = split_seed % 2**32 if folds.seed is None else folds.seed
    if folds.by is not None:
        return group_folds(_groups("test", folds.by, column), count, seed)
    return (
        plain_folds(rows, count, seed)
        if classes is None
        else stratified_folds(classes, count, seed)
    )


def _stratified(
    count: int, classes: NDArray[Any] | None, size: int, random: np.random.Generator
) -> NDArray[np.bool_]:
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


def _quotas(members: Rows, size: int, random: np.random.Generator) -> Rows:
    """Deal `size` places among classes by largest remainder, leaving each a row to train on."""
    exact = members * (size / members.sum())
    quotas: Rows = np.minimum(exact.astype(np.int64), members - 1)
    tie_break = random.random(len(members))
    while (short := size - quotas.sum()) > 0 and (spare := quotas < members - 1).any():
        neediest = np.lexsort((tie_break, quotas - exact))
        quotas[neediest[spare[neediest]][:short]] += 1
    return quotas


def _whole_groups(groups: Rows, size: int, random: np.random.Generator) -> NDArray[np.bool_]:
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


def _groups_like_test(test: Split | None, column: Column, rows: Rows) -> Rows | None:
    by = test and (test.by or (test.folds and test.folds.by))
    if not by:
        return None
    groups = _groups("test", by, column)[rows]
    return groups if np.count_nonzero(np.bincount(groups)) >= _GROUPS_TO_SPARE_ONE else None


def _groups(name: str, by: str, column: Column) -> Rows:
    values = column(by)
    _require_values(name, by, values)
    return _factorise(values)[1]


def _latest(name: str, latest: str, times: NDArray[Any], size: int) -> NDArray[np.bool_]:
    _require_values(name, latest, times)
    moments, members = np.unique(times, return_counts=True)
    from_here_on = np.cumsum(members[::-1])[::-1]
    # Of the cuts between two moments, the one that comes nearest to the size.
    cut = 1 + np.abs(from_here_on[1:] - size).argmin() if len(moments) > 1 else 0
    return np.asarray(times >= moments[cut])


def _matching(
    name: str, where: Mapping[str, Sequence[object]], column: Column
) -> NDArray[np.bool_]:
    matches = []
    for label, wanted in where.items():
        keys, codes = _factorise(column(label))
        if absent := [value for value in wanted if key_of(value) not in keys]:
            known = ", ".join(keys[:10]) + (", …" if len(keys) > 10 else "")
            raise DataError(
                f"data.{name}: no row has {absent[0]!r} in column {label!r}. It holds: {known}."
            )
        matches.append(np.isin(codes, [keys.index(key_of(value)) for value in wanted]))
    return np.asarray(np.logical_and.reduce(matches))


def _factorise(values: NDArray[Any]) -> tuple[list[str], Rows]:
    """The sorted distinct keys and each row's place among them, whatever the values' type."""
    if values.dtype == object:  # hashing Python objects is far quicker than sorting them
        seen: dict[object, int] = {}
        codes = np.fromiter((seen.setdefault(v, len(seen)) for v in values), np.int64, len(values))
        spelled = [key_of(value) for value in seen]
    else:
        distinct, codes = np.unique(values, return_inverse=True)
        spelled = [key_of(value) for value in distinct]
    places = {key: place for place, key in enumerate(sorted(set(spelled), key=_numbers_first))}
    return list(places), np.array([places[key] for key in spelled], dtype=np.int64)[codes]


def _numbers_first(key: str) -> tuple[float, str]:
    """2 comes before 10, and text after both."""
    return int(key) if key.isdecimal() else np.inf, key


def _require_values(name: str, label: str, values: NDArray[Any]) -> None:
    gaps = values != values  # NaN and NaT
    if values.dtype == object:
        gaps |= np.equal(values, np.array(None))
    if gaps.any():
        raise DataError(
            f"data.{name} splits on column {label!r}, which has a gap in {gaps.sum():,} of its "
            "rows. Fill them in, or split on another column."
        )


def _require_both_sides(name: str, split: Split, chosen: NDArray[np.bool_]) -> None:
    if chosen.any() and not chosen.all():
        return
    if split.where is not None:
        remedy = "Change the values under `where`; test rows are taken first."
    elif label := split.groups or split.latest:
        remedy = f"Column {label!r} needs more distinct values."
    else:
        remedy = f"Add rows, change the share, or set data.{name} to null."
    outcome = "leaves none to train on" if chosen.any() else "gets none"
    raise DataError(f"Of the {len(chosen):,} rows available, data.{name} {outcome}. {remedy}")
