"""One run inside the loop: its batches, its step, and what it does between steps."""

from collections.abc import Callable, Collection, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from time import monotonic
from typing import Any

from stoker.config.durations import Timeline
from stoker.data.batches import Batch
from stoker.data.sources import BatchSource
from stoker.data.streams import StreamBatches
from stoker.engine.cadence import Cadence
from stoker.engine.own_state import OwnState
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


@dataclass(frozen=True)
class Restoring:
    is_fork: bool = False
    """Whether the state was reached under other settings."""
    is_used: bool = False
    """Whether the user's objects are those that the run left, and not new ones."""
    redrawn: Collection[str] = ()
    """The tensors that a script with no seed has drawn anew."""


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
    own: OwnState | None
    """None where the run has no code of the user's."""
    before_save: Callable[[], None] | None = None
    constants: dict[str, Any] = field(default_factory=dict)
    """Further entries of each checkpoint."""
    step: int = 0
    stopped_by: str | None = None
    error: TrainingError | None = None
    _batches: Generator[list[Batch], None, None] = field(init=False)
    _after_start: Callable[[], None] | None = field(default=None, init=False)

    @property
    def done(self) -> bool:
        return self.step >= self.timeline.total_steps or bool(self.stopped_by or self.error)

    def start(self) -> None:
        self._batches = self.source.batches(self.step, self.timeline.total_steps)
        self.reporter.start(self.step)
        if self._after_start:
            self._after_start()
            self._after_start = None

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
        self._announce(self._write())

    def state_dict(self) -> dict[str, Any]:
        learned = {name: part.state_dict() for name, part in self.parts.items()}
        if self.update.precision.device.type != "cpu":
            learned["on_host"] = {name: paths_on_host(learned.get(name)) for name in _USERS_PARTS}
        state = {"step": self.step, "stopped_by": self.stopped_by} | learned | self.constants
        state["modes"] = self.update.freezer.state_dict()
        if isinstance(self.source, StreamBatches):
            state["passes"] = self.source.passes
        return state | ({"attributes": self.own.state_dict()} if self.own else {})

    def restore(self, state: Mapping[str, Any], how: Restoring) -> None:
        self.step, self.stopped_by = state["step"], state["stopped_by"]
        freezer = self.update.freezer
        freezer.load_state_dict(state.get("modes"))
        freezer.start(self.step)
        if isinstance(self.source, StreamBatches):
            self.source.begin_pass(state.get("passes", 0))
        self._load(state, self.parts, how)
        if self.update.average and "ema" not in state:  # a fork added it
            self.update.average.load_state_dict({})
        if how.is_fork:
            freezer.apply(self.step)  # which may name other parts now
        else:
            self._after_start = partial(self._restore_again, state, how)

    def branch_off(self) -> None:
        """From here on a fork needs nothing of its parent. Callbacks hear of it once started."""
        self._after_start = partial(self._announce, self._write())

    def _restore_again(self, state: Mapping[str, Any], how: Restoring) -> None:
        """An unbroken run had no `on_start` here, so what that has reset is put back."""
        if self.reporter.may_change("on_start"):
            names = [name for name in self.parts if name.startswith(("model", "task", "optimizer"))]
            self._load(state, names, how, keeps_growth=True)
        if self.own:
            self.own.check_restored()

    def _load(
        self, state: Mapping[str, Any], names: Collection[str], how: Restoring, **more: bool
    ) -> None:
        if self.own and "attributes" in state:  # first, as they may give a buffer its shape
            self.own.restore(
                state["attributes"], how.redrawn, is_used=how.is_used, is_fork=how.is_fork, **more
            )
        device = self.update.precision.device
        for name in filter(state.__contains__, names):
            part, saved = self.parts[name], state[name]
            if name in _USERS_PARTS and device.type != "cpu":
                # A checkpoint from a CPU does not say, and then the new part's own tensors do.
                on_host = state.get("on_host", {}).get(name) or paths_on_host(part.state_dict())
                saved = put_back(saved, on_host, device)
            part.load_state_dict(saved)

    def _write(self) -> Path | None:
        self.vitals.check_all(self.step)
        if self.own:
            self.own.collect()
        if not self.world.leads:
            return None
        if self.before_save:
            self.before_save()
        best_step = self.validation.best.step if self.validation else None
        return self.store.save(self.step, self.state_dict(), best_step)

    def _announce(self, path: Path | None) -> None:
        if path:
            self.reporter.notify("on_checkpoint", self.step, checkpoint=path)
