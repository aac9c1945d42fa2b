"""A table's model as it is exported: unscaled columns in, and the target's own units out."""

import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stoker.family.export import (
    ClassExport,
    Comparisons,
    NamedArrays,
    NamedTensors,
    Predict,
    mean_of,
)
from stoker.family.training import Samples
from stoker.io.keys import GAPS
from stoker.io.tables.cells import GAP_WORDS, Cells
from stoker.io.tables.dates import date_parts
from stoker.tasks.tabular.columns import LARGEST, Category, Quantity, Scaler
from stoker.tasks.tabular.data import UNFAMILIAR, Encoder
from stoker.tasks.tabular.formulas import ELEMENTS

_ELEMENTS = sorted(ELEMENTS)
_PARTS = {"number": ["value"], "date": [*date_parts(0.0)], "formula": _ELEMENTS}
_UNSCALED = Scaler(0.0, 1.0, 0.0, 1.0)
_MEANINGS = {
    "number": "Unscaled, with true as 1, false as 0 and 12% as 0.12. NaN for a gap.",
    "date": "Seconds since 1970, in UTC where the text has an offset. NaN for a gap.",
    "formula": "The share of the atoms that each of the `elements` supplies. NaN for a gap.",
}


@dataclass(frozen=True)
class TableExport(ClassExport):
    encoder: Encoder
    peers: Sequence[Encoder] = ()
    """Of all the runs that share the inputs. Folds differ in the columns and levels they saw."""

    @classmethod
    def aligned(cls, specs: Sequence[Self]) -> Sequence[Self]:
        return [replace(spec, peers=[each.encoder for each in specs]) for spec in specs]

    def examples(self, count: int, random: np.random.Generator) -> Any:
        columns = {q.name: _made_up(q, count, random) for q in self._quantities()}
        for category in self._categories():
            columns[category.name] = random.choice(np.array([*category.levels, "unseen"]), count)
        return pd.DataFrame(columns).mask(random.random((count, len(columns))) < 0.1)

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        names = [q.name for q in self._quantities()] + [c.name for c in self._categories()]
        cells = self.encoder.cells(data, list(dict.fromkeys(names)))
        inputs = {
            f"{role}s": np.stack([_unscaled(q, cells[q.name]) for q in self._quantities(role)], 1)
            for role in _PARTS
            if self._quantities(role)
        }
        if codes := [category.encode(cells[category.name]) for category in self._categories()]:
            inputs["categories"] = np.stack(codes, 1).astype(np.int64)
        return inputs

    def batch(self, inputs: NamedTensors) -> Tensor:
        blocks = [self._scaled(inputs)] if self.encoder.number_count else []
        if self.encoder.categories:
            blocks.append(self._one_hot(inputs["categories"]))
        return torch.cat(blocks, 1)

    def forward(self, model: nn.Module, task: Any, inputs: NamedTensors) -> NamedTensors:
        if self.encoder.classes:
            return super().forward(model, task, inputs)
        return {"prediction": task.predict(model, self.batch(inputs))}

    def average(self, members: Sequence[NamedTensors]) -> NamedTensors:
        return super().average(members) if self.encoder.classes else mean_of(members)

    def pairs(self, outputs: NamedArrays, predict: Predict) -> Comparisons:
        if self.encoder.classes:
            return super().pairs(outputs, predict)
        # Target by target, as each has a scale of its own.
        table = predict("prediction").drop(columns=UNFAMILIAR, errors="ignore")
        table = table.iloc[:, -len(self.encoder.targets) :]
        found = outputs["prediction"].reshape(len(table), -1)
        return {name: (found[:, n], table[name].to_numpy()) for n, name in enumerate(table)}

    def contract(self) -> dict[str, Any]:
        inputs: dict[str, Any] = {
            f"{role}s": {"meaning": meaning, "columns": [q.name for q in self._quantities(role)]}
            for role, meaning in _MEANINGS.items()
            if self._quantities(role)
        }
        if "dates" in inputs:
            inputs["dates"]["day_first"] = [q.day_first for q in self._quantities("date")]
            inputs["dates"]["has_offset"] = [q.has_offset for q in self._quantities("date")]
        if "formulas" in inputs:
            inputs["formulas"]["elements"] = _ELEMENTS
        if categories := self._categories():
            inputs["categories"] = {
                "meaning": (
                    "A value's place in its column's `levels`, counted from 1; null stands for a "
                    "gap. Numbers match by value, or as they are written in a column that is read "
                    "`as_codes`. Text that is no level is tried without regard to case, spacing, "
                    "the shape of quotes or a final full stop, and then as one of the `gap_words`. "
                    "Any other value is 0."
                ),
                "columns": [category.name for category in categories],
                "levels": [category.levels for category in categories],
                "as_codes": [category.as_codes for category in categories],
            }
        encoder = self.encoder
        cells = {
            "meaning": (
                "Trim each cell. One of `gaps` is missing, as is a number that equals one. Outside "
                "categories, so is one of `gap_words`, in any case, but for the formula Na. Where "
                "`header` is not null, text files have no header row, and it names their "
                "columns."
            ),
            "gaps": [*GAPS, *encoder.conventions.missing],
            "gap_words": list(GAP_WORDS),
            "header": encoder.header,
        }
        contract: dict[str, Any] = {"inputs": inputs, "cells": cells}
        contract |= {"id": encoder.id, "targets": encoder.targets}
        if encoder.classes:
            contract["classes"] = encoder.classes
        if len(encoder.classes) == 2:
            contract["positive"] = encoder.classes[encoder.target.positive_place]
        return contract

    def _quantities(self, role: str | None = None) -> list[Quantity]:
        every = (q for encoder in self.peers or [self.encoder] for q in encoder.quantities)
        return list({(q.name, q.role): q for q in every if role in (None, q.role)}.values())

    def _categories(self) -> list[Category]:
        levels: dict[str, dict[str | None, None]] = {}
        every = [each for encoder in self.peers or [self.encoder] for each in encoder.categories]
        for category in every:
            levels.setdefault(category.name, {}).update(dict.fromkeys(category.levels))
        coded = {category.name for category in every if category.as_codes}
        return [Category(k, [*filter(None, seen), None], k in coded) for k, seen in levels.items()]

    def _scaled(self, inputs: NamedTensors) -> Tensor:
        """As `Quantity.encode` gives, for all of them at once. In doubles, as dates need."""
        blocks = [_parts(role, inputs[f"{role}s"]) for role in _PARTS if f"{role}s" in inputs]
        held = [(q.name, p) for r in _PARTS for q in self._quantities(r) for p in _PARTS[r]]
        places = {name: place for place, name in enumerate(held)}
        wanted: list[tuple[int, Scaler, bool]] = []
        for q in self.encoder.quantities:
            wanted += [(places[q.name, part], scaler, False) for part, scaler in q.scalers]
            wanted += [(places[q.name, _PARTS[q.role][0]], _UNSCALED, True)] * q.flags_gaps
        index, scalers, is_flag = zip(*wanted, strict=True)
        values = torch.cat(blocks, 1).index_select(1, torch.tensor(index))
        stacked: Any = map(_doubles, zip(*map(astuple, scalers), strict=True))
        scaled = Scaler(*stacked).apply(values, _asinh)
        gaps, flags = values.isnan(), torch.tensor(is_flag)
        return torch.where(gaps | flags, (gaps & flags).float(), scaled.float())

    def _one_hot(self, codes: Tensor) -> Tensor:
        """From the codes that all runs share, through this run's own, to its columns."""
        shared = {category.name: (n, category) for n, category in enumerate(self._categories())}
        hot: list[int] = []
        index, firsts, width = [], [], 0
        for own in self.encoder.categories:
            place, common = shared[own.name]
            index.append(place)
            firsts.append(len(hot))
            hot += [width + code for code in (0, *map(own.code, common.levels))]
            width += own.cardinality
        chosen = codes.index_select(1, torch.tensor(index)) + torch.tensor(firsts)
        matrix = torch.zeros(codes.shape[0], width)
        return matrix.scatter(1, torch.tensor(hot)[chosen], torch.ones_like(chosen).float())


def _doubles(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _asinh(values: Tensor) -> Tensor:
    """Which onnxruntime does not have for doubles, nor the cosine."""
    values = values.clamp(-_doubles([LARGEST]), _doubles([LARGEST]))
    return values.sign() * (values.abs() + (values * values + 1).sqrt()).log()


def _parts(role: str, values: Tensor) -> Tensor:
    """(batch, columns × parts)"""
    if role == "date":
        parts = date_parts(values, torch.sin, lambda angle: (angle + _doubles([math.pi / 2])).sin())
        values = torch.stack([*parts.values()], 2)
    return values.flatten(1)


def _unscaled(quantity: Quantity, cells: Cells) -> Any:
    """What the exported model takes of a column. It derives a date's cycles by itself."""
    parts, gaps = quantity.parts(cells)
    if quantity.role != "formula":
        return parts[_PARTS[quantity.role][0]]
    absent = np.where(gaps, np.nan, 0)
    return np.stack([parts.get(element, absent) for element in _ELEMENTS], 1)


def _made_up(quantity: Quantity, count: int, random: np.random.Generator) -> Any:
    """Spread as the training values were."""
    if quantity.role == "formula":
        known = list(dict(quantity.scalers)) or ["H"]
        return ["{}2{}3".format(*random.choice(known, 2)) for _ in range(count)]
    scaler = dict(quantity.scalers).get(_PARTS[quantity.role][0], _UNSCALED)
    values = scaler.center + scaler.width * random.normal(size=count)
    if quantity.unit == "%":  # whole, so that no decimal mark is in question
        return [f"{100 * value:.0f}%" for value in values]
    if quantity.role == "date":
        return pd.to_datetime(values.round(), unit="s", utc=bool(quantity.has_offset))
    return values
