"""Bounds around regression predictions, from the errors on held-out samples (split conformal)."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from stoker.errors import ConfigError
from stoker.runs.listing import Run
from stoker.runs.predictions import Predictions, have_predictions

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Margins:
    widths: dict[str, float]
    """How far each column of predictions may be from the truth, either way."""

    @classmethod
    def of(cls, runs: Sequence[Run], level: float) -> Self:
        """From the test folds, or else from validation, so that a test set can check the result.

        Under a split by time the test rows are the most like those to come, so they count too.
        """
        if not 0 < level < 1:
            raise ConfigError(
                f"interval: expected a share between 0 and 1, such as 0.9, not {level}"
            )
        has_folds = any(run.fold is not None for run in runs)
        splits = ["test"] if has_folds else ["valid", "test"]
        split = next((each for each in splits if have_predictions(runs, each)), None)
        if split is None:
            raise ConfigError(
                "interval: this needs the held-out predictions that a finished regression keeps in "
                "its folder, and there are none. Train with `valid` or `folds`."
            )
        errors = _errors(runs, split)
        tests = _errors(runs, "test") if split == "valid" and have_predictions(runs, "test") else {}
        is_by_time = runs[0].setting.get("data.test.latest", "null") != "null"
        widths = {}
        for name, own in errors.items():
            source, tested = "out-of-fold" if has_folds else split, tests.get(name, own[:0])
            width = widths[name] = _width(own, level)
            held = float((tested <= width).mean()) if len(tested) else 1.0
            chance = math.sqrt(level * (1 - level) * (1 / len(own) + 1 / max(len(tested), 1)))
            is_short = held < level - 2 * chance
            if is_by_time and held < level and _place(len(tested), level) <= len(tested):
                source, own, widths[name] = "test", tested, _width(tested, level)
                if is_short:  # the rows to come lie as much further on again
                    widths[name] += widths[name] - width
            of = f" of {name}" * (len(errors) > 1)
            log.info(
                "The bounds%s come from the errors on %s %s rows.", of, f"{len(own):,}", source
            )
            if is_short:
                log.warning(
                    "Bounds%s from the valid rows hold only %.0f%% of the test rows, so %s.",
                    *(of, 100 * held),
                    "the errors grow with time. The bounds allow for as much again, and no more"
                    if is_by_time
                    else "they are too narrow for data like those",
                )
        return cls(widths)

    def around(self, predictions: Any) -> pd.DataFrame:
        """`lower` and `upper` follow `prediction`, with its ending where there are several."""
        if not isinstance(predictions, pd.DataFrame):
            amounts = np.reshape(predictions, (len(predictions), -1))
            predictions = pd.DataFrame(amounts, columns=list(self.widths))
        bounds = {
            name.replace("prediction", side, 1): predictions[name] + sign * width
            for name, width in self.widths.items()
            for side, sign in (("lower", -1), ("upper", 1))
        }
        clashes = {name: f"input_{name}" for name in bounds}
        table = predictions.rename(columns=clashes)
        after = 1 + max(map(list(table).index, self.widths))
        return pd.concat([table.iloc[:, :after].assign(**bounds), table.iloc[:, after:]], axis=1)


def _errors(runs: Sequence[Run], split: str) -> dict[str, Any]:
    """By column of predictions, the absolute errors of the rows that have that target."""
    held_out = Predictions.pooled(runs, split)
    if held_out.classes:
        raise ConfigError("interval: this is for regression. Classes have their probabilities.")
    errors = np.abs(held_out.residuals())  # (rows, targets)
    known = np.asarray(held_out.table[held_out.targets].notna())
    return {name: errors[known[:, n], n] for n, name in enumerate(held_out.predicted)}


def _place(count: int, level: float) -> int:
    """A new error is as likely to take any place among n earlier ones, and there are n + 1."""
    return math.ceil(round((count + 1) * level, 9))


def _width(errors: Any, level: float) -> float:
    if (place := _place(len(errors), level)) > len(errors):
        needed = math.ceil(round(level / (1 - level), 9))
        raise ConfigError(
            f"interval: {level:g} needs at least {needed:,} held-out rows, and there are "
            f"{len(errors):,}. Ask for less, or train with `folds`, which holds out every row."
        )
    return float(np.sort(errors)[place - 1])
