"""`stoker tag`, `watch` and `clean`."""

import logging
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import click

from stoker.cli.results import patterns_of, selection
from stoker.cli.shared import Shared, command, show
from stoker.errors import ConfigError
from stoker.terminal import printable

if TYPE_CHECKING:
    from stoker.runs.cleaning import Removal
    from stoker.runs.listing import Run

_PLAIN_SECONDS = 5.0

log = logging.getLogger(__name__)


@command
@click.argument("run")
@click.argument("added", nargs=-1, metavar="[TAG]...")
@click.option("--remove", "removed", multiple=True, metavar="TAG", help="A tag to take away.")
@click.option("--note", metavar="TEXT", help="Replaces the note. An empty one removes it.")
def tag(
    shared: Shared, run: str, added: Sequence[str], removed: Sequence[str], note: str | None
) -> None:
    """Tag a run or an experiment, or show its tags and note.

    A run has its experiment's tags too. They stay with that version, and a fork starts with none.
    """
    from stoker.runs.names import locate, tell_version
    from stoker.runs.selection import runs_root
    from stoker.runs.tags import Tags, change_tags

    tell_version(run, folder := locate(run, runs_root(shared.runs)))
    tags = Tags.read(folder)
    for name in (each for each in removed if each not in tags.names):
        is_above = name in Tags.of(folder.parent).names
        remedy = f" It is that of its experiment, {folder.parent}." if is_above else ""
        raise ConfigError(f"{folder} has no tag {name}.{remedy}")
    if added or removed or note is not None:
        tags = change_tags(folder, added, removed, note)
    if shared.as_json:
        shared.emit({"directory": str(folder), "tags": tags.names, "note": tags.note or None})
    else:
        names = printable(", ".join(tags.names)) or "no tags"
        show(f"{folder}: {names}\n{tags.note}".rstrip())


@command
@selection
@click.option("--metric", "metrics", multiple=True, metavar="NAME", help="What to draw.")
@click.option(
    "--every",
    type=click.FloatRange(0.05, 3600),
    metavar="SECONDS",
    help="[default: 1 in a terminal, or else 5]",
)
def watch(
    shared: Shared,
    patterns: Sequence[str],
    file: Path | None,
    tags: Sequence[str],
    metrics: Sequence[str],
    every: float | None,
) -> None:
    """Show the status and curves of running runs, until they end.

    Into a pipe it writes a line for each run that has changed. With --json it prints only their
    last state, so a script can wait on it.
    """
    from rich.console import Console
    from rich.live import Live
    from rich.text import Text

    from stoker.report import results, watching
    from stoker.runs.folder import as_json
    from stoker.runs.selection import runs_root, runs_under, select

    root = runs_root(shared.runs, offline=True)
    words, console = patterns_of(patterns, file, tags), Console()
    is_live = sys.stdout.isatty() and console.is_interactive and not shared.as_json

    def find() -> "Sequence[Run]":
        return select(runs_under(runs_root(shared.runs)), words, root)

    if not (runs := find()):
        log.info("There are no runs in %s.", root)
    elif is_live:
        with Live(console=console, auto_refresh=False) as live:
            for runs in watching.looks(find, every or 1.0):
                lines = watching.screen(runs, metrics, console.width, console.height - 1)
                live.update(Text("\n".join(lines), no_wrap=True, overflow="crop"), refresh=True)
    else:
        last: set[str] = set()
        for runs in watching.looks(find, every or _PLAIN_SECONDS):
            lines = list(map(watching.line, runs))
            if (news := [each for each in lines if each not in last]) and not shared.as_json:
                show("\n".join(news))
            last = set(lines)
    shared.emit({"runs": as_json(results.run_records(runs))})


@command
@selection
@click.option("--all-checkpoints", is_flag=True, help="A finished run's last checkpoint too.")
@click.option("--failed", is_flag=True, help="Remove failed runs instead.")
@click.option("--interrupted", is_flag=True, help="Remove interrupted runs instead.")
@click.option("--pruned", is_flag=True, help="Remove a search's pruned runs instead.")
@click.option("--superseded", is_flag=True, help="Remove runs that have a newer version instead.")
@click.option("--dry-run", is_flag=True, help="Only show what would go.")
@click.option("-y", "--yes", is_flag=True, help="Remove what is shown without asking.")
def clean(
    shared: Shared,
    patterns: Sequence[str],
    file: Path | None,
    tags: Sequence[str],
    all_checkpoints: bool,
    dry_run: bool,
    yes: bool,
    **kinds: bool,
) -> None:
    """Remove old checkpoints or whole runs, after showing what would go.

    By default it removes every checkpoint but the newest. Outside a terminal it removes nothing
    without --yes. It keeps running runs, links, your own files, and what an unfinished run needs,
    if that run lies under the root or is named.
    """
    from stoker.runs import cleaning
    from stoker.runs.selection import runs_root, runs_under, select
    from stoker.runs.tags import Tags

    wanted = cleaning.Wanted([kind for kind in kinds if kinds[kind]], all_checkpoints)
    if wanted.kinds and all_checkpoints:
        raise ConfigError("remove either whole runs or checkpoints, with a command for each")
    root, words = runs_root(shared.runs, offline=True), patterns_of(patterns, file, tags)

    def plan() -> "list[Removal]":
        chosen = select(known := runs_under(runs_root(shared.runs)), words, root)
        for run in chosen if any("tag:" in word for word in words) else ():
            for folder in run.homes:  # a tag that cannot be read may be the one that spares it
                Tags.read(folder)
        return cleaning.plan(chosen, list({r.name: r for r in (*known, *chosen)}.values()), wanted)

    shown = plan()
    sizes = {each.run.name: each.size for each in shown}
    going, removed = [each for each in shown if each.files], list[str]()
    if shown:
        text = _described(shown, sizes)
        click.echo(text, err=True) if shared.as_json else show(text)
    if not going:
        log.info("There is nothing to remove.")
    elif not dry_run and (yes or (sys.stdin.isatty() and click.confirm("Remove?", err=True))):
        fresh = {each.run.name: each.files for each in plan()}  # others may need more by now
        for each in going:
            if fresh.get(each.run.name) == each.files and cleaning.remove(each):
                removed.append(each.run.name)
            else:
                log.warning("Leaving %s, which has changed or is in use.", each.run.name)
        for group in {each.run.homes[0].parent for each in going if each.is_whole}:
            with suppress(OSError):
                if root in group.parents:
                    group.rmdir()
        log.info("Removed %s.", _in_units(sum(sizes[name] for name in removed)))
    else:
        log.info("Nothing was removed.%s", "" if dry_run else " To remove this, pass --yes.")
    records = [
        {
            "name": each.run.name,
            "whole": each.is_whole,
            "files": list(map(str, each.files)),
            "bytes": sizes[each.run.name],
            "remark": each.remark or None,
            "removed": each.run.name in removed,
        }
        for each in shown
    ]
    shared.emit({"runs": records})


def _described(removals: "Sequence[Removal]", sizes: dict[str, int]) -> str:
    from stoker.report.formats import Column, Table, as_text

    columns = [
        Column("run", [each.run.name for each in removals]),
        Column("status", [each.run.status for each in removals]),
        Column("superseded by", [each.run.successor or "" for each in removals]),
        Column("tags", [", ".join(each.run.tags.names) for each in removals]),
        Column("to remove", list(map(_what_goes, removals))),
        Column("size", [_in_units(n) if n else "" for n in sizes.values()], True),
        Column("remark", [each.remark for each in removals]),
    ]
    total = f"{_in_units(sum(sizes.values()))} in all."
    return as_text(Table([each for each in columns if any(each.cells)], notes=[total]))


def _what_goes(removal: "Removal") -> str:
    steps = removal.steps
    if not removal.files:
        return "nothing"
    if removal.is_whole:
        has_weights = steps or removal.run.folder.weights in removal.files
        return "the run, with its weights" if has_weights else "the run"
    if len(steps) > 1:
        return f"{len(steps)} checkpoints, steps {steps[0]:,} to {steps[-1]:,}"
    return f"the checkpoint of step {steps[0]:,}" if steps else "damaged checkpoints"


def _in_units(size: int) -> str:
    from rich.filesize import decimal

    return decimal(size)
