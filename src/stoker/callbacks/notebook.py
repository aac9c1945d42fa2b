"""Progress in a notebook: one output, which is redrawn in place and needs no widgets."""

from html import escape
from importlib import import_module
from typing import Any

from stoker.callbacks.progress import LiveProgress
from stoker.engine.events import Event


class NotebookProgress(LiveProgress):
    seconds_between = 0.25  # each drawing is a message to the browser

    def __init__(self) -> None:
        super().__init__()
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
