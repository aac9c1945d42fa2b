"""A greedy ensemble of trials (Caruana et al., 2004), chosen by their validation predictions."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from stoker.errors import ConfigError
from stoker.metrics.formulas import LEAST_PROBABILITY, Floats
from stoker.report.formats import counted
from stoker.report.settings import Setting
from stoker.runs.listing import Run
from stoker.runs.out_of_fold import able_to_predict
from stoker.runs.predictions import Predictions, is_table_of_predictions
from stoker.runs.rescoring import Outcomes

_MOST_TRIALS = 50
_PICKS = 20
_PARTS = 5
_NEAR = 1.001  # a blend's loss, over the least, that is not worth more members

Trial = Sequence[Run]
"""One seed of a setting: a run, or a run for each fold."""
Loss = Callable[[Floats], Floats]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blend:
    runs: list[Run]
    """Each as often as it was picked."""
    valid: Predictions
    """Each row as it is predicted by a blend that was chosen without it. The blend's own errors on
    these rows are what it was chosen to lower, and would give bounds that are too narrow."""

    @classmethod
    def of(cls, settings: Sequence[Setting]) -> Self:
        """From settings that are ranked, best first."""
        trials, tables = zip(*_comparable(settings), strict=True)
        first, numbers = tables[0], tables[0].probabilities or tables[0].predicted
        said = np.stack([each.table[numbers].to_numpy(float) for each in tables])
        terms, loss = _objective(said, Outcomes.of(first), trials[0][0])
        # A row that validates in several folds stays in one part.
        parts = np.unique(first.table.iloc[:, 0], return_inverse=True)[1] % _PARTS
        unseen = said[0].copy()
        for part in np.unique(parts) if parts.any() else ():
            picks = greedy(terms[:, parts != part], loss)
            unseen[parts == part] = said[:, parts == part][picks].mean(0)
        table = first.table.copy()
        table[numbers] = unseen
        picks = greedy(terms, loss)
        shares = (f"{_name(trials[n])} ({k / len(picks):.0%})" for n, k in Counter(picks).items())
        log.info("Of %s, validation chose %s.", counted(len(trials), "trial"), ", ".join(shares))
        runs = able_to_predict(picked := [run for pick in picks for run in trials[pick]])
        if len(runs) < len(picked):  # the last fold alone, whose rows come last
            table = table.tail(runs[0].section("samples")["valid"]).reset_index(drop=True)
        return cls(runs, replace(first, table=table))


def greedy(terms: Floats, loss: Loss) -> list[int]:
    """Adds the trial that helps most, again and again, and keeps the first blend near the best.

    `terms` is (trials, rows, targets), and `loss` takes their mean over a blend. A trial may be
    picked several times, which gives it more weight.
    """
    total, picks, losses = np.zeros_like(terms[0]), [], []
    for count in range(1, _PICKS + 1):
        each = [loss((total + own) / count).mean() for own in terms]
        picks.append(pick := int(np.argmin(each)))
        losses.append(each[pick])
        total += terms[pick]
    counts = Counter(picks[: 1 + int(np.argmax(np.array(losses) <= _NEAR * min(losses)))])
    divisor = math.gcd(*counts.values())
    return [pick for pick, count in counts.most_common() for _ in range(count // divisor)]


def _objective(said: Floats, outcomes: Outcomes, best: Run) -> tuple[Floats, Loss]:
    """For `greedy`. Accuracy and its like are too coarse to choose by, so classes take log loss."""
    true = outcomes.true
    if outcomes.probabilities is not None:
        own = (
            np.where(true, said, 1 - said) if outcomes.has_tags else (said * true).sum(2)[..., None]
        )
        return own, lambda chances: -np.log(chances.clip(min=LEAST_PROBABILITY))
    scales = pd.DataFrame(true).std().fillna(0).replace(0, 1).to_numpy()
    errors = np.where(np.isnan(true), 0, said - true) / scales
    metric = best.section("monitor").get("metric", "loss")
    aim = best.setting.get("loss.type") if metric == "loss" else metric
    return errors, np.abs if aim == "mae" else np.square


def _comparable(settings: Sequence[Setting]) -> Iterator[tuple[Trial, Predictions]]:
    """The leading trials that have finite predictions for the same rows as the first."""
    first, count = None, 0
    for setting in settings:
        for seed in dict.fromkeys(run.seed for run in setting.finished):
            trial = [run for run in setting.finished if run.seed == seed]
            if count < _MOST_TRIALS and all(is_table_of_predictions(r, "valid") for r in trial):
                own = Predictions.joined([Predictions.read(run, "valid") for run in trial])
                is_finite = np.isfinite(own.table[own.probabilities or own.predicted]).all(
                    axis=None
                )
                if is_finite and _is_like(own, first := first or own):
                    count += 1
                    yield trial, own
    if not count:
        raise ConfigError(
            "an ensemble is chosen by the validation predictions of amounts or classes, and these "
            "runs have kept none. Use --best."
        )


def _is_like(own: Predictions, other: Predictions) -> bool:
    known = [own.table.columns[0], *own.targets]
    has_same_columns = (own.targets, own.probabilities) == (other.targets, other.probabilities)
    return has_same_columns and own.table[known].equals(other.table[known])


def _name(trial: Trial) -> str:
    return "/".join(trial[0].folder.path.parts[-2:]).partition("-fold")[0]
