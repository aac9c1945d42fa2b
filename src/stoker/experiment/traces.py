"""Keeps in a run's record what the user's code has read, and how its objects were left."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from stoker.engine.own_state import OwnState
from stoker.errors import StorageError
from stoker.experiment.stages import Pending
from stoker.identity.identify import with_built_data
from stoker.identity.matching import WEIGHTS, OwnCodeIdentity
from stoker.identity.own_code import data_with_code
from stoker.identity.start import digest_weights
from stoker.runs.identity import Identity


@dataclass(frozen=True)
class Traces:
    pending: Pending

    def reads(self) -> dict[str, Any]:
        """The record's entries on them, up to date."""
        record, reads = self.pending.context.store.record, self.pending.context.reads
        if name := reads.unsteady:
            self.pending.inexact(f"the variable {name} changes as it trains, and is not saved")
        if not record.get("start"):
            return {}
        doubt = record.get("doubt") or reads.doubt
        return {"reads": record.get("reads", {}) | reads.found, "doubt": doubt}

    def before_save(self) -> None:
        store, entries = self.pending.context.store, self.reads()
        if any(store.record.get(key) != value for key, value in entries.items()):
            store.update(**entries)

    def before_finish(self, state: OwnState | None) -> None:
        context, own = self.pending.context, self.pending.draft.own
        if own and isinstance(self.pending.identity, OwnCodeIdentity):
            with context.reads.paused():
                context.reads.add_named(own.reach(with_builder=True)[0])
                doubt = state and state.doubt()
            context.store.record["doubt"] = context.store.record.get("doubt") or doubt
            context.store.record |= self.reads()

    def leave(self, state: OwnState) -> None:
        """So that the user's objects are known when they come again."""
        context, draft, identity = self.pending.context, self.pending.draft, self.pending.identity
        record = context.store.record
        is_finished = record["status"] == "finished"
        if not (draft.own and isinstance(identity, OwnCodeIdentity)):
            return
        # Of several runs each meets the objects as the first did, and none can be resumed on them.
        if is_finished and len(context.job.planned) > 1:
            return
        left = None
        if is_finished or state.can_be_put_back():
            with context.reads.paused():
                left = draft.own.live_parts()
                if data_with_code(context.job.config):
                    left |= with_built_data(Identity({}), draft.prepared).parts
            if identity.start.is_live:
                left[WEIGHTS] = digest_weights(draft.setup.model)
        if left != record.get("left") and (left or record.get("left")):
            with suppress(StorageError):  # an error in hand matters more
                context.store.update(left=left)
