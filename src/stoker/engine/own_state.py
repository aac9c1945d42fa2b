"""The part of a checkpoint for what the user's objects keep in Python."""

import logging
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from stoker.distributed.world import World
from stoker.state.attributes import Attributes, Changes, bears_on_predictions, paths_in
from stoker.state.snapshot import overwrite

_MODES = (" training", " requires_grad")

log = logging.getLogger(__name__)


@dataclass
class OwnState:
    model: nn.Module
    attributes: Attributes
    of_data: Attributes
    of_model: Collection[str]
    """The paths that the model alone can reach."""
    constants: Mapping[str, Any]
    """Small tensors beside the weights, which a script with no seed would draw anew."""
    world: World
    inexact: Callable[[str], None]
    saves_generators: bool
    """Whether the user's objects have a state_dict, and so answer for their generators."""
    data_has_state: Callable[[], object]
    """Whether what a data set collects as it is read is more than a cache."""
    _saved: list[list[Changes]] = field(default_factory=list)  # by rank
    _told: bool = False

    def collect(self) -> None:
        """Before a checkpoint, in every process."""
        self._saved = self.world.gather([self.attributes.changes(), self.of_data.changes()])
        if not self.saves_generators and (drawn := list(self._saved[0][0]["generators"])):
            self.inexact(f"it draws from a generator of its own, {drawn[0]}")

    def state_dict(self) -> dict[str, Any]:
        return {"changes": self._saved, "constants": self.constants}

    def restore(self, state: Mapping[str, Any], redrawn: Collection[str], **how: bool) -> None:
        for path in self.constants.keys() & state["constants"].keys() & set(redrawn):
            overwrite(self.constants[path], state["constants"][path])
        self._saved = state["changes"]
        own, of_data = self._saved[self.world.rank if self.world.rank < len(self._saved) else 0]
        self.attributes.restore(own, **how)
        self.of_data.restore(of_data, **how)

    def check_restored(self) -> None:
        of_data = self.of_data.lost()
        mine = self.attributes.lost() or (of_data if of_data and self.data_has_state() else None)
        lost = self.world.gather(mine)
        if path := next(filter(None, lost), None):
            self.inexact(f"what {path} had become cannot be saved, so it was resumed without it")

    def doubt(self) -> str | None:
        """Why the finished run cannot stand for another."""
        if late := self.attributes.late_imports():
            return (
                f"what {late[0]} held cannot be known, as it was first imported in mid-run. "
                "Import it at the top of the file"
            )
        for key in filter(bears_on_predictions, self.of_the_model()["unsaved"]):
            return f"what {self.attributes.title(*key.split(' ', 1))} had become cannot be saved"
        return None

    def can_be_put_back(self) -> bool:
        """Whether the last checkpoint holds all that has changed by now, the steps after it too."""
        if not self._saved:
            return False
        now: list[Changes] = [self.attributes.changes(), self.of_data.changes() | {"unsaved": {}}]
        pairs = zip(now, self._saved[0], strict=True)
        return all(paths_in(one) <= paths_in(other) for one, other in pairs)

    def of_the_model(self, *, with_constants: bool = False) -> Changes:
        """What a model that is built anew needs, beside its weights, to be this one."""
        changes = self.attributes.changes_within(self.of_model)
        if with_constants:
            own = {path: value for path, value in self.constants.items() if path in self.of_model}
            changes["values"] = own | changes["values"]
        return {
            kind: {key: saved for key, saved in entries.items() if not key.endswith(_MODES)}
            for kind, entries in changes.items()
        }

    def has_changed_the_model(self) -> bool:
        """In more than what it collects."""
        changes, histories = self.of_the_model(), self.attributes.histories()
        return any(key not in histories for entries in changes.values() for key in entries)

    def follow_leader(self) -> None:
        """Callbacks run in the first process. What they have changed there, they change in all."""
        changes = self.world.from_leader(lambda: self.attributes.changes(makes_objects=False))
        if not self.world.leads:
            self.attributes.restore(changes | {"unsaved": {}})
        self.world.follow_leader([*self.model.parameters(), *self.model.buffers()])
        for key in changes["unsaved"]:
            if not self._told and self.attributes.owner("unsaved", key) in self.of_model:
                self._told = True
                title = self.attributes.title(*key.split(" ", 1))
                log.warning("What a callback does to %s holds in the first process alone.", title)
