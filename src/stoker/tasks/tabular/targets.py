"""What is predicted: quantities and their scale, or classes and their labels."""

import difflib
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from stoker.errors import DataError
from stoker.family.data import (
    TwoReadings,
    are_class_numbers,
    is_even_run,
    mean_and_scale,
    positive_class,
    two_readings,
)
from stoker.io.keys import (
    CODE,
    NUMBER,
    are_codes,
    by_loose_key,
    key_of,
    lookalikes,
    loose_key,
    typos,
)
from stoker.io.tables import listed
from stoker.io.tables.cells import GAP_WORDS, Cells, Floats, Levels
from stoker.tasks.tabular.roles import are_merged_codes, infer_role

Kind = Literal["regression", "binary", "multiclass"]
Label = str | bool | int | float

_FEW_CLASSES = 20
_MANY_CLASSES = 100


@dataclass(frozen=True)
class TargetColumns:
    """`classes` is empty for regression, `mean` and `scale` for classes."""

    names: list[str]
    kind: Kind
    classes: list[Label] = field(default_factory=list)
    renaming: dict[str, str] = field(default_factory=dict)
    mean: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    units: dict[str, str] = field(default_factory=dict)  # per cent and currency signs, by name
    as_codes: bool = False  # whether labels match as they are written, so that 0117 is not 117
    positive: Label | None = None  # of two classes. None stands for the second.
    highest: list[float] = field(default_factory=list)  # if all are skewed, and never negative

    @property
    def positive_place(self) -> int:
        return 1 if self.positive is None else self.classes.index(self.positive)

    def read(self, columns: Sequence[Cells]) -> NDArray[Any]:
        """(rows, targets) in the original units, NaN for gaps; or (rows,) classes, -1 for gaps."""
        if self.kind == "regression":
            return np.stack([c.numbers(self.units.get(c.name, "")) for c in columns], axis=1)
        (cells,) = columns
        spelled = partial(key_of, as_code=self.as_codes)
        known = {spelled(label): place for place, label in enumerate(self.classes)}
        loose = by_loose_key(known)
        levels = cells.levels(as_codes=self.as_codes)
        places = []
        for level, text in enumerate(levels.spellings):
            key = spelled(self.renaming.get(spelled(text), text))
            place = known.get(key, loose.get(loose_key(key), -1))
            if place < 0 and key.lower() not in GAP_WORDS:
                raise cells.error(levels.first(level), self._unknown(text))
            places.append(place)
        return np.array([*places, -1], np.min_scalar_type(-len(self.classes)))[levels.codes]

    def labelled_rows(self, truth: NDArray[Any], source: str) -> NDArray[np.int64]:
        """The rows of `read`'s result that have any target."""
        rows = np.flatnonzero(truth >= 0 if self.classes else ~np.isnan(truth).all(axis=1))
        if len(rows) == 0:
            raise DataError(f"{source}: no row has a value for {listed(self.names)}.")
        return rows

    def standardise(self, truth: NDArray[Any]) -> NDArray[Any]:
        if self.kind != "regression":
            return truth
        centred: Floats = truth - self.mean
        centred /= self.scale
        return centred.astype(np.float32)

    def true(self, truth: NDArray[Any]) -> dict[str, Any]:
        """A table's columns, from `read`'s result."""
        columns = [pd.Series(self.classes).to_numpy()[truth]] if self.classes else truth.T
        return dict(zip(self.names, columns, strict=True))

    def _unknown(self, text: str) -> str:
        by_text = {str(label).casefold(): str(label) for label in self.classes}
        nearest = difflib.get_close_matches(text.casefold(), by_text, n=1)
        example = f': {{"{text}": "{by_text[nearest[0]]}"}}' if nearest else ""
        return (
            f"is an unknown label; training had {listed(self.classes)}. If it is another spelling "
            f"of one, rename it with data.labels{example}."
        )


def find_target(
    columns: Sequence[Cells], kind: str, labels: Mapping[str, str], from_text: bool
) -> tuple[TargetColumns, list[str]]:
    """The kind and classes of these target columns, and notes on any judgement made.

    `from_text` says that the source has no types, so that "1" stands for the integer.
    """
    names = [cells.name for cells in columns]
    cells = columns[0]
    notes: list[str] = []
    if len(columns) > 1 and kind not in ("auto", "regression"):
        raise DataError(f"Several targets must all be numbers, so data.kind cannot be {kind}.")
    keeps_apart = kind == "multiclass"
    if kind == "auto" and len(columns) == 1 and not labels:
        kind = _apparent_kind(cells)
    if kind == "regression" or len(columns) > 1:
        if labels:
            raise DataError("data.labels renames classes, but this is a regression.")
        units = {each.name: each.unit for each in columns if each.unit}
        if percentages := [name for name, unit in units.items() if unit == "%"]:
            notes.append(f"Predictions of {listed(percentages)} are fractions: 0.12 for 12%.")
        return TargetColumns(names, "regression", units=units), notes

    levels = cells.levels()
    if not levels.as_codes and are_codes(labels.values()):
        levels = cells.levels(as_codes=True)
    renaming = {key_of(old, levels.as_codes): new for old, new in labels.items()}
    untyped = from_text or bool(labels) or not pa.types.is_string(cells.values.type)
    written = _labels(cells, levels, renaming, keeps_apart, notes)
    classes = _classes(written, untyped, levels.as_codes)
    if len(classes) < 2:
        holds = f"only one class, {classes[0]!r}" if classes else "no values"
        raise DataError(f"{cells.source}: the target {cells.name!r} has {holds}; it needs two.")
    if kind == "binary" and len(classes) > 2:
        raise DataError(
            f"data.kind is binary, but {cells.name!r} has {len(classes):,} classes: "
            f"{listed(classes)}. Merge them with data.labels, or set data.kind to multiclass."
        )
    loose = [loose_key(str(label)) for label in classes]
    if len(set(loose)) < len(loose) or set(loose) & set(GAP_WORDS):
        notes.append(
            f"Each of {listed(classes)} is a class of its own. data.labels merges spellings, and "
            "data.missing marks gaps."
        )
    found: Kind = "binary" if len(classes) == 2 and kind != "multiclass" else "multiclass"
    return TargetColumns(names, found, classes, renaming, as_codes=levels.as_codes), notes


def with_positive(target: TargetColumns, truth: NDArray[Any], named: str | None) -> TargetColumns:
    """`truth` is of the whole training table, so that its folds agree."""
    if named is not None and not target.classes:
        raise DataError("data.positive names a class, but this is a regression. Set data.kind.")
    if named is None and len(target.classes) != 2:
        return target
    counts = np.bincount(truth, minlength=len(target.classes)).tolist()
    return replace(target, positive=target.classes[positive_class(target.classes, counts, named)])


def doubt_about_kind(cells: Cells) -> TwoReadings | None:
    """The error for numbers that may as well be classes as amounts."""
    values, words = cells.parsed
    values = values[~np.isnan(values)]
    are_whole = bool((values == np.rint(values)).all())
    if words.any() or not (are_whole or len(np.unique(values[:10_000])) <= _MANY_CLASSES):
        return None
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= 2 or are_whole == are_merged_codes(cells):  # plain codes or fractions
        return None
    if counts.mean() >= 3 and are_class_numbers(distinct, counts):
        return None
    if (counts.mean() < 3 or len(distinct) > _MANY_CLASSES) and not is_even_run(distinct, counts):
        return None
    return two_readings(f"{cells.source}: the target {cells.name!r} has", distinct, counts)


def fit_scale(target: TargetColumns, truth: Floats) -> TargetColumns:
    """The regression target, standardised on these training values."""
    mean, scale = mean_and_scale(truth, target.names)
    # Where the spread is small beside the mean, factors are as good as sums.
    is_skewed = all(
        np.nanmin(values) >= 0
        and deviation > 0.8 * centre
        and np.nanmean(((values - centre) / deviation) ** 3) > 1
        for values, centre, deviation in zip(truth.T, mean, scale, strict=True)
    )
    highest = np.nanmax(truth, 0).tolist() if is_skewed else []
    return replace(target, mean=mean, scale=scale, highest=highest)


def _labels(
    cells: Cells, levels: Levels, renaming: Mapping[str, str], keeps_apart: bool, notes: list[str]
) -> list[str]:
    """The labels as written, renamed, and without the rare misspellings of common ones."""
    spelled = partial(key_of, as_code=levels.as_codes)
    written = [renaming.get(spelled(text), text) for text in levels.spellings]
    counts = Counter[str]()
    for text, count in zip(written, levels.counts.tolist(), strict=True):
        counts[spelled(text)] += count
    meant = typos(counts)
    notes += [f"The label {typo!r} is read as {usual!r}." for typo, usual in meant.items()]
    kept = [key for key in counts if key not in meant and key.lower() not in GAP_WORDS]
    if (groups := lookalikes(kept)) and not keeps_apart:
        rare, *_, usual = sorted(groups[0], key=counts.__getitem__)
        raise cells.error(
            levels.first([*map(spelled, written)].index(rare)),
            f"may be another spelling of the label {usual!r}. If so, set data.labels: "
            f'{{"{rare}": "{usual}"}}. To keep them apart, set data.kind to multiclass.',
        )
    return [text for text in written if spelled(text) not in meant]


def _apparent_kind(cells: Cells) -> str:
    """Either "regression" or "classes". A new run trains on it only where it is plain.

    The splits of runs that did not ask depend on it, so it must stay as it is.
    """
    values, words = cells.parsed
    if words.any():
        role = infer_role(cells).role
        if role == "number":
            cells.numbers()  # raises, naming the stray cell
        if role in ("text", "id", "date") and len(cells.levels().keys) > _FEW_CLASSES:
            raise DataError(
                f"{cells.source}: the target {cells.name!r} holds neither numbers nor a few "
                "classes. Check data.target or, if they are classes, set data.kind to multiclass."
            )
        return "classes"
    values = values[~np.isnan(values)]
    if (values == np.rint(values)).all() and are_merged_codes(cells):
        return "classes"
    if len(np.unique(values[:10_000])) > _MANY_CLASSES:  # spares sorting a long column
        return "regression"
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) <= 2:
        return "classes"
    if len(distinct) > _MANY_CLASSES or (distinct != np.rint(distinct)).any():
        return "regression"
    # Labels of many classes run from 0 or 1 and are used about equally; counts tail off.
    numbered = distinct[0] in (0, 1) and np.ptp(distinct) + 1 == len(distinct)
    even = numbered and 3 * counts.min() >= counts.max()
    are_classes = counts.mean() >= 3 and (len(distinct) <= _FEW_CLASSES or even)
    return "classes" if are_classes else "regression"


def _classes(written: list[str], untyped: bool, as_codes: bool) -> list[Label]:
    """The sorted labels: truth values or numbers if all are, and else text as it was written."""
    spellings = {key_of(text, as_codes): text for text in reversed(written)}
    keys = [key for key in spellings if key.lower() not in GAP_WORDS]
    is_text = any(re.match(r"0[0-9]", text) or CODE.fullmatch(text) for text in written)
    if untyped and keys and not (is_text or (as_codes and are_codes(written))):
        if set(keys) == {"true", "false"}:
            return [False, True]
        if all(re.fullmatch(r"-?[0-9]+", key) for key in keys):
            return [*sorted(map(int, keys))]
        if all(re.fullmatch(NUMBER, key) for key in keys):
            return [*sorted(map(float, keys))]
    return [*sorted(spellings.values())]
