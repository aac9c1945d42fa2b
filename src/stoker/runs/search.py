"""A group's search.json: what its last search tried, and what came of it.

It is written for readers. A search that goes on works it all out again from the run folders.
"""

import logging
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from stoker.errors import StorageError
from stoker.io.files import write_json, writing
from stoker.runs.folder import as_json, read_json
from stoker.runs.remote.mirror import publish
from stoker.runs.versions import split_version

SEARCH_FILE = "search.json"
CONFIRMATION = "confirmation"
"""The folder, in a group, of the runs that confirm its search."""

Status = Literal["finished", "running", "pruned", "failed"]

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trial:
    name: str
    """Of its folder in the group."""
    values: dict[str, Any]
    """By dotted key. The default setting has none."""
    round: int
    status: Status
    rungs: list[float | None]
    """Its best validation score at the rung, and at the end if it was kept. None is a failure."""
    score: float | None
    """On validation, if it is finished."""


@dataclass(frozen=True)
class Finalist:
    name: str
    scores: list[float]
    """On each fresh fold or seed."""
    difference: float | None = None
    """The mean, less the default's."""
    interval: tuple[float, float] | None = None
    """Of the difference. Those of all the finalists hold at once."""


@dataclass(frozen=True)
class Confirmation:
    finalists: list[Finalist]
    """Best first, with the default among them. One that failed is left out."""
    helped: bool | None
    """None where the runs cannot tell."""
    verdict: str

    @property
    def winner(self) -> str | None:
        return self.finalists[0].name if self.finalists else None


@dataclass(frozen=True)
class Search:
    split: str
    metric: str
    mode: str
    draws: int
    trials: list[Trial]
    """In the order of their drawing. The first is the default setting."""
    is_done: bool = False
    confirmation: Confirmation | None = None
    earlier: dict[str, str] = field(default_factory=dict)
    """The trials of the group's earlier searches, each with that search's default."""

    @property
    def outdated(self) -> dict[str, str]:
        """Earlier trials whose default has a newer version, as after an edit, each with that one.

        A search draws other numbers then, so most would have no newer version of their own.
        """
        if not self.is_done:
            return {}
        defaults = [*sorted(self.earlier.values(), key=split_version), self.trials[0].name]
        newest = {split_version(name)[0]: name for name in defaults}
        found = {trial: newest[split_version(name)[0]] for trial, name in self.earlier.items()}
        return {trial: name for trial, name in found.items() if name != self.earlier[trial]}

    @property
    def ranked(self) -> list[Trial]:
        """The finished trials, best first."""
        sign = 1 if self.mode == "min" else -1
        scored = [trial for trial in self.trials if trial.score is not None]
        return sorted(scored, key=lambda trial: sign * (trial.score or 0))

    @property
    def winner(self) -> str | None:
        confirmed = self.confirmation and self.confirmation.winner
        return confirmed or next((trial.name for trial in self.ranked), None)

    def to_json(self) -> Any:
        return as_json({"winner": self.winner} | asdict(self))

    def write(self, group: Path) -> None:
        with writing(group):
            group.mkdir(parents=True, exist_ok=True)
        known, own = {}, {trial.name for trial in self.trials}
        if last := read_search(group):
            known = last.earlier | {trial.name: last.trials[0].name for trial in last.trials}
        earlier = {name: default for name, default in known.items() if name and name not in own}
        write_json(group / SEARCH_FILE, replace(self, earlier=earlier).to_json())
        publish(group / SEARCH_FILE)


def read_search(group: Path) -> Search | None:
    if not (path := group / SEARCH_FILE).is_file():
        return None
    from pydantic import TypeAdapter, ValidationError

    try:
        return TypeAdapter(Search).validate_python(read_json(path))
    except (StorageError, ValidationError):
        log.warning("Passing over %s: it is damaged. The search's command writes it anew.", path)
        return None


def is_confirming(setting: Path) -> bool:
    """Whether this is the folder of runs that were validated on other rows than their group's."""
    home = setting.parent
    return home.name == CONFIRMATION and home.with_name(SEARCH_FILE).is_file()
