"""The predictions that runs keep for their held-out samples, and their mean over seeds."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain, groupby
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stoker.config.problems import unknown
from stoker.config.scoring import THRESHOLD_METRICS, AtLeast
from stoker.errors import ConfigError, StorageError
from stoker.io.spreadsheets import escape_formula
from stoker.metrics.decisions import Decision, fit_threshold, unsuited_threshold
from stoker.runs.listing import PROBABILITY, Run

ERROR_SIZES = "error-sizes.json"
"""Beside a regression's predictions: by column, their `models` and, by split, the rows' `sizes`."""


@dataclass(frozen=True)
class Predictions:
    """A table of the row's number, any ids, the targets, their predictions and any probabilities.

    Columns are told apart by their order, as a user's may have any name. Ids and labels stay the
    text that was written, so that 007 is not 7 and NA is not a gap.
    """

    table: pd.DataFrame
    targets: list[str]
    predicted: list[str]
    probabilities: list[str]

    @classmethod
    def read(cls, run: Run, split: str) -> Self:
        path = run.folder.verified(run.folder.predictions(split))
        try:
            names = list(pd.read_csv(path, nrows=0).columns)
            targets, predicted, probabilities = _roles(names)
            numbers = probabilities or [*targets, *predicted]
            table = pd.read_csv(
                path,
                dtype=dict.fromkeys(names, str) | dict.fromkeys(numbers, float) | {names[0]: int},
                keep_default_na=False,
                na_values={name: [""] for name in numbers},
            )
            size = run.section("samples").get(split) or len(table)
            if table.empty or len(table) < size:
                raise ValueError("rows are missing")
        except (OSError, OverflowError, TypeError, ValueError) as error:
            raise StorageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None
        read = cls(table, targets, predicted, probabilities)
        escaped = {escape_formula(label): label for label in read.classes}
        if guarded := {text: label for text, label in escaped.items() if text != label}:
            table[targets + predicted] = table[targets + predicted].replace(guarded)
        return read

    @classmethod
    def pooled(cls, runs: Sequence[Run], split: str, fold_column: str | None = None) -> Self:
        """Each sample once, in the input's order: averaged over seeds, and joined over folds."""
        tables = []
        for fold, seeds in groupby(sorted(runs, key=lambda run: run.fold or 0), lambda r: r.fold):
            own = list(seeds)
            mean = cls.mean([cls.read(run, split) for run in own], own)
            if fold_column is not None:
                name = f"{split}_{fold_column}" if fold_column in mean.table else fold_column
                mean.table.insert(len(mean.keys), name, fold)
            tables.append(mean.table)
        table = pd.concat(tables)
        return replace(mean, table=table.sort_values(table.columns[0], ignore_index=True))

    @classmethod
    def of(cls, table: pd.DataFrame) -> Self:
        """Of a family's `record`, with its labels as the text that a file would have."""
        read = cls(table.copy(), *_roles(list(table)))
        if read.classes and not read.has_tags:
            labels = read.targets + read.predicted
            read.table[labels] = table[labels].astype(str)
        return read

    @classmethod
    def mean(cls, members: Sequence[Self], runs: Sequence[Run]) -> Self:
        """Of what these runs predicted for the same samples."""
        first = replace(members[0], table=members[0].table.copy())
        table, numbers = first.table, first.probabilities or first.predicted
        for run, other in zip(runs, (each.table for each in members), strict=True):
            if not (
                table.columns.equals(other.columns) and table.iloc[:, 0].equals(other.iloc[:, 0])
            ):
                raise StorageError(
                    f"{runs[0].folder.path} and {run.folder.path} predicted different samples"
                )
        table[numbers] = sum(each.table[numbers].to_numpy() for each in members) / len(members)
        if first.classes and len(runs) > 1:
            first.choose(Decision.of(decision_of(runs), first.place_of(runs[0].positive)))
        return first

    @classmethod
    def joined(cls, folds: Sequence[Self]) -> Self:
        return replace(folds[0], table=pd.concat([each.table for each in folds], ignore_index=True))

    def choose(self, decision: Decision) -> None:
        """Writes the classes anew, from the probabilities."""
        chances = self.table[self.probabilities].to_numpy()
        chosen = decision.choose(chances, exclusive=not self.has_tags)
        named = chosen if self.has_tags else np.array(self.classes)[chosen, None]
        self.table[self.predicted] = named

    def place_of(self, positive: str | None) -> int:
        return self.classes.index(positive) if positive in self.classes else 1

    def fit_threshold(self, rule: str | AtLeast, positive: str | None) -> float | list[float]:
        """As training does for the config's `threshold`, but from these probabilities."""
        if not self.has_tags and len(self.classes) != 2:
            raise unsuited_threshold(len(self.classes))
        if isinstance(rule, str) and rule not in THRESHOLD_METRICS:
            raise ConfigError(f"threshold: {unknown('metric', rule, THRESHOLD_METRICS)}")
        chances, true = self.table[self.probabilities].to_numpy(), self.table[self.targets]
        if self.has_tags:
            names, others, truth = self.classes, 1 - chances, true.to_numpy(float) == 1
        else:
            names = [self.classes[place := self.place_of(positive)]]
            chances, others = chances[:, [place]], chances[:, [1 - place]]
            truth = true.to_numpy() == names[0]
        odds = np.log(chances.clip(min=1e-30) / others.clip(min=1e-30))
        found = [
            fit_threshold(own, known, rule, repr(name)) or 0.5
            for name, own, known in zip(names, odds.T, truth.T, strict=True)
        ]
        return found if len(found) > 1 else found[0]

    @property
    def keys(self) -> list[str]:
        """The columns that say which sample a row is."""
        return list(self.table.columns[: self.table.columns.get_loc(self.targets[0])])

    @property
    def classes(self) -> list[str]:
        return [name.removeprefix(PROBABILITY) for name in self.probabilities]

    @property
    def has_tags(self) -> bool:
        """Whether a sample may be of several classes, each with a column of 0 and 1."""
        return len(self.predicted) == len(self.probabilities) and self.predicted != ["prediction"]

    def residuals(self) -> NDArray[Any]:
        """(rows, targets): the truth less the prediction, and NaN where the truth is unknown."""
        return np.asarray(self.table[self.targets] - self.table[self.predicted].to_numpy())


def decision_of(runs: Sequence[Run]) -> dict[str, Any]:
    """The `threshold` and `calibration` of these runs together, as a config takes them."""
    return Decision.mean([Decision.of(run.record) for run in runs]).written()


def have_predictions(runs: Sequence[Run], split: str) -> bool:
    return bool(runs) and all(run.folder.predictions(split).is_file() for run in runs)


def is_table_of_predictions(run: Run, split: str) -> bool:
    """A family may keep none, or one of another kind, such as ranks."""
    try:
        return bool(_roles(list(pd.read_csv(run.folder.predictions(split), nrows=0).columns)))
    except (OSError, ValueError):
        return False


def _roles(names: list[str]) -> tuple[list[str], list[str], list[str]]:
    """The targets stand directly before their predictions, and probabilities after them."""
    if "prediction" in names[2:]:
        place = names.index("prediction")
        if all(name.startswith(PROBABILITY) for name in names[place + 1 :]):
            return [names[place - 1]], ["prediction"], names[place + 1 :]
    for count in range(1, (len(names) - 1) // 3 + 1):
        tags = [name.removeprefix(PROBABILITY) for name in names[-count:]]
        roles = [[role + tag for tag in tags] for role in ("target_", "prediction_", PROBABILITY)]
        if names[-3 * count :] == [*chain(*roles)]:
            return roles[0], roles[1], roles[2]
    for count in range((len(names) - 1) // 2, 0, -1):
        targets, predicted = names[-2 * count : -count], names[-count:]
        if all(
            name.startswith("prediction_") and target.endswith(name.removeprefix("prediction_"))
            for target, name in zip(targets, predicted, strict=True)
        ):
            return targets, predicted, []
    raise ValueError("it is not a table of targets and predictions")
