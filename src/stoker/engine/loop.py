"""The one loop: batch, step, log, evaluate, decide on stopping, save."""

import logging
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from time import monotonic
from typing import Any

from stoker.config.durations import Timeline
from stoker.data.batches import Batch
from stoker.data.sources import BatchSource
from stoker.engine.cadence import Cadence, SaveClock
from stoker.engine.reporting import Reporter
from stoker.engine.signals import StopSignals, stop_for
from stoker.engine.step import Step
from stoker.engine.validation import Validation
from stoker.engine.vitals import Vitals
from stoker.engine.world import World
from stoker.state.store import Store
from stoker.state.tree import Stateful

_CHECK_SECONDS = 0.5  # how long a loss that is not finite may go unnoticed

log = logging.getLogger(__name__)


@dataclass
class Loop:
    source: BatchSource
    update: Step
    first_update: Callable[[Sequence[Batch], int], None]
    """The same step, measured as it runs."""
    validation: Validation | None
    vitals: Vitals
    reporter: Reporter
    store: Store
    parts: Mapping[str, Stateful]
    """All that the run has learned. Everything else follows from the config and the step."""
    timeline: Timeline
    cadence: Cadence
    save_clock: SaveClock
    world: World
    step: int = 0
    stopped_by: str | None = None

    @property
    def done(self) -> bool:
        return self.step >= self.timeline.total_steps or self.stopped_by is not None

    def run(self) -> None:
        batches = self.source.batches(self.step, self.timeline.total_steps)
        next_check = 0.0
        with StopSignals() as signals, closing(batches):
            self.reporter.notify("on_start", self.step)
            while not self.done:
                asked = monotonic()
                pieces = next(batches)
                self.reporter.waited += monotonic() - asked
                (self.update if self.step else self.first_update)(pieces, self.step)
                self.step += 1
                self.reporter.notify("on_step", self.step)

                if self.cadence.logs(self.step):
                    self.log()
                if self.cadence.evaluates(self.step):
                    self.evaluate()

                # Clocks, signals and callbacks differ between processes, so they agree first.
                now = monotonic()
                received, stop_asked, save_due, check_due = self.world.greatest(
                    signals.received,
                    self.reporter.stop_asked,
                    self.save_clock.is_due(self.step, now),
                    now >= next_check,
                )
                if stop_asked and not self.done:
                    self.stopped_by = "callback"
                if self.done:
                    self.wind_up()
                if check_due:
                    self.vitals.check_losses()
                    next_check = now + _CHECK_SECONDS
                if self.done or save_due or received:
                    self.save()
                if received:
                    log.warning(
                        "Stopped by %s at step %d.", signal.Signals(received).name, self.step
                    )
                    stop_for(received)

    def log(self) -> None:
        self.vitals.check_losses()
        self.reporter.report_training(self.step, self.update.tally.take_means())

    def evaluate(self) -> None:
        if self.validation is None:
            return
        self.vitals.check_all(self.step)
        metrics, patience_ran_out = self.validation.judge(self.step)
        if patience_ran_out and not self.done:
            self.stopped_by = "early_stopping"
        self.reporter.report_evaluation(self.step, "valid", metrics)

    def wind_up(self) -> None:
        """The last step is always logged and evaluated."""
        if not self.cadence.logs(self.step):
            self.log()
        if not self.cadence.evaluates(self.step):
            self.evaluate()

    def save(self) -> None:
        self.vitals.check_all(self.step)
        if self.world.leads:
            started = monotonic()
            best_step = self.validation.best.step if self.validation else None
            path = self.store.save(self.step, self.state_dict(), best_step)
            self.save_clock.saved(started)
            if path:
                self.reporter.notify("on_checkpoint", self.step, checkpoint=path)

    def state_dict(self) -> dict[str, Any]:
        learned = {name: part.state_dict() for name, part in self.parts.items()}
        return {"step": self.step, "stopped_by": self.stopped_by} | learned

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.stopped_by = state["step"], state["stopped_by"]
        for name, part in self.parts.items():
            # A part that a fork adds, such as a moving average, starts from the restored weights.
            if name in state or name == "ema":
                part.load_state_dict(state.get(name, {}))
