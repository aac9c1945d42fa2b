"""Builds a run's callbacks: the progress display, trackers and the user's own."""

import sys
from typing import Any

from stoker.callbacks.progress import NotebookProgress, ProgressBar, ProgressLines
from stoker.callbacks.recorders import Profiler, TensorBoard
from stoker.config.schema import TrainingConfig
from stoker.config.section import unknown
from stoker.engine.events import HOOKS, Callback, implements
from stoker.errors import ConfigError
from stoker.experiment.console import in_notebook, verbosity


def build_callbacks(config: TrainingConfig) -> list[Any]:
    built_in = {"profiler": Profiler, "tensorboard": TensorBoard}
    return [_checked(spec.build(built_in)) for spec in (*config.trackers, *config.callbacks)]


def build_display(*, evaluates: bool) -> list[Any]:
    live = NotebookProgress if in_notebook() else ProgressBar if sys.stderr.isatty() else None
    bar = [live()] if live and verbosity() == 1 else []
    return [ProgressLines(evaluates=evaluates, hidden=bool(bar)), *bar]


def _checked(callback: Any) -> Any:
    """A hook with another library's name would otherwise never be called."""
    title = type(callback).__name__
    for name in dir(type(callback)):
        if name.startswith("on_") and name not in HOOKS and callable(getattr(callback, name)):
            raise ConfigError(f"callbacks: {title} has an {unknown('hook', name, HOOKS)}")
    if not (isinstance(callback, Callback) or any(implements(callback, hook) for hook in HOOKS)):
        raise ConfigError(f"callbacks: a {title} has none of the hooks {', '.join(HOOKS)}")
    return callback
