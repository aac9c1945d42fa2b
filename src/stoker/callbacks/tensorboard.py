"""Writes the run's metrics for TensorBoard, in its folder's `tensorboard`."""

from typing import Any

from stoker.engine.events import Callback, Event
from stoker.errors import ConfigError, needs_extra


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
