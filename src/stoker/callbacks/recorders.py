"""Callbacks that write for other tools: a trace for Perfetto, and TensorBoard's events."""

import logging
from pathlib import Path
from typing import Any

from torch.profiler import profile, supported_activities

from stoker.engine.events import Callback, Event
from stoker.errors import ConfigError, needs_extra

log = logging.getLogger(__name__)


class Profiler(Callback):
    def __init__(self, skip: int, steps: int) -> None:
        self._skip = skip
        self._steps = steps
        self._first = 0
        self._profile: profile | None = None
        self._path = Path()

    def on_start(self, event: Event) -> None:
        if event.directory is None:
            raise ConfigError("the profiler writes to the run's folder, so it needs `directory`")
        self._path = event.directory / "trace.json"
        self._first = max(min(event.step + self._skip, event.total_steps - self._steps), event.step)
        self.on_step(event)

    def on_step(self, event: Event) -> None:
        if event.step == self._first:
            self._profile = profile(activities=supported_activities(), record_shapes=True)
            self._profile.start()
        elif event.step == self._first + self._steps:
            self.close()

    def close(self) -> None:
        recorded, self._profile = self._profile, None
        if recorded is not None:
            recorded.stop()
            recorded.export_chrome_trace(str(self._path))
            log.info("The profile is in %s", self._path)


class TensorBoard(Callback):
    def __init__(self) -> None:
        with needs_extra("tensorboard", "the tensorboard tracker"):
            from torch.utils.tensorboard import SummaryWriter
        self._open = SummaryWriter
        self._writer: Any = None

    def on_start(self, event: Event) -> None:
        if event.directory is None:
            raise ConfigError("TensorBoard's files go in the run's folder, so it needs `directory`")
        # purge_step hides what a killed run logged after its last checkpoint.
        self._writer = self._open(str(event.directory / "tensorboard"), purge_step=event.step + 1)

    def on_log(self, event: Event) -> None:
        for section, values in ((event.split, event.metrics), ("system", event.system)):
            for name, value in values.items():
                self._writer.add_scalar(f"{section}/{name}", value, event.step)

    def on_eval(self, event: Event) -> None:
        self.on_log(event)

    def on_checkpoint(self, event: Event) -> None:
        self._writer.flush()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
