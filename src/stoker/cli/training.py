"""The commands that write, describe and run configs: init, check, schema, train and resume."""

import logging
import os
import re
import shlex
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stoker.cli.shared import (
    DataPath,
    Shared,
    collector_paused,
    command,
    files_and_overrides,
    show,
    show_error,
    trust_option,
)
from stoker.errors import ConfigError

if TYPE_CHECKING:
    from stoker.experiment.result import Result
    from stoker.identity.job import Job
    from stoker.runs.search import Search

_SCHEMA_FILE = ".stoker.schema.json"

log = logging.getLogger(__name__)


@command
@click.argument("task")
@click.argument("data", required=False, type=DataPath())
@click.option("-o", "--output", type=Path, metavar="FILE", help="[default: named after the data]")
@collector_paused()
def init(shared: Shared, task: str, data: Path | None, output: Path | None) -> None:
    """Write a short starter config, with what was found in DATA."""
    from stoker.io.files import write_text, writing
    from stoker.tasks.catalog import starter

    stem = data.resolve().name.partition(".")[0] if data else ""
    output = output or Path(f"{stem or task}.yaml")
    if output.exists():
        raise ConfigError(f"{output} exists already. Name another file with -o.")
    text = starter(task, data, output.absolute().parent)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    write_text(output.with_name(_SCHEMA_FILE), _schema_text(indent=None))
    write_text(output, f"# yaml-language-server: $schema=./{_SCHEMA_FILE}\n{text}")
    log.info("%s\nWrote %s. Next: stoker train %s", text, output, shlex.quote(str(output)))
    shared.emit({"config": str(output)})


@command
@click.argument("config", type=Path)
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@click.option("--data", "with_data", is_flag=True, help="Read the data too: roles and split sizes.")
@click.option("--all", "with_unset", is_flag=True, help="Show unset keys too, as --json does.")
def check(
    shared: Shared, config: Path, overrides: tuple[str, ...], with_data: bool, with_unset: bool
) -> None:
    """Validate a config and print it resolved. None of your code is run.

    It shows the keys that you or the task have set. With --data, each column's role comes first.
    """
    with collector_paused():
        from stoker.config.section import written
        from stoker.config.writing import plain, plain_config, to_yaml, without_unset
        from stoker.experiment.plan import Plan
        from stoker.runs.selection import runs_root

        plan = Plan(config, overrides, runs_root(shared.runs))
        values = plain_config(plan.config)
    settings = [setting for _, setting in plan.settings]  # each value of a sweep is validated too
    if plan.sweep and not plan.sweep.values:  # the family's own space, spelt out
        values["sweep"] = plain(written(dict(plan.space.axes))) | values["sweep"]
    if with_data and any(setting.runs_code_for_data() for setting in settings):
        raise ConfigError(
            "this data comes from your code, which check never runs. Use train --smoke."
        )
    found = _survey(plan.jobs()[0]) if with_data else None
    if shared.as_json:
        shared.emit({"config": values} | ({"data": found} if found else {}))
        return
    if found:  # as comments, so that the output is still a config
        lines = to_yaml({k: v for k, v in found.items() if v}, inline=False).splitlines()
        show("".join(f"# {line}\n" for line in lines))
    show(to_yaml(values if with_unset else without_unset(values, plan.config)), end="")


def _survey(job: "Job") -> dict[str, Any]:
    """The data as this run would see it."""
    with collector_paused():
        from stoker.data.loaders import count_samples
        from stoker.experiment.build import prepare_data

    prepared = prepare_data(job.config)
    sizes = {name: count_samples(samples.data) for name, samples in prepared.splits.items()}
    return {"roles": prepared.roles, "splits": sizes, "notes": prepared.notes}


@click.command()
@click.option("--markdown", is_flag=True, help="Print the config reference instead.")
@collector_paused()
def schema(markdown: bool) -> None:
    """Print the JSON Schema of configs, for editors."""
    from stoker.config.reference import reference
    from stoker.tasks.catalog import schemas

    click.echo((reference(schemas()) if markdown else _schema_text(indent=1)).encode(), nl=False)


def _schema_text(indent: int | None) -> str:
    from pydantic_core import to_json  # many times as fast as Python's own, where it indents

    from stoker.config.json_schema import json_schema
    from stoker.tasks.catalog import schemas, schemas_of_code

    return to_json(json_schema(schemas(), schemas_of_code()), indent=indent).decode() + "\n"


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
    """Train each config. The same command again continues, or reuses, its runs.

    With --json it prints `runs`, each with its directory, status, steps and metrics.
    """
    with collector_paused():
        from stoker.api import plan_training
        from stoker.experiment.plan import shard
        from stoker.runs.selection import runs_root

    files, overrides = files_and_overrides(words)
    if not files:
        raise click.UsageError("name a config file")
    root = runs_root(shared.runs)
    known, searches = plan_training(files, overrides, root, restart=restart, smoke=smoke)
    jobs, own = shard(known, *part), shard(searches, *part)
    for other in (plan for plan in searches if plan not in own):
        log.info("The search in %s is another shard's. To share it out, set `jobs`.", other.group)
    with collector_paused():  # torch, once the configs are known to be good
        from stoker.experiment.runner import Runner
        from stoker.experiment.search import Searcher

    with _reporting(shared) as done, Runner() as runner:
        runner.run(jobs, done.results, smoke=smoke)
        for plan in own:
            done.searches[plan.group] = Searcher(plan, runner).run(done.trials)
    if smoke:
        _suggest(shared, [["train", *words]])
    elif done.searches:
        group = _pattern(next(iter(done.searches)))
        _suggest(shared, [["compare", group], ["predict", group, "INPUT", "--best"]])
    elif not searches:
        _suggest(shared, _commands_after(shared, jobs, done.results))


@command
@click.argument("run")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@trust_option
def resume(shared: Shared, run: str, overrides: tuple[str, ...], trust_code: bool) -> None:
    """Continue a run: with more epochs, another rate, or fixed code.

    A change that decides the result forks a new folder. Another optimiser starts with fresh
    moments, and a run that stopped early gets its patience again.
    """
    from stoker.api import plan_resume
    from stoker.runs.selection import runs_root

    job = plan_resume(run, overrides, runs_root(shared.runs), trust_code=trust_code)
    with collector_paused():
        from stoker.experiment.runner import run_jobs

    with _reporting(shared) as done:
        run_jobs([job], done.results)
    _suggest(shared, _commands_after(shared, [job], done.results))


@command
@click.argument("run", metavar="GROUP")
@click.argument("overrides", nargs=-1, metavar="[KEY=VALUE]...")
@trust_option
def refit(shared: Shared, run: str, overrides: tuple[str, ...], trust_code: bool) -> None:
    """Train a group's best setting on all the data.

    GROUP/SETTING names another. The runs go to GROUP/refit, and last for the setting's median best
    epoch. A test file of its own is still held out, and a valid file is not used: to learn from
    that too, join it with the rest and pass data.train=all.csv.
    """
    with collector_paused():
        from stoker.experiment.runner import run_jobs
        from stoker.inference.refit import plan_refit
        from stoker.runs.selection import runs_root

    jobs = plan_refit(run, overrides, runs_root(shared.runs), trust_code=trust_code)
    with _reporting(shared) as done:
        run_jobs(jobs, done.results)
    _suggest(shared, islice(_commands_after(shared, jobs, done.results), 1))


@dataclass(frozen=True)
class _Done:
    results: "list[Result]" = field(default_factory=list)
    trials: "list[Result]" = field(default_factory=list)
    """Of searches, in which some are expected to fail."""
    searches: "dict[Path, Search]" = field(default_factory=dict)


@contextmanager
def _reporting(shared: Shared) -> Iterator[_Done]:
    """The document lists the runs that failed or were stopped, too."""
    from stoker.distributed.launch import leads

    done = _Done()
    try:
        with redirect_stdout(sys.stderr if shared.as_json else sys.stdout):  # the user's own prints
            yield done
    finally:
        if leads():
            runs = [result.to_json() for result in (*done.results, *done.trials)]
            searches = [{"group": str(k)} | each.to_json() for k, each in done.searches.items()]
            shared.emit({"runs": runs} | ({"searches": searches} if searches else {}))
    if errors := [result.error for result in done.results if result.error]:
        show_error(f"{len(errors)} of {len(done.results)} runs failed. The first: {errors[0]}")
        sys.exit(min(getattr(error, "exit_status", 1) for error in errors))


def _suggest(shared: Shared, commands: Iterable[Sequence[str]]) -> None:
    """The command to type next."""
    from subprocess import list2cmdline

    from stoker.distributed.launch import leads
    from stoker.runs.remote.mirror import is_mirrored
    from stoker.runs.selection import runs_root

    given, usual = (runs_root(each, offline=True) for each in (shared.runs, None))
    word = shared.runs if is_mirrored(given) else given
    root = [] if given.absolute() == usual.absolute() else ["--runs", str(word)]
    join = list2cmdline if os.name == "nt" else shlex.join
    for lead, words in zip(("Next:", "  or:"), commands if leads() else (), strict=False):
        log.info("%s %s", lead, join(["stoker", *words, *root]))


def _commands_after(
    shared: Shared, jobs: "Sequence[Job]", results: "Sequence[Result]"
) -> Iterator[list[str]]:
    """To predict, after one setting. To compare, wherever there is something to compare with."""
    from stoker.runs.listing import find_runs
    from stoker.runs.names import name_of
    from stoker.runs.selection import runs_root
    from stoker.runs.versions import split_version

    root = runs_root(shared.runs, offline=True)
    folders = [each.directory for each in results if each.directory]
    has_members = all(job.place and job.place.member for job in jobs)
    experiments = list(dict.fromkeys(each.parent if has_members else each for each in folders))
    if any(each.status != "finished" for each in results):
        return
    if len(experiments) == 1:
        yield ["predict", name_of(experiments[0], root), "INPUT"]
    groups = list(dict.fromkeys(folder.parent for folder in experiments))
    if not all(group.parent == root for group in groups):
        return
    finished = [run for group in groups for run in find_runs(group, group.name) if run.is_finished]
    settings = {split_version(run.version)[0] for run in finished}
    if len(settings) > 1:
        bases = [name for name in settings if name.endswith("/base")]
        baseline = ["--baseline", "base"] if len(groups) == len(bases) == 1 else []
        yield ["compare", *map(_pattern, groups), *baseline]


def _pattern(group: Path) -> str:
    """Its path, where its name would be read as an option or have wildcards."""
    return group.name if re.fullmatch(r"\w[\w.,=+-]*", group.name) else str(group.absolute())
