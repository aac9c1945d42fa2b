"""Input columns: what each holds, and the scaled numbers or category codes that a model sees."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from stoker.io.keys import CODE, NUMBER, by_loose_key, loose_key, typos
from stoker.io.tables import Table, TextTable
from stoker.io.tables.cells import GAP_WORDS, Cells, Column, Conventions, Floats, Levels
from stoker.io.tables.dates import (
    PERIODS,
    counted_seconds,
    date_parts,
    find_day_first,
    looks_like_date,
    read_seconds,
    shared_offset,
)
from stoker.io.tables.numbers import marks_that_fit
from stoker.tasks.tabular.formulas import element_fractions, look_like_formulas

Role = Literal["number", "category", "date", "formula", "id", "text", "empty"]

_FEW = 20  # distinct values that make sense as categories, however they are spelled
_UNITS = 3  # as in "300 g" and "2 kg"
_EXAMINED = 500  # distinct values on which dates and formulas are recognised
# For numbers too far apart to be seen to count the rows, as in a sample of a larger table.
_FIRST_ROWS = 20_000
_ID_NAME = re.compile(r"(?i:(.*[\W_])?(id|uuid|key)|id[\W_].*|index|idx|unnamed: 0)|.*[a-z]I[dD]")
_DATE_NAME = re.compile(
    r"(?i:(.*[\W_])?(date|datum|fecha|datetime|timestamp|dob|birthday)([\W_].*)?|.*_(at|on)"
    r"|.*(datum|birthdate))|.*[a-z](Date|At)"
)
# A number with signs around it that may or may not be readable: "< 0.5", "12*", '="12"'.
_DRESSED = re.compile(r"[-+−–(<>≤≥~≈='\"\s$€£¥]*\d+([.,'’\s]\d{3})*([.,，．]\d+)?[-)*'\"\s$€£¥%‰]*")
_WITH_UNIT = re.compile(r"[-+]?\d[\d.,]*\s?(?P<unit>[^\d\s.,][^\d]{0,11}[23]?)")


@dataclass(frozen=True)
class Finding:
    role: Role
    remark: str = ""  # what the user should know, where the role is a judgement


def infer_role(cells: Cells) -> Finding:
    """The column's role.

    Numbers with a stray word, and numbers in a spelling that cannot be read safely, are still
    `number`: reading them then stops at the cell, where `category` would train on nonsense.
    """
    if pa.types.is_temporal(cells.values.type):
        return Finding("date" if cells.values.null_count < len(cells) else "empty")
    named_like_id = _ID_NAME.fullmatch(cells.name) is not None
    values, words = cells.parsed
    numbers = values[~np.isnan(values)]
    if not words.any():
        if len(numbers) == 0:
            return Finding("empty")
        if _DATE_NAME.fullmatch(cells.name) and _are_dates(numbers):
            return Finding("date", "is named like a date, and its numbers are read as dates")
        is_whole = (numbers == np.rint(numbers)).all()
        if are_merged_codes(cells) and (is_whole or len(np.unique(numbers)) <= _FEW):
            role = _infer_text(cells, cells.levels(gap_words=True), mostly_numbers=False).role
            remark = "has codes that differ only in their zeros, and is not read as numbers"
            return Finding("text" if role == "text" else "category", remark)
        if not (named_like_id and is_whole):
            is_code = is_whole and _has_leading_zeros(cells)
            return Finding(
                "number", "has leading zeros, as codes do, and is read as numbers" * bool(is_code)
            )
        if len(cells.levels().keys) == len(cells):  # as text, since floats would merge long ids
            return Finding("id")
        return Finding("number", "is named like an identifier, but repeats, and is read as numbers")

    levels = cells.levels(gap_words=True)
    if named_like_id and len(levels.keys) == len(cells):
        return Finding("id")
    word_count, distinct_words = int(words.sum()), len(np.unique(levels.codes[words]))
    distinct_numbers = len(levels.keys) - distinct_words
    spelled = [
        levels.spellings[code] for code in np.unique(levels.codes[words])[:_EXAMINED] if code >= 0
    ]
    if _most([looks_like_date(word) for word in spelled]) and _are_dates(numbers):
        return Finding("date")
    are_exponents = 2 * sum(CODE.fullmatch(k) is not None for k in levels.keys) > distinct_numbers
    if are_exponents or (levels.as_codes and any(re.search(r"^[A-Za-z]+\d", w) for w in spelled)):
        return _infer_text(cells, levels, mostly_numbers=False)
    # "1", "2", "3+" is a scale with a word at its end, and not a typo.
    scale = distinct_numbers <= _FEW // 2 and word_count >= max(3, 0.02 * len(cells))
    typo = len(numbers) >= 9 * word_count or distinct_words <= min(5, distinct_numbers - 1)
    measured = (
        len(numbers) > word_count
        and distinct_numbers > _FEW
        and (numbers != np.rint(numbers)).any()
    )
    if (typo and not scale) or measured:
        return Finding("number")
    return _infer_text(cells, levels, mostly_numbers=len(numbers) > word_count)


def are_merged_codes(cells: Cells) -> bool:
    """Whether different codes, such as 0117 and 117, would be one if they were read as numbers."""
    if not pa.types.is_string(cells.values.type):
        return False
    values = cells.parsed[0]
    if len(np.unique(values[:_EXAMINED])) > _EXAMINED // 5:  # many values: amounts, unless padded
        padded = cells.values.filter(pc.starts_with(cells.values, "0"))
        if not pc.any(pc.match_substring_regex(padded, r"^0\d+$")).as_py():
            return False
    is_number, levels = ~np.isnan(values), cells.levels()
    count = len(np.unique(values[is_number]))
    return levels.as_codes and len(np.unique(levels.codes[is_number])) > count


def first_roles(table: Table, names: list[str]) -> dict[str, Role]:
    """Judged on the first rows."""
    block = [values[:_FIRST_ROWS] for values in next(table.blocks(names))[1]]
    return {
        name: infer_role(Cells(Column(table, name, Conventions()), values, range(len(values)))).role
        for name, values in zip(names, block, strict=True)
    }


def looks_headerless(table: Table) -> bool:
    """Whether the names are data: some are numbers, and so are all above columns of numbers."""
    numeric = [name for name in table.names if marks_that_fit(name)]
    if not isinstance(table, TextTable) or not numeric:
        return False
    if len(numeric) > 2 and numeric == [str(place) for place in range(len(numeric))]:
        return False  # as pandas heads the columns of an array
    named = [n for n in table.names if n not in (*numeric, "?") and not n.startswith("Unnamed: ")]
    return not (named and {"number", "id"} & {*first_roles(table, named).values()})


def _infer_text(cells: Cells, levels: Levels, mostly_numbers: bool) -> Finding:
    counts, distinct = levels.counts, len(levels.keys)
    texts = levels.spellings[:: -(-distinct // _EXAMINED)]
    if _most([looks_like_date(text) for text in texts]):
        return Finding("date")
    words = [text for text in texts if not re.fullmatch(NUMBER, text)]
    if _most([_DRESSED.fullmatch(word) is not None for word in words]) and not _is_scale(
        words, distinct
    ):
        return Finding("number")
    units = [match["unit"] if (match := _WITH_UNIT.fullmatch(text)) else "" for text in texts]
    is_spaced = any(re.search(r"\d[ .,]", text) for text in texts)  # unlike the seat 12A
    measured = _most([bool(unit) for unit in units]) and len({*units} - {""}) <= (
        _UNITS if is_spaced else 1
    )
    if measured and distinct > _FEW:
        return Finding("number")
    if look_like_formulas(texts):
        return Finding("formula")
    if counts.max() == 1 or (distinct > _FEW and distinct > counts.sum() / 2):
        return Finding("text")
    if mostly_numbers or measured:
        return Finding("category", "mixes numbers and words, and is read as categories")
    return Finding("category")


def _is_scale(words: list[str], distinct: int) -> bool:
    """As in "<5", "5", "6", ">6": a few classes, of which the outer ones are open. Or stars."""
    return distinct <= _FEW // 2 and all(re.search(r"^[<>≤≥]|\*$", word) for word in words)


def _are_dates(numbers: Floats) -> bool:
    others = np.unique(numbers[np.isnan(counted_seconds(numbers))])[:_EXAMINED]
    return all(looks_like_date(f"{number:.0f}") for number in others)  # 20240131


def _has_leading_zeros(cells: Cells) -> bool:
    texts = cells.values[:_EXAMINED].to_pylist()
    return any(isinstance(text, str) and re.fullmatch(r"0\d\d+", text) for text in texts)


def _most(flags: list[bool]) -> bool:
    return sum(flags) >= 0.8 * len(flags)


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

Remarks = NDArray[np.object_]
"""(rows,) texts that say what is unfamiliar in each row, each ending in "; "."""


@dataclass(frozen=True)
class Quantity:
    """A number, date or formula: its scaled parts, then a flag if training had gaps."""

    name: str
    role: str
    scalers: list[tuple[str, Scaler]]  # in order, for the parts that varied in training
    flags_gaps: bool
    day_first: bool | None
    unit: str = ""  # the per cent or currency sign of a number
    has_offset: bool | None = None  # whether the times of a date had one, where that is known
    ranges: dict[str, list[float]] = field(default_factory=dict)  # lowest and highest, by part

    @classmethod
    def fit(cls, cells: Cells, role: str) -> Self:
        day_first = find_day_first(cells) if role == "date" else None
        unit = cells.unit if role == "number" else ""
        has_offset = shared_offset(cells) if role == "date" else None
        parts, gaps = cls(cells.name, role, [], False, day_first, unit, has_offset).parts(cells)
        known = {part: values[~gaps] for part, values in parts.items() if not gaps.all()}
        if "trend" in known:  # a cycle seen only in part is a second trend, and extrapolates badly
            span = np.ptp(known["trend"])
            unseen = tuple(cycle for cycle, period in PERIODS.items() if span < 0.8 * period)
            known = {part: values for part, values in known.items() if not part.startswith(unseen)}
        scalers = [(part, Scaler.fit(v)) for part, v in known.items() if v.min() < v.max()]
        ranges = {part: [float(v.min()), float(v.max())] for part, v in known.items()}
        flags_gaps = bool(gaps.any() and not gaps.all())
        return cls(cells.name, role, scalers, flags_gaps, day_first, unit, has_offset, ranges)

    @property
    def width(self) -> int:
        return len(self.scalers) + self.flags_gaps

    def parts(self, cells: Cells) -> tuple[dict[str, Floats], NDArray[np.bool_]]:
        """The unscaled parts by name, and the gaps."""
        if self.role == "formula":
            parts = element_fractions(cells)
        elif self.role == "date":
            parts = date_parts(read_seconds(cells, self.day_first))
            shared_offset(cells, self.has_offset)
        else:
            parts = {"value": cells.numbers(self.unit)}
        return parts, np.isnan(next(iter(parts.values()), np.full(len(cells), np.nan)))

    def encode(self, cells: Cells, remarks: Remarks | None = None) -> NDArray[np.float32]:
        """(rows, width), with 0 in place of a gap. It adds to the `remarks`."""
        parts, gaps = self.parts(cells)
        if remarks is not None:
            for rows, remark in self._unfamiliar(parts):
                remarks[rows] += f"{self.name}: {remark}; "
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
            if self.role == "formula" and part not in known:
                yield values > 0, f"the model has not learned the element {part}"
            elif part in self.ranges and (self.role != "date" or part == "trend"):
                low, high = self.ranges[part]
                margin = _FAR * (high - low) + 1e-9 * abs(high)
                ends = [
                    np.datetime64(int(end), "s").astype("M8[D]") if part == "trend" else f"{end:g}"
                    for end in (low, high)
                ]
                what = f"the share of {part} is " * (self.role == "formula")
                rows = (values < low - margin) | (values > high + margin)
                # An element that is absent is no surprise, whatever else the rows here contain.
                rows &= (values > 0) | (self.role != "formula")
                yield rows, f"{what}far outside the training range, {ends[0]} to {ends[1]}"


@dataclass(frozen=True)
class Category:
    """Codes from 1 for the levels, of which `None` is the gap; 0 for a rare or unseen value."""

    name: str
    levels: list[str | None]
    as_codes: bool = False  # whether numbers match as they are written, and not by value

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
        kept = commonest[counts[commonest] >= min(2, counts.max(initial=1))]
        keys = [levels.keys[level] for level in sorted(kept)]
        return cls(cells.name, [*keys, *[None] * has_gaps], levels.as_codes)

    @property
    def cardinality(self) -> int:
        return len(self.levels) + 1

    def encode(self, cells: Cells, remarks: Remarks | None = None) -> NDArray[np.int16]:
        """(rows,) codes. It adds to the `remarks`."""
        levels = cells.levels(as_codes=self.as_codes)
        codes = np.array([*map(self.code, levels.keys), self._gap_code], np.int16)[levels.codes]
        if remarks is not None and (rows := codes == 0).any():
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
