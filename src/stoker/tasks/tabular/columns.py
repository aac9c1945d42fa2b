"""Input columns as they are fitted: the scaled numbers or category codes that a model sees."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.io.keys import by_loose_key, loose_key, typos
from stoker.io.tables.cells import GAP_WORDS, Cells, Floats, Levels
from stoker.io.tables.dates import (
    PERIODS,
    date_parts,
    find_day_first,
    read_seconds,
    shared_offset,
)
from stoker.io.tables.times import duration_unit, read_durations, read_times, time_parts, time_unit
from stoker.tasks.tabular.formulas import (
    ELEMENTS,
    are_one_system,
    descriptors,
    element_fractions,
    with_stand_ins,
)
from stoker.tasks.tabular.means import Means

LARGEST = 1e150
"""Of a shifted value, so that its square is finite too."""
_MOST_VALUES = 200_000  # a sample of this size measures a longer column well enough


@dataclass(frozen=True)
class Scaler:
    """Maps x to `(asinh((x - center) / width) - mean) / deviation`.

    The asinh is linear over the bulk of a column and logarithmic in its tails. Outliers are tamed
    but never clipped, so order and trends survive beyond the range seen in training.
    """

    center: float
    width: float
    mean: float
    deviation: float

    @classmethod
    def fit(cls, values: Floats) -> Self:
        """Measure a column from its training values, which must be finite."""
        low, high = float(values.min()), float(values.max())
        if low == high:
            return cls(low, 1.0, 0.0, 1.0)
        if len(values) > _MOST_VALUES:
            # Random rather than strided, as rows may be periodic. The extremes keep it varied.
            rows = np.random.default_rng(0).integers(len(values), size=_MOST_VALUES)
            values = np.append(values[rows], [low, high])

        lower, center, upper = np.quantile(values, [0.25, 0.5, 0.75])
        # Where one value fills most of the column, the other values set the width.
        width = upper - lower or np.median(np.abs(values[values != center] - center))
        with np.errstate(over="ignore"):  # as on -1.8e308, which some programs write for a gap
            shifted = (values - center) / width
        squashed = np.arcsinh(np.where(np.isinf(shifted), np.sign(shifted) * LARGEST, shifted))
        # Standardising would blow up a rare flag, so two values are put 1 apart instead.
        is_flag = np.all((values == low) | (values == high))
        deviation = np.ptp(squashed) if is_flag else squashed.std()
        return cls(float(center), float(width), float(squashed.mean()), float(deviation))

    def __call__(self, values: Floats) -> NDArray[np.float32]:
        """Scale `values`. NaN stays NaN."""
        with np.errstate(over="ignore"):
            scaled: Floats = self.apply(values, lambda x: np.arcsinh(x.clip(-LARGEST, LARGEST)))
        return scaled.astype(np.float32)

    def apply(self, values: Any, asinh: Callable[[Any], Any]) -> Any:
        """The formula itself, for training's arrays and export's tensors alike."""
        return (asinh((values - self.center) / self.width) - self.mean) / self.deviation


MOST_LEVELS = 256  # each level is an input of the model, once the codes are expanded
_FAR = 0.5  # of the training range's own width, beyond either end of it
_MOST_FORMULAS = 16_384  # at once, as each has some 200 parts
_FEWEST_ROWS = 50  # for an input beside the means. With fewer, the two give away a row's target.
_UNIT_OF: dict[str, Callable[[Cells], str]] = {
    "number": lambda cells: cells.unit,
    "time": time_unit,
    "duration": duration_unit,
}
_SHOWN: dict[str, Callable[[float], str]] = {
    "value": lambda value: f"{value:g}",
    "seconds": lambda seconds: f"{seconds:g} s",
    "clock": lambda seconds: f"{seconds // 3600:02.0f}:{seconds % 3600 // 60:02.0f}",
    "trend": lambda seconds: str(np.datetime64(int(seconds), "s").astype("M8[D]")),
}
"""The parts whose range is watched, and how its ends are written."""

Remarks = NDArray[np.object_]
"""(rows,) texts that say what is unfamiliar in each row, each ending in "; "."""


def _unblurred(wave: Floats) -> Floats:
    """The sines of midnight and noon differ by rounding alone, which must not set the scale."""
    return wave.round(12) if Scaler.fit(wave).width < 1e-12 else wave


@dataclass(frozen=True)
class Quantity:
    """A number, date, time or formula: its scaled parts, then a flag if training had gaps."""

    name: str
    role: str
    scalers: list[tuple[str, Scaler]]  # in order, for the parts that varied in training
    flags_gaps: bool
    day_first: bool | None
    unit: str = ""  # a number's per cent or currency sign, or how times or durations are written
    has_offset: bool | None = None  # whether the times of a date had one, where that is known
    ranges: dict[str, list[float]] = field(default_factory=dict)  # lowest and highest, by part
    properties: dict[str, list[float]] = field(default_factory=dict)  # of a composition's elements

    @classmethod
    def fit(cls, cells: Cells, role: str, properties: dict[str, list[float]] | None = None) -> Self:
        unfitted = cls(
            cells.name,
            role,
            scalers=[],
            flags_gaps=False,
            day_first=find_day_first(cells) if role == "date" else None,
            unit=_UNIT_OF[role](cells) if role in _UNIT_OF else "",
            has_offset=shared_offset(cells) if role == "date" else None,
            properties=properties or {},
        )
        parts, gaps = unfitted.parts(cells)
        known = {part: values[~gaps] for part, values in parts.items() if not gaps.all()}
        if "trend" in known:  # a cycle seen only in part is a second trend, and extrapolates badly
            span = np.ptp(known["trend"])
            unseen = tuple(cycle for cycle, period in PERIODS.items() if span < 0.8 * period)
            known = {part: values for part, values in known.items() if not part.startswith(unseen)}
        if properties and are_one_system(shares := {k: known[k] for k in known if k in ELEMENTS}):
            known = shares
        if "clock" in known and np.ptp(known["clock"]) < 0.8 * PERIODS["day"]:
            known = {"clock": known["clock"]}
        known |= {part: _unblurred(v) for part, v in known.items() if part.endswith("sine")}
        scalers = [(part, Scaler.fit(v)) for part, v in known.items() if v.min() < v.max()]
        ranges = {part: [float(v.min()), float(v.max())] for part, v in known.items()}
        flags_gaps = bool(gaps.any() and not gaps.all())
        return replace(unfitted, scalers=scalers, flags_gaps=flags_gaps, ranges=ranges)

    @property
    def width(self) -> int:
        return len(self.scalers) + self.flags_gaps

    def parts(self, cells: Cells) -> tuple[dict[str, Floats], NDArray[np.bool_]]:
        """The unscaled parts by name, and the gaps."""
        if self.role == "formula":
            parts = element_fractions(cells)
        elif self.role == "composition":
            parts = element_fractions(cells)
            parts |= descriptors(parts, self.properties, len(cells))
        elif self.role == "time":
            parts = time_parts(read_times(cells, self.unit))
        elif self.role == "duration":
            parts = {"seconds": read_durations(cells, self.unit)}
        elif self.role == "date":
            parts = date_parts(read_seconds(cells, self.day_first))
            shared_offset(cells, self.has_offset)
        else:
            parts = {"value": cells.numbers(self.unit)}
        return parts, np.isnan(next(iter(parts.values()), np.full(len(cells), np.nan)))

    def encode(self, cells: Cells, remarks: Remarks | None = None) -> NDArray[np.float32]:
        """(rows, width), with 0 in place of a gap. It adds to the `remarks`."""
        if self.properties and len(cells) > _MOST_FORMULAS:
            starts = range(0, len(cells), _MOST_FORMULAS)
            views = (None if remarks is None else remarks[n : n + _MOST_FORMULAS] for n in starts)
            return np.concatenate([*map(self.encode, cells.pieces(_MOST_FORMULAS), views)])
        parts, gaps = self.parts(cells)
        if remarks is not None:
            for rows, remark in self._unfamiliar(parts):
                remarks[rows] += f"{self.name}: {remark}; "
        if self.properties:
            parts = with_stand_ins(parts, self.ranges, self.properties)
        if amounts := dict(self.scalers).get("value"):
            cells.check_size(abs(amounts.center) + amounts.width)
        encoded = np.empty((self.width, len(cells)), dtype=np.float32)
        for place, (part, scaler) in enumerate(self.scalers):
            # An element that no formula here contains has the fraction 0.
            encoded[place] = scaler(parts[part] if part in parts else np.zeros(len(cells)))
        encoded[:, gaps] = 0
        if not self.flags_gaps and gaps.any():
            note = f"Column {self.name!r} of {cells.source} has gaps that training did not see."
            cells.column.table.note(f"{note} They count as a typical value.")
        if self.flags_gaps:
            encoded[-1] = gaps
        return encoded.T

    def _unfamiliar(self, parts: dict[str, Floats]) -> Iterator[tuple[NDArray[np.bool_], str]]:
        known = {*self.ranges, *dict(self.scalers)}
        for part, values in parts.items():
            if part in ELEMENTS and part not in known:
                how = "knows only the properties of" if self.properties else "has not learned"
                yield values > 0, f"the model {how} the element {part}"
            elif part in self.ranges and (part in ELEMENTS or part in _SHOWN):
                low, high = self.ranges[part]
                margin = _FAR * (high - low) + 1e-9 * abs(high)
                ends = [*map(_SHOWN.get(part, _SHOWN["value"]), (low, high))]
                what = f"the share of {part} is " * (part in ELEMENTS)
                rows = (values < low - margin) | (values > high + margin)
                # An element that is absent is no surprise, whatever else the rows here contain.
                rows &= (values > 0) | (part not in ELEMENTS)
                yield rows, f"{what}far outside the training range, {ends[0]} to {ends[1]}"


def has_many_levels(levels: Levels) -> bool:
    return bool((levels.counts > 1).sum() > MOST_LEVELS)


@dataclass(frozen=True)
class Category:
    """Codes from 1 for the levels, of which `None` is the gap; 0 for a rare or unseen value."""

    name: str
    levels: list[str | None]
    as_codes: bool = False  # whether numbers match as they are written, and not by value
    means: Means | None = None  # where the values are too many for a code each

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        levels = cells.levels()
        tally = levels.tally
        for typo, usual in typos(tally).items():  # `encode` finds these under the usual spelling
            tally[usual], tally[typo] = tally[usual] + tally[typo], 0
        has_gaps = bool((levels.codes < 0).any())
        # R writes a gap as NA, and pandas reads these words as gaps. Each is one level either way.
        words = {"NA", "null", "None"} & {*by_loose_key({key: key for key in tally}).values()}
        if words and not has_gaps:
            tally[min(words)], has_gaps = 0, True
        counts = np.array([*tally.values()], np.int64)
        commonest = np.argsort(-counts, kind="stable")[:MOST_LEVELS]
        # Values seen once share code 0, which teaches the model what to do with an unseen one.
        fewest = _FEWEST_ROWS if has_many_levels(levels) else min(2, counts.max(initial=1))
        kept = commonest[counts[commonest] >= fewest]
        keys = [levels.keys[level] for level in sorted(kept)]
        return cls(cells.name, [*keys, *[None] * has_gaps], levels.as_codes)

    @property
    def cardinality(self) -> int:
        return len(self.levels) + 1

    @property
    def width(self) -> int:
        return self.means.width if self.means else 0

    def numbers(self, cells: Cells) -> NDArray[np.float32]:
        """(rows, width)"""
        assert self.means is not None
        return self.means.encode(cells.levels(as_codes=self.as_codes))

    def encode(self, cells: Cells, remarks: Remarks | None = None) -> NDArray[np.int16]:
        """(rows,) codes. It adds to the `remarks`."""
        levels = cells.levels(as_codes=self.as_codes)
        codes = np.array([*map(self.code, levels.keys), self._gap_code], np.int16)[levels.codes]
        if remarks is not None and (rows := codes == 0).any():
            if self.means:
                rows &= self.means.encode(levels)[:, 0] == 0
            values = [*(repr(text[:60]) for text in levels.spellings), "a gap"]
            texts = [f"{self.name}: {value} was rare or absent in training; " for value in values]
            remarks[rows] += np.array(texts, object)[levels.codes[rows]]
        return codes

    def code(self, key: str | None) -> int:
        if key is None:
            return self._gap_code
        return self._codes.get(key) or self._loose.get(loose_key(key), 0)

    @cached_property
    def _codes(self) -> dict[str, int]:
        return {level: code for code, level in enumerate(self.levels, 1) if level is not None}

    @cached_property
    def _loose(self) -> dict[str, int]:
        """Levels by their loose keys, and then the words for a gap."""
        return dict.fromkeys(GAP_WORDS, self._gap_code) | by_loose_key(self._codes)

    @cached_property
    def _gap_code(self) -> int:
        return self.levels.index(None) + 1 if None in self.levels else 0
