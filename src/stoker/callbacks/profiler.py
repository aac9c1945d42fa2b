"""A trace of a few steps, for Perfetto."""

import logging
from pathlib import Path

from torch.profiler import profile, supported_activities

from stoker.engine.events import Callback, Event
from stoker.errors import ConfigError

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
