"""Data that has been read already, for the runs of one command to share."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from stoker.config.components import leaves
from stoker.config.schema import ExperimentConfig
from stoker.config.writing import is_live
from stoker.data.loaders import is_stream
from stoker.identity.identify import Digests, identify_data
from stoker.runs.identity import Identity
from stoker.tasks.family import Prepared
from stoker.tasks.prepare import OpenData, without_fold

_ROOM = 1 << 30  # bytes, for splits other than those in use


class DataCache:
    """Seeds and most sweeps share their prepared data, and folds share what was read."""

    def __init__(self) -> None:
        self.prepared: Prepared | None = None
        """What was fetched last."""
        self._held: dict[str, Prepared] = {}
        self._open: dict[str, OpenData] = {}
        self._identities: dict[str, Identity] = {}
        self.digests: Digests = {}
        """Of the live objects, as the first run met them."""
        self._claimed: WeakValueDictionary[int, Any] = WeakValueDictionary()

    def claim(self, thing: Any) -> bool:
        """For what runs must not share. False if an earlier one has had it."""
        is_free = id(thing) not in self._claimed
        self._claimed[id(thing)] = thing
        return is_free

    def identity(self, config: ExperimentConfig) -> Identity:
        """Of the data, and kept as long as what was read.

        So a file that is edited during a sweep does not lend its name to runs on its old content.
        """
        if (key := _key(without_fold(config.data))) not in self._identities:
            self._identities[key] = identify_data(config, self._opened(config).digests())
        return self._identities[key]

    def fetch(self, config: ExperimentConfig, inputs: Mapping[str, Any] | None = None) -> Prepared:
        key, self.prepared = _key(config.data), None
        held = self._held.pop(key, None)
        if held is None or not _is_reusable(held, inputs):
            if held is not None and _is_used_up(held):
                self._open.clear()
            del held
            if sum(map(size_of, self._held.values())) > _ROOM:
                self._held.clear()
                own = _key(without_fold(config.data))
                self._identities = {
                    key: each for key, each in self._identities.items() if key == own
                }
            held = self._opened(config).prepare(config.data, inputs)
            if without_fold(config.data) is config.data:  # only other folds would need it again
                self._open.clear()
        self.prepared = self._held[key] = held
        return held

    def _opened(self, config: ExperimentConfig) -> OpenData:
        """One at a time, as it may hold all of a table."""
        if (key := _key(without_fold(config.data))) not in self._open:
            self._open = {key: OpenData(config)}
        return self._open[key]


def size_of(prepared: Prepared) -> int:
    """Data that does not tell its size is taken to fill the cache."""
    return sum(getattr(split.data, "nbytes", _ROOM + 1) for split in prepared.splits.values())


def _is_reusable(prepared: Prepared, inputs: Mapping[str, Any] | None) -> bool:
    return not _is_used_up(prepared) and (inputs is None or inputs == prepared.pipeline.inputs())


def _is_used_up(prepared: Prepared) -> bool:
    return any(is_stream(split.data) for split in prepared.splits.values())


def _key(section: Any) -> str:
    """Live data counts by which object it is, and the jobs keep those alive."""
    values = leaves(section.written())
    return repr(
        [type(section), *((key, id(value) if is_live(value) else value) for key, value in values)]
    )
