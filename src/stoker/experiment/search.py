"""A search: rounds of trials, pruned at rungs, and then a confirmation of the best.

Nothing is remembered between commands. Each one starts at the first round and meets the earlier
work as runs that can be reused, so every decision is a function of the seed and the run folders.
"""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

from stoker.config.components import leaves
from stoker.config.experiments import choice_key
from stoker.config.writing import plain
from stoker.distributed.launch import leads
from stoker.engine.selection import Goal
from stoker.errors import ConfigError, StorageError, TrainingError
from stoker.experiment.confirmation import confirm, validations
from stoker.experiment.plan import Plan
from stoker.experiment.result import Result
from stoker.experiment.runner import Runner
from stoker.experiment.space import Point, import_optuna
from stoker.identity.job import Job
from stoker.report.formats import as_text, rounded
from stoker.report.statistics import average
from stoker.report.tuning import finalists_table, progress, search_notes
from stoker.runs.folder import RunFolder
from stoker.runs.search import Search, Trial
from stoker.runs.versions import split_version
from stoker.state.seeds import derive_seed

ROUND = 16
"""Trials that are drawn together, and so can train as one stack."""
RUNGS = (1 / 9, 1 / 3, 1.0)
"""Shares of a trial's steps."""
_KEPT = 1 / 3
_OF_THE_LOSS = ("loss", "task", "data.target_", "data.class_")

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Trial:
    point: Point
    jobs: list[Job]
    """Its seeds and folds. A setting that is not valid has none."""
    round: int
    results: list[Result]
    costs: list[float] = field(default_factory=list)
    """At each rung that it was trained for. Lower is better, and a failure is infinite."""

    @property
    def name(self) -> str:
        folders = (each.directory.parent for each in self.results if each.directory)
        homes = (job.place.base for job in self.jobs if job.place)
        return next((each.name for each in chain(folders, homes)), "")

    @property
    def statuses(self) -> set[str]:
        return {each.status for each in self.results}


class Searcher:
    def __init__(self, plan: Plan, runner: Runner) -> None:
        assert plan.sweep is not None
        self._plan, self._sweep, self._runner = plan, plan.sweep, runner
        self._rungs = RUNGS if self._sweep.prune == "halving" else RUNGS[-1:]
        self._trials: list[_Trial] = []
        self._random = plan.space.random(plan.config.seed)
        self._seen: set[str] = set()
        self._goal: Goal | None = None
        if self._sweep.search == "tpe" and plan.count > ROUND:
            import_optuna()  # before anything trains

    def run(self, results: list[Result]) -> Search:
        """The trials' runs are added to `results`, which so has them after a signal too."""
        try:
            while trials := list(islice(self._draw(), min(ROUND, self._left()))):
                self._trials += trials
                self._train_round(trials)
                search = self._write(self._summary())
                best = next(iter(search.ranked), None)
                so_far = best and f" The best {search.metric} is {rounded(best.score or 0)}."
                log.info("Searched %s.%s", progress(search), so_far or "")
        finally:
            results += [result for trial in self._trials for result in trial.results]
        search = self._write(replace(self._confirmed(self._summary()), is_done=True))
        if search.confirmation and search.confirmation.finalists:
            log.info("\n%s", as_text(finalists_table(search)))
        else:
            log.info("%s", *search_notes(search))
        return search

    def _left(self) -> int:
        return self._plan.count - len(self._trials)

    def _draw(self) -> Iterator[_Trial]:
        """Settings that have not been tried. A round's first ones do not depend on its size."""
        number, space = math.ceil(len(self._trials) / ROUND), self._plan.space
        points: Iterator[Point] = self._random
        if not self._trials:
            points = chain([Point({}, {})], points)
        elif self._sweep.search == "tpe" and len(self._trials) > 1:
            history = [(trial.point, trial.costs) for trial in self._trials[1:]]
            seed = derive_seed(self._plan.config.seed, "search", number)
            points = chain(space.proposed(seed, history, len(self._rungs)), points)
        for point in filter(lambda point: self._is_new(point.values), points):
            try:
                config = self._plan.config_of(point.values)
            except ConfigError as error:  # values that are valid alone may not be together
                log.warning("A trial failed, and the others go on: %s", error)
                failure = Result(None, "failed", 0, {}, None, True, error=error)
                yield _Trial(point, [], number, [failure], [math.inf])
                continue
            if self._is_new(config.written()):  # other values may come to the same
                yield _Trial(point, self._plan.jobs_of(point.values, config), number, [])

    def _is_new(self, setting: Mapping[str, Any]) -> bool:
        is_new = (key := choice_key(setting)) not in self._seen
        self._seen.add(key)
        return is_new

    def _train_round(self, trials: Sequence[_Trial]) -> None:
        going = [trial for trial in trials if trial.jobs]
        for rung in self._rungs:
            self._train(going, rung)
            for trial in going:
                trial.costs.append(self._cost(trial, rung))
            sound = [trial for trial in going if trial.costs[-1] < math.inf]
            rivals = [trial for trial in sound if trial.point.values]  # the default always goes on
            rivals.sort(key=lambda trial: trial.costs[-1])
            pruned = rivals[math.ceil(_KEPT * len(rivals)) :]
            going = [trial for trial in sound if trial not in pruned]

    def _train(self, trials: Sequence[_Trial], rung: float) -> None:
        """Only the first rung may restart a run. One that has ended is not asked for again."""
        asked = [
            (trial, place, replace(job, rung=rung, restart=job.restart and not trial.costs))
            for trial in trials
            for place, job in enumerate(trial.jobs)
            if not trial.results or trial.results[place].status == "pruned"
        ]
        results: list[Result] = []
        try:
            self._runner.run([job for _, _, job in asked], results)
        except BaseException:
            self._note_stopped(trials, results)
            raise
        for (trial, place, _), result in zip(asked, results, strict=True):
            trial.results[place : place + 1] = [result]
        for error in (each.error for each in results if isinstance(each.error, StorageError)):
            raise error  # a lock or a full disk says nothing of a setting, and must not steer

    @staticmethod
    def _note_stopped(trials: Sequence[_Trial], results: Sequence[Result]) -> None:
        """Runs that had not been taken up have no result, so the others are told by folder."""
        for trial in trials:
            homes = {job.place.base.name for job in trial.jobs if job.place}
            own = [r for r in results if r.directory and _home(r) in homes]
            trial.results = list({r.directory: r for r in (*trial.results, *own)}.values())

    def _cost(self, trial: _Trial, rung: float) -> float:
        goal = self._find_goal()
        return average([_cost_at(rung, result, goal) for result in trial.results])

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
            self._goal = Goal(*directed[0], self._goal.split)
        return self._goal

    def _summary(self) -> Search:
        goal, trials = self._find_goal(), []
        sign = 1 if goal.mode == "min" else -1
        for each in self._trials:
            is_whole = each.statuses == {"finished"}
            cost = self._cost(each, 1.0) if is_whole else math.inf
            rungs = [sign * cost if cost < math.inf else None for cost in (*each.costs, cost)]
            is_sound = each.statuses <= {"finished", "pruned"} and each.costs[-1] < math.inf
            status = "finished" if is_whole else "pruned" if is_sound else "failed"
            values = plain(each.point.values)
            trials.append(Trial(each.name, values, each.round, status, rungs[:-1], rungs[-1]))
        if all(trial.status == "failed" for trial in trials):
            errors = (result.error for trial in self._trials for result in trial.results)
            never = TrainingError(f"the {goal.split} {goal.metric} of no trial was ever finite")
            raise next(filter(None, errors), never)
        return Search(goal.split, goal.metric, goal.mode, self._plan.count, trials)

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


def _home(result: Result) -> str:
    assert result.directory is not None
    return split_version(result.directory.parent.name)[0]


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
