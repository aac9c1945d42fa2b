"""The runs that one process trains in one go, so that one's failure does not stop the rest."""

import logging
import math
import traceback
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from stoker.data.splits import TooManyFolds
from stoker.distributed.launch import is_launched
from stoker.engine.flops import SMALL_MODEL
from stoker.errors import StokerError, StorageError
from stoker.experiment.console import tersely
from stoker.experiment.model_size import ModelTooLarge
from stoker.experiment.result import Result
from stoker.experiment.run_store import FolderRunStore, Past
from stoker.identity.job import Job
from stoker.runs.identity import Identity
from stoker.tasks.family import Preparation

log = logging.getLogger(__name__)


class Start(NamedTuple):
    """Of a run that has claimed its folder. The counts are 0 until it is about to train."""

    directory: Path
    threads: int = 0
    cores: int = 0
    """How many it keeps busy."""
    step: int = 0


@dataclass(eq=False)
class Group:
    """Runs that may share a stack, or a run alone. Its dicts are by a job's index."""

    jobs: Sequence[Job]
    ended: dict[int, Result] = field(default_factory=dict)
    begun: dict[int, Start] = field(default_factory=dict)
    stays: str | None = None
    """Why no worker can train it."""
    losses: int = 0
    """How many workers have died with it, since it last got any further."""
    parts: dict[int, "Group"] = field(default_factory=dict)

    def split(self) -> list["Group"]:
        """The runs that no stack has taken, which may now train side by side."""
        left = [index for index in range(len(self.jobs)) if index not in self.ended]
        self.parts = {index: Group([self.jobs[index]], stays=self.stays) for index in left}
        return list(self.parts.values())

    def result(self, index: int) -> Result | None:
        return self.parts[index].result(0) if index in self.parts else self.ended.get(index)


@dataclass
class Failures:
    """What a command's failed runs have taught."""

    explained: set[str] = field(default_factory=set)
    hopeless: dict[object, Result] = field(default_factory=dict)
    """By experiment, where all its runs would fail alike."""

    def explain(self, error: Exception) -> None:
        """Once, where every seed and fold meets the same mistake."""
        is_known = isinstance(error, StokerError)
        text = str(error) if is_known else "".join(traceback.format_exception(error)).strip()
        if text not in self.explained:
            self.explained.add(text)
            log.warning("A run failed, and the others go on: %s", text)


class Attempts:
    """At a group: at all its runs together, for as long as stacks may form, or at its only one."""

    def __init__(
        self,
        group: Group,
        failures: Failures,
        on_start: Callable[[int, Start], None] | None,
        *,
        is_alone: bool = False,
    ) -> None:
        """A run that `is_alone` in its command raises its error."""
        self._group, self._failures, self._is_alone = group, failures, is_alone
        self._on_start = on_start or (lambda *_: None)
        self._indices = {id(job): index for index, job in enumerate(group.jobs)}
        self._goes_on = True

    def turns(self) -> Iterator[list[Job]]:
        while self._goes_on and len(left := self._left()) >= min(len(self._group.jobs), 2):
            self._goes_on = False
            yield left

    def note(self, turn: Sequence[Job], outcomes: Sequence[Result | None]) -> None:
        pairs = zip(turn, outcomes, strict=True)
        self._group.ended |= {self._indices[id(job)]: each for job, each in pairs if each}

    @contextmanager
    def attempt(self, turn: Sequence[Job]) -> Iterator[Sequence[FolderRunStore]]:
        """Gives each run a store. A failure is noted, and raised only if no other can go on."""
        stores = [_WatchedStore(partial(self._on_start, self._indices[id(job)])) for job in turn]
        try:
            with tersely() if turn[0].rung else nullcontext():
                yield stores
        except Exception as error:
            owners = [job for job, store in zip(turn, stores, strict=True) if store.fault is error]
            if owners and len(turn) > 1:  # the others have not begun, and are not to blame
                self._run_failed(owners[0], error)
                self._goes_on = True
                return
            self.note(turn, [_blaming(error, store.outcome()) for store in stores])
            if len(turn) == 1:
                self._run_failed(turn[0], error)
            else:
                self._stack_failed(stores, error)
        except BaseException:  # a signal
            self.note(turn, [store.outcome() for store in stores])
            raise

    def _left(self) -> list[Job]:
        for index, job in enumerate(self._group.jobs):
            if result := self._failures.hopeless.get(job.experiment):
                self._group.ended.setdefault(index, result)
        return [job for index, job in enumerate(self._group.jobs) if index not in self._group.ended]

    def _run_failed(self, job: Job, error: Exception) -> None:
        without_folder = Result(None, "failed", 0, {}, None, True, error=error)
        result = self._group.ended.setdefault(self._indices[id(job)], without_folder)
        # Under torchrun the other processes may be waiting inside the run that failed.
        if self._is_alone or is_launched(job.config):
            raise error
        self._failures.explain(error)
        if isinstance(error, TooManyFolds | ModelTooLarge):
            self._failures.hopeless[job.experiment] = result

    def _stack_failed(self, stores: Sequence[FolderRunStore], error: Exception) -> None:
        if any(store.record["status"] == "failed" for store in stores):
            self._failures.explain(error)
            self._goes_on = True  # the runs that are left are looked at again
        elif self._group.jobs[0].config.stack is True:
            raise error
        else:  # the run at fault meets this again alone, and fails alone
            log.info("The runs train in turn, not as a stack: one cannot start (%s).", error)


class _WatchedStore(FolderRunStore):
    """Tells of its run's start, and keeps the error that its own folder gave before training."""

    def __init__(self, on_start: Callable[[Start], None]) -> None:
        super().__init__()
        self._on_start = on_start
        self.fault: StorageError | None = None

    def look(self, job: Job, identity: Identity) -> Past:
        with self._noting_fault():
            return super().look(job, identity)

    @contextmanager
    def opened(self, job: Job, preparation: Preparation) -> Iterator[None]:
        with ExitStack() as held:
            with self._noting_fault():
                held.enter_context(super().opened(job, preparation))
            self._on_start(Start(self.folder.path))
            yield

    def starting_state(self, built: Collection[Any] = (), in_place: bool = False) -> Any | None:
        with self._noting_fault():
            return super().starting_state(built, in_place)

    def update(self, **entries: Any) -> None:
        super().update(**entries)
        if "hardware" in entries:
            threads = entries["hardware"]["threads"]
            # A small model's step is half Python, while all its threads but one are waiting.
            cores = math.ceil(threads / 2) if self.record["parameters"] < SMALL_MODEL else threads
            self._on_start(Start(self.folder.path, threads, cores, self.record["steps"]))

    @contextmanager
    def _noting_fault(self) -> Iterator[None]:
        try:
            yield
        except StorageError as error:
            self.fault = error
            raise


def _blaming(error: Exception, result: Result | None) -> Result | None:
    if result and result.status not in ("finished", "pruned") and not result.error:
        return replace(result, error=error)
    return result
