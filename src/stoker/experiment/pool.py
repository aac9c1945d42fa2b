"""Hands groups of runs to this process and to workers, as the host has room for them.

It may look at the time: where and when a group trains never changes its result.
"""

import logging
import pickle
import signal
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from itertools import count
from pathlib import Path
from time import monotonic
from typing import Any, Self

from stoker.distributed.workers import Host, Worker
from stoker.engine.signals import raising_on_signals
from stoker.errors import ConfigError, OutOfTime, StorageError, Terminated, TrainingError
from stoker.experiment.console import announce
from stoker.experiment.group import Group, Start
from stoker.experiment.packing import Conditions, Packer
from stoker.experiment.result import Result
from stoker.identity.job import Job
from stoker.io.files import writing
from stoker.terminal import printable

_TICK_SECONDS = 0.1
_MOST_LOSSES = 3  # of workers: with one group, or in a row before they were ready
_START_SECONDS = 3.0  # for a worker to import torch
_COLD_SECONDS = 1.5  # more for its first group, as it reads the data and imports the rest
_CROWDED_STARTS = 5  # so many starts' worth of work repays one that takes cores from a run


@dataclass(eq=False)
class _Lane:
    """A worker, and the thread that talks to it. The lane numbered 0 is this process."""

    number: int
    worker: Worker | None = None
    thread: threading.Thread | None = None
    false_starts: int = 0
    """In a row, before this one's."""
    is_ready: bool = False
    has_answered: bool = False
    """Whether it was still alive when it was given its group."""
    is_cold: bool = True
    is_copy: bool = False
    group: Group | None = None
    since: float = 0.0
    sent: set[int] = field(default_factory=set)


class Pool:
    """Workers start when they are wanted, and stay until it is left."""

    def __init__(self, host: Host, most: int | None) -> None:
        """`most` groups train at once; None leaves that to the host."""
        self._host, self._most = host, most
        self._conditions, self._packer = Conditions.here(), Packer()
        self._changed = threading.Condition()  # guards all that follows
        self._own = _Lane(0, is_ready=True, is_cold=False)
        self._lanes = [self._own]
        self._queue: deque[Group] = deque()
        self._has_news = False  # whether a worker's group has ended
        self._marks: list[Path] = []
        self._latest: Start | None = None
        self._holds = host.holds()
        self._seconds: deque[float] = deque(maxlen=8)  # that the latest groups took
        self._waited = 0.0  # seconds in which some group was waiting
        self._calls = self._false_starts = 0
        self._obstacle: str | None = None  # why there can be no workers
        self._error: BaseException | None = None
        self._is_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Waits for the idle workers, whose trackers may have to catch up, and kills the others."""
        with self._changed:
            self._is_closed, lanes = True, self._lanes[1:]
            self._changed.notify_all()
        try:
            for lane in lanes:
                if lane.is_ready and lane.thread and not lane.group:
                    lane.thread.join()
        finally:
            for lane in lanes:
                if lane.worker and lane.thread:
                    lane.worker.end()
                    lane.thread.join(1)
            self._host.close()

    @property
    def has_workers(self) -> bool:
        return len(self._lanes) > 1

    def adopt(self, workers: Sequence[Worker]) -> None:
        """Its first ones, which have nothing to import, and so take a group however small."""
        with self._changed:
            for number, worker in enumerate(workers, 1):
                self._add(_Lane(number, worker, is_copy=True))

    @contextmanager
    def sharing(self, groups: Sequence[Group]) -> Iterator[Iterator[Group | None]]:
        """Gives the groups that this process is to train, and None when a worker has ended one.

        If the block is cut short, the workers save and stop before the error goes on.
        """
        configs = {job.experiment: job.config for group in groups for job in group.jobs}
        whys = {key: self._packer.why_it_stays(config) for key, config in configs.items()}
        for group in groups:
            reasons = (group.stays, *(whys[job.experiment] for job in group.jobs))
            group.stays = next(filter(None, reasons), None)
        if (self._most or self._host.is_remote) and (kept := [g.stays for g in groups if g.stays]):
            announce(logging.WARNING, f"Some runs stay in this process: {kept[0]}.")
        if self._most and self._holds < self._most and not self._calls:
            announce(logging.WARNING, f"jobs is {self._most}, but memory holds {self._room()}.")
        is_over = threading.Event()
        manager = threading.Thread(target=self._manage, args=[is_over], daemon=True)
        with raising_on_signals(), self._marking(groups):
            try:
                with self._changed:
                    self._queue, self._calls = deque(groups), self._calls + 1
                    self._take_next(self._own)
                    self._start_workers()
                    self._changed.notify_all()
                manager.start()
                yield self._own_share()
            except BaseException as error:
                self._stop(error)
                raise
            finally:
                is_over.set()

    def note_begun(self, group: Group, index: int, start: Start) -> None:
        with self._changed:
            before = group.begun.setdefault(index, start)
            if start.threads:
                group.losses = min(group.losses, 1) if start.step > before.step else group.losses
                group.begun[index] = self._latest = start
                self._changed.notify_all()  # there may be room for more

    def _own_share(self) -> Iterator[Group | None]:
        own = self._own
        while True:
            if own.group:
                yield own.group
            with self._changed:
                self._release(own)
                while not (self._error or self._has_news or self._take_next(own)):
                    if not (self._queue or self._busy()):
                        return
                    self._changed.wait(_TICK_SECONDS)
                if self._error:
                    raise self._error
                has_news, self._has_news = self._has_news, False
                self._start_workers()
            if has_news:
                yield None

    def _stop(self, error: BaseException) -> None:
        is_late = isinstance(error, OutOfTime)  # those with a time limit will see it themselves
        number = signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM
        with self._changed:
            self._error, self._own.group = self._error or error, None
            training = [(lane, lane.group) for lane in self._busy() if lane.is_ready]
        for lane, group in training:
            if lane.worker and not (is_late and group and group.jobs[0].config.time_limit):
                lane.worker.send(int(number))
        with self._changed:
            while any(lane.group for lane, _ in training):
                self._changed.wait(_TICK_SECONDS)

    @contextmanager
    def _marking(self, groups: Sequence[Group]) -> Iterator[None]:
        """With files by which a worker on another machine can tell that it has the same runs."""
        places = (job.place for group in groups for job in group.jobs if self._host.is_remote)
        self._marks = []
        with ExitStack() as marks:
            for folder in {place.base.parent for place in places if place}:
                with writing(folder):
                    folder.mkdir(parents=True, exist_ok=True)
                    mark = marks.enter_context(
                        tempfile.NamedTemporaryFile(prefix=".shared-", dir=folder)
                    )
                self._marks.append(folder / Path(mark.name).name)
            yield

    # Who trains what, and when. All of this is called with the lock held.

    def _busy(self) -> list[_Lane]:
        return [lane for lane in self._lanes if lane.group]

    def _room(self) -> int:
        """Until a run has begun, its needs are unknown, and there may be nothing to train."""
        room = self._most or (self._host.room(self._cores()) if self._latest else 1)
        return max(int(min(room, self._holds)), 1)

    def _cores(self) -> int:
        """A group that has not begun is taken to be like the most demanding of those that have."""
        groups = (lane.group for lane in self._lanes if lane.group)
        starts = [self._latest, *(start for group in groups for start in group.begun.values())]
        return max([1, *(start.cores for start in starts if start)])

    def _backlog(self) -> float:
        """The seconds of work that are waiting, at a guess."""
        usual = sum(self._seconds) / max(len(self._seconds), 1)
        return len(self._queue) * max([usual, *(monotonic() - e.since for e in self._busy())])

    def _is_urgent(self) -> bool:
        return bool(self._most) or self._host.is_remote

    def _take_next(self, lane: _Lane) -> bool:
        busy = self._busy()
        if lane is self._own:
            is_free = not self._host.is_remote
            fitting = (g for g in self._queue if g.stays or (is_free and not g.losses))
        elif lane.is_cold and not (lane.is_copy or self._is_urgent() or self._repays_a_cold_one()):
            return False
        else:
            fitting = (group for group in self._queue if not group.stays)
        group = next(fitting, None)
        if group and (not busy or self._host.is_remote or len(busy) < self._room()):
            self._take(lane, group)
        return lane.group is not None

    def _repays_a_cold_one(self) -> bool:
        has_rounds = self._calls > 1  # and so most likely more to come
        return has_rounds or self._backlog() > _COLD_SECONDS or any(g.losses for g in self._queue)

    def _take(self, lane: _Lane, group: Group) -> None:
        self._queue.remove(group)
        lane.group, lane.since, lane.has_answered = group, monotonic(), False

    def _release(self, lane: _Lane) -> None:
        if lane.group:
            self._seconds.extend([monotonic() - lane.since] if lane.group.begun else [])
            self._queue.extendleft(reversed(lane.group.split()))
            lane.group, lane.is_cold = None, False
            self._changed.notify_all()

    def _start_workers(self) -> None:
        waiting = [group for group in self._queue if not group.stays]
        if not waiting or self._obstacle or self._error:
            return
        workers = self._lanes[1:]
        idle = sum(not lane.group for lane in workers)
        places = self._room() - (not self._host.is_remote) - len(workers)
        if not workers and any(group.losses for group in waiting):
            places = max(places, 1)  # what killed a worker is never tried in this process
        elif not (self._is_urgent() or self._is_worth_a_start()):
            return
        for group in waiting[: max(min(places, len(waiting) - idle), 0)]:
            number = next(n for n in count() if all(n != e.number for e in self._lanes))
            try:
                worker = self._host.start(number, self._cores())
            except OSError as error:
                self._give_up(f"no worker can be started ({error})")
                return
            lane = _Lane(number, worker, false_starts=self._false_starts)
            if self._most and not self._host.is_remote and len(self._busy()) < self._most:
                self._take(lane, group)
            self._add(lane)

    def _add(self, lane: _Lane) -> None:
        lane.thread = threading.Thread(target=self._serve, args=[lane], daemon=True)
        self._lanes.append(lane)
        lane.thread.start()

    def _is_worth_a_start(self) -> bool:
        """As with renting or buying: by the time that was lost, and that still would be."""
        is_crowded = not self._latest or self._host.room(self._latest.threads) == 1
        starts = _CROWDED_STARTS if is_crowded else 1
        return self._waited + self._backlog() > starts * _START_SECONDS

    def _give_up(self, obstacle: str, kind: type[Exception] = ConfigError) -> None:
        """On workers. This process trains the rest, unless they were meant for a cluster."""
        if self._host.is_remote:
            self._error = self._error or kind(f"cluster: {obstacle}.")
        elif not self._obstacle:
            level = logging.WARNING if self._most else logging.INFO
            announce(level, f"The runs train one after another, as {obstacle}.")
        self._obstacle = obstacle
        for group in [group for group in self._queue if group.losses]:
            self._queue.remove(group)
            self._fail(group, obstacle)

    def _fail(self, group: Group, why: str) -> None:
        error = TrainingError(f"{_title(group.jobs)} could not be trained, as {why}")
        announce(logging.WARNING, f"{error}. The others go on.")
        failed = Result(None, "failed", 0, {}, None, True, error=error)
        group.ended = dict.fromkeys(range(len(group.jobs)), failed)
        group.ended |= {n: replace(failed, directory=s.directory) for n, s in group.begun.items()}
        self._has_news = True

    def _lose(self, lane: _Lane, how: str) -> None:
        """Its runs go on from their checkpoints, in another worker."""
        self._lanes.remove(lane)
        group, lane.group = lane.group, None
        if self._error or self._is_closed:
            return
        if not lane.is_ready:
            # Those that started at once, and were lost with their machine, count as one.
            self._false_starts = max(self._false_starts, lane.false_starts + 1)
            self._queue.extendleft([group] if group else [])
            if self._false_starts >= _MOST_LOSSES:
                self._give_up(f"no worker can be started: the last {how}")
        elif group:
            group.losses = max(group.losses + (lane.is_cold or lane.has_answered), 1)
            if group.losses < _MOST_LOSSES and not self._obstacle:
                again = f"The worker for {_title(group.jobs)} {how}. Another goes on from there."
                announce(logging.WARNING, again)
                self._queue.appendleft(group)
            else:
                self._fail(group, f"{group.losses} of its workers died: the last {how}")

    # The threads.

    def _manage(self, is_over: threading.Event) -> None:
        while not is_over.wait(_TICK_SECONDS):
            with self._changed:
                self._waited += _TICK_SECONDS * bool(self._queue and self._latest)
                try:
                    self._holds = self._host.holds()
                    self._start_workers()
                except Exception as error:  # as when a cluster has gone
                    self._error = self._error or error

    def _serve(self, lane: _Lane) -> None:
        worker = lane.worker
        assert worker is not None
        try:
            if self._greet(lane, worker):
                while (group := self._await_group(lane)) and self._train(lane, worker, group):
                    pass
                worker.send(None)
                while self._hear(lane, worker):
                    pass
        finally:
            how = worker.end()
            with self._changed:
                self._lose(lane, how)
                self._changed.notify_all()

    def _greet(self, lane: _Lane, worker: Worker) -> bool:
        worker.send(pickle.dumps(self._conditions))
        if not (answer := self._hear(lane, worker)):
            return False
        with self._changed:
            if objection := answer[1]:
                self._give_up(objection)
            else:
                lane.is_ready, self._false_starts = True, 0
        return lane.is_ready

    def _await_group(self, lane: _Lane) -> Group | None:
        with self._changed:
            while not (self._is_closed or self._error):
                if lane.group or self._take_next(lane):
                    return lane.group
                self._changed.wait(_TICK_SECONDS)
            lane.group = None
        return None

    def _train(self, lane: _Lane, worker: Worker, group: Group) -> bool:
        """False if the worker is lost."""
        begun = set(group.begun)  # by a lost worker, whose folders they keep
        jobs = [replace(j, restart=False) if n in begun else j for n, j in enumerate(group.jobs)]
        answer: Any
        try:
            worker.send(self._packer.pack(jobs, self._marks, lane.sent))
        except Exception as error:  # pickling runs the objects' own code
            answer = "refused", repr(error)
        else:
            while (answer := self._hear(lane, worker)) and answer[0] == "begun":
                self.note_begun(group, *answer[1:])
        with self._changed:
            match answer:
                case "unshared", obstacle:
                    self._give_up(obstacle, StorageError)
                case "refused", reason:
                    group.stays = f"they cannot be sent to a worker ({reason})"
                    self._queue.appendleft(group)
                    lane.group = None
                case "ended", ended, error if self._error or not _is_signal(error):
                    fresh = {n: replace(each, reused=False) for n, each in ended.items()}
                    group.ended = ended | {n: fresh[n] for n in begun & fresh.keys()}
                    self._has_news = True
                    self._error = self._error or error
                case _:  # it has died, or was told by someone else to stop
                    return False
            self._release(lane)
        return True

    def _hear(self, lane: _Lane, worker: Worker) -> Any:
        """Its next message but for what it prints, which is shown under the name of its runs."""
        while packed := worker.receive():
            lane.has_answered = True
            match message := pickle.loads(packed):
                case "stdout", line:
                    with suppress(OSError):
                        sys.stdout.write(f"{line}\n")
                case "stderr", line:
                    name = f"[{_title(lane.group.jobs)}] " if lane.group else ""
                    with suppress(OSError):
                        sys.stderr.write(f"{name}{line}\n")
                        sys.stderr.flush()
                case _:
                    return message
        return None


def _is_signal(error: BaseException | None) -> bool:
    return isinstance(error, KeyboardInterrupt | Terminated) and not isinstance(error, OutOfTime)


def _title(jobs: Sequence[Job]) -> str:
    place = jobs[0].place
    first = "/".join(filter(None, [place.base.name, place.member])) if place else "a run"
    return printable(first) + (f" +{len(jobs) - 1}" if len(jobs) > 1 else "")
