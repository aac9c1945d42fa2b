"""Input columns as a model sees them: scaled numbers, or category codes."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from stoker.io.keys import by_loose_key, loose_key, slips
from stoker.tasks.tabular import dates
from stoker.tasks.tabular.cells import GAP_WORDS, Cells, Floats
from stoker.tasks.tabular.formulas import element_fractions
from stoker.tasks.tabular.scaling import Scaler

MOST_LEVELS = 256  # each level is an input of the model, once the codes are expanded


@dataclass(frozen=True)
class Quantity:
    """A number, date or formula: its scaled parts, then a flag if training had gaps."""

    name: str
    role: str
    scalers: dict[str, Scaler]  # by part, for the parts that varied in training
    flags_gaps: bool
    day_first: bool | None
    unit: str = ""  # the per cent or currency sign of a number

    @classmethod
    def fit(cls, cells: Cells, role: str) -> Self:
        day_first = dates.find_day_first(cells) if role == "date" else None
        unit = cells.unit if role == "number" else ""
        parts, gaps = _parts(cells, role, day_first, unit)
        known = {part: values[~gaps] for part, values in parts.items() if not gaps.all()}
        if "trend" in known:  # a cycle seen only in part is a second trend, and extrapolates badly
            span = np.ptp(known["trend"])
            unseen = tuple(cycle for cycle, period in dates.PERIODS.items() if span < 0.8 * period)
            known = {part: values for part, values in known.items() if not part.startswith(unseen)}
        scalers = {part: Scaler.fit(v) for part, v in known.items() if v.min() < v.max()}
        return cls(cells.name, role, scalers, bool(gaps.any() and not gaps.all()), day_first, unit)

    @property
    def width(self) -> int:
        return len(self.scalers) + self.flags_gaps

    def encode(self, cells: Cells) -> NDArray[np.float32]:
        """(rows, width), with 0 in place of a gap."""
        parts, gaps = _parts(cells, self.role, self.day_first, self.unit)
        if amounts := self.scalers.get("value"):
            cells.check_size(abs(amounts.center) + amounts.width)
        encoded = np.empty((self.width, len(cells)), dtype=np.float32)
        for place, (part, scaler) in enumerate(self.scalers.items()):
            # An element that no formula here contains has the fraction 0.
            encoded[place] = scaler(parts[part] if part in parts else np.zeros(len(cells)))
        encoded[:, gaps] = 0
        if not self.flags_gaps and gaps.any():
            note = f"Column {self.name!r} of {cells.source} has gaps that training did not see."
            cells.column.table.note(f"{note} They count as a typical value.")
        if self.flags_gaps:
            encoded[-1] = gaps
        return encoded.T

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"scalers": [[part, s.to_json()] for part, s in self.scalers.items()]}

    @classmethod
    def from_json(cls, saved: dict[str, Any]) -> Self:
        scalers: Any = {part: Scaler.from_json(scaler) for part, scaler in saved["scalers"]}
        return cls(**saved | {"scalers": scalers})


@dataclass(frozen=True)
class Category:
    """Codes from 1 for the levels, of which `None` is the gap; 0 for a rare or unseen value."""

    name: str
    levels: list[str | None]

    @classmethod
    def fit(cls, cells: Cells) -> Self:
        levels = cells.levels()
        tally = levels.tally
        for slip, usual in slips(tally).items():  # `encode` finds these under the usual spelling
            tally[usual], tally[slip] = tally[usual] + tally[slip], 0
        has_gaps = bool((levels.codes < 0).any())
        # R writes a gap as NA, and pandas reads these words as gaps. Each is one level either way.
        words = {"NA", "null", "None"} & {*by_loose_key({key: key for key in tally}).values()}
        if words and not has_gaps:
            tally[min(words)], has_gaps = 0, True
        counts = np.array([*tally.values()], np.int64)
        commonest = np.argsort(-counts, kind="stable")[:MOST_LEVELS]
        # Values seen once share code 0, which teaches the model what to do with an unseen one.
        kept = commonest[counts[commonest] >= min(2, counts.max(initial=1))]
        return cls(cells.name, [levels.keys[level] for level in sorted(kept)] + [None] * has_gaps)

    @property
    def cardinality(self) -> int:
        return len(self.levels) + 1

    def encode(self, cells: Cells) -> NDArray[np.int16]:
        levels = cells.levels()
        return np.array([*map(self.code, levels.keys), self._gap_code], np.int16)[levels.codes]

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

    def to_json(self) -> dict[str, Any]:
        return {"name": self.name, "levels": self.levels}


def _parts(
    cells: Cells, role: str, day_first: bool | None, unit: str
) -> tuple[dict[str, Floats], NDArray[np.bool_]]:
    if role == "formula":
        parts = element_fractions(cells)
    elif role == "date":
        parts = dates.date_parts(dates.read_seconds(cells, day_first))
    else:
        parts = {"value": cells.numbers(unit)}
    return parts, np.isnan(next(iter(parts.values()), np.full(len(cells), np.nan)))
