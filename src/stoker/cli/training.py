"""`stoker train` and `stoker resume`."""

import re
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import click

from stoker.cli.shared import Shared, command, files_and_overrides, show_error, trust_option
from stoker.cli.start_up import import_heavy

if TYPE_CHECKING:
    from stoker.experiment.plan import Job


def _shard(_context: click.Context, _option: click.Parameter, text: str | None) -> tuple[int, int]:
    match = re.fullmatch(r"([0-9]+)/([1-9][0-9]*)", text or "0/1")
    if not match or int(match[1]) > int(match[2]):
        raise click.BadParameter("write it as I/N, with I from 0 to N-1 or from 1 to N")
    return int(match[1]) % int(match[2]), int(match[2])


@command
@click.argument("words", nargs=-1, required=True, metavar="CONFIG... [KEY=VALUE]...")
@click.option("--restart", is_flag=True, help="Train anew, in a new folder. Nothing is deleted.")
@click.option("--smoke", is_flag=True, help="Try a few batches end to end, in a temporary folder.")
@click.option(
    "--shard", "part", metavar="I/N", callback=_shard, help="Train one of N shares of the runs."
)
def train(
    shared: Shared, words: tuple[str, ...], restart: bool, smoke: bool, part: tuple[int, int]
) -> None:
    """Train each config. The same command again continues, or reuses, its runs."""
    from stoker.api import plan_training
    from stoker.experiment.plan import shard
    from stoker.runs.selection import runs_root

    files, overrides = files_and_overrides(words)
    if not files:
        raise click.UsageError("name a config file")
    jobs = plan_training(files, overrides, runs_root(shared.runs))
    _work(shared, shard(jobs, *part), words, restart=restart, smoke=smoke)


@command
@click.argument("run")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@trust_option
def resume(shared: Shared, run: str, overrides: tuple[str, ...], trust_code: bool) -> None:
    """Continue a run: with more epochs, another rate, or fixed code."""
    from stoker.api import plan_resume
    from stoker.runs.selection import runs_root

    _work(shared, [plan_resume(run, overrides, runs_root(shared.runs), trust_code=trust_code)])


def _work(shared: Shared, jobs: "Sequence[Job]", words: Sequence[str] = (), **how: bool) -> None:
    """The document lists the runs that failed or were stopped, too."""
    import_heavy("stoker.experiment.runner")
    from stoker.api import work_through
    from stoker.cli.hints import commands_after, suggest
    from stoker.distributed.launch import leads
    from stoker.experiment.result import Result
    from stoker.runs.selection import runs_root

    results: list[Result] = []
    try:
        with redirect_stdout(sys.stderr if shared.as_json else sys.stdout):  # the user's own prints
            work_through(jobs, results, **how)
    finally:
        if leads():
            shared.emit({"runs": [result.to_json() for result in results]})
    if errors := [result.error for result in results if result.error]:
        show_error(f"{len(errors)} of {len(results)} runs failed. The first: {errors[0]}")
        sys.exit(min(getattr(error, "exit_status", 1) for error in errors))
    folders = [result.directory for result in results if result.directory]
    if how.get("smoke") and leads():
        suggest(shared.runs, ["train", *words])
    elif folders and leads():
        has_members = all(job.place and job.place.member for job in jobs)
        homes = [folder.parent for folder in folders] if has_members else folders
        suggest(shared.runs, *commands_after(list(dict.fromkeys(homes)), runs_root(shared.runs)))
