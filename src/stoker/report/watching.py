"""What `stoker watch` shows of runs as they train, and when it stops."""

import math
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from time import monotonic, sleep

import numpy as np
import psutil

from stoker.report.comparison import usual_metrics
from stoker.report.formats import as_text, rounded
from stoker.report.results import runs_table
from stoker.runs.listing import Run
from stoker.runs.live import as_of_now
from stoker.runs.metric_log import Entry, sample_log
from stoker.terminal import printable

_BARS = " ▁▂▃▄▅▆▇█"
_HEIGHT = 5
_MOST_COLUMNS = 100
_MARGIN = 12
_BETWEEN_RUNS = 10.0  # seconds that a command may take to start its next run
_BEFORE_PENDING = 120.0  # the same, where one is known to come


def looks(find: Callable[[], Sequence[Run]], every: float) -> Iterator[list[Run]]:
    """The runs that have been seen running and those to come, now and then, until they end."""
    seen, last_busy = set[str](), monotonic()
    while True:
        runs = list(map(as_of_now, find()))
        if running := {run.name for run in runs if run.status == "running"}:
            seen, last_busy = seen | running, monotonic()
        versions = {run.version for run in runs if run.name in seen}
        shown = [run for run in runs if run.version in versions]
        yield shown or runs
        has_pending = any(run.status == "pending" for run in shown)
        wait = _BEFORE_PENDING if has_pending else _BETWEEN_RUNS
        may_go_on = monotonic() - last_busy < wait and any(_is_at_work(run) for run in shown)
        if not (running or may_go_on):
            return
        sleep(every)


def _is_at_work(run: Run) -> bool:
    """Whether the process that trained it is still there, and so may have more to train."""
    owner = run.section("owner")
    if run.status == "interrupted" or owner.get("host") != socket.gethostname():
        return False
    try:
        return psutil.Process(owner["pid"]).status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False


def line(run: Run) -> str:
    """For a file or a pipe."""
    metric, (step, total) = usual_metrics([run])[0], map(run.number, ("steps", "total_steps"))
    parts = [run.name, run.status, f"step {step:,}/{total:,}" if step is not None and total else ""]
    for split, scores in sorted(run.scores.items(), key=lambda pair: (pair[0] != "train", pair[0])):
        name = metric if metric in scores else "loss"
        parts += [f"{split} {name} {rounded(scores[name])}"] if name in scores else []
    return printable("  ".join(filter(None, parts)))


def screen(runs: Sequence[Run], metrics: Sequence[str], width: int, height: int) -> list[str]:
    """The table, and then as many curves as there is room for. Running runs come first."""
    runs = sorted(runs, key=lambda run: run.status != "running")
    table, room = runs_table(runs), max(height // 2 - 4, 1)
    columns = [replace(each, cells=each.cells[:room]) for each in table.columns]
    lines = as_text(replace(table, columns=columns)).splitlines()
    for chart in (each for run in runs[:room] for each in _charts(run, metrics, width - _MARGIN)):
        if len(lines) + len(chart) > height:
            break
        lines += chart
    return lines


def _charts(run: Run, metrics: Sequence[str], width: int) -> Iterator[list[str]]:
    width = min(max(width, 10), _MOST_COLUMNS)
    for split, entries in sample_log(run, 4 * width).items():
        usual = {"train": ["loss"], "callback": []}.get(split, usual_metrics([run])[:1])
        for name in metrics or usual:
            if split != "test" and (chart := _chart(entries, name, width)):
                yield ["", printable(f"{run.name}  {split} {name}"), *chart]


def _chart(entries: Sequence[Entry], name: str, width: int) -> list[str]:
    pairs = [
        (e.step, e.metrics[name]) for e in entries if abs(e.metrics.get(name, math.nan)) < 1e300
    ]
    if len(pairs) < 2:
        return []
    steps, values = np.array(pairs).T
    even = np.interp(np.linspace(steps[0], steps[-1], width), steps, values)
    settled = even[width // 10 :]  # the first values would flatten all the rest
    ends = f"step {steps[0]:,.0f}", f"{steps[-1]:,.0f}"
    return curve(even.clip(settled.min(), settled.max()).tolist(), width, ends)


def curve(values: Sequence[float], width: int, ends: tuple[str, str]) -> list[str]:
    """Evenly spaced values as lines of text, above a label for each end."""
    heights = np.interp(np.linspace(0, len(values) - 1, width), range(len(values)), values)
    low, high = heights.min(), heights.max()
    eighths = 1 + (heights - low) / (high - low or 1) * (8 * _HEIGHT - 1)
    labels = {_HEIGHT - 1: rounded(high), 0: rounded(low)}
    rows = [
        f"{labels.get(row, ''):>{_MARGIN - 2}} │"
        + "".join(_BARS[int(each)] for each in (eighths - 8 * row).round().clip(0, 8))
        for row in reversed(range(_HEIGHT))
    ]
    first, last = ends
    return [*rows, f"{'':{_MARGIN}}{first}{last:>{max(width - len(first), 1)}}"]
