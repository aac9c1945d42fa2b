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
        """From the test folds, or else from validation, so that a test set can check the result."""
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
        held_out = Predictions.pooled(runs, split)
        if held_out.classes:
            raise ConfigError("interval: this is for regression. Classes have their probabilities.")
        errors = np.abs(held_out.residuals())  # (rows, targets)
        known = np.asarray(held_out.table[held_out.targets].notna())
        widths = [_width(each[rows], level) for each, rows in zip(errors.T, known.T, strict=True)]
        source = "out-of-fold" if has_folds else split
        log.info("The bounds come from the errors on %s %s rows.", f"{len(errors):,}", source)
        return cls(dict(zip(held_out.predicted, widths, strict=True)))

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
        return predictions.rename(columns=clashes).assign(**bounds)


def _width(errors: Any, level: float) -> float:
    """A new error is as likely to take any place among n earlier ones, and there are n + 1."""
    place = math.ceil(round((len(errors) + 1) * level, 9))
    if place > len(errors):
        needed = math.ceil(round(level / (1 - level), 9))
        raise ConfigError(
            f"interval: {level:g} needs at least {needed:,} held-out rows, and there are "
            f"{len(errors):,}. Ask for less, or train with `folds`, which holds out every row."
        )
    return float(np.sort(errors)[place - 1])
