"""A search's finalists and its default, trained again on fresh seeds and folds.

A trial that won on a validation set keeps its luck on that set under any seed. So the rows outside
the test data are dealt into new folds, and each fold validates one run of each setting.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from stoker.config.experiments import Folds, Split
from stoker.engine.selection import Goal
from stoker.errors import ConfigError, DataError, StorageError
from stoker.experiment.plan import Plan, seeds_of
from stoker.experiment.result import Result
from stoker.experiment.runner import Runner
from stoker.identity.job import Job
from stoker.report.tuning import confirmed, cross_fitted
from stoker.runs.folder import RunFolder
from stoker.runs.listing import as_scores
from stoker.runs.metric_log import read_rows
from stoker.runs.place import Place
from stoker.runs.search import CONFIRMATION, Confirmation

_FRESH = 1000  # beyond the last seed, so that `seeds` can be raised

log = logging.getLogger(__name__)


def confirm(
    trials: Mapping[str, Job], default: str, goal: Goal, plan: Plan, runner: Runner
) -> Confirmation:
    """`trials` has a run of each setting, by the setting's name."""
    assert plan.sweep is not None
    count, first_seed = plan.sweep.confirm, max(seeds_of(plan.config)) + _FRESH

    def train(folds: Folds | None) -> list[Result]:
        fresh = "folds" if folds else "seeds"
        log.info("Confirming %d settings on %d fresh %s.", len(trials), count, fresh)
        jobs = [_afresh(job, first_seed, count, folds) for job in trials.values()]
        return runner.run([job for each in jobs for job in each])

    folds = _fresh_folds(next(iter(trials.values())).config.data, goal, count)
    results = train(folds)
    if folds and all(isinstance(each.error, ConfigError | DataError) for each in results[:count]):
        log.warning("This data cannot be dealt into the %d folds of `sweep.confirm`.", count)
        results = train(folds := None)
    check_storage(results)
    scores = {
        name: _scores(results[place * count :][:count], goal) for place, name in enumerate(trials)
    }
    return confirmed(scores, default, goal.mode, on_folds=folds is not None)


def check_storage(results: Sequence[Result]) -> None:
    """A lock or a full disk says nothing of a setting, and so must not steer a search."""
    for result in results:
        if isinstance(result.error, StorageError):
            raise result.error


def validations(folder: RunFolder, split: str) -> list[tuple[int, dict[str, float]]]:
    """The step and the scores of each."""
    rows = (row for row in read_rows(folder.metrics) if row.get("split") == split)
    return [(row["step"], as_scores(row["metrics"])) for row in rows]


def _fresh_folds(data: Any, goal: Goal, count: int) -> Folds | None:
    """None where folds would ask another question than the validation set does."""
    valid, test = (getattr(data, name, None) for name in ("valid", "test"))
    rules = [each for each in (valid, test) if isinstance(each, Split)]
    is_stated = isinstance(valid, Split) and valid.where
    if valid is None or goal.split != "valid" or is_stated:
        return None
    for rule in rules:  # a plain `valid` share follows the test rows
        if (by := rule.by or (rule.folds.by if rule.folds else None)) or rule.ordered_by:
            return Folds(count=count, by=by, latest=rule.ordered_by)
    return Folds(count=count)


def _afresh(job: Job, first_seed: int, count: int, folds: Folds | None) -> list[Job]:
    assert job.place is not None
    base, experiment, jobs = job.place.base, object(), []
    for fold, seed in enumerate(range(first_seed, first_seed + count)):
        valid = {"valid": Split(fold=fold, folds=folds)} if folds else {}
        own = {"seed": seed, "data": job.config.data.model_copy(update=valid)}
        place = Place(base.parent / CONFIRMATION / base.name, f"seed{seed}")
        config = job.config.model_copy(update=own)
        jobs.append(
            replace(job, config=config, place=place, rung=1.0, planned=(), experiment=experiment)
        )
    return jobs


def _scores(results: list[Result], goal: Goal) -> list[float]:
    curves = []
    for result in results:
        if result.status != "finished" or result.directory is None:
            return [math.nan]
        folder = RunFolder(result.directory)
        monitor = Goal(**folder.read()["monitor"])
        rows = validations(folder, goal.split)
        curves.append([(monitor.cost(metrics), metrics[goal.metric]) for _, metrics in rows])
    return cross_fitted(curves) if all(curves) else [math.nan]
