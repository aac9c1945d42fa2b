"""The one loop: batch, step, log, evaluate, decide on stopping, save.

It drives one run, or the members of a stack side by side.
"""

import logging
import math
import signal
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Protocol

from stoker.config.durations import Duration, Timeline
from stoker.data.batches import Batch
from stoker.distributed.world import World
from stoker.engine.events import Callbacks
from stoker.engine.flops import FlopCounter
from stoker.engine.run import Run
from stoker.engine.signals import StopSignals, stop_for
from stoker.engine.step import Step
from stoker.errors import OutOfTime, TrainingError

_CHECK_SECONDS = 0.5  # how long a loss that is not finite may go unnoticed
_SAVE_SECONDS = 60.0
_SAVE_SHARE = 0.01  # of the run's time, where saving is slow
_SAVE_SECONDS_PER_WEIGHT = 16 / 300e6  # until one has been timed: four floats each, at 300 MB/s

log = logging.getLogger(__name__)


class SaveClock:
    """When to save. It may look at the time, since saving never changes a result."""

    def __init__(
        self, every: Duration | None, timeline: Timeline, weights: int, *, periodic: bool
    ) -> None:
        self._adapts = every is None and periodic
        self._steps = timeline.steps(every) if every and every.seconds is None else None
        self._seconds = _SAVE_SECONDS if self._adapts else (every and every.seconds) or math.inf
        self._wait(monotonic(), weights * _SAVE_SECONDS_PER_WEIGHT)

    def is_due(self, step: int, now: float) -> bool:
        return now >= self._next or (self._steps is not None and step % self._steps == 0)

    def steps_until_due(self, step: int) -> float:
        return self._steps - step % self._steps if self._steps else math.inf

    def saved(self, started: float) -> None:
        now = monotonic()
        self._wait(now, now - started)

    def _wait(self, now: float, save_seconds: float) -> None:
        self._next = now + max(self._seconds, save_seconds / _SAVE_SHARE if self._adapts else 0.0)


class Stack(Protocol):
    size: int

    def step(self, due: Sequence[tuple[Step, Batch]], number: int) -> None:
        """Does at once what each of these steps would then ask of its backend."""

    def steps_ahead(self, due: Collection[Step], number: int) -> int:
        """How many it could now take on its own."""

    def run_ahead(self, due: Mapping[Step, Sequence[Batch]], first: int) -> int:
        """Takes whole steps, one for each batch for as long as it can. Says how many."""


@dataclass
class Loop:
    runs: Sequence[Run]
    save_clock: SaveClock
    world: World
    display: Callbacks
    """Shows the progress of the first run that is still going."""
    on_first_step: Callable[[Run, int], None]
    """Is told how many FLOPs that took."""
    stack: Stack | None = None
    deadline: float = math.inf
    """On the monotonic clock. The runs are saved and stopped after the step that passes it."""

    def run(self) -> None:
        """A run that diverges gets an `error`, and the others go on."""
        next_check = 0.0
        with StopSignals() as signals, self._finishing_saves():
            self._start()
            while due := self._due():
                if due[0].step:
                    self._step(due)
                else:
                    with self._counting_flops(due):
                        self._step(due)

                for run in due:
                    try:
                        if run.writing and run.writing.has_ended:
                            run.finish_saving()
                        run.reporter.notify("on_step", run.step)
                        if run.cadence.logs(run.step):
                            run.log()
                        if run.cadence.evaluates(run.step):
                            run.evaluate()
                    except TrainingError as error:
                        run.error = error

                # Clocks, signals and callbacks differ between processes, so they agree first.
                step, now = due[0].step, monotonic()
                received, is_late, save_due, check_due, *stops_asked = self.world.greatest(
                    signals.received,
                    now >= self.deadline,
                    now >= self.deadline or self.save_clock.is_due(step, now),
                    now >= next_check,
                    *[run.reporter.stop_asked for run in due],
                )
                for run, stop_asked in zip(due, stops_asked, strict=True):
                    if stop_asked and not run.has_ended:
                        run.stopped_by = "callback"
                    if (run.done or check_due or save_due or received) and not run.error:
                        run.is_stopping = bool(received or is_late)
                        self._settle(run, save=bool(save_due or received))
                if save_due or received:
                    self.world.wait_for_all()
                if check_due:
                    next_check = now + _CHECK_SECONDS
                if save_due:
                    self.save_clock.saved(now)
                if received:
                    log.warning("Stopped by %s at step %d.", signal.Signals(received).name, step)
                    stop_for(received)
                if is_late and not all(run.done for run in self.runs):
                    log.warning("Stopped by time_limit at step %d. The same command goes on.", step)
                    raise OutOfTime

    @contextmanager
    def _finishing_saves(self) -> Iterator[None]:
        """However the loop ends, no write outlives it, and with it the hold on the folder."""
        with ExitStack() as waits:
            for run in self.runs:
                waits.push(partial(_finish_saving, run))
            yield

    def _start(self) -> None:
        self.runs[0].reporter.display = self.display
        for run in self.runs:
            run.start()
        self.world.wait_for_all()

    def _due(self) -> list[Run]:
        """A kill between two members' saves leaves one ahead, and it waits for the others."""
        going = [run for run in self.runs if not run.done]
        if len(self.runs) > 1 and going:
            step = min([run.step for run in going])
            going = [run for run in going if run.step == step]
            if going[0].reporter.display is None:
                for run in self.runs:
                    run.reporter.display = self.display if run is going[0] else None
        return going

    def _step(self, due: Sequence[Run]) -> None:
        left = self._run_ahead(self.stack, due) if self.stack else []
        for batches in [*left, [run.next_batch() for run in due]]:
            if self.stack:
                members = zip(due, batches, strict=True)
                self.stack.step([(run.update, batch) for run, (batch,) in members], due[0].step)
            for run, micro_batches in zip(due, batches, strict=True):
                run.update(micro_batches, run.step, run.backend)
                run.step += 1

    def _run_ahead(self, stack: Stack, due: Sequence[Run]) -> list[list[Sequence[Batch]]]:
        """Through steps that nobody looks at. Python for each member would set their pace.

        Returns the members' batches for each of those steps that the stack did not take.
        """
        first = due[0].step
        count = stack.steps_ahead([run.update for run in due], first)
        count = int(min(count, self.save_clock.steps_until_due(first) - 1))
        if not (count and (count := min(run.quiet_steps(count) for run in due))):
            return []
        batches = {run.update: run.next_batches(count) for run in due}
        taken = stack.run_ahead(batches, first)
        for run in due:
            run.step += taken
        return [[[each[place]] for each in batches.values()] for place in range(taken, count)]

    @contextmanager
    def _counting_flops(self, due: Sequence[Run]) -> Iterator[None]:
        with FlopCounter() as counter:
            yield
        for run in due:
            self.on_first_step(
                run, counter.total * self.world.size // (self.stack.size if self.stack else 1)
            )

    @staticmethod
    def _settle(run: Run, *, save: bool) -> None:
        try:
            run.finite.check_losses()
            if run.has_ended:
                run.wind_up()
            if run.done or save:
                run.save()
        except TrainingError as error:
            run.error = error


def _finish_saving(run: Run, kind: type[BaseException] | None, *_: object) -> None:
    try:
        run.finish_saving()
    except Exception as error:
        if kind is None:
            raise
        log.warning("While stopping: %s", error)  # the error in hand matters more
