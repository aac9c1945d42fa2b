"""The report's page: what was found first, then the evidence."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from datetime import date
from importlib.resources import files
from statistics import median
from xml.etree.ElementTree import Element, tostring

from stoker import __version__
from stoker.report.charts import (
    block,
    body_rows,
    breakable,
    learning_curves,
    score_strips,
    table,
    tag,
)
from stoker.report.classes import each_class, majority_scores
from stoker.report.comparison import BETTER, UNCLEAR, WORSE, Comparison, with_class
from stoker.report.formats import Column, counted, duration, rounded
from stoker.report.importance import importance
from stoker.report.mistakes import Caption, Thumbnails, mistakes, pictures
from stoker.report.results import digits_of, results_table, verdict_of
from stoker.report.settings import Setting, differing_keys, untold_keys
from stoker.report.trials import effects, search_progress
from stoker.report.tuning import progress
from stoker.runs.listing import Run
from stoker.runs.metric_log import Log, sample_log

_COLOURS = 6
_LOG_ROWS = 300
_MOST_KEYS = 2
_MOST_FAILURES = 20
_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"


def render_page(
    comparisons: Sequence[Comparison], title: str | None, thumbnails: Thumbnails, caption: Caption
) -> str:
    title = title or (comparisons[0].title if len(comparisons) == 1 else "Results")
    settings = [setting for each in comparisons for setting in (*each.settings, *each.pruned)]
    runs = [run for setting in settings for run in setting.runs]
    style = Element("style")
    style.text = files("stoker.report").joinpath("style.css").read_text(encoding="utf-8")
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", title),
        style,
    )
    summary = f"{counted(len(settings), 'setting')} · {counted(len(runs), 'run')} · {date.today()}"
    is_one = len(comparisons) == 1
    links = [tag("a", each.title, href=f"#part{n}") for n, each in enumerate(comparisons)]
    body = tag(
        "body",
        tag("header", tag("h1", title), tag("p", summary), None if is_one else tag("nav", *links)),
        *(
            tag(
                "section",
                None if is_one else tag("h2", each.title),
                *_parts(each, thumbnails, caption),
                id=f"part{n}",
            )
            for n, each in enumerate(comparisons)
        ),
        tag("footer", _provenance(runs)),
    )
    return f"<!doctype html>\n{tostring(tag('html', head, body, lang='en'), 'unicode', 'html')}\n"


def _parts(
    comparison: Comparison, thumbnails: Thumbnails, caption: Caption
) -> list[Element | None]:
    colours = {setting: f"c{n}" for n, setting in enumerate(comparison.leaders(_COLOURS))}
    logs = {
        setting: [sample_log(run, _LOG_ROWS) for run in setting.finished or setting.runs]
        for setting in comparison.settings
    }
    return [
        tag("div.cards", *_cards(comparison)),
        _results(comparison, colours),
        search_progress(comparison),
        effects(comparison),
        score_strips(comparison, colours),
        learning_curves(comparison, logs, colours),
        mistakes(comparison, thumbnails),
        each_class(comparison),
        pictures(comparison, caption),
        importance(comparison),
        _configs(comparison),
        _speed_and_memory(comparison, logs),
        _unfinished(comparison),
    ]


def _cards(comparison: Comparison) -> Iterator[Element]:
    def card(heading: str, value: str, detail: str) -> Element:
        return tag(
            "div.card", tag("small", heading), tag("b", *breakable(value)), tag("small", detail)
        )

    settings, digits = comparison.settings, digits_of(comparison)
    first, split = settings[0], comparison.split
    spread = first.spread(split, comparison.metric)
    if spread and (first in comparison.ranks or len(settings) == 1):
        if len(settings) > 1:
            among = f"of {len(settings)} settings, by {comparison.metric}"
            yield card("Best on validation", comparison.label(first), among)
        units = counted(first.units, "fold" if first.has_folds else "seed")
        metric = with_class(comparison.metric, first.positive_in(comparison.metric))
        heading = f"{'Its ' * (len(settings) > 1)}{split} {metric}"
        yield card(heading[0].upper() + heading[1:], digits.spread(spread), f"over {units}")
    if majority := majority_scores(comparison):
        label, ((name, score), *others) = majority
        detail = " · ".join([name, *(f"{other} {digits(value)}" for other, value in others)])
        yield card(f"Always predicting {label}", digits(score), detail)
    if (search := comparison.search) and search.confirmation:
        yield card("Search", search.confirmation.verdict.partition(":")[0], progress(search))
    difference = comparison.differences.get(first)
    if comparison.baseline and difference and difference.mean is not None:
        against = f"Against {comparison.label(comparison.baseline)}"
        yield card(against, digits(difference.mean, "+"), verdict_of(comparison, first) or "")
    sizes = {k: n for k, n in first.runs[0].section("samples").items() if type(n) is int}
    if sizes:
        parts = " · ".join(f"{size:,} {name}" for name, size in sizes.items())
        yield card("Samples", f"{sum(sizes.values()):,}", parts + " in a fold" * first.has_folds)
    runs = [run for setting in settings for run in setting.runs]
    seconds = sum(run.number("seconds") or 0 for run in runs)
    finished = f"{sum(run.is_finished for run in runs):,} of {len(runs):,}"
    yield card("Runs finished", finished, f"{duration(seconds)}, summed")


def _results(comparison: Comparison, colours: Mapping[Setting, str]) -> Element:
    keys = untold_keys(comparison.settings)  # the rest of the page has them all
    results = results_table(comparison, keys if len(keys) <= _MOST_KEYS else [])
    made = table(results.columns)
    for setting, row in zip(comparison.settings, body_rows(made), strict=True):
        swatch = tag(f"i.swatch.{colours.get(setting, 'none')}")
        row[1] = tag("td.name", swatch, *breakable(comparison.label(setting)))
        if verdict := verdict_of(comparison, setting):
            kind = {BETTER: BETTER, WORSE: WORSE, UNCLEAR: "unclear"}.get(verdict, "")
            row[-1] = tag("td", tag(f"span.verdict.{kind}", verdict))
        if comparison.ranks.get(setting) == 1 and len(comparison.settings) > 1:
            row.set("class", "best")
    return tag("div.block", tag("h3", "Results"), made, tag("p.notes", " ".join(results.notes)))


def _configs(comparison: Comparison) -> Element:
    settings = comparison.settings
    keys, reference = differing_keys(settings), comparison.baseline or settings[0]
    pairs = (tag("div", tag("dt", k), tag("dd", value)) for k, value in reference.config.items())
    whole, name = tag("dl", *pairs), comparison.label(reference)
    note = "Keys at their defaults are left out, and # begins the digest of a file's content."
    if not keys:
        return block("Config", note, whole)
    others = [setting for setting in settings if setting is not reference]
    labels = [comparison.label(setting) for setting in others]
    made = table(
        [Column("setting", labels), Column(f"changes from {name}", ["none"] * len(others))]
    )
    for setting, row in zip(others, body_rows(made), strict=True):
        changes = [
            tag("span.change", f"{key} ", tag("small", f"{old} → "), tag("b", new))
            for key in keys
            if (old := reference.value(key)) != (new := setting.value(key))
        ]
        row[1] = tag("td", *changes) if changes else row[1]
    rest = tag("details", tag("summary", f"The config of {name}"), whole)
    return block("Config differences", note, made, rest)


def _unfinished(comparison: Comparison) -> Element | None:
    runs = [run for each in comparison.settings for run in each.runs if not run.is_finished]
    if not runs:
        return None
    shown = sorted(runs, key=lambda run: run.status != "failed")[:_MOST_FAILURES]
    columns = [
        Column("run", [run.name for run in shown]),
        Column("status", [run.status for run in shown]),
        Column("error", [str(run.record.get("error") or "").partition("\n")[0] for run in shown]),
    ]
    more = f" These are the first {len(shown)} of {len(runs):,}." if len(shown) < len(runs) else ""
    made = table([column for column in columns if any(column.cells)])
    return block("Unfinished runs", f"They count towards no score.{more}", made)


def _provenance(runs: Sequence[Run]) -> str:
    versions = {str(run.section("versions").get("torch", "")) for run in runs}
    commits = {str(run.record.get("git_commit") or "")[:10] for run in runs}
    facts = [f"Made by Stoker {__version__}"]
    for name, values in (("torch", versions), ("git commit", commits)):
        if known := sorted(filter(None, values)):
            facts.append(f"{name} {', '.join(known[:5])}{', …' * (len(known) > 5)}")
    if inexact := sum(run.record.get("exact") is False for run in runs):
        facts.append(f"{counted(inexact, 'run')} cannot be repeated bit for bit")
    return " · ".join(facts)


def _speed_and_memory(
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
        logged("samples/s", "samples_per_second", median, rounded),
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
