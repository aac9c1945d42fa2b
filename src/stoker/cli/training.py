"""`stoker train` and `stoker resume`."""

import os
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

import click

from stoker.cli.shared import Shared, command, files_and_overrides, trust_option

if TYPE_CHECKING:
    from stoker.experiment.result import Result


@command
@click.argument("words", nargs=-1, required=True, metavar="CONFIG... [KEY=VALUE]...")
@click.option("--restart", is_flag=True, help="Train anew, in a new folder. Nothing is deleted.")
@click.option("--smoke", is_flag=True, help="Try a few batches end to end, in a temporary folder.")
def train(shared: Shared, words: tuple[str, ...], restart: bool, smoke: bool) -> None:
    """Train each config. The same command again continues, or reuses, its runs."""
    from stoker.experiment.plan import plan, runs_root
    from stoker.experiment.training import run_jobs

    files, overrides = files_and_overrides(words)
    if not files:
        raise click.UsageError("name a config file")
    jobs = [job for file in files for job in plan(file, overrides, runs_root(shared.runs))]
    _report(shared, lambda seen: run_jobs(jobs, restart=restart, smoke=smoke, seen=seen))


@command
@click.argument("run")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@trust_option
def resume(shared: Shared, run: str, overrides: tuple[str, ...], trust_code: bool) -> None:
    """Continue a run: with more epochs, another rate, or fixed code."""
    from stoker.experiment.plan import runs_root
    from stoker.experiment.training import plan_resume, run_jobs
    from stoker.runs.folder import RunFolder

    job = plan_resume(RunFolder.find(run, runs_root(shared.runs)), overrides, trust_code=trust_code)
    _report(shared, lambda seen: run_jobs([job], seen=seen))


def _report(shared: Shared, work: "Callable[[list[Result]], object]") -> None:
    """The document lists the runs that failed or were stopped, too."""
    seen: list[Result] = []
    try:
        with redirect_stdout(sys.stderr if shared.as_json else sys.stdout):  # the user's own prints
            work(seen)
    finally:
        if seen and _is_first_process():
            shared.emit({"runs": [result.to_json() for result in seen]})


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"
