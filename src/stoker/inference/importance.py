"""`stoker explain`: how much worse a model scores when one column of its data is shuffled."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from stoker.config.problems import unknown
from stoker.config.scoring import METRIC_KINDS
from stoker.data.opened import Part
from stoker.errors import ConfigError, DataError, StorageError
from stoker.experiment.build import Setup
from stoker.inference.ensemble import Ensemble
from stoker.inference.load import load
from stoker.inference.trained import TrainedModel, tell_trained_on
from stoker.io.files import write_table
from stoker.report.statistics import CONFIDENCE, critical_t
from stoker.runs import rescoring
from stoker.runs.folder import IMPORTANCE
from stoker.runs.predictions import Predictions
from stoker.runs.remote.mirror import publish
from stoker.runs.rescoring import Outcomes
from stoker.state.seeds import derive_seed
from stoker.tasks.family import Samples

_BLOCKS = 30
_FEWEST_BLOCKS = 5
_MOST_SHUFFLES = 10
_ENOUGH_ROWS = 10_000  # over all members and all shuffles of a column

log = logging.getLogger(__name__)


def explain(
    run: str | Path | TrainedModel | Ensemble,
    data: Any = None,
    *,
    split: str | None = None,
    metric: str | None = None,
    runs: str | Path | None = None,
) -> pd.DataFrame:
    """Each `column` with its `importance`, from `low` to `high`. The most important comes first.

    It is measured on labelled `data`, or else on a split: by default test, or else valid. Seeds
    and folds are each measured on their own rows, and averaged. The 95% intervals hold all at
    once, and allow for which rows were held out. A split's table is saved for the report.
    """
    model = load(run, runs=runs) if isinstance(run, str | Path) else run
    members = model.members if isinstance(model, Ensemble) else [model]
    if metric and not (rescoring.can_compute(metric) and rescoring.direction(metric)):
        raise ConfigError(unknown("metric", metric, METRIC_KINDS))
    harms: list[pd.DataFrame] = []
    units: dict[int, int] = {}
    for member in members:
        with member.ready(data, labelled=True, split=split) as (setup, samples):
            if samples.part is None or not member.family.shufflers(samples):
                raise ConfigError("explain shuffles the columns of a table, and this run has none")
            trained = None if data is None or harms else member.trained_among(samples.part)
            if trained is not None and trained.any():
                tell_trained_on(int(trained.sum()), len(trained), samples.part)
            metric, blocks = metric or _usual(setup), _blocks(member, samples.part, units)
            shuffles = min(math.ceil(_ENOUGH_ROWS / len(blocks) / len(members)), _MOST_SHUFFLES)
            harms.append(_harms(setup, samples, metric, blocks, shuffles))
            name = samples.part.split or "new"
    if len(units) < _FEWEST_BLOCKS:
        raise DataError(
            f"explain needs {_FEWEST_BLOCKS} rows or groups, and there are {len(units)}. Give it "
            "more labelled data, or train with `folds`."
        )
    table = _with_intervals(harms, min(len(units), _BLOCKS)).assign(metric=metric, split=name)
    if data is None and all(each.has_chosen_weights for each in members):
        _keep(table, members)
    return table


def _outcomes(setup: Setup, samples: Samples) -> Outcomes:
    table = setup.family.record(samples, setup.infer(samples, labelled=True))
    positive = setup.positive()
    return Outcomes.of(Predictions.of(table), None if positive is None else str(positive))


def _usual(setup: Setup) -> str:
    """Accuracy would miss what moves only the probabilities, and targets differ in units."""
    if setup.output.has_classes:
        return "log_loss"
    return "rmse" if len(setup.family.outputs() or ()) < 2 else "r2"


def _blocks(model: TrainedModel, part: Part, met: dict[int, int]) -> NDArray[np.int64]:
    """For each row. Rows of one group share a block, which is the same for all seeds and folds.

    `met` has the block of each row or group so far, and gains this part's.
    """
    rule = getattr(model.config.data, part.split or "", None)
    by = getattr(rule, "groups", None)
    groups = part.source.column(by) if by else part.source.groups()
    units = part.index if groups is None else pd.factorize(groups)[0][part.index]
    for unit in np.random.default_rng(0).permutation(np.unique(units)).tolist():
        met.setdefault(unit, len(met) % _BLOCKS)
    return np.array([met[unit] for unit in units.tolist()])


def _harms(
    setup: Setup, samples: Samples, metric: str, blocks: NDArray[Any], shuffles: int
) -> pd.DataFrame:
    """(1 + blocks, columns): over all the rows, as -1, and without each block that leaves any."""
    score, sign = rescoring.scorer(metric), 1 if rescoring.direction(metric) == "min" else -1
    kept = {block: rows for block in range(-1, _BLOCKS) if (rows := blocks != block).any()}

    def scores(of: Samples) -> NDArray[Any]:
        outcomes = _outcomes(setup, of)
        return np.array([sign * score(outcomes[rows]) for rows in kept.values()])

    random = np.random.default_rng(derive_seed(setup.config.seed, "shuffle"))
    orders, usual = [random.permutation(len(blocks)) for _ in range(shuffles)], scores(samples)
    if not math.isfinite(usual[0]):
        raise DataError(f"these rows have no {metric}. Name another metric, or give other data.")
    return pd.DataFrame(
        {
            column: np.mean([scores(shuffled(order)) - usual for order in orders], axis=0)
            for column, shuffled in setup.family.shufflers(samples).items()
        },
        index=list(kept),
    )


def _with_intervals(harms: Sequence[pd.DataFrame], count: int) -> pd.DataFrame:
    """By the jackknife over `count` blocks. A column that a fold has left out does it no harm."""
    columns = list(dict.fromkeys(name for each in harms for name in each))
    every = pd.concat([each.reindex(columns=columns, fill_value=0.0) for each in harms])
    mean = np.array([every.loc[[block]].to_numpy().mean(0) for block in range(-1, count)])
    whole, without = mean[0], mean[1:]
    error = np.sqrt((count - 1) * without.var(0))
    margin = error * critical_t((1 - CONFIDENCE) / len(columns), count - 1)
    numbers = {"importance": whole, "low": whole - margin, "high": whole + margin}
    table = pd.DataFrame({"column": columns} | numbers)
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _keep(table: pd.DataFrame, members: Sequence[TrainedModel]) -> None:
    """In the run's folder or the experiment's. An ensemble of several settings has neither."""
    folders = [each.folder.path for each in members if each.folder]
    homes = {folder.parent for folder in folders} if len(folders) > 1 else set(folders)
    try:
        if len(homes) == 1:
            write_table(table, path := homes.pop() / IMPORTANCE)
            publish(path)
    except StorageError as error:
        log.warning("The report will not show this: %s", error)
