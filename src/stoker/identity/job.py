"""One run as it is asked for."""

from dataclasses import dataclass, field
from typing import Any

from stoker.config.components import Reference
from stoker.config.schema import ExperimentConfig
from stoker.identity.sources import Sources
from stoker.runs.folder import RunFolder
from stoker.runs.place import Place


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
    planned: tuple[str, ...] = ()
    """The names of all the runs of its experiment."""
    experiment: object = field(default_factory=object)
    """The same for the seeds and folds of one setting."""


def references(values: dict[str, Any]) -> list[Reference]:
    return [value for value in values.values() if isinstance(value, Reference)]
