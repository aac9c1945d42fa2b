"""One run inside the loop: its batches, its step, and what it does between steps."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from stoker.config.durations import Timeline
from stoker.data.batches import Batch
from stoker.data.sources import BatchSource
from stoker.engine.cadence import Cadence
from stoker.engine.reporting import Reporter
from stoker.engine.step import Step
from stoker.engine.validation import Validation
from stoker.engine.vitals import Vitals
from stoker.engine.world import World
from stoker.errors import TrainingError
from stoker.state.devices import paths_on_host, put_back
from stoker.state.store import Store
from stoker.state.tree import Stateful

# They keep the tensors that they are given, so each must come back where it was.
_USERS_PARTS = ("task", "callbacks")


@dataclass(eq=False)
class Run:
    source: BatchSource
    update: Step
    validation: Validation | None
    vitals: Vitals
    reporter: Reporter
    store: Store
    parts: dict[str, Stateful]
    """All that the run has learned. Everything else follows from the config and the step."""
    timeline: Timeline
    cadence: Cadence
    world: World
    step: int = 0
    stopped_by: str | None = None
    error: TrainingError | None = None
    _batches: Generator[list[Batch], None, None] = field(init=False)

    @property
    def done(self) -> bool:
        return self.step >= self.timeline.total_steps or bool(self.stopped_by or self.error)

    def start(self) -> None:
        self._batches = self.source.batches(self.step, self.timeline.total_steps)
        self.update.freezer.apply(self.step)
        self.reporter.start(self.step)

    def next_batch(self) -> Sequence[Batch]:
        asked = monotonic()
        pieces = next(self._batches)
        self.reporter.waited += monotonic() - asked
        return pieces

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
            best_step = self.validation.best.step if self.validation else None
            if path := self.store.save(self.step, self.state_dict(), best_step):
                self.reporter.notify("on_checkpoint", self.step, checkpoint=path)

    def state_dict(self) -> dict[str, Any]:
        learned = {name: part.state_dict() for name, part in self.parts.items()}
        if self.update.precision.device.type != "cpu":
            learned["on_host"] = {name: paths_on_host(learned.get(name)) for name in _USERS_PARTS}
        return {"step": self.step, "stopped_by": self.stopped_by} | learned

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.stopped_by = state["step"], state["stopped_by"]
        device = self.update.precision.device
        for name, part in self.parts.items():
            if name in state and name in _USERS_PARTS and device.type != "cpu":
                # A checkpoint from a CPU does not say, and then the new part's own tensors do.
                on_host = state.get("on_host", {}).get(name) or paths_on_host(part.state_dict())
                part.load_state_dict(put_back(state[name], on_host, device))
            elif name in state:
                part.load_state_dict(state[name])
        if self.update.average and "ema" not in state:  # a fork added it
            self.update.average.load_state_dict({})
