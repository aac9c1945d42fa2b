"""Hands the loop's numbers to the recorder and the callbacks."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic
from types import MappingProxyType
from typing import Any, Protocol

from stoker.config.durations import Timeline
from stoker.engine.events import Callbacks, Event
from stoker.engine.freezing import set_modes
from stoker.engine.step import Step


class Recorder(Protocol):
    def append(self, row: Mapping[str, Any]) -> None: ...


@dataclass
class Reporter:
    update: Step
    timeline: Timeline
    samples_per_step: float | None
    recorder: Recorder
    callbacks: Callbacks
    gauges: Callable[[], Mapping[str, float]]
    directory: Path | None
    changing: Collection[str]
    """The hooks in which a callback may change the run."""
    share: Callable[[], None] | None
    """Hands such changes to the other processes, if there are any."""
    display: Callbacks | None = None
    stop_asked: bool = False
    waited: float = 0.0
    """Seconds spent waiting for data since the last log."""
    _since: tuple[int, float] = field(default=(0, 0.0), init=False)  # step, time

    def start(self, step: int) -> None:
        self._since = step, monotonic()
        self.notify("on_start", step)

    def may_change(self, hook: str) -> bool:
        return hook in self.changing

    def notify(self, hook: str, step: int, **details: Any) -> None:
        hooks = self.callbacks.hooks[hook]
        if self.display and self.display.hooks[hook]:
            hooks = self.display.hooks[hook] + hooks
        if hooks:
            self._call(hooks, step, details, hook in self.changing)
        if self.share and hook in self.changing and hook != "on_checkpoint":  # the leader's alone
            self.share()

    def _call(self, hooks: list[Any], step: int, details: Any, may_change: bool) -> None:
        model, total = self.update.model, self.timeline.total_steps
        event = Event(
            step, total, self.timeline.epoch(step), model, self._stop, self.directory, **details
        )
        modes = [(part, part.training) for part in model.modules()] if may_change else None
        for call in hooks:
            call(event)
        if modes and modes[0][1]:
            if not model.training:  # a callback that sampled from the model
                set_modes(modes)
            self.update.freezer.hold()

    def report_training(self, step: int, losses: Mapping[str, float]) -> None:
        (first, started), self._since = self._since, (step, monotonic())
        seconds = max(self._since[1] - started, 1e-9)
        system = {"steps_per_second": (step - first) / seconds}
        if self.samples_per_step:
            system["samples_per_second"] = system["steps_per_second"] * self.samples_per_step
        system["data_wait"], self.waited = min(self.waited / seconds, 1.0), 0.0
        self._report(
            "on_log", step, "train", {**losses, **self._rates()}, {**system, **self.gauges()}
        )

    def report_evaluation(self, step: int, split: str, metrics: Mapping[str, float]) -> None:
        self._report("on_eval", step, split, metrics, {})

    def _report(
        self,
        hook: str,
        step: int,
        split: str,
        metrics: Mapping[str, float],
        system: dict[str, float],
    ) -> None:
        epoch = round(self.timeline.epoch(step), 4)
        position = {"step": step, "epoch": int(epoch) if epoch.is_integer() else epoch}
        self.recorder.append(position | {"split": split, "metrics": metrics, "system": system})
        frozen = {"metrics": MappingProxyType(metrics), "system": MappingProxyType(system)}
        self.notify(hook, step, split=split, **frozen)

    def _rates(self) -> dict[str, float]:
        """The rate of each optimiser's first group, as the last update used it."""
        return {
            "/".join(("lr", *phase.arguments)): float(rate)
            for phase in self.update.phases
            if (rate := phase.optimizer.param_groups[0].get("lr")) is not None
        }

    def _stop(self) -> None:
        self.stop_asked = True
