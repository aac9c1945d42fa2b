"""`stoker refit`: the setting that validation chose, trained with nothing held out."""

import logging
from collections.abc import Sequence
from pathlib import Path
from statistics import median, median_low
from typing import Any

from stoker.config.components import leaves
from stoker.config.compose import Overrides, overrules, read_overrides
from stoker.config.schema import ExperimentConfig
from stoker.config.section import INCIDENTAL
from stoker.config.values import is_placeholder
from stoker.config.writing import plain
from stoker.errors import ConfigError
from stoker.experiment.saved import config_to_predict, config_to_resume
from stoker.identity.job import Job
from stoker.inference.choosing import best_runs
from stoker.inference.intervals import kept_intervals
from stoker.runs.listing import Run
from stoker.runs.out_of_fold import able_to_predict
from stoker.runs.place import Place
from stoker.runs.predictions import decision_of

_NAME = "refit"
_OF_VALIDATION = ("valid_sets", "monitor", "early_stopping", "eval_every")
_OPEN = ("data.train", "data.test", "epochs", "steps", "schedule")
"""With any other change, the held-out errors that the new run keeps would be of another model."""
_OF_SEVERAL = ("seeds", "folds", "sweep", "group")

log = logging.getLogger(__name__)


def plan_refit(
    word: str | Path, overrides: Overrides, root: Path, *, trust_code: bool
) -> list[Job]:
    """A job for each of the setting's seeds, beside it in its group."""
    runs = able_to_predict(best_runs(word, root))
    first = runs[0]
    if not first.scores.keys() - {"train"}:
        raise ConfigError(f"{first.folder.path} has held nothing out, so there is nothing to add.")
    chosen, _ = config_to_predict(first.folder, (), trust_code=trust_code)
    _check_overrides(chosen, overrides)
    changes = _all_data(chosen, overrides) | _as_chosen(chosen, runs) | {"name": _NAME}
    config, sources = config_to_resume(
        first.folder, overrides, trust_code=trust_code, under=changes
    )
    length = f"{config.steps:,} steps" if config.steps else f"{config.epochs:,} epochs"
    log.info("Training it on all of data.train, for %s.", length)

    seeds = {run.seed: f"seed{run.seed}" for run in runs}
    base, experiment, jobs = first.homes[0].parent / str(config.name), object(), []
    for seed, member in seeds.items():
        entries: dict[str, Any] = {"refit_of": str(first.homes[0].resolve())}
        if intervals := kept_intervals([run for run in runs if run.seed == seed]):
            entries["intervals"] = intervals
        jobs.append(
            Job(
                config.model_copy(update={"seed": seed}),
                Place(base, member),
                sources,
                planned=tuple(seeds.values()),
                experiment=experiment,
                inherited=entries,
            )
        )
    return jobs


def _all_data(config: ExperimentConfig, overrides: Overrides) -> dict[str, Any]:
    changes = config.without_splits() | dict.fromkeys(_OF_VALIDATION)
    if overrules(read_overrides(overrides), "data.train"):
        return changes | {"data.test": None}  # the new data may well include it
    if config.has_own_data("valid"):
        log.warning(
            "data.valid is data of its own, so it is not trained on. To learn from it too, join it "
            "with the rest, and pass that as data.train=…"
        )
    return changes


def _as_chosen(config: ExperimentConfig, runs: Sequence[Run]) -> dict[str, Any]:
    """What validation decided, and what more rows must not decide otherwise."""
    steps = [run.number("best_step") or run.record["steps"] for run in runs]
    epochs = [n / (run.number("steps_per_epoch") or 1) for n, run in zip(steps, runs, strict=True)]
    unit, lengths = ("steps", steps) if config.steps else ("epochs", epochs)
    changes: dict[str, Any] = {unit: max(1, round(median(lengths)))}
    if size := runs[0].section("auto").get("batch_size"):
        changes["batch_size"] = size
    if config.schedule and config.schedule.type == "plateau":
        log.info("With no validation score to follow, the schedule is cosine in place of plateau.")
        changes["schedule"] = {"type": "cosine", "warmup": plain(config.schedule.warmup)}
    if runs[0].positive is not None and hasattr(config.data, "positive"):
        changes["data.positive"] = runs[0].positive
    used = [run.section("completed_with") for run in runs]
    changes |= {key: median_low(each[key] for each in used if key in each) for key in used[0]}
    return changes | {"threshold": None, "calibration": False} | decision_of(runs)


def _check_overrides(config: ExperimentConfig, overrides: Overrides) -> None:
    fields = type(config).model_fields
    free = [
        k for k, field in fields.items() if INCIDENTAL in field.metadata and k not in _OF_SEVERAL
    ]
    live = [
        k.removesuffix(".type") for k, value in leaves(config.written()) if is_placeholder(value)
    ]
    allowed = tuple(f"{key}." for key in (*_OPEN, *free, *live))
    for key, _ in leaves(read_overrides(overrides).plain()):
        if key and not f"{key}.".startswith(allowed):
            raise ConfigError(
                f"refit trains the setting that was validated, so it cannot change {key}. It takes "
                f"{', '.join(_OPEN)}, name, and keys that leave the result alone, such as device."
            )
