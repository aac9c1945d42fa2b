"""Bounds around regression predictions, from the errors on held-out samples (split conformal).

Each error counts in units of its row's likely size, so the bounds widen where that is large.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, Self

import numpy as np
import pandas as pd

from stoker.errors import ConfigError
from stoker.metrics.error_sizes import Covariates, ErrorSize
from stoker.metrics.formulas import Floats

_MOST_KEPT = 2000
_FEWEST_IN_A_TAIL = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Errors:
    """Of one column of predictions: the truth less each, over its likely size."""

    sizes: list[ErrorSize]
    """One for each run."""
    source: str
    own: list[float]
    tested: list[float]
    """On the test rows, where `own` are of others."""
    is_by_time: bool
    may_be_negative: bool

    @classmethod
    def mean(cls, members: Sequence[Self]) -> Self:
        def mean(samples: list[list[float]]) -> Any:
            count = min(*map(len, samples), _MOST_KEPT)
            places = [np.linspace(0, len(each) - 1, count).round().astype(int) for each in samples]
            return np.mean([np.sort(s)[at] for s, at in zip(samples, places, strict=True)], 0)

        return replace(
            members[0],
            sizes=[ErrorSize.mean(each.sizes) for each in members],
            own=mean([each.own for each in members]).tolist(),
            tested=mean([each.tested for each in members]).tolist(),
        )

    def reach(self, level: float, of: str) -> Floats:
        """Below and above a prediction, in sizes.

        Under a split by time the test rows are the most like those to come, so they count too.
        """
        source, own, tested = self.source, np.array(self.own), np.array(self.tested)
        reach = _reach(own, level)
        held = float(((-reach[0] <= tested) & (tested <= reach[1])).mean()) if len(tested) else 1.0
        chance = math.sqrt(level * (1 - level) * (1 / len(own) + 1 / max(len(tested), 1)))
        is_short = held < level - 2 * chance
        if self.is_by_time and held < level and _place(len(tested), level) <= len(tested):
            source, own, earlier, reach = "test", tested, reach, _reach(tested, level)
            if is_short:  # the rows to come lie as much further on again
                reach += (reach - earlier).clip(min=0)
        log.info("The bounds%s come from the errors on %s %s rows.", of, f"{len(own):,}", source)
        if is_short:
            log.warning(
                "Bounds%s from the valid rows hold only %.0f%% of the test rows, so %s.",
                *(of, 100 * held),
                "the errors grow with time. The bounds allow for as much again, and no more"
                if self.is_by_time
                else "they are too narrow for data like those",
            )
        return reach


@dataclass(frozen=True)
class Margins:
    errors: dict[str, Errors]
    reaches: dict[str, Floats]

    @classmethod
    def of(cls, errors: dict[str, Errors], level: float) -> Self:
        if not 0 < level < 1:
            raise ConfigError(
                f"interval: expected a share between 0 and 1, such as 0.9, not {level}"
            )
        several = len(errors) > 1
        return cls(errors, {k: v.reach(level, f" of {k}" * several) for k, v in errors.items()})

    def of_run(self, place: int) -> Self:
        """Each run has bounds around its own predictions, and their mean is the whole's."""
        own = {k: replace(each, sizes=[each.sizes[place]]) for k, each in self.errors.items()}
        return replace(self, errors=own)

    def around(self, predictions: Any, covariates: Callable[[], Covariates]) -> pd.DataFrame:
        """`lower` and `upper` follow `prediction`, with its ending where there are several."""
        if not isinstance(predictions, pd.DataFrame):
            amounts = np.reshape(predictions, (len(predictions), -1))
            predictions = pd.DataFrame(amounts, columns=list(self.errors))
        bounds = {}
        for name, errors in self.errors.items():
            amounts, (below, above) = predictions[name].to_numpy(), self.reaches[name]
            sizes = errors.sizes[0](chain([("", amounts)], covariates()), len(amounts))
            bounds[_bound(name, "lower")] = amounts - below * sizes
            bounds[_bound(name, "upper")] = amounts + above * sizes
        clashes = {name: f"input_{name}" for name in bounds}
        table = predictions.rename(columns=clashes)
        after = 1 + max(map(list(table).index, self.errors))
        return pd.concat([table.iloc[:, :after].assign(**bounds), table.iloc[:, after:]], axis=1)

    def clipped(self, table: pd.DataFrame) -> pd.DataFrame:
        """At 0, for a target that was never below it. It comes after any mean over runs."""
        floors = {
            k: table[k].clip(upper=0) for k, v in self.errors.items() if not v.may_be_negative
        }
        lower = {_bound(name, "lower"): floor for name, floor in floors.items()}
        return table.assign(**{k: np.maximum(table[k], floor) for k, floor in lower.items()})


def _bound(name: str, side: str) -> str:
    return name.replace("prediction", side, 1)


def _place(count: int, level: float) -> int:
    """A new error is as likely to take any place among n earlier ones, and there are n + 1."""
    return math.ceil(round((count + 1) * level, 9))


def _reach(errors: Floats, level: float) -> Floats:
    """With errors enough, each side has its own, and misses as often as the other."""
    if len(errors) * (1 - level) / 2 >= _FEWEST_IN_A_TAIL:
        place = _place(len(errors), (1 + level) / 2)
        reach = np.sort([-errors, errors])[:, place - 1]
        if (reach >= 0).all():  # or else the prediction would lie outside
            return reach
    if (place := _place(len(errors), level)) > len(errors):
        needed = math.ceil(round(level / (1 - level), 9))
        raise ConfigError(
            f"interval: {level:g} needs at least {needed:,} held-out rows, and there are "
            f"{len(errors):,}. Ask for less, or train with `folds`, which holds out every row."
        )
    return np.full(2, np.sort(np.abs(errors))[place - 1])
