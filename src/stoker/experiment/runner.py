"""Works through the runs of a command, so that one's failure does not stop the rest."""

import logging
import math
import tempfile
import traceback
from collections.abc import Iterator, Sequence
from contextlib import (
    AbstractContextManager,
    ExitStack,
    closing,
    contextmanager,
    nullcontext,
)
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Self

import torch

from stoker.data.splits import TooManyFolds
from stoker.distributed.launch import is_launched, leads, processes
from stoker.distributed.pool import share_out
from stoker.distributed.world import World
from stoker.errors import OutOfTime, StokerError
from stoker.experiment.data_cache import DataCache
from stoker.experiment.live_state import LiveState
from stoker.experiment.model_size import ModelTooLarge
from stoker.experiment.plan import smoke_tests
from stoker.experiment.result import Result
from stoker.experiment.run import run
from stoker.experiment.run_store import FolderRunStore
from stoker.identity.job import Job
from stoker.report.formats import Digits
from stoker.report.statistics import Spread
from stoker.runs.names import tell_version
from stoker.runs.out_of_fold import write_out_of_fold
from stoker.runs.trackers.client import Trackers

log = logging.getLogger(__name__)


def run_jobs(jobs: Sequence[Job], results: list[Result], *, smoke: bool = False) -> None:
    """For a command that has all its jobs at once."""
    with Runner() as runner:
        runner.run(jobs, results, smoke=smoke)


class Runner:
    """Lives for a command, whose calls of `run` share their data and trackers.

    `time_limit` ends the `with` block, and raises nothing beyond it.
    """

    def __init__(self) -> None:
        self._cache: DataCache | None = None
        self._trackers = Trackers()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, _: object) -> bool:
        is_late = isinstance(error, OutOfTime)
        self._trackers.__exit__(kind)
        return is_late

    def run(
        self, jobs: Sequence[Job], results: list[Result] | None = None, *, smoke: bool = False
    ) -> list[Result]:
        """In the jobs' order. They are added to `results`, which so has them after a signal too."""
        results = [] if results is None else results
        earlier = len(results)
        with ExitStack() as cleanup:
            if smoke:
                jobs = cleanup.enter_context(_smoke_testing(jobs, results))
            if devices := _spare_gpus(jobs):
                share_out(jobs, devices, run_jobs, results)
                return results[earlier:]
            opened = next((job.opened for job in jobs if job.opened), None)
            cache = self._cache = self._cache or DataCache(opened)
            live = cleanup.enter_context(closing(LiveState(jobs)))
            for _, members in groupby(jobs, lambda job: job.experiment):
                with _Experiment(list(members), results, is_alone=len(jobs) == 1) as experiment:
                    for group in experiment.turns():
                        live.reset()
                        with experiment.attempt(group) as stores, _processes(group) as world:
                            experiment.note(group, run(group, stores, world, cache, self._trackers))
        if not any(job.parent for job in jobs):
            _tell_of_reuse(results[earlier:])
        return results[earlier:]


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


def _spare_gpus(jobs: Sequence[Job]) -> list[str]:
    is_free = all(
        job.config.device in ("auto", "cuda")
        and job.config.devices in ("auto", 1)
        and not is_launched(job.config)
        for job in jobs
    )
    count = min(torch.cuda.device_count(), len(jobs)) if is_free else 0
    return [f"cuda:{index}" for index in range(count)] if count > 1 else []


class _Experiment:
    """The seeds and folds of one setting. On leaving, their results are added to `results`."""

    def __init__(self, jobs: list[Job], results: list[Result], *, is_alone: bool) -> None:
        self._jobs = jobs
        self._results = results
        self._is_alone = is_alone
        self._may_stack = jobs[0].config.stack is not False and not is_launched(jobs[0].config)
        self._ended: dict[int, Result] = {}  # by the job's id
        self._explained: set[str] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        ended = [self._ended[id(job)] for job in self._jobs if id(job) in self._ended]
        self._results += ended
        finished = [result for result in ended if result.status == "finished"]
        if kind is None and len(self._jobs[0].planned) > 1 and finished and finished[-1].directory:
            folder = finished[-1].directory.parent
            if len(self._jobs) > 1:
                _summarise(finished, len(self._jobs), folder)
            if leads():
                write_out_of_fold(folder)

    def turns(self) -> Iterator[list[Job]]:
        """All the runs together, so that stacks can form. Then each that is left, alone."""
        while self._may_stack and len(left := self._left()) > 1:
            self._may_stack = False
            yield left
        while left := self._left():
            yield left[:1]

    def note(self, group: Sequence[Job], outcomes: Sequence[Result | None]) -> None:
        self._ended |= {id(job): each for job, each in zip(group, outcomes, strict=True) if each}

    @contextmanager
    def attempt(self, group: Sequence[Job]) -> Iterator[list[FolderRunStore]]:
        """Gives each run a store. A failure is noted, and raised only if no other can go on."""
        stores = [FolderRunStore() for _ in group]
        try:
            yield stores
        except Exception as error:
            self.note(group, [_blaming(error, store.outcome()) for store in stores])
            if len(group) == 1:
                self._run_failed(group[0], error)
            else:
                self._stack_failed(stores, error)
        except BaseException:  # a signal
            self.note(group, [store.outcome() for store in stores])
            raise

    def _left(self) -> list[Job]:
        return [job for job in self._jobs if id(job) not in self._ended]

    def _run_failed(self, job: Job, error: Exception) -> None:
        without_folder = Result(None, "failed", 0, {}, None, True, error=error)
        result = self._ended.setdefault(id(job), without_folder)
        # Under torchrun the other processes may be waiting inside the run that failed.
        if self._is_alone or is_launched(job.config):
            raise error
        self._explain(error)
        if isinstance(error, TooManyFolds | ModelTooLarge):  # the others would fail alike
            self._ended |= {id(each): result for each in self._left()}

    def _stack_failed(self, stores: Sequence[FolderRunStore], error: Exception) -> None:
        if any(store.record["status"] == "failed" for store in stores):
            self._explain(error)
            self._may_stack = True  # the runs that are left are looked at again
        elif self._jobs[0].config.stack is True:
            raise error
        else:  # the run at fault meets this again alone, and fails alone
            log.info("The runs train in turn, not as a stack: one cannot start (%s).", error)

    def _explain(self, error: Exception) -> None:
        """Once, where every seed and fold meets the same mistake."""
        is_known = isinstance(error, StokerError)
        text = str(error) if is_known else "".join(traceback.format_exception(error)).strip()
        if text not in self._explained:
            self._explained.add(text)
            log.warning("A run failed, and the others go on: %s", text)


def _blaming(error: Exception, result: Result | None) -> Result | None:
    if result and result.status != "finished" and not result.error:
        return replace(result, error=error)
    return result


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
