"""Progress: a bar in a terminal, and plain lines anywhere else."""

import logging
from collections.abc import Mapping
from datetime import timedelta
from time import monotonic

from stoker.engine.events import Callback, Event

_LINE_SECONDS = 5.0
_BAR_SECONDS = 0.1

log = logging.getLogger(__name__)


def scores(metrics: Mapping[str, float | None], most: int = 6) -> str:
    """The main scores on one line. Those for each class or target come last."""
    names = sorted(metrics, key=lambda name: "/" in name)[:most]
    return "  ".join(f"{name} {number(metrics[name])}" for name in names)


def number(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:,.0f}" if 10_000 <= abs(value) < 1e12 else f"{value:.4g}"


class ProgressLines(Callback):
    """Every line reaches log.txt. The screen gets one every few seconds, unless `hidden`."""

    def __init__(self, *, evaluates: bool, hidden: bool) -> None:
        self._evaluates = evaluates
        self._hidden = hidden
        self._loss = ""
        self._start = (0, 0.0)  # step, time
        self._shown: dict[str | None, float] = {}

    def on_start(self, event: Event) -> None:
        self._start = event.step, monotonic()
        # Where evaluations come often enough, their lines carry the training loss too.
        self._shown = {"train": monotonic()} if self._evaluates else {}

    def on_log(self, event: Event) -> None:
        self._loss = f"loss {number(event.metrics['loss'])}"
        self._line(event, self._loss)

    def on_eval(self, event: Event) -> None:
        if event.split == "valid":
            self._line(event, f"{self._loss}  |  valid {scores(event.metrics, 4)}".lstrip(" |"))

    def _line(self, event: Event, text: str) -> None:
        now, (first, started) = monotonic(), self._start
        wait = _LINE_SECONDS * (2 if event.split == "train" and self._evaluates else 1)
        is_due = now - self._shown.get(event.split, -wait) >= wait and not self._hidden
        if is_due:
            self._shown |= {event.split: now, "train": now}
        left = (now - started) / max(event.step - first, 1) * (event.total_steps - event.step)
        epoch = f"  epoch {event.epoch:.4g}" if event.epoch else ""
        position = f"step {event.step:,}/{event.total_steps:,}{epoch}"
        level = logging.INFO if is_due else logging.DEBUG
        log.log(level, "%s  %s  ETA %s", position, text, timedelta(seconds=round(left)))


class ProgressBar(Callback):
    def __init__(self) -> None:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        rest = Column(no_wrap=True, ratio=1)  # on a narrow screen, only the scores are cut short
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=12),
            progress.MofNCompleteColumn(),
            progress.TextColumn("ETA"),
            progress.TimeRemainingColumn(),
            progress.TextColumn("{task.description}", markup=False, table_column=rest),
            console=Console(stderr=True, soft_wrap=True),  # a path stays whole, to be copied
            expand=True,
            auto_refresh=False,  # its thread would contend with the loop for the interpreter
            redirect_stdout=False,
            transient=True,
        )
        self._task = self._bar.add_task("")
        self._texts = {"train": "", "valid": ""}
        self._drawn = 0.0

    def on_start(self, event: Event) -> None:
        self._bar.reset(self._task, total=event.total_steps, completed=event.step)
        self._bar.start()

    def on_step(self, event: Event) -> None:
        if monotonic() - self._drawn >= _BAR_SECONDS:
            epoch = f"epoch {int(event.epoch) + 1}" if event.epoch else ""
            text = "  ".join(filter(None, [epoch, *self._texts.values()]))
            self._bar.update(self._task, completed=event.step, description=text, refresh=True)
            self._drawn = monotonic()

    def on_log(self, event: Event) -> None:
        self._texts["train"] = f"loss {number(event.metrics['loss'])}"

    def on_eval(self, event: Event) -> None:
        self._texts["valid"] = f"valid {scores(event.metrics, 2)}"

    def close(self) -> None:
        self._bar.stop()
