"""One run as it is asked for."""

import time
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from stoker.config.components import Reference
from stoker.config.schema import ExperimentConfig
from stoker.identity.sources import Sources
from stoker.runs.folder import RunFolder
from stoker.runs.place import Place

if TYPE_CHECKING:
    from stoker.tasks.prepare import LastOpened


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
    rung: float | None = None
    """For a search's trial: it pauses, as `pruned`, at the first validation that ends this share of
    its steps. A later job with a higher rung, or none, goes on from there."""
    planned: tuple[str, ...] = ()
    """The names of all the runs of its experiment."""
    experiment: object = field(default_factory=object)
    """The same for the seeds and folds of one setting."""
    inherited: dict[str, Any] = field(default_factory=dict)
    """Entries for its record, from the runs whose setting it refits."""
    asked_at: float = field(default_factory=time.time, compare=False)
    """From when `time_limit` counts."""
    opened: "LastOpened | None" = field(default=None, compare=False)
    """Holds the data, if that had to be opened to count the folds."""


def references(values: dict[str, Any]) -> list[Reference]:
    return [value for value in values.values() if isinstance(value, Reference)]
