"""Works through the runs of a command: here, or shared with the workers of a pool."""

import logging
import math
import tempfile
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from stoker.distributed.copies import collector_spared
from stoker.distributed.launch import is_launched, leads, processes
from stoker.distributed.world import World
from stoker.errors import ConfigError, OutOfTime
from stoker.experiment.data_cache import DataCache
from stoker.experiment.group import Attempts, Failures, Group, Start
from stoker.experiment.hardware import usable_cores
from stoker.experiment.hosts import choose_host, copy_workers
from stoker.experiment.live_state import LiveState, live_values
from stoker.experiment.plan import smoke_tests
from stoker.experiment.pool import Pool
from stoker.experiment.resolve import all_threads
from stoker.experiment.result import Result
from stoker.experiment.run import run
from stoker.experiment.spinning import giving_way
from stoker.experiment.stacking import stack_groups
from stoker.identity.job import Job
from stoker.report.formats import Digits
from stoker.report.statistics import Spread
from stoker.runs.names import tell_version
from stoker.runs.out_of_fold import write_out_of_fold
from stoker.runs.remote.mirror import is_mirrored
from stoker.runs.trackers.client import Trackers

_UNPLACED = {"jobs": "auto", "cluster": None}

log = logging.getLogger(__name__)


def run_jobs(jobs: Sequence[Job], results: list[Result], *, smoke: bool = False) -> None:
    """For a command that has all its jobs at once."""
    with Runner() as runner:
        runner.run(jobs, results, smoke=smoke)


class Runner:
    """Lives for a command, whose calls of `run` share their workers, data and trackers.

    `time_limit` ends the `with` block, and raises nothing beyond it.
    """

    def __init__(self) -> None:
        self._cleanup = ExitStack()
        self._trackers = self._cleanup.enter_context(Trackers())
        self._failures = Failures()
        self._live: dict[frozenset[int], LiveState] = {}  # by the ids of their objects
        self._cache: DataCache | None = None
        self._pool: Pool | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: Any, traceback: Any) -> bool:
        self._cleanup.__exit__(kind, error, traceback)
        return isinstance(error, OutOfTime)

    def run(
        self, jobs: Sequence[Job], results: list[Result] | None = None, *, smoke: bool = False
    ) -> list[Result]:
        """In the jobs' order. They are added to `results`, which so has them after a signal too.

        A run that fails has its error in its result. Only a command's one and only run raises it.
        """
        results = [] if results is None else results
        earlier = len(results)
        with ExitStack() as cleanup:
            if smoke:
                jobs = cleanup.enter_context(_smoke_testing(jobs, results))
            is_alone = len(jobs) == 1 and not (self._cache or jobs[0].rung)
            ledger = _Ledger([_unplaced(job) for job in jobs])
            cleanup.callback(lambda: results.extend(ledger.results()))
            cache = self._ready(jobs, is_alone=is_alone)
            pool = None if smoke else self._pool_for(jobs, ledger.groups)
            # Here too, as a short run is over before it has seen that the machine is busy.
            cleanup.enter_context(_giving_way(is_crowded=bool(pool and pool.has_workers)))
            sharing = pool.sharing(ledger.groups) if pool else nullcontext(_in_turn(ledger.groups))
            for group in cleanup.enter_context(sharing):
                if group:
                    on_start = partial(pool.note_begun, group) if pool else None
                    attempts = Attempts(group, self._failures, on_start, is_alone=is_alone)
                    for turn in attempts.turns():
                        self._reset_live()
                        with attempts.attempt(turn) as stores, _processes(turn) as world:
                            attempts.note(turn, run(turn, stores, world, cache, self._trackers))
                ledger.conclude()
        if not any(job.parent or job.rung for job in jobs):
            _tell_of_reuse(results[earlier:])
        return results[earlier:]

    def train(self, group: Group, on_start: Callable[[int, Start], None]) -> None:
        """In a worker: one group of another runner's."""
        cache = self._ready(group.jobs, is_alone=False)
        attempts = Attempts(group, self._failures, on_start)
        with _giving_way(is_crowded=True):
            for turn in attempts.turns():
                self._reset_live()
                with attempts.attempt(turn) as stores, _processes(turn) as world:
                    attempts.note(turn, run(turn, stores, world, cache, self._trackers))

    def _ready(self, jobs: Sequence[Job], *, is_alone: bool) -> DataCache:
        """A later call meets the live objects as the first did, and may bring new ones."""
        self._cache = self._cache or DataCache(next((j.opened for j in jobs if j.opened), None))
        configs = [] if is_alone else list({job.experiment: job.config for job in jobs}.values())
        ids = frozenset(id(value) for each in configs for value in live_values(each).values())
        if not any(ids <= known for known in self._live) and configs:
            self._reset_live()
            self._live[ids] = self._cleanup.enter_context(closing(LiveState(configs)))
        return self._cache

    def _reset_live(self) -> None:
        for live in reversed(self._live.values()):
            live.reset()

    def _pool_for(self, jobs: Sequence[Job], groups: Sequence[Group]) -> Pool | None:
        """None where all is to train here. The first config to say how many, or where, counts."""
        configs = [job.config for job in jobs]
        if not jobs or any(job.parent for job in jobs) or any(map(is_launched, configs)):
            return None
        most = next((each.jobs for each in configs if isinstance(each.jobs, int)), None)
        cluster = next((each.cluster for each in configs if each.cluster), None)
        if cluster and any(job.place and is_mirrored(job.place.base) for job in jobs):
            raise ConfigError(
                "cluster needs a folder of runs that its machines share. With s3://, start the "
                "command on each machine with --shard."
            )
        if not cluster and (len(jobs) == 1 or most == 1):
            return None
        if self._pool is None and (host := choose_host(configs, most, cluster)):
            self._pool = self._cleanup.enter_context(Pool(host, most))
            # A search has work for them in every round.
            if jobs[0].rung and (copies := copy_workers(host, configs, most)):
                self._pool.adopt(copies)
                self._cleanup.enter_context(collector_spared())
        if self._pool:
            _keep_order(groups)
        return self._pool


class _Ledger:
    """The groups of one call, and what they have come to."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self._jobs = jobs
        self.groups = [Group(members) for members in stack_groups(jobs)]
        self._places = {id(j): (g, n) for g in self.groups for n, j in enumerate(g.jobs)}
        experiments = defaultdict(list)
        for job in jobs:
            experiments[job.experiment].append(job)
        self._open = deque(experiments.values())

    def results(self) -> list[Result]:
        return list(filter(None, map(self._result, self._jobs)))

    def conclude(self) -> None:
        """Sums up, in order, each setting whose seeds and folds have all ended."""
        while self._open and all(map(self._result, reversed(self._open[0]))):
            jobs = self._open.popleft()
            ended = filter(None, map(self._result, jobs))
            finished = [result for result in ended if result.status == "finished"]
            if len(jobs[0].planned) > 1 and finished and finished[-1].directory:
                folder = finished[-1].directory.parent
                if len(jobs) > 1 and not jobs[0].rung:
                    _summarise(finished, len(jobs), folder)
                if leads():
                    write_out_of_fold(folder)

    def _result(self, job: Job) -> Result | None:
        group, index = self._places[id(job)]
        return group.result(index)


def _giving_way(*, is_crowded: bool) -> AbstractContextManager[None]:
    return giving_way(all_threads(World()), usable_cores(), is_crowded=is_crowded)


def _in_turn(groups: Sequence[Group]) -> Iterator[Group]:
    for group in groups:
        yield group
        yield from group.split()


def _unplaced(job: Job) -> Job:
    """Where a run trained is no part of it, and a saved config must name no cluster to call."""
    return replace(job, config=job.config.model_copy(update=_UNPLACED))


def _keep_order(groups: Sequence[Group]) -> None:
    """Settings of one name take `name`, `name@2` and so on in the order in which they begin."""
    settings = defaultdict(set)
    for job in (job for group in groups for job in group.jobs):
        settings[job.place and job.place.base].add(job.experiment)
    for group in groups:
        if any(len(settings[job.place and job.place.base]) > 1 for job in group.jobs):
            group.stays = "several settings have one name, and must be numbered in order"


@contextmanager
def _smoke_testing(jobs: Sequence[Job], results: list[Result]) -> Iterator[Sequence[Job]]:
    with tempfile.TemporaryDirectory(prefix="stoker-") as root:
        try:
            yield smoke_tests(jobs, Path(root))
        finally:
            results[:] = [replace(result, directory=None) for result in results]


def _processes(group: Sequence[Job]) -> AbstractContextManager[World]:
    """A stack trains in this process alone."""
    return processes(group[0]) if len(group) == 1 else nullcontext(World())


def _tell_of_reuse(results: Sequence[Result]) -> None:
    """A config that is changed back meets its old run again, which its name no longer means."""
    homes = (each.directory.parent for each in results if each.reused and each.directory)
    for home in dict.fromkeys(homes):
        tell_version(home, home)


def _summarise(finished: Sequence[Result], planned: int, folder: Path) -> None:
    log.info("%d of %d runs are finished, in %s", len(finished), planned, folder)
    for split, first in finished[0].metrics.items():
        columns = {
            name: [each.metrics[split].get(name) for each in finished]
            for name in first
            if "/" not in name
        }
        spreads = "  ".join(f"{name} {_spread(values)}" for name, values in columns.items())
        log.info("  %-5s  %s", split, spreads)


def _spread(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None and math.isfinite(value)]
    spread = Spread.of(known or [math.nan])
    return Digits.for_spreads([spread]).spread(spread)
