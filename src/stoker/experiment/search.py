"""A search: rounds of trials, pruned at a rung, and then a confirmation of the best.

Nothing is remembered between commands. Each one starts at the first round and meets the earlier
work as runs that can be reused, so every decision is a function of the seed and the run folders.
"""

import logging
import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from stoker.config.components import leaves
from stoker.config.experiments import choice_key
from stoker.config.writing import plain
from stoker.distributed.launch import leads
from stoker.engine.selection import Goal
from stoker.errors import ConfigError, TrainingError
from stoker.experiment.confirmation import check_storage, confirm, validations
from stoker.experiment.console import silent
from stoker.experiment.plan import Plan
from stoker.experiment.result import Result
from stoker.experiment.runner import Runner
from stoker.experiment.space import Point, import_optuna
from stoker.identity.job import Job
from stoker.report.formats import as_text
from stoker.report.statistics import average
from stoker.report.tuning import finalists_table, search_notes, so_far
from stoker.runs.folder import RunFolder
from stoker.runs.search import Search, Status, Trial
from stoker.state.seeds import derive_seed

ROUND = 16
"""Trials that are drawn together, and so can train as one stack."""
RUNG = 1 / 5
"""The share of its steps after which a trial is judged. Any sooner favours fast learners."""
_KEPT = 1 / 4
_OF_THE_LOSS = ("loss", "task")

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Trial:
    point: Point
    jobs: list[Job]
    """Its seeds and folds. A setting that is not valid has none."""
    round: int
    results: list[Result] = field(default_factory=list)
    costs: list[float] = field(default_factory=list)
    """At the rung, and at the end if it came there. Lower is better, and a failure is infinite."""

    @property
    def name(self) -> str:
        folders = (each.directory.parent for each in self.results if each.directory)
        homes = (job.place.base for job in self.jobs if job.place)
        return next((each.name for each in chain(folders, homes)), "")


class Searcher:
    def __init__(self, plan: Plan, runner: Runner) -> None:
        assert plan.sweep is not None
        self._plan, self._sweep, self._runner = plan, plan.sweep, runner
        self._rung = RUNG if self._sweep.prune == "halving" else 1.0
        self._trials: list[_Trial] = []
        self._kept: list[_Trial] = []  # of the last round, and yet to be trained to the end
        self._random = plan.space.random(plan.config.seed, tries_off=self._sweep.search == "tpe")
        self._seen: set[str] = set()
        self._stopped: list[Result] = []  # of a call that did not return
        self._goal: Goal | None = None
        if self._sweep.search == "tpe" and plan.count > ROUND:
            import_optuna()  # before anything trains

    def run(self, results: list[Result]) -> Search:
        """The trials' runs are added to `results`, which so has them after a signal too."""
        with nullcontext() if leads() else silent():
            self._run_rounds(results)
            search = self._write(replace(self._confirmed(self._summary()), is_done=True))
            if search.confirmation and search.confirmation.finalists:
                log.info("\n%s", as_text(finalists_table(search)))
            else:
                log.info("%s", *search_notes(search))
        return search

    def _run_rounds(self, results: list[Result]) -> None:
        try:
            while (new := self._next_round()) or self._kept:
                self._trials += new
                # Together, so that the few that are kept do not leave most cores idle.
                self._train(dict.fromkeys(self._kept, 1.0) | dict.fromkeys(new, self._rung))
                self._kept = _best_of(new) if self._rung < 1 else []
                log.info("%s", so_far(self._write(self._summary())))
        finally:
            known = (
                *(result for trial in self._trials for result in trial.results),
                *self._stopped,
            )
            results += {result.directory or id(result): result for result in known}.values()

    def _next_round(self) -> list[_Trial]:
        """Its first trials do not depend on how many follow."""
        size = min(ROUND, self._plan.count - len(self._trials))
        number = self._trials[-1].round + 1 if self._trials else 0
        points: Iterator[Point] = self._random
        if not self._trials:
            points = chain([Point({}, {})], points)
        elif self._sweep.search == "tpe":
            seed = derive_seed(self._plan.config.seed, "search", number)
            points = chain(self._plan.space.proposed(seed, self._standings()), points)
        trials = (self._trial(point, number) for point in points if self._is_new(point.values))
        return list(islice(filter(None, trials), size))

    def _trial(self, point: Point, number: int) -> _Trial | None:
        """None where its values come to a setting that has been tried."""
        try:
            config = self._plan.config_of(point.values)
        except ConfigError as error:  # values that are valid alone may not be together
            log.warning("A trial failed, and the others go on: %s", error)
            return _Trial(
                point, [], number, [Result(None, "failed", 0, {}, None, True, error=error)]
            )
        is_new = self._is_new(config.written())
        return _Trial(point, self._plan.jobs_of(point.values, config), number) if is_new else None

    def _is_new(self, setting: Mapping[str, Any]) -> bool:
        is_new = (key := choice_key(setting)) not in self._seen
        self._seen.add(key)
        return is_new

    def _standings(self) -> list[tuple[Point, int]]:
        """Each trial's place: first come those that were kept, then the pruned, then the failed.

        One that has yet to end is expected to hold the place that it had at the rung.
        """
        drawn = self._trials[1:]
        ended = [trial.costs for trial in drawn if len(trial.costs) > 1]
        at_rung, at_end = sorted(c[0] for c in ended), sorted(c[1] for c in ended)

        def standing(trial: _Trial) -> tuple[bool, bool, float, float]:
            cost, is_kept = trial.costs[-1], len(trial.costs) > 1 or trial in self._kept
            if trial in self._kept and ended:
                cost = at_end[min(bisect_left(at_rung, cost), len(ended) - 1)]
            return cost == math.inf, not is_kept, cost, trial.costs[0]

        places = {trial: place for place, trial in enumerate(sorted(drawn, key=standing))}
        return [(trial.point, places[trial]) for trial in drawn]

    def _train(self, rungs: Mapping[_Trial, float]) -> None:
        """A run is restarted only as it begins, and one that has ended is not asked for again."""
        asked = [
            (trial, place, replace(job, rung=rung, restart=job.restart and not trial.results))
            for trial, rung in rungs.items()
            for place, job in enumerate(trial.jobs)
            if not trial.results or trial.results[place].status == "pruned"
        ]
        results = self._runner.run([job for _, _, job in asked], self._stopped)
        for (trial, place, _), result in zip(asked, results, strict=True):
            trial.results[place : place + 1] = [result]
        self._stopped.clear()
        check_storage(results)
        goal = self._find_goal()
        for trial, rung in rungs.items():
            trial.costs.append(average([_cost_at(rung, each, goal) for each in trial.results]))

    def _find_goal(self) -> Goal:
        """What picks a run's weights. But where the loss is swept, its values cannot be ranked."""
        if self._goal:
            return self._goal
        results = [result for trial in self._trials for result in trial.results]
        records = (RunFolder(each.directory).peek() for each in results if each.directory)
        record = next((each for each in records if each and "monitor" in each), None)
        if record is None:
            raise next(each.error for each in results if each.error)
        if not record["monitor"]:
            raise ConfigError("a search needs validation data. Give `valid`, such as valid: 0.1.")
        self._goal = Goal(**record["monitor"])
        swept = (key for key, _ in leaves(dict(self._plan.space.axes)))
        if self._goal.metric == "loss" and any(key.startswith(_OF_THE_LOSS) for key in swept):
            directed = [each for each in record["directions"].items() if each[1]]
            if not directed:
                raise ConfigError(
                    "the sweep changes the loss, so trials cannot be ranked by it. Name a metric "
                    "as `monitor`."
                )
            self._goal = replace(self._goal, metric=directed[0][0], mode=directed[0][1])
        return self._goal

    def _summary(self) -> Search:
        goal = self._find_goal()
        trials = [self._described(trial, goal) for trial in self._trials]
        if all(trial.status == "failed" for trial in trials):
            errors = (result.error for trial in self._trials for result in trial.results)
            never = TrainingError(f"the {goal.split} {goal.metric} of no trial was ever finite")
            raise next(filter(None, errors), never)
        return Search(goal.split, goal.metric, goal.mode, self._plan.count, trials)

    def _described(self, trial: _Trial, goal: Goal) -> Trial:
        """One that was not kept is finished even so, if it ended before the rung."""
        final = average([_cost_at(1.0, result, goal) for result in trial.results])
        sign = 1 if goal.mode == "min" else -1
        *rungs, score = (sign * cost if cost < math.inf else None for cost in (*trial.costs, final))
        status: Status = "running" if trial in self._kept else "pruned"
        if score is not None:
            status = "finished"
        elif rungs[-1] is None or any(result.error for result in trial.results):
            status = "failed"
        return Trial(trial.name, plain(trial.point.values), trial.round, status, rungs, score)

    def _confirmed(self, search: Search) -> Search:
        default = search.trials[0].name
        rivals = [trial.name for trial in search.ranked if trial.name != default]
        if not (self._sweep.confirm and rivals):
            return search
        names = [default, *rivals[: 2 if len(search.trials) < 3 * ROUND else 3]]
        first = {trial.name: trial.jobs[0] for trial in self._trials if trial.jobs}
        jobs = {name: first[name] for name in names}
        if search.trials[0].score is None:
            del jobs[default]
        found = confirm(jobs, default, self._find_goal(), self._plan, self._runner)
        return replace(search, confirmation=found)

    def _write(self, search: Search) -> Search:
        if leads():
            search.write(self._plan.group)
        return search


def _best_of(trials: Sequence[_Trial]) -> list[_Trial]:
    """Those of a round that go on from the rung. The default setting always does."""
    sound = [trial for trial in trials if trial.costs[0] < math.inf]
    rivals = sorted((trial for trial in sound if trial.point.values), key=lambda trial: trial.costs)
    return [trial for trial in sound if trial not in rivals[math.ceil(_KEPT * len(rivals)) :]]


def _cost_at(rung: float, result: Result, goal: Goal) -> float:
    """The lowest up to the rung. The log tells, as the run may since have gone further."""
    if rung == 1 or result.directory is None:
        return goal.cost(result.metrics[goal.split]) if result.status == "finished" else math.inf
    folder, lowest = RunFolder(result.directory), math.inf
    rung_step = rung * (folder.peek() or {}).get("total_steps", math.inf)
    for step, metrics in validations(folder, goal.split):
        lowest = min(lowest, goal.cost(metrics))
        if step >= rung_step:
            return lowest
    return lowest if result.status == "finished" else math.inf
