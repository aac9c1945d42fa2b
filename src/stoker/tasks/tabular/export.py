"""A table's model as it is exported: unscaled columns in, and the target's own units out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from stoker.family.export import (
    ClassExport,
    Comparisons,
    Errors,
    NamedArrays,
    NamedTensors,
    Predict,
    Reader,
    mean_of,
)
from stoker.family.training import Samples
from stoker.io.keys import GAPS
from stoker.io.tables.cells import GAP_WORDS
from stoker.io.tables.dates import PERIODS
from stoker.tasks.tabular.columns import LARGEST, Quantity, Scaler
from stoker.tasks.tabular.data import UNFAMILIAR, Encoder
from stoker.tasks.tabular.feed import PARTS, Feed
from stoker.tasks.tabular.formulas import ELEMENTS
from stoker.tasks.tabular.inputs import Fitted, Inputs, by_kind
from stoker.tasks.tabular.reader import TableReader
from stoker.tasks.tabular.widening import Widening

_NEEDS = ("onnxruntime", "pandas", "pyarrow", "chardet", "clevercsv", "python-calamine")
_UNSCALED = Scaler(0.0, 1.0, 0.0, 1.0)
_MEANINGS = {
    "number": "Unscaled, with true as 1, false as 0 and 12% as 0.12. NaN for a gap.",
    "date": "Seconds since 1970, in UTC where the text has an offset. NaN for a gap.",
    "time": "Seconds since midnight. NaN for a gap.",
    "duration": "Seconds. NaN for a gap.",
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

    @cached_property
    def feed(self) -> Feed:
        return Feed([Inputs(**by_kind(each.columns)) for each in self.peers or [self.encoder]])

    def examples(self, count: int, random: np.random.Generator) -> Any:
        columns = {q.name: _made_up(q, count, random) for q in self.feed.quantities()}
        means = {c.name: [*c.means.values][:20] for c in self.encoder.categories if c.means}
        for category in self.feed.categories:
            values = [*category.levels, *means.get(category.name, ()), "unseen"]
            columns[category.name] = random.choice(np.array(values), count)
        for text in self.feed.texts:
            columns[text.name] = [*map("".join, random.choice(text.terms, (count, 8)))]
        return pd.DataFrame(columns).mask(random.random((count, len(columns))) < 0.1)

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        return self.feed.arrays(self.encoder.cells(data, self.feed.names))

    def batch(self, inputs: NamedTensors) -> Tensor:
        numbers = self._numbers(inputs)
        if not self.encoder.cardinalities:
            return numbers
        return Widening(self.encoder)((numbers, self._codes(inputs)))[0]

    def reader(self, errors: Callable[[], dict[str, Errors]]) -> Reader:
        known = {} if self.encoder.classes else errors()
        return Reader(TableReader, (self.feed, self.encoder.conventions, known), _NEEDS)

    def reader_outputs(self, answer: pd.DataFrame, predict: Predict) -> NamedArrays:
        expected, classes = predict("prediction"), self.encoder.classes
        amounts = answer.drop(columns=UNFAMILIAR, errors="ignore")
        amounts = amounts.iloc[:, -len(classes or self.encoder.targets) :]
        outputs = {"probabilities" if classes else "prediction": amounts.to_numpy()}
        if classes:
            outputs["prediction"] = np.array([*map(classes.index, answer["prediction"])])
        others = [name for name in expected if name not in (*amounts, "prediction")]
        if list(answer) != list(expected) or not answer[others].equals(expected[others]):
            raise ValueError("its ids, remarks or column names are not those of predict")
        return outputs

    def forward(self, model: nn.Module, task: Any, inputs: NamedTensors) -> NamedTensors:
        if self.encoder.classes:
            return super().forward(model, task, inputs)
        return {"prediction": task.predict(model, self.batch(inputs))}

    def average(self, members: Sequence[NamedTensors]) -> NamedTensors:
        if self.encoder.classes:
            return super().average(members)
        # The runs' own are for intervals, as each run has its bounds.
        return mean_of(members) | {"runs": torch.stack([m["prediction"] for m in members], 1)}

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
            f"{role}s": {
                "meaning": meaning,
                "columns": [q.name for q in self.feed.quantities(role)],
            }
            for role, meaning in _MEANINGS.items()
            if self.feed.quantities(role)
        }
        if "dates" in inputs:
            inputs["dates"]["day_first"] = [q.day_first for q in self.feed.quantities("date")]
            inputs["dates"]["has_offset"] = [q.has_offset for q in self.feed.quantities("date")]
        if "formulas" in inputs:
            inputs["formulas"]["elements"] = PARTS["formula"]
        if categories := self.feed.categories:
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
        made: dict[str, Sequence[Fitted]] = {
            "descriptors": self.feed.described,
            "terms": self.feed.texts,
        }
        for name, fed in made.items():
            if fed:
                names = [*dict.fromkeys(column.name for column in fed)]
                inputs[name] = {"meaning": "As the `reader` makes them.", "columns": names}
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
        contract: dict[str, Any] = {"inputs": inputs, "cells": cells, "columns": self.feed.digest}
        contract |= {"id": encoder.id, "targets": encoder.targets}
        if encoder.classes:
            contract["classes"] = encoder.classes
        if len(encoder.classes) == 2:
            contract["positive"] = encoder.classes[encoder.target.positive_place]
        return contract

    def _numbers(self, inputs: NamedTensors) -> Tensor:
        """As `Inputs.fill` gives them."""
        plain = [q for q in self.encoder.quantities if q.role in PARTS]
        blocks = [self._scaled(inputs, plain)] if plain else []
        blocks += [inputs["descriptors"]] if self.feed.described else []
        if not self.encoder.number_count:
            return torch.zeros(next(iter(inputs.values())).shape[0], 0)
        held = [*plain, *self.feed.described]
        own = [*self.encoder.quantities, *(category for category, _ in self.encoder.means())]
        return _picked(torch.cat(blocks, 1), held, [column.width for column in held], own)

    def _scaled(self, inputs: NamedTensors, quantities: list[Quantity]) -> Tensor:
        """As `Quantity.encode` gives, for all of them at once. In doubles, as dates need."""
        blocks = [_parts(role, inputs[f"{role}s"]) for role in PARTS if f"{role}s" in inputs]
        held = [(q.name, p) for r in PARTS for q in self.feed.quantities(r) for p in PARTS[r]]
        places = {name: place for place, name in enumerate(held)}
        wanted: list[tuple[int, Scaler, bool]] = []
        for q in quantities:
            wanted += [(places[q.name, part], scaler, False) for part, scaler in q.scalers]
            wanted += [(places[q.name, PARTS[q.role][0]], _UNSCALED, True)] * q.flags_gaps
        index, scalers, is_flag = zip(*wanted, strict=True)
        values = torch.cat(blocks, 1).index_select(1, torch.tensor(index))
        stacked: Any = map(_doubles, zip(*map(astuple, scalers), strict=True))
        scaled = Scaler(*stacked).apply(values, _asinh)
        gaps, flags = values.isnan(), torch.tensor(is_flag)
        return torch.where(gaps | flags, (gaps & flags).float(), scaled.float())

    def _codes(self, inputs: NamedTensors) -> Tensor:
        """This run's own, from those that all runs share."""
        shared = {category.name: (n, category) for n, category in enumerate(self.feed.categories)}
        own: list[int] = []
        index, firsts, blocks = [], [], []
        for category in self.encoder.categories:
            place, common = shared[category.name]
            index.append(place)
            firsts.append(len(own))
            own += [0, *map(category.code, common.levels)]
        if index:
            chosen = inputs["categories"].index_select(1, torch.tensor(index))
            blocks.append(torch.tensor(own)[chosen + torch.tensor(firsts)])
        if self.encoder.texts:
            slots = [text.slots for text in self.feed.texts]
            blocks.append(_picked(inputs["terms"], self.feed.texts, slots, self.encoder.texts))
        return torch.cat(blocks, 1)


def _picked(values: Tensor, held: Sequence[Any], widths: list[int], own: Sequence[Any]) -> Tensor:
    """The `own` columns' part of `values`, in which the `held` ones lie side by side."""
    ends = [0, *accumulate(widths)]
    index = [n for place in map(held.index, own) for n in range(ends[place], ends[place + 1])]
    return values.index_select(1, torch.tensor(index))


def _doubles(values: Sequence[float]) -> Tensor:
    return torch.tensor(values, dtype=torch.float64)


def _asinh(values: Tensor) -> Tensor:
    """Which onnxruntime does not have for doubles, nor the cosine."""
    values = values.clamp(-_doubles([LARGEST]), _doubles([LARGEST]))
    return values.sign() * (values.abs() + (values * values + 1).sqrt()).log()


def _parts(role: str, values: Tensor) -> Tensor:
    """(batch, columns × parts)"""
    if role in ("date", "time"):
        waves = {}  # as `date_parts`, whose plain factors the exporter would round to floats
        for cycle, period in PERIODS.items():
            angle = values % period * _doubles([2 * math.pi / period])
            waves[f"{cycle} sine"] = angle.sin()
            waves[f"{cycle} cosine"] = (angle + _doubles([math.pi / 2])).sin()
        values = torch.stack([waves.get(part, values) for part in PARTS[role]], 2)
    return values.flatten(1)


def _made_up(quantity: Quantity, count: int, random: np.random.Generator) -> Any:
    """Spread as the training values were."""
    if quantity.role in ("formula", "composition"):
        known = [part for part in dict(quantity.scalers) if part in ELEMENTS] or ["H"]
        return ["{}2({}{}4)3".format(*random.choice(known, 3)) for _ in range(count)]
    scaler = dict(quantity.scalers).get(PARTS[quantity.role][0], _UNSCALED)
    values = scaler.center + scaler.width * random.normal(size=count)
    if quantity.unit == "%":  # whole, so that no decimal mark is in question
        return [f"{100 * value:.0f}%" for value in values]
    if quantity.role == "time":
        return pd.to_datetime(values.round(), unit="s").strftime("%H:%M:%S")
    if quantity.role == "duration":
        return [f"{value // 60:.0f} min" for value in values]
    if quantity.role == "date":
        return pd.to_datetime(values.round(), unit="s", utc=bool(quantity.has_offset))
    return values
