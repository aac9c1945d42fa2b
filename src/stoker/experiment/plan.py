"""From a config and its overrides to the runs that they stand for. No torch."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from stoker.config.components import PathArgument, leaves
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
from stoker.config.experiments import MOST_RUNS, Split, Sweep, choice_key
from stoker.config.schema import ExperimentConfig, validate
from stoker.config.writing import plain
from stoker.errors import ConfigError
from stoker.experiment.named_weights import with_named_weights
from stoker.experiment.setting_names import SettingName
from stoker.experiment.space import Space
from stoker.identity.job import Job, references
from stoker.identity.sources import Sources
from stoker.identity.user_code import UserCode
from stoker.runs.place import Place
from stoker.tasks.catalog import schema_for

if TYPE_CHECKING:
    from stoker.tasks.prepare import LastOpened

T = TypeVar("T")

_MOST_SETTINGS = 10_000
_MOST_JOBS = 100_000
_SMOKE_BATCHES = 3
_LARGEST_ASSET = 64 * 2**20
_MODEL_KEYS = ("task", "model", "loss", "metrics", "collate")


def resolve(source: ConfigSource, *overrides: Overrides) -> ExperimentConfig:
    return resolve_document(compose(source, *overrides))


def resolve_document(document: Node, *, saved: bool = False) -> ExperimentConfig:
    """Validates against the schema of the config's task. A `saved` config is already complete."""
    schema = schema_for(document)
    return validate(
        schema,
        document if saved else with_defaults(document, schema.defaults_for(document.plain())),
        saved=saved,
    )


class Plan:
    """A config with its overrides, and the runs of any setting of its sweep."""

    def __init__(
        self, source: ConfigSource, overrides: Overrides, root: Path, *, restart: bool = False
    ) -> None:
        self._document, self._overrides, self._root = read_source(source), overrides, root
        self._restart, self._asked_at = restart, time.time()
        self._names: dict[str, SettingName] = {}  # by the setting's values
        self._taken: set[str] = set()
        self._opened: LastOpened | None = None
        self.config = config = self._resolve(overrides)
        self._file = Path(source).stem if isinstance(source, str | Path) else "default"
        self.group = root / (config.group or self._file)
        self.sweep = config.sweep
        self.space = _space(config, read_overrides(overrides))
        self.is_search = bool(self.sweep and self.sweep.search)
        size = self.space.size + bool(
            self.is_search and self.space.axes
        )  # it tries the default too
        count = min(size, (self.sweep and self.sweep.draws) or math.inf)
        if count > _MOST_SETTINGS:
            raise ConfigError(
                f"the sweep has {count:,} settings, and the limit is {_MOST_SETTINGS:,}. "
                "Set `draws`."
            )
        self.count = int(count)
        """Of the settings, at most."""
        _check_count(self.count, config)
        if self.is_search and not (getattr(config.data, "valid", True) or config.valid_sets):
            raise ConfigError("a search needs validation data. Give `valid`, such as valid: 0.1.")

    @cached_property
    def settings(self) -> list[tuple[dict[str, Any], ExperimentConfig]]:
        """Each one's values and config. Of a search, the default and the ends of its ranges."""
        if self.is_search:
            found = [{}, *self.space.extremes()]
            values = list({choice_key(each): each for each in found}.values())
        elif self.count == self.space.size:
            values = self.space.grid()
        else:
            values = [point.values for point in islice(self.space.random(0), self.count)]
        return [(each, self.config_of(each)) for each in values]

    def jobs(self) -> list[Job]:
        """One for each seed and fold of each of the `settings`."""
        jobs = [job for values, config in self.settings for job in self.jobs_of(values, config)]
        models = [job.config.model.type for job in jobs]
        built = [id(m) for m in models if hasattr(m, "state_dict") and not isinstance(m, type)]
        if len(set(built)) < len(built):
            raise ConfigError(
                "model: several runs need a function that builds one, not a built module"
            )
        return jobs

    def config_of(self, values: Mapping[str, Any]) -> ExperimentConfig:
        if self.sweep is None:
            return self.config
        try:
            # Twice, as a new `type` on either side would drop what the other has set.
            return self._resolve(self._overrides, values, self._overrides, {"sweep": None})
        except ConfigError as error:
            raise ConfigError(f"in the sweep's setting {plain(values)}: {error}") from None

    def jobs_of(self, values: Mapping[str, Any], config: ExperimentConfig) -> list[Job]:
        base = self._name(values).folder(self._root, config.group or self._file, config)
        sources, folds = find_sources(config), config.folds and config.folds.stated_count
        if config.folds and not folds:
            folds, self._opened = _count_folds(config, sources, self._opened)
            _check_count(self.count, config, folds)
        members = dict(_members(config, folds or 0))
        shared: dict[str, Any] = {
            "restart": self._restart,
            "planned": tuple(members),
            "experiment": object(),
            "asked_at": self._asked_at,
            "opened": self._opened,
        }
        return [Job(each, Place(base, key), sources, **shared) for key, each in members.items()]

    def _name(self, values: Mapping[str, Any]) -> SettingName:
        """One that no other setting has."""
        if (key := choice_key(values)) not in self._names:
            naming = () if self.config.name else self._overrides
            name = SettingName.of(self.config, self._root, naming, values, is_trial=self.is_search)
            self._names[key] = name = name.unlike(self._taken, len(self._names))
            self._taken |= {name.short, name.whole}
        return self._names[key]

    def _resolve(self, *layers: Overrides) -> ExperimentConfig:
        return resolve_document(with_named_weights(overridden(self._document, *layers), self._root))


def plan(source: ConfigSource, overrides: Overrides, root: Path) -> list[Job]:
    return Plan(source, overrides, root).jobs()


def _space(config: ExperimentConfig, overrides: Node) -> Space:
    """Keys that the overrides pin are left out."""
    if config.sweep is None:
        return Space({})
    if not (axes := config.sweep.values):
        if not (own := dict(config.search_space())):
            raise ConfigError(
                "sweep: this task has no space of its own to search. Name the keys, as in "
                "{draws: 32, search: tpe, optimizer.lr: {min: 1e-4, max: 1e-2, log: true}}."
            )
        axes = Sweep.model_validate({"draws": config.sweep.draws, "values": own}).values
    return Space({key: axis for key, axis in axes.items() if not overrules(overrides, key)})


def shard(jobs: Sequence[T], index: int, count: int) -> Sequence[T]:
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


def seeds_of(config: ExperimentConfig) -> Sequence[int]:
    if isinstance(config.seeds, list):
        return config.seeds
    return range(config.seed, config.seed + (config.seeds or 1))


def _check_count(settings: int, config: ExperimentConfig, folds: int | None = None) -> None:
    """Folds that a column names are counted only once the data has been read."""
    if folds is None:
        folds = (config.folds and config.folds.stated_count) or 1
    counts = {"settings": settings, "seeds": len(seeds_of(config)), "folds": folds}
    total = math.prod(counts.values())
    if total > _MOST_JOBS or total > MOST_RUNS * settings:
        factors = " × ".join(f"{count:,} {what}" for what, count in counts.items() if count > 1)
        raise ConfigError(
            f"{factors} make {total:,} runs. The limit is {MOST_RUNS:,} for a setting, and "
            f"{_MOST_JOBS:,} for a sweep. Ask for fewer."
        )


def _members(config: ExperimentConfig, count: int) -> Iterator[tuple[str, ExperimentConfig]]:
    """Each run's name, and a config that stands for that run alone."""
    seeds, parts = seeds_of(config), {"": config.data}
    if config.folds is not None:
        tests = [Split(fold=fold, folds=config.folds) for fold in range(count)]
        parts = {
            f"-fold{test.fold}": config.data.model_copy(update={"test": test}) for test in tests
        }
    for suffix, data in parts.items():
        for seed in seeds:
            own = {"seed": seed, "data": data, "seeds": None, "folds": None}
            yield f"seed{seed}{suffix}", config.model_copy(update=own)


def _count_folds(
    config: ExperimentConfig, sources: Sources, opened: "LastOpened | None"
) -> "tuple[int, LastOpened]":
    from stoker.data.splits import count_folds
    from stoker.state.randomness import borrowed_generators  # torch
    from stoker.tasks.prepare import LastOpened

    assert config.folds is not None
    opened = opened or LastOpened()
    with UserCode(sources).active(), borrowed_generators():
        return count_folds(config.folds, opened.of(config).column), opened
