"""The one loop: batch, step, log, evaluate, decide on stopping, save.

It drives one run, or the members of a stack side by side.
"""

import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import monotonic
from typing import Protocol

from stoker.data.batches import Batch
from stoker.distributed.world import World
from stoker.engine.cadence import SaveClock
from stoker.engine.events import Callbacks
from stoker.engine.flops import FlopCounter
from stoker.engine.run import Run
from stoker.engine.signals import StopSignals, stop_for
from stoker.engine.step import Step
from stoker.errors import TrainingError

_CHECK_SECONDS = 0.5  # how long a loss that is not finite may go unnoticed

log = logging.getLogger(__name__)


class Stack(Protocol):
    size: int

    def step(self, due: Sequence[tuple[Step, Batch]], number: int) -> None:
        """Does at once what each of these steps would then ask of its backend."""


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

    def run(self) -> None:
        """A run that diverges gets an `error`, and the others go on."""
        next_check = 0.0
        with StopSignals() as signals:
            self._start()
            while due := self._due():
                if due[0].step:
                    self._step(due)
                else:
                    with self._counting_flops(due):
                        self._step(due)

                for run in due:
                    try:
                        run.reporter.notify("on_step", run.step)
                        if run.cadence.logs(run.step):
                            run.log()
                        if run.cadence.evaluates(run.step):
                            run.evaluate()
                    except TrainingError as error:
                        run.error = error

                # Clocks, signals and callbacks differ between processes, so they agree first.
                step, now = due[0].step, monotonic()
                received, save_due, check_due, *stops_asked = self.world.greatest(
                    signals.received,
                    self.save_clock.is_due(step, now),
                    now >= next_check,
                    *[run.reporter.stop_asked for run in due],
                )
                for run, stop_asked in zip(due, stops_asked, strict=True):
                    if stop_asked and not run.done:
                        run.stopped_by = "callback"
                    if (run.done or check_due or save_due or received) and not run.error:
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
        batches = [run.next_batch() for run in due]
        if self.stack:
            members = zip(due, batches, strict=True)
            self.stack.step([(run.update, batch) for run, (batch,) in members], due[0].step)
        for run, micro_batches in zip(due, batches, strict=True):
            run.update(micro_batches, run.step)
            run.step += 1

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
            if run.done:
                run.wind_up()
            if run.done or save:
                run.save()
        except TrainingError as error:
            run.error = error
