"""Data that has been read already, for the runs of one command to share."""

from typing import Any
from weakref import WeakValueDictionary

from stoker.config.schema import ExperimentConfig
from stoker.data.loaders import is_stream
from stoker.distributed.world import World
from stoker.experiment.start_weights import read_start
from stoker.identity.identify import Digests, identify_data
from stoker.runs.identity import Identity
from stoker.tasks.family import Preparation, Prepared
from stoker.tasks.prepare import LastOpened, SourceRun, data_key, with_valid_sets, without_fold

_ROOM = 1 << 30  # bytes, for splits other than those in use


class DataCache:
    """Seeds and most sweeps share their prepared data, and folds share what was read."""

    def __init__(self, opened: LastOpened | None = None) -> None:
        self.prepared: Prepared | None = None
        """What was fetched last."""
        self._held: dict[str, Prepared] = {}
        self._opened = opened or LastOpened()
        self._identities: dict[str, Identity] = {}
        self._starts: dict[object, SourceRun | None] = {}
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
        if (key := data_key(config, without_fold(config.data))) not in self._identities:
            self._identities[key] = identify_data(config, self._opened.of(config))
        return self._identities[key]

    def start(self, config: ExperimentConfig, world: World) -> SourceRun | None:
        """From the first process, as the others may have been given only the file of weights."""
        if config.weights is not None and config.weights not in self._starts:
            self._starts = {config.weights: world.from_leader(lambda: read_start(config.weights))}
        return self._starts.get(config.weights)

    def fetch(
        self, config: ExperimentConfig, start: SourceRun | None, own: Preparation | None = None
    ) -> Prepared:
        more = start and start.title, config.valid_sets, config.valid_sets and config.monitor
        key, self.prepared = data_key(config, config.data, *more), None
        held = self._held.pop(key, None)
        if held is None or not _is_reusable(held, own):
            del held
            if sum(map(size_of, self._held.values())) > _ROOM:
                self._held.clear()
                used = data_key(config, without_fold(config.data))
                self._identities = {k: v for k, v in self._identities.items() if k == used}
            held = self._opened.of(config).prepare(config.data, own, start)
            held = with_valid_sets(held, config, start)
            if without_fold(config.data) is config.data:  # only other folds would need it again
                self._opened.clear()
        self.prepared = self._held[key] = held
        return held


def size_of(prepared: Prepared) -> int:
    """Data that does not tell its size is taken to fill the cache."""
    return sum(getattr(split.data, "nbytes", _ROOM + 1) for split in prepared.splits.values())


def _is_reusable(prepared: Prepared, own: Preparation | None) -> bool:
    used_up = any(is_stream(split.data) for split in prepared.splits.values())
    return not used_up and (own is None or own.is_like(prepared.preparation))
