"""Runs from 0.1.0, whose rules for reading and splitting data could leak.

Such a run goes on as it began where it is named. A config stands for it only if today's rules
prepare its data in the same way.
"""

from dataclasses import replace
from pathlib import Path
from typing import Any

from stoker.config.schema import ExperimentConfig
from stoker.data.own_state import reading_undone
from stoker.errors import StokerError
from stoker.experiment.saved_state import read_inputs, read_preparation
from stoker.experiment.start_weights import read_start
from stoker.identity.job import Job
from stoker.identity.own_code import data_with_code
from stoker.runs.folder import Record, RunFolder
from stoker.runs.identity import Identity
from stoker.state.randomness import borrowed_generators
from stoker.tasks.family import Preparation, Prepared
from stoker.tasks.prepare import OpenData


def first_release_preparation(job: Job) -> Preparation | None:
    """Of the run that this job resumes, if that is one."""
    if job.parent and _is_one(job.parent, job.parent.read()):
        return read_preparation(job.parent, read_inputs(job.parent, job.config))
    return None


def with_check(identity: Identity, job: Job) -> Identity:
    verdicts: dict[Path, dict[str, str]] = {}

    def outdated(folder: RunFolder, record: Record) -> dict[str, str]:
        if folder.path not in verdicts and _is_one(folder, record):
            change = _change(_of_fold(job.config, record), folder)
            verdicts[folder.path] = {"data": f"an earlier Stoker {change}"} if change else {}
        return verdicts.get(folder.path, {})

    return identity if job.parent else replace(identity, outdated=outdated)


def _is_one(folder: RunFolder, record: Record) -> bool:
    return "held_out" not in record and folder.inputs.exists()


def _of_fold(config: ExperimentConfig, record: Record) -> ExperimentConfig:
    if (fold := record["identity"].get("data.test.fold")) is None:
        return config
    test = config.data.test.model_copy(update={"fold": int(fold)})
    return config.model_copy(update={"data": config.data.model_copy(update={"test": test})})


def _change(config: ExperimentConfig, folder: RunFolder) -> str | None:
    with borrowed_generators(), reading_undone(data_with_code(config)):
        opened, start = OpenData(config), read_start(config.weights)
        now = opened.prepare(config.data, start=start)
        try:
            saved = read_preparation(folder, read_inputs(folder, config))
            then = opened.prepare(config.data, saved)
        except StokerError:
            return "read its data otherwise"
        if not then.preparation.has_splits_of(now.preparation):
            return "split its data otherwise, which may have flattered its scores"
        if not _agree(saved.inputs, now.preparation.inputs):
            return "read its data otherwise"
        if _positive(then, config) != _positive(now, config):
            return "took the other class for the positive one"
    return None


def _agree(old: Any, new: Any) -> bool:
    """In all that both have."""
    if isinstance(old, dict) and isinstance(new, dict):
        return all(_agree(old[key], new[key]) for key in old.keys() & new.keys())
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(_agree, old, new))
    return bool(old == new)


def _positive(prepared: Prepared, config: ExperimentConfig) -> Any:
    is_two = len(prepared.family.outputs() or ()) == 2
    return getattr(prepared.family.task(config), "positive", None) if is_two else None
