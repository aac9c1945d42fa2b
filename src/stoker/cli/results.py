"""`stoker list`, `compare` and `report`."""

import logging
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.shared import Shared, collector_paused, command, show
from stoker.errors import ConfigError

if TYPE_CHECKING:
    from stoker.report.comparison import Question

Decorated = Callable[..., None]

_FORMAT = click.option(
    "--format", "form", type=click.Choice(["text", "md", "csv", "latex"]), default="text"
)

log = logging.getLogger(__name__)


def selection(function: Decorated) -> Decorated:
    help_text = "Only runs with this tag."
    option = click.option("--tag", "tags", multiple=True, metavar="TAG", help=help_text)
    function = option(function)
    help_text = "A file of further patterns, one to a line."
    function = click.option("--from", "file", type=Path, metavar="FILE", help=help_text)(function)
    return click.argument("patterns", nargs=-1, metavar="[PATTERN]...")(function)


def _question(function: Decorated) -> Decorated:
    options = [
        click.option("--baseline", metavar="NAME", help="The setting to test the others against."),
        click.option(
            "--metric",
            "metrics",
            multiple=True,
            metavar="NAME",
            help="What to show, recorded or not. Of several, the first ranks and is tested.",
        ),
        click.option("--mode", metavar="min|max", help="Which way the first metric is better."),
        click.option(
            "--epoch", "--checkpoint", default="best", metavar="best|last", help="Which scores."
        ),
        click.option("--split", metavar="NAME", help="The one to report. [default: test]"),
        click.option("--all-versions", is_flag=True, help="Rank and test superseded settings too."),
    ]
    for option in reversed(options):
        function = option(function)
    return selection(function)


def patterns_of(patterns: Sequence[str], file: Path | None, tags: Sequence[str]) -> list[str]:
    from stoker.runs.selection import TAG, read_patterns

    return [*(read_patterns(file) if file else ()), *patterns, *(TAG + tag for tag in tags)]


def _asked(
    shared: Shared, patterns: Sequence[str], file: Path | None, tags: Sequence[str], **asked: Any
) -> "tuple[Path, Question]":
    from stoker.report.comparison import Question
    from stoker.runs.selection import runs_root

    return runs_root(shared.runs), Question(patterns_of(patterns, file, tags), **asked)


@command
@selection
@click.option("--status", "statuses", multiple=True, metavar="STATUS", help="Such as failed.")
@_FORMAT
@collector_paused()
def list_runs(
    shared: Shared,
    patterns: Sequence[str],
    file: Path | None,
    tags: Sequence[str],
    statuses: Sequence[str],
    form: str,
) -> None:
    """Show runs and their status. PATTERNs are gitignore-style, or paths.

    A run is running, finished, failed, interrupted, pruned by a search, pending (asked for, and not
    started) or unreadable. A pattern that starts with ! takes runs away, and tag:NAME keeps those
    with that tag.
    """
    from stoker.config.problems import unknown
    from stoker.report import formats, results
    from stoker.runs.folder import as_json
    from stoker.runs.listing import STATUSES
    from stoker.runs.live import as_of_now
    from stoker.runs.selection import runs_root, runs_under, select

    for status in set(statuses) - set(STATUSES):
        raise ConfigError(unknown("status", status, STATUSES))
    root = runs_root(shared.runs)
    runs = select(runs_under(root), patterns_of(patterns, file, tags), root)
    runs = [as_of_now(run) for run in runs if run.status in (statuses or STATUSES)]
    if shared.as_json:
        shared.emit({"runs": as_json(results.run_records(runs))})
    elif not runs:
        log.info("There are no %sruns in %s.", f"{' or '.join(statuses)} ".lstrip(), root)
    elif form == "csv":
        show(formats.as_csv(results.flat_run_records(runs)))
    else:
        show(formats.WRITERS[form](results.runs_table(runs)))


list_runs.name = "list"


@command
@_question
@_FORMAT
@collector_paused()
def compare(shared: Shared, form: str, **asked: Any) -> None:
    """Show a row for each setting, and which differences are real.

    Rows are ranked on validation and reported on test. A verdict needs --baseline, and three shared
    seeds or folds with the same test data and the same definition of the metric. With seeds and
    folds, it must also survive the luck that a seed brings to all its folds.

    --metric takes a built-in name, such as mcc or f1/cat, or a function of (target, prediction) as
    file.py:name. That gets classes as numbers, with 1 for the positive one, and probabilities if
    its second argument is called y_prob or y_score. --epoch last reports validation, since test
    data is scored only with the chosen weights.

    With --json, each of `settings` has its name, config, rank, n, and metrics by split, as mean and
    std.
    """
    from stoker.report import formats, results
    from stoker.report.comparison import compare_runs
    from stoker.report.settings import untold_keys
    from stoker.runs.folder import as_json

    comparisons = compare_runs(*_asked(shared, **asked))
    if shared.as_json:
        settings = [record for each in comparisons for record in results.records(each)]
        notes = [note for each in comparisons for note in results.notes(each)]
        searches = [each.search.to_json() for each in comparisons if each.search]
        document = {"settings": as_json(settings), "notes": notes}
        shared.emit(document | ({"searches": searches} if searches else {}))
    elif form == "csv":
        show(formats.as_csv([row for c in comparisons for row in results.flat_records(c)]))
    else:
        tables = [results.results_table(each) for each in comparisons]
        room = shutil.get_terminal_size().columns
        if form == "text" and sys.stdout.isatty() and any(each.width > room for each in tables):
            tables = [results.results_table(c, untold_keys(c.settings)) for c in comparisons]
        show("\n\n".join(map(formats.WRITERS[form], tables)))


@command
@_question
@click.option("-o", "--output", type=Path, default="report.html", metavar="FILE", show_default=True)
@click.option("--title", help="[default: the groups' names]")
def report(shared: Shared, output: Path, title: str | None, **asked: Any) -> None:
    """Write one HTML page of results, which needs no network.

    Where a class is rare, it ranks by average_precision or balanced_accuracy in place of accuracy,
    unless you pass --metric.
    """
    from stoker.inference.previews import caption, thumbnails
    from stoker.io.files import check_folder_of, write_text
    from stoker.report.classes import compare_fittingly
    from stoker.report.page import render_page

    if output.suffix.lower() not in (".html", ".htm"):
        raise ConfigError(f"the report is a web page, so name a .html file, not {output}")
    check_folder_of(output)
    comparisons = compare_fittingly(*_asked(shared, **asked))
    write_text(output, render_page(comparisons, title, thumbnails, caption))
    log.info("Wrote %s", output)
    shared.emit({"output": str(output)})
