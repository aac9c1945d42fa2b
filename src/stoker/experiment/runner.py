"""Works through the runs of a command, so that one's failure does not stop the rest."""

import copy
import logging
import math
import traceback
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stoker.config.components import leaves
from stoker.config.writing import is_live
from stoker.data.own_state import reach_of, small_values
from stoker.data.splits import TooManyFolds
from stoker.distributed.launch import is_launched, leads, processes
from stoker.distributed.pool import share_out
from stoker.distributed.world import World
from stoker.errors import ConfigError, StokerError
from stoker.experiment.data_cache import DataCache
from stoker.experiment.driver import run_session, train_together, working_on
from stoker.experiment.model_size import ModelTooLarge
from stoker.experiment.plan import Job
from stoker.experiment.result import Result
from stoker.experiment.run_store import FolderRunStore, RunStore
from stoker.experiment.session import Session
from stoker.experiment.stacking import form_stacks
from stoker.identity.own_code import callback_specs, changing_callbacks, given_data, own_settings
from stoker.inference.out_of_fold import write_out_of_fold
from stoker.report.numbers import Digits
from stoker.report.statistics import Spread
from stoker.state.attributes import WIDEST
from stoker.state.reach import Reach
from stoker.state.snapshot import (
    Snapshot,
    contents,
    copy_of,
    has_same_bits,
    is_writable,
    overwrite,
    refill,
)
from stoker.state.tree import Stateful
from stoker.tasks.custom.config import Given

_MOST_BYTES = 64 << 20  # of a tensor that is copied in order to be put back


class LiveState:
    """Of the task, the loss, the data, and the callbacks that can change a run.

    What the runs have collected in lists and dicts is all there again after the last of them.
    """

    def __init__(self, jobs: Sequence[Job]) -> None:
        shared = (
            list({job.experiment: job.config for job in jobs}.values()) if len(jobs) > 1 else []
        )
        stateful: dict[int, Stateful] = {}
        reach, data = Reach({}, widest=WIDEST), []
        for config in shared:
            for key, value in leaves(config.written()):
                live = value.data if isinstance(value, Given) else value
                if (
                    isinstance(live, Stateful)
                    and not isinstance(live, type)
                    and key != "model.type"
                ):
                    stateful[id(live)] = live
                elif isinstance(live, Iterator):
                    raise ConfigError(
                        f"{key}: one run would use up this iterator, and there are {len(jobs)}. "
                        "Give the function that makes it."
                    )
            data += given_data(config)
            for key, value in own_settings(config).items():
                if is_live(value):
                    reach.add(key, value)
            specs = {
                key: spec for key, spec in callback_specs(config).items() if is_live(spec.type)
            }
            for key in changing_callbacks(specs, reach, [data])[0]:
                reach.add(key, [specs[key].type, specs[key].arguments])
        of_data = reach_of(data)
        self._states = [(live, copy.deepcopy(live.state_dict())) for live in stateful.values()]
        self._snapshots = [Snapshot(reach), Snapshot(of_data)]
        values = (reach.tensors | reach.arrays | small_values(of_data)).items()
        writable = {path: value for path, value in values if is_writable(value)}
        self._values = [
            (each, copy_of(each)) for each in writable.values() if each.nbytes <= _MOST_BYTES
        ]
        self._large = {
            path: (each, each._version)
            for path, each in writable.items()
            if isinstance(each, Tensor) and each.nbytes > _MOST_BYTES
        }
        if path := reach.first_iterator():
            raise ConfigError(
                f"{path} is an iterator, so each of the {len(jobs)} runs would go on where "
                "the last one stopped. Make it in the constructor of a class that the config names."
            )
        self._collected: dict[str, list[Any]] = defaultdict(list)

    def reset(self) -> None:
        for path, (tensor, version) in self._large.items():
            if tensor._version != version:
                raise ConfigError(
                    f"a run has changed {path}, which is too large to be put back for the next. "
                    "Make it in the constructor of a class that the config names."
                )
        for path, items in self._snapshots[0].growth().items():
            self._collected[path] += items
        for snapshot in self._snapshots:
            snapshot.restore()
        for value, first in self._values:
            if not has_same_bits(
                value, first.to(value.device) if isinstance(first, Tensor) else first
            ):
                overwrite(value, first)
        for live, state in self._states:
            live.load_state_dict(copy.deepcopy(state))

    def close(self) -> None:
        last = self._snapshots[0].growth()
        for path, items in self._collected.items():
            container, first = self._snapshots[0].containers[path]
            items = [*items, *last.get(path, ())]
            if isinstance(container, dict):
                items = _joined(items)
            if path in last or len(contents(container)) == len(first):
                refill(container, [*first, *items])


def _joined(items: list[Any]) -> list[Any]:
    """Keys and values in turn. Lists that several runs began under one key become one."""
    joined: dict[Any, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        are_lists = type(value) is type(joined.get(key)) and isinstance(value, list | deque)
        joined[key] = joined[key] + value if are_lists else value
    return contents(joined)


log = logging.getLogger(__name__)


def run_jobs(jobs: Sequence[Job], results: list[Result]) -> None:
    """Adds to `results` as it goes, so that the caller has them after a signal too."""
    if devices := _spare_gpus(jobs):
        share_out(jobs, devices, _run_here, results)
    else:
        _run_here(jobs, results)


def _run_here(jobs: Sequence[Job], results: list[Result]) -> None:
    shelf, live = DataCache(), LiveState(jobs)
    with closing(live):
        for _, members in groupby(jobs, lambda job: job.experiment):
            experiment = _Experiment(list(members), shelf, live, is_alone=len(jobs) == 1)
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
        self, jobs: list[Job], shelf: DataCache, live: LiveState, *, is_alone: bool
    ) -> None:
        self._jobs = jobs
        self._shelf = shelf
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
        self._live.reset()
        with working_on(self._jobs[0], World()) as reads:
            sessions = [
                Session(job, FolderRunStore(), World(), self._shelf, reads) for job in self._jobs
            ]
            try:
                for session in sessions:
                    session.look()
                    session.put_model_away()
                stacks = form_stacks([each for each in sessions if not each.past.finished])
            except Exception as error:  # the run at fault meets this again alone, and fails alone
                if self._jobs[0].config.stack is True:
                    raise
                log.info("The runs train in turn, not as a stack: one cannot start (%s).", error)
                return
            for session in sessions:
                if result := session.past.finished:
                    session.reuse(result)
                    self._ended[id(session.job)] = result
            for stack in stacks:
                self._run_stack(stack)

    def _run_stack(self, stack: list[Session]) -> None:
        failure: Exception | None = None
        try:
            train_together(stack)
        except Exception as error:
            self._explain(failure := error)
        finally:
            for member in stack:
                own = member.run.error if hasattr(member, "run") else None
                self._note(member.job, member.books, own or failure)

    def _run_alone(self, job: Job) -> None:
        books = FolderRunStore()
        self._live.reset()
        try:
            with processes(job) as world:
                self._ended[id(job)], _ = run_session(job, books, world, self._shelf)
        except BaseException as error:
            self._note(job, books, error if isinstance(error, Exception) else None)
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

    def _note(self, job: Job, books: RunStore, error: Exception | None) -> None:
        if books.record["status"] != "running":
            self._ended[id(job)] = replace(books.result(), error=error)
        elif error:  # before it had a folder
            self._ended[id(job)] = Result(None, "failed", 0, {}, None, True, error=error)

    def _summarise(self, folder: Path) -> None:
        finished = [result for result in self.results if result.status == "finished"]
        log.info("%d of %d runs are finished, in %s", len(finished), len(self._jobs), folder)
        for split, first in finished[0].metrics.items():
            columns = {
                name: [run.metrics[split].get(name) for run in finished]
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
