"""What each setting costs in time and memory, and where it was measured."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from statistics import median
from xml.etree.ElementTree import Element

from stoker.report.comparison import Comparison
from stoker.report.formats import Column
from stoker.report.logs import Log
from stoker.report.numbers import brief, counted, duration
from stoker.report.page.markup import block, table
from stoker.report.settings import Setting
from stoker.runs.listing import Run


def speed_and_memory(
    comparison: Comparison, logs: Mapping[Setting, Sequence[Log]]
) -> Element | None:
    settings = [setting for setting in comparison.settings if setting.finished]
    if not settings:
        return None

    def column(heading: str, found: Callable[[Setting], str]) -> Column:
        return Column(heading, [found(setting) for setting in settings], True)

    def recorded(heading: str, key: str, show: Callable[[float], str]) -> Column:
        return column(
            heading, lambda s: _summary((r.number(key) for r in s.finished), median, show)
        )

    def logged(
        heading: str, key: str, pick: Callable[[list[float]], float], show: Callable[[float], str]
    ) -> Column:
        def found(setting: Setting) -> str:
            values = (entry.system.get(key) for log in logs[setting] for entry in log["train"])
            return _summary(values, pick, show)

        return column(heading, found)

    whole, megabytes = "{:,.0f}".format, "{:,.0f} MB".format
    columns = [
        Column("setting", [comparison.label(setting) for setting in settings]),
        recorded("parameters", "parameters", whole),
        recorded("steps", "steps", whole),
        recorded("best step", "best_step", whole),
        recorded("time a run", "seconds", duration),
        logged("samples/s", "samples_per_second", median, brief),
        logged("waiting for data", "data_wait", median, "{:.0%}".format),
        logged("memory", "memory_mb", max, megabytes),
        logged("GPU memory", "gpu_memory_mb", max, megabytes),
    ]
    machines = dict.fromkeys(_machine(run) for setting in settings for run in setting.finished)
    caption = "Medians over the finished runs; memory is the most that the whole process logged."
    where = f" Trained on {' and on '.join(filter(None, machines))}." if any(machines) else ""
    return block("Speed and memory", caption + where, table([c for c in columns if any(c.cells)]))


def _summary(
    values: Iterable[float | None],
    pick: Callable[[list[float]], float],
    show: Callable[[float], str],
) -> str:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return show(pick(known)) if known else ""


def _machine(run: Run) -> str:
    hardware = run.section("hardware")
    if gpu := hardware.get("gpu"):
        return f"{hardware.get('devices')} × {gpu}"
    threads = hardware.get("threads")
    return f"{hardware.get('cpu')} ({counted(threads, 'thread')})" if type(threads) is int else ""
