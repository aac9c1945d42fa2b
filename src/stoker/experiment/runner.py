"""Works through the runs of a command, so that one's failure does not stop the rest."""

import logging
import math
import traceback
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path

import torch

from stoker.data.splits import TooManyFolds
from stoker.distributed.launch import is_launched, leads, processes
from stoker.distributed.pool import share_out
from stoker.distributed.world import World
from stoker.errors import StokerError
from stoker.experiment.data_cache import DataCache
from stoker.experiment.live_state import LiveState
from stoker.experiment.model_size import ModelTooLarge
from stoker.experiment.result import Result
from stoker.experiment.run import run
from stoker.experiment.run_store import FolderRunStore, RunStore
from stoker.identity.job import Job
from stoker.report.formats import Digits
from stoker.report.statistics import Spread
from stoker.runs.out_of_fold import write_out_of_fold

log = logging.getLogger(__name__)


def run_jobs(jobs: Sequence[Job], results: list[Result]) -> None:
    """Adds to `results` as it goes, so that the caller has them after a signal too."""
    if devices := _spare_gpus(jobs):
        share_out(jobs, devices, _run_here, results)
    else:
        _run_here(jobs, results)


def _run_here(jobs: Sequence[Job], results: list[Result]) -> None:
    cache, live = DataCache(), LiveState(jobs)
    with closing(live):
        for _, members in groupby(jobs, lambda job: job.experiment):
            experiment = _Experiment(list(members), cache, live, is_alone=len(jobs) == 1)
            try:
                experiment.run()
            finally:
                results += experiment.results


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
    """The seeds and folds of one setting."""

    def __init__(
        self, jobs: list[Job], cache: DataCache, live: LiveState, *, is_alone: bool
    ) -> None:
        self._jobs = jobs
        self._cache = cache
        self._live = live
        self._is_alone = is_alone
        self._ended: dict[int, Result] = {}  # by the job's id
        self._explained: set[str] = set()

    @property
    def results(self) -> list[Result]:
        return [self._ended[id(job)] for job in self._jobs if id(job) in self._ended]

    def run(self) -> None:
        config = self._jobs[0].config
        if len(self._jobs) > 1 and config.stack is not False and not is_launched(config):
            self._run_stacks()
        for job in self._jobs:
            if id(job) not in self._ended:
                self._run_alone(job)
        folders = [result.directory for result in self.results if result.status == "finished"]
        if len(self._jobs[0].planned) > 1 and folders and folders[-1]:
            if len(self._jobs) > 1:
                self._summarise(folders[-1].parent)
            if leads():
                write_out_of_fold(folders[-1].parent)

    def _run_stacks(self) -> None:
        """Where one stack fails, the runs that are left are looked at again."""
        while len(jobs := [job for job in self._jobs if id(job) not in self._ended]) > 1:
            stores = [FolderRunStore() for _ in jobs]
            failure: Exception | None = None
            self._live.reset()
            try:
                run(jobs, stores, World(), self._cache)
                return
            except Exception as error:
                failure = error
            finally:
                for job, store in zip(jobs, stores, strict=True):
                    if store.outcome():
                        self._note(job, store, failure)
            if any(store.record["status"] == "failed" for store in stores):
                self._explain(failure)
            elif jobs[0].config.stack is True:
                raise failure
            else:  # the run at fault meets this again alone, and fails alone
                log.info("The runs train in turn, not as a stack: one cannot start (%s).", failure)
                return

    def _run_alone(self, job: Job) -> None:
        store = FolderRunStore()
        self._live.reset()
        try:
            with processes(job) as world:
                (self._ended[id(job)],) = filter(None, run([job], [store], world, self._cache))
        except BaseException as error:
            self._note(job, store, error if isinstance(error, Exception) else None)
            # Under torchrun the other processes may be waiting inside the run that failed.
            if self._is_alone or not isinstance(error, Exception) or is_launched(job.config):
                raise
            self._explain(error)
            if isinstance(error, TooManyFolds | ModelTooLarge):  # the others would fail alike
                self._ended = {id(each): self._ended[id(job)] for each in self._jobs} | self._ended

    def _explain(self, error: Exception) -> None:
        """Once, where every seed and fold meets the same mistake."""
        is_known = isinstance(error, StokerError)
        text = str(error) if is_known else "".join(traceback.format_exception(error)).strip()
        if text not in self._explained:
            self._explained.add(text)
            log.warning("A run failed, and the others go on: %s", text)

    def _note(self, job: Job, store: RunStore, error: Exception | None) -> None:
        if result := store.outcome():
            is_hit = result.status != "finished" and not result.error
            self._ended[id(job)] = replace(result, error=error) if is_hit else result
        elif error:  # before it had a folder
            self._ended[id(job)] = Result(None, "failed", 0, {}, None, True, error=error)

    def _summarise(self, folder: Path) -> None:
        finished = [result for result in self.results if result.status == "finished"]
        log.info("%d of %d runs are finished, in %s", len(finished), len(self._jobs), folder)
        for split, first in finished[0].metrics.items():
            columns = {
                name: [each.metrics[split].get(name) for each in finished]
                for name in first
                if "/" not in name
            }
            log.info(
                "  %-5s  %s",
                split,
                "  ".join(f"{name} {_spread(values)}" for name, values in columns.items()),
            )


def _spread(values: Sequence[float | None]) -> str:
    known = [value for value in values if value is not None and math.isfinite(value)]
    spread = Spread.of(known or [math.nan])
    return Digits.for_spreads([spread]).spread(spread)
