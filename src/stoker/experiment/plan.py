"""From a config and its overrides to the runs that they stand for. No torch."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stoker.config.components import PathArgument, leaves
from stoker.config.compose import ConfigSource, Overrides, compose, read_overrides, with_defaults
from stoker.config.document import Node
from stoker.config.problems import unknown
from stoker.config.references import Reference, is_reference
from stoker.config.schema import ExperimentConfig, validate
from stoker.config.section import INCIDENTAL
from stoker.config.values import is_placeholder
from stoker.config.writing import plain
from stoker.files import digest_text
from stoker.runs.folder import RunFolder
from stoker.runs.place import Place
from stoker.runs.sources import Sources
from stoker.tasks.catalog import FAMILIES, family_of, schema_of

_LONGEST_NAME = 80
_LARGEST_ASSET = 64 * 2**20
_MODEL_KEYS = ("task", "model", "loss", "metrics", "collate")


@dataclass(frozen=True)
class Job:
    """One run to train, continue or reuse."""

    config: ExperimentConfig
    place: Place | None = None
    """None where nothing is to be written."""
    sources: Sources = field(default_factory=Sources)
    parent: RunFolder | None = None
    """The run that `resume` names. It is continued if nothing has changed, and forked otherwise."""
    restart: bool = False
    most_batches: int | None = None
    """Of each evaluation, for a smoke test."""


def runs_root(given: str | Path | None = None) -> Path:
    return Path(given or os.environ.get("STOKER_RUNS") or "runs").expanduser()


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
        schema, document if saved else with_defaults(document, schema.defaults), saved=saved
    )


def plan(source: ConfigSource, overrides: Overrides, root: Path) -> list[Job]:
    config = resolve(source, overrides)
    group = config.group or (Path(source).stem if isinstance(source, str | Path) else "default")
    base, sources = root / group / (config.name or _name(config, overrides)), find_sources(config)
    return [
        Job(
            config.model_copy(update={"seed": seed, "seeds": None}),
            Place(base, f"seed{seed}"),
            sources,
        )
        for seed in _seeds(config)
    ]


def smoke_test(job: Job, root: Path) -> Job:
    """A few steps of the run, and a few batches of each evaluation, under another root."""
    assert job.place is not None
    config = job.config.model_copy(update={"epochs": None, "steps": min(job.config.steps or 3, 3)})
    place = Place(root / job.place.base.name, job.place.member)
    return replace(job, config=config, place=place, most_batches=3)


def find_sources(config: ExperimentConfig, first: list[Path] | None = None) -> Sources:
    values = dict(leaves(config.written()))
    assets = [
        Path(value)
        for key, value in values.items()
        if isinstance(value, PathArgument) and key.partition(".")[0] in _MODEL_KEYS
    ]
    small = [file for file in assets if file.is_file() and file.stat().st_size <= _LARGEST_ASSET]
    return Sources.find(references(values), first or (), small)


def references(values: dict[str, Any]) -> list[Reference]:
    return [value for value in values.values() if isinstance(value, Reference)]


def _seeds(config: ExperimentConfig) -> list[int]:
    if isinstance(config.seeds, list):
        return config.seeds
    return list(range(config.seed, config.seed + (config.seeds or 1)))


def _name(config: ExperimentConfig, overrides: Overrides) -> str:
    text = ",".join(sorted(_deciding(config, read_overrides(overrides).plain())))
    name = re.sub(r"[^\w.,=%+-]+", "_", text)
    if len(name) > _LONGEST_NAME:
        return f"{name[: _LONGEST_NAME - 9]}~{digest_text(text)[:8]}"
    return name or "base"


def _deciding(config: ExperimentConfig, section: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for key, value in section.items():
        known = None if prefix else type(config).model_fields.get(key)
        if known and (key == "seed" or INCIDENTAL in known.metadata):
            continue
        if type(value) is dict:
            yield from _deciding(config, value, f"{prefix}{key}.")
        else:
            words = [_word(leaf) for _, leaf in leaves(plain(value))]
            yield f"{prefix}{key}".removesuffix(".type") + f"={'-'.join(words)}"


def _word(value: Any) -> str:
    if isinstance(value, str):
        return value.rpartition("/")[2].strip("<>").replace(" ", "")
    return "null" if value is None else str(value).lower()
