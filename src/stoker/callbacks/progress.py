"""Progress: a bar in a terminal or a notebook, and plain lines anywhere else."""

import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Mapping
from datetime import timedelta
from html import escape
from importlib import import_module
from time import monotonic
from typing import Any

from stoker.engine.events import Callback, Event
from stoker.terminal import printable

_LINE_SECONDS = 5.0
_SILENT_SECONDS = 6.0  # a little longer, so that a line with scores comes first if one is near
_WARM_UP_SECONDS = 20.0

log = logging.getLogger(__name__)


def scores(metrics: Mapping[str, float | None], most: int = 6) -> str:
    """The main scores on one line. Those for each class or target come last."""
    names = sorted(metrics, key=lambda name: "/" in name)[:most]
    return "  ".join(f"{printable(name)} {number(metrics[name])}" for name in names)


def number(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:,.0f}" if 10_000 <= abs(value) < 1e12 else f"{value:.4g}"


class Pace:
    """Of the steps since this process took up the run."""

    def __init__(self, first_step: int = 0) -> None:
        self._first_step, self._started = first_step, monotonic()
        self._is_warm = False

    def eta(self, event: Event) -> str:
        """None is given from a few first steps, which are far slower than the rest."""
        seconds, was_warm, self._is_warm = monotonic() - self._started, self._is_warm, True
        if not was_warm and seconds < _WARM_UP_SECONDS:
            self._first_step, self._started = event.step, monotonic()
        if event.step == self._first_step:
            return ""
        left = seconds / (event.step - self._first_step) * (event.total_steps - event.step)
        return f"ETA {timedelta(seconds=round(left))}"


class ProgressLines(Callback):
    """Every line reaches log.txt. The screen gets one every few seconds, unless `hidden`."""

    def __init__(self, *, monitored: str | None, hidden: bool) -> None:
        self._monitored = monitored
        self._hidden = hidden
        self._loss = ""
        self._pace = Pace()
        self._shown: dict[str | None, float] = {}
        self._spoke = monotonic()

    def on_start(self, event: Event) -> None:
        self._pace, self._spoke = Pace(event.step), monotonic()
        # Where evaluations come often enough, their lines carry the training loss too.
        self._shown = {"train": monotonic()} if self._monitored else {}

    def on_step(self, event: Event) -> None:
        """Where steps are so slow that logs and evaluations leave the screen silent."""
        if not self._hidden and monotonic() - self._spoke >= _SILENT_SECONDS:
            self._line(event, self._loss, is_due=True)

    def on_log(self, event: Event) -> None:
        self._loss = f"loss {number(event.metrics['loss'])}"
        self._line(event, self._loss)

    def on_eval(self, event: Event) -> None:
        if event.split != "test":
            scored = f"{printable(str(event.split))} {scores(event.metrics, 4)}"
            self._line(event, f"{self._loss}  |  {scored}".lstrip(" |"))

    def _line(self, event: Event, text: str, *, is_due: bool = False) -> None:
        now = monotonic()
        wait = _LINE_SECONDS * (2 if event.split == "train" and self._monitored else 1)
        is_due |= now - self._shown.get(event.split, -wait) >= wait and not self._hidden
        if is_due:
            self._shown |= {event.split: now, "train": now}
            self._spoke = now
        epoch = f"  epoch {event.epoch:.4g}" if event.epoch else ""
        position = f"step {event.step:,}/{event.total_steps:,}{epoch}"
        level = logging.INFO if is_due else logging.DEBUG
        log.log(level, "%s", "  ".join(filter(None, [position, text, self._pace.eta(event)])))


class LiveProgress(Callback, ABC):
    """A line with the latest scores, drawn again now and then."""

    seconds_between = 0.1

    def __init__(self, monitored: str | None = None) -> None:
        self.pace = Pace()
        self._texts = {"train": "", monitored: ""}
        self._drawn = 0.0

    @abstractmethod
    def draw(self, event: Event, scores: str) -> None: ...

    def on_start(self, event: Event) -> None:
        self.pace = Pace(event.step)

    def on_step(self, event: Event) -> None:
        if monotonic() - self._drawn >= self.seconds_between:
            epoch = f"epoch {math.ceil(event.epoch)}" if event.epoch else ""
            self.draw(event, "  ".join(filter(None, [epoch, *self._texts.values()])))
            self._drawn = monotonic()

    def on_log(self, event: Event) -> None:
        self._texts["train"] = f"loss {number(event.metrics['loss'])}"

    def on_eval(self, event: Event) -> None:
        self._texts[event.split] = f"{printable(str(event.split))} {scores(event.metrics, 2)}"


class ProgressBar(LiveProgress):
    def __init__(self, monitored: str | None = None) -> None:
        from rich import progress
        from rich.console import Console
        from rich.table import Column

        super().__init__(monitored)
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

    def on_start(self, event: Event) -> None:
        self._bar.reset(self._task, total=event.total_steps, completed=event.step)
        self._bar.start()

    def draw(self, event: Event, scores: str) -> None:
        self._bar.update(self._task, completed=event.step, description=scores, refresh=True)

    def close(self) -> None:
        self._bar.stop()


class NotebookProgress(LiveProgress):
    seconds_between = 0.25  # each drawing is a message to the browser

    def __init__(self, monitored: str | None = None) -> None:
        super().__init__(monitored)
        self._output: Any = None

    def draw(self, event: Event, scores: str) -> None:
        text = f"{event.step:,}/{event.total_steps:,}  {self.pace.eta(event)}  {scores}"
        bar = f'<progress value="{event.step}" max="{event.total_steps}"></progress>'
        style = "white-space:pre-wrap;font-family:monospace;font-size:13px;padding-left:1ch"
        self._show(text, f'<div style="{style}">{bar}  {escape(text)}</div>')

    def close(self) -> None:
        """The closing lines say more, and a saved notebook should hold no stale bar."""
        if self._output is not None:
            self._show("", "")

    def _show(self, text: str, html: str) -> None:
        forms = {"text/plain": text, "text/html": html}
        if self._output is None:
            display = import_module("IPython.display").display
            self._output = display(forms, raw=True, display_id=True)
        else:
            self._output.update(forms, raw=True)


def build_display(monitored: str | None, in_notebook: bool, verbosity: int) -> list[Any]:
    """`monitored` is the split that chooses the weights, if any is validated."""
    live = NotebookProgress if in_notebook else ProgressBar if sys.stderr.isatty() else None
    bar = [live(monitored)] if live and verbosity == 1 else []
    return [ProgressLines(monitored=monitored, hidden=bool(bar)), *bar]
