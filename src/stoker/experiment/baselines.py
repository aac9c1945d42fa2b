"""`stoker baseline`: simple models on a config's own splits, kept as runs that can be compared."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch

from stoker.config.compose import ConfigSource, Overrides
from stoker.config.schema import ExperimentConfig, ModelSpec
from stoker.data.loaders import count_samples
from stoker.distributed.world import World
from stoker.errors import ConfigError, needs_extra
from stoker.experiment.build import Setup
from stoker.experiment.console import speaking
from stoker.experiment.data_cache import DataCache
from stoker.experiment.deciding import check_decision, decide
from stoker.experiment.hardware import running_on
from stoker.experiment.held_out import held_out_files
from stoker.experiment.live_loss import note_output
from stoker.experiment.plan import plan
from stoker.experiment.resolve import all_threads, resolve_for_data, resolve_for_model
from stoker.experiment.result import Result
from stoker.experiment.run_store import FolderRunStore
from stoker.identity.identify import identify
from stoker.identity.job import Job
from stoker.identity.user_code import UserCode
from stoker.runs.identity import Identity
from stoker.runs.out_of_fold import write_out_of_fold
from stoker.runs.predictions import ERROR_SIZES
from stoker.runs.selection import runs_root
from stoker.state.randomness import borrowed_generators
from stoker.tasks.config import FamilyConfig
from stoker.tasks.family import Prepared, Samples
from stoker.tasks.scoring import find_goal

with needs_extra("sklearn", "stoker baseline"):
    from stoker.experiment.baseline_models import FITS, Baseline, Rows

_SHARED = {"task", "data", "valid_sets", "weights", "metrics", "monitor", "threshold", "seed"}
"""The keys that say what is scored, and how. The others are the network's own."""
_CPU = torch.device("cpu")
_LEAST_FOR_THREADS = 100_000  # cells

log = logging.getLogger(__name__)


def baseline(
    config: ConfigSource,
    overrides: Overrides = (),
    *,
    runs: str | Path | None = None,
    verbose: int = 1,
) -> list[Result]:
    """Scores `mean`, `linear` and `trees` on each seed and fold of a config, in its group.

    They get the same splits and encoded columns as the network. Their scores and predictions are
    kept, but not the models.
    """
    one = (
        {**overrides, "sweep": None}
        if isinstance(overrides, Mapping)
        else [*overrides, "sweep=null"]
    )
    with speaking(verbose), borrowed_generators():
        jobs = plan(config, one, runs_root(runs))
        cache = DataCache(jobs[0].opened)
        with UserCode(jobs[0].sources).active():
            results = [_run(_as_baseline(job, name), cache) for job in jobs for name in FITS]
    for home in dict.fromkeys(each.directory.parent for each in results if each.directory):
        write_out_of_fold(home)
    return results


def _as_baseline(job: Job, name: str) -> Job:
    assert job.place is not None
    of_data = (word for word in job.place.base.name.split(",") if word.startswith("data."))
    place = replace(job.place, base=job.place.base.with_name(",".join([name, *of_data])))
    own: dict[str, Any] = {
        "model": ModelSpec.model_construct(type=name),
        "loss": None,
        "output": None,
    }
    own |= {"calibration": "auto", "precision": "fp32", "micro_batch": None, "optimizers": None}
    return replace(job, config=job.config.model_copy(update=own), place=place)


def _identity(job: Job, cache: DataCache) -> Identity:
    whole = identify(job, cache.identity(job.config), cache.digests)
    parts = {
        key: value
        for key, value in whole.parts.items()
        if key.partition(".")[0] in _SHARED or key.endswith(".py")
    }
    own = {"model.type": job.config.model.type, "scikit-learn": version("scikit-learn")}
    return replace(whole, parts=parts | own)


def _run(job: Job, cache: DataCache) -> Result:
    config, store, name = job.config, FolderRunStore(), job.config.model.type
    if not cast(FamilyConfig, config).family_class().has_columns:
        raise ConfigError("baseline needs the columns of a table, which this task does not have")
    if finished := store.look(job, _identity(job, cache)).finished:
        log.info("Reusing %s, which is finished.", finished.directory)
        return finished
    prepared = cache.fetch(config, cache.start(config, World()))
    splits, model = prepared.splits, Baseline(prepared.family.facts(config).get("num_classes", 0))
    check_decision(setup := _set_up(config, prepared, model), splits)
    train, valid = (_rows(setup, splits.get(split)) for split in ("train", "valid"))
    with store.opened(job, prepared.preparation), running_on(_CPU, _threads(config, train)):
        store.update(baseline=name)
        model.fit(name, train, valid, config.seed)
        setup = decide(setup, splits.get("valid"))
        scores, files = _scored(setup, prepared, ["valid"] if valid else [])
        if valid and prepared.family.count_bags(config.data) > 1:  # the network's bags do as much
            model.fit_again(train, valid)
        more, others = _scored(setup, prepared, [s for s in splits if s not in ("train", "valid")])
        store.keep({}, None, files | others)
        store.update(
            status="finished",
            metrics=scores | more,
            samples={split: count_samples(samples.data) for split, samples in splits.items()},
            directions={key: metric.direction for key, metric in setup.metrics.items()},
            monitor=asdict(find_goal(setup.config.monitor, setup.metrics)),
            planned=list(job.planned),
            **note_output(config, setup),
            **(setup.output.decision.written() if setup.output.decision else {}),
        )
    log.info("Scored %s", store.directory)
    return store.result()


def _threads(config: ExperimentConfig, train: Sequence[Rows]) -> int:
    """On Linux scikit-learn's trees run on torch's OpenMP, and so follow its setting."""
    if config.threads != "auto":
        return config.threads
    return 1 if train[0].inputs.size < _LEAST_FOR_THREADS else all_threads(World())


def _scored(
    setup: Setup, prepared: Prepared, names: Sequence[str]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """These splits' scores and files. The loss would not be the one that the network was given."""
    splits = {name: prepared.splits[name] for name in names}
    scores = {
        name: {key: value for key, value in setup.score(samples).items() if key != "loss"}
        for name, samples in splits.items()
    }
    files = held_out_files(setup, replace(prepared, splits=splits))
    return scores, {name: table for name, table in files.items() if name != ERROR_SIZES}


def _set_up(config: ExperimentConfig, prepared: Prepared, model: Baseline) -> Setup:
    family, train, world = prepared.family, prepared.splits["train"].data, World()
    config = resolve_for_data(config, train, family, {}, world)
    config = resolve_for_model(config, model, train, _CPU, world)
    return Setup.of(config, family, model, _CPU, world)


def _rows(setup: Setup, samples: Samples | None) -> list[Rows]:
    """For each target, the rows that have it."""
    if samples is None:
        return []
    batches = [batch for _, batch in setup.one_pass(samples).once()]
    inputs, targets = (torch.cat(field).numpy() for field in zip(*batches, strict=True))
    return [
        Rows(inputs, each).where(~np.isnan(each)) for each in targets.reshape(len(inputs), -1).T
    ]
