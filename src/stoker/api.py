"""`stoker.train` and `stoker.resume`: what the commands of those names do."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from stoker.config.compose import ConfigSource, Overrides, compose
from stoker.errors import ConfigError
from stoker.experiment.console import speaking
from stoker.experiment.named_weights import check_weights_stay
from stoker.experiment.plan import Plan
from stoker.experiment.result import Result
from stoker.experiment.saved import config_to_resume
from stoker.identity.job import Job
from stoker.runs.names import find_run, tell_version
from stoker.runs.place import Place
from stoker.runs.selection import runs_root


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
    folder of its own; `smoke` tries a few batches in a temporary folder. A run that fails has its
    `error` in its result, unless all of them fail: then the first one's is raised. A search
    returns its trials' runs, the `pruned` ones too.
    """
    results: list[Result] = []
    with speaking(verbose):
        root = runs_root(runs)
        jobs, searches = plan_training([config], overrides, root, restart=restart, smoke=smoke)
        from stoker.experiment.runner import Runner  # torch, once the config is known to be good
        from stoker.experiment.search import Searcher

        with Runner() as runner:
            if searches:
                Searcher(searches[0], runner).run(results)
            else:
                runner.run(jobs, results, smoke=smoke)
    return _unless_all_failed(results)


def resume(
    run: str | Path,
    overrides: Overrides = (),
    *,
    runs: str | Path | None = None,
    trust_code: bool = False,
    verbose: int = 1,
) -> Result:
    """Continues a run. With a change that decides the result, it goes on in a new folder.

    `run` is a path, or a name such as `housing/base`, which means its newest version.
    """
    results: list[Result] = []
    with speaking(verbose):
        job = plan_resume(run, overrides, runs_root(runs), trust_code=trust_code)
        from stoker.experiment.runner import run_jobs

        run_jobs([job], results)
    return results[0]


def refit(
    group: str | Path,
    overrides: Overrides = (),
    *,
    runs: str | Path | None = None,
    trust_code: bool = False,
    verbose: int = 1,
) -> list[Result]:
    """Trains a group's best setting on all the data, for the length that its validation chose.

    There is a run for each of its seeds, in the experiment `refit` of that group. `group` may also
    name one setting.
    """
    from stoker.experiment.runner import run_jobs
    from stoker.inference.refit import plan_refit

    results: list[Result] = []
    with speaking(verbose):
        run_jobs(plan_refit(group, overrides, runs_root(runs), trust_code=trust_code), results)
    return _unless_all_failed(results)


def _unless_all_failed(results: list[Result]) -> list[Result]:
    errors = [result.error for result in results if result.error]
    if errors and len(errors) == len(results):
        raise errors[0]
    return results


def plan_training(
    configs: Sequence[ConfigSource],
    overrides: Overrides,
    root: Path,
    *,
    restart: bool = False,
    smoke: bool = False,
) -> tuple[list[Job], list[Plan]]:
    """The runs that are known beforehand, and the searches. A smoke test searches nothing."""
    plans = {
        plan: plan.jobs() for plan in (Plan(c, overrides, root, restart=restart) for c in configs)
    }
    jobs = [job for own in plans.values() for job in own]
    starts = [job.config.weights for job in jobs if isinstance(job.config.weights, Path)]
    trained = {job.place.base for job in jobs if job.place}
    for config in configs if starts else ():
        check_weights_stay(compose(config, overrides), root, trained)
    for start in dict.fromkeys(starts):
        tell_version(start, start)
    searches = [plan for plan in plans if plan.is_search and not smoke]
    return [job for plan in plans if plan not in searches for job in plans[plan]], searches


def plan_resume(run: str | Path, overrides: Overrides, root: Path, *, trust_code: bool) -> Job:
    folder = find_run(run, root, to_resume=True)
    tell_version(run, folder.path)
    config, sources = config_to_resume(folder, overrides, trust_code=trust_code)
    if config.seeds or config.folds or config.sweep:
        raise ConfigError("resume takes one run. For seeds, folds or a sweep, use train.")
    record = folder.read()
    place = Place.of(folder, record)
    if place.member:
        group = place.base.parent.parent / config.group if config.group else place.base.parent
        place = replace(place, base=group / (config.name or place.base.name))
    return Job(config, place, sources, parent=folder, planned=tuple(record.get("planned", ())))
