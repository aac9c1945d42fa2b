"""From a config and its overrides to the runs that they stand for. No torch."""

import math
from collections.abc import Iterator, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any

from stoker.config.components import PathArgument, is_reference, leaves
from stoker.config.compose import (
    ConfigSource,
    Overrides,
    compose,
    overridden,
    overrules,
    read_overrides,
    read_source,
    with_defaults,
)
from stoker.config.document import Node
from stoker.config.experiments import MOST_RUNS, Range, Split, Sweep, choice_key
from stoker.config.schema import ExperimentConfig, validate
from stoker.config.section import unknown
from stoker.config.values import is_placeholder
from stoker.config.writing import plain
from stoker.errors import ConfigError
from stoker.experiment.named_weights import with_named_weights
from stoker.experiment.setting_names import SettingName
from stoker.identity.job import Job, references
from stoker.identity.sources import Sources
from stoker.identity.user_code import UserCode
from stoker.runs.place import Place
from stoker.state.seeds import derive_seed
from stoker.tasks.catalog import FAMILIES, family_of, pipeline_of, schema_of

_MOST_SETTINGS = 10_000
_TRIES_PER_DRAW = 100


def expand(sweep: Sweep, pinned: set[str]) -> list[dict[str, Any]]:
    """Overrides for each setting. Keys that are `pinned` from outside are left out of the sweep."""
    values = {key: choices for key, choices in sweep.values.items() if key not in pinned}
    sizes = [math.inf if isinstance(each, Range) else len(each) for each in values.values()]
    count = min(math.prod(sizes), sweep.draws or math.inf)
    if count > _MOST_SETTINGS:
        raise ConfigError(
            f"the sweep has {count:,} settings, and the limit is {_MOST_SETTINGS:,}. Set `draws`."
        )
    if count == math.prod(sizes):
        return [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    settings: dict[str, dict[str, Any]] = {}
    for draw in range(int(count) * _TRIES_PER_DRAW):
        setting = {key: _draw(key, choices, draw) for key, choices in values.items()}
        settings.setdefault(choice_key(setting), setting)
        if len(settings) == count:
            break
    return list(settings.values())


def _draw(key: str, choices: list[Any] | Range, draw: int) -> Any:
    """A function of the key and the draw alone, so more draws keep the earlier ones."""
    share = (derive_seed(0, f"sweep/{key}", draw) >> 11) / 2**53
    if not isinstance(choices, Range):
        return choices[int(share * len(choices))]
    whole = isinstance(choices.min, int) and isinstance(choices.max, int)
    low, high = choices.min, choices.max + whole
    value = low * (high / low) ** share if choices.log else low + (high - low) * share
    # Three digits, of the range's width where that is narrow, keep the folder's name readable.
    digits = 2 - math.floor(math.log10(value if choices.log and value < high - low else high - low))
    return min(max(math.floor(value) if whole else round(value, digits), choices.min), choices.max)


_MOST_JOBS = 100_000
_SMOKE_BATCHES = 3
_LARGEST_ASSET = 64 * 2**20
_MODEL_KEYS = ("task", "model", "loss", "metrics", "collate")


def resolve(source: ConfigSource, *overrides: Overrides) -> ExperimentConfig:
    return resolve_document(compose(source, *overrides))


def resolve_document(document: Node, *, saved: bool = False) -> ExperimentConfig:
    """Validates against the schema of the config's task. A `saved` config is already complete."""
    section = document.child("task")
    task = section.child("type") if section else None
    if task is None or task.value is None:
        families = ", ".join(FAMILIES)
        raise document.origin.error(f"`task` is required: one of {families}, or file.py:YourTask")
    name = task.value
    is_name = isinstance(name, str) and not (is_reference(name) or is_placeholder(name))
    if is_name and name.lower() not in FAMILIES:
        raise task.origin.error(f"{unknown('task', name, FAMILIES)} Your own is file.py:Name.")
    schema = schema_of(family_of(name))
    return validate(
        schema,
        document if saved else with_defaults(document, schema.defaults_for(document.plain())),
        saved=saved,
    )


def settings(
    source: ConfigSource, overrides: Overrides, root: Path
) -> list[tuple[SettingName, ExperimentConfig]]:
    """The config, or each setting of its sweep, validated and with its folder's name."""
    document = read_source(source)
    config = resolve_document(with_named_weights(overridden(document, overrides), root))
    naming = () if config.name else overrides
    if config.sweep is None:
        _check_count(1, config)
        return [(SettingName.of(config, root, naming), config)]
    given = read_overrides(overrides)
    pinned = {key for key in config.sweep.values if overrules(given, key)}
    named: list[tuple[SettingName, ExperimentConfig]] = []
    taken: set[str] = set()
    _check_count(len(expanded := expand(config.sweep, pinned)), config)
    for setting in expanded:
        try:
            # Twice, as a new `type` on either side would drop what the other has set.
            layers = (overrides, setting, overrides, {"sweep": None})
            swept = resolve_document(with_named_weights(overridden(document, *layers), root))
        except ConfigError as error:
            raise ConfigError(f"in the sweep's setting {plain(setting)}: {error}") from None
        name = SettingName.of(config, root, naming, setting)
        named.append((name := name.unlike(taken, len(named)), swept))
        taken |= {name.short, name.whole}
    return named


def plan(source: ConfigSource, overrides: Overrides, root: Path) -> list[Job]:
    """A job for each seed and fold of each setting."""
    jobs = []
    for name, config in (named := settings(source, overrides, root)):
        file = Path(source).stem if isinstance(source, str | Path) else "default"
        base, sources = name.folder(root, config.group or file, config), find_sources(config)
        members = dict(_members(config, sources, len(named)))
        shared: dict[str, Any] = {"planned": tuple(members), "experiment": object()}
        jobs += [Job(each, Place(base, key), sources, **shared) for key, each in members.items()]
    models = [job.config.model.type for job in jobs]
    built = [
        id(model)
        for model in models
        if hasattr(model, "state_dict") and not isinstance(model, type)
    ]
    if len(set(built)) < len(built):
        raise ConfigError("model: several runs need a function that builds one, not a built module")
    return jobs


def shard(jobs: Sequence[Job], index: int, count: int) -> Sequence[Job]:
    """Neighbours stay together, so that they can still be stacked and share their data."""
    return jobs[-(-len(jobs) * index // count) : -(-len(jobs) * (index + 1) // count)]


def smoke_tests(jobs: Sequence[Job], root: Path) -> list[Job]:
    """A few steps and a few batches of each evaluation, for one run of each setting."""
    tests = []
    for number, (_, (job, *_)) in enumerate(groupby(jobs, lambda job: job.experiment)):
        short = {"epochs": None, "steps": min(job.config.steps or _SMOKE_BATCHES, _SMOKE_BATCHES)}
        config, place = job.config.model_copy(update=short), Place(root / str(number))
        tests.append(Job(config, place, job.sources, most_batches=_SMOKE_BATCHES))
    return tests


def find_sources(config: ExperimentConfig, first: list[Path] | None = None) -> Sources:
    values = dict(leaves(config.written()))
    assets = [
        Path(value)
        for key, value in values.items()
        if isinstance(value, PathArgument) and key.partition(".")[0] in _MODEL_KEYS
    ]
    small = [file for file in assets if file.is_file() and file.stat().st_size <= _LARGEST_ASSET]
    return Sources.find(references(values), first or (), small)


def _seeds(config: ExperimentConfig) -> Sequence[int]:
    if isinstance(config.seeds, list):
        return config.seeds
    return range(config.seed, config.seed + (config.seeds or 1))


def _check_count(settings: int, config: ExperimentConfig, folds: int | None = None) -> None:
    """Folds that a column names are counted only once the data has been read."""
    if folds is None:
        folds = (config.folds and config.folds.stated_count) or 1
    counts = {"settings": settings, "seeds": len(_seeds(config)), "folds": folds}
    total = math.prod(counts.values())
    if total > _MOST_JOBS or total > MOST_RUNS * settings:
        factors = " × ".join(f"{count:,} {what}" for what, count in counts.items() if count > 1)
        raise ConfigError(
            f"{factors} make {total:,} runs. The limit is {MOST_RUNS:,} for a setting, and "
            f"{_MOST_JOBS:,} for a sweep. Ask for fewer."
        )


def _members(
    config: ExperimentConfig, sources: Sources, settings: int
) -> Iterator[tuple[str, ExperimentConfig]]:
    """Each run's name, and a config that stands for that run alone."""
    seeds, parts = _seeds(config), {"": config.data}
    if config.folds is not None:
        _check_count(settings, config, count := _count_folds(config, sources))
        tests = [Split(fold=fold, folds=config.folds) for fold in range(count)]
        parts = {
            f"-fold{test.fold}": config.data.model_copy(update={"test": test}) for test in tests
        }
    for suffix, data in parts.items():
        for seed in seeds:
            own = {"seed": seed, "data": data, "seeds": None, "folds": None}
            yield f"seed{seed}{suffix}", config.model_copy(update=own)


def _count_folds(config: ExperimentConfig, sources: Sources) -> int:
    from stoker.data.splits import count_folds  # NumPy

    assert config.folds is not None
    with UserCode(sources).active():
        return count_folds(config.folds, lambda name: pipeline_of(config).column(config.data, name))
