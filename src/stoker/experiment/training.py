"""`stoker.train` and `stoker.resume`: what the commands of those names do."""

import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from stoker.config.compose import ConfigSource, Overrides
from stoker.errors import ConfigError
from stoker.experiment.console import speaking
from stoker.experiment.plan import Job, plan, runs_root, smoke_test
from stoker.experiment.result import Result
from stoker.experiment.saved import config_to_resume
from stoker.runs.folder import RunFolder
from stoker.runs.place import Place


def train(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    runs: str | Path | None = None,
    restart: bool = False,
    smoke: bool = False,
    verbose: int = 1,
) -> list[Result]:
    """Trains the runs of a config file or dict, continuing or reusing those that exist.

    `overrides` maps dotted keys to values. `runs` is the root folder; `restart` trains anew in a
    folder of its own; `smoke` tries a few batches in a temporary folder.
    """
    jobs = plan(config, overrides, runs_root(runs))
    with speaking(verbose):
        return run_jobs(jobs, restart=restart, smoke=smoke)


def resume(
    run: str | Path,
    overrides: Overrides = (),
    *,
    runs: str | Path | None = None,
    trust_code: bool = False,
    verbose: int = 1,
) -> Result:
    """Continues a run. With a change that decides the result, it goes on in a new folder."""
    job = plan_resume(RunFolder.find(run, runs_root(runs)), overrides, trust_code=trust_code)
    with speaking(verbose):
        return run_jobs([job])[0]


def plan_resume(folder: RunFolder, overrides: Overrides, *, trust_code: bool) -> Job:
    config, sources = config_to_resume(folder, overrides, trust_code=trust_code)
    if config.seeds is not None:
        raise ConfigError("resume takes one run. For more seeds, use train with `seeds`.")
    place = Place.of(folder, folder.read())
    if place.member:
        group = place.base.parent.parent / config.group if config.group else place.base.parent
        place = replace(place, base=group / (config.name or place.base.name))
    return Job(config, place, sources, parent=folder)


def run_jobs(
    jobs: Sequence[Job],
    *,
    restart: bool = False,
    smoke: bool = False,
    seen: list[Result] | None = None,
) -> list[Result]:
    """`seen` collects each run as it ends, so that a caller has them even after an error."""
    from stoker.experiment.books import FolderBooks
    from stoker.experiment.launch import processes
    from stoker.experiment.session import Shelf, run_session

    results, shelf = [] if seen is None else seen, Shelf()
    for job in jobs:
        with ExitStack() as stack:
            if smoke:
                job = smoke_test(job, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            job, books = replace(job, restart=restart), FolderBooks()
            try:
                with processes(job) as world:
                    result, _ = run_session(job, books, world, shelf)
            except BaseException:
                if books.record["status"] != "running":
                    results.append(books.result())
                raise
        results.append(replace(result, directory=None) if smoke else result)
    return results
