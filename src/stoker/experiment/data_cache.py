"""Data that has been read already, for the runs of one command to share."""

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

from stoker.config.components import leaves
from stoker.config.schema import ExperimentConfig
from stoker.config.writing import is_live
from stoker.data.loaders import is_stream
from stoker.experiment.build import prepare_data
from stoker.identity.identify import Digests, identify_data
from stoker.runs.identity import Identity
from stoker.tasks.catalog import pipeline_of
from stoker.tasks.family import Prepared

_ROOM = 1 << 30  # bytes, for splits other than those in use


class DataCache:
    """Seeds and most sweeps share their prepared data, and folds share what was read."""

    def __init__(self) -> None:
        self.prepared: Prepared | None = None
        """What was fetched last."""
        self._held: dict[str, Prepared] = {}
        self._preloaded: tuple[str, Any] | None = None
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
        if (key := _key(_without_fold(config.data))) not in self._identities:
            self._identities[key] = identify_data(config)
        return self._identities[key]

    def fetch(self, config: ExperimentConfig, inputs: Mapping[str, Any] | None = None) -> Prepared:
        key, self.prepared = _key(config.data), None
        held = self._held.pop(key, None)
        if held is None or not _is_reusable(held, inputs):
            del held
            if sum(map(size_of, self._held.values())) > _ROOM:
                self._held.clear()
                own = _key(_without_fold(config.data))
                self._identities = {
                    key: each for key, each in self._identities.items() if key == own
                }
            held = prepare_data(self._with_files_read(config), inputs)
        self.prepared = self._held[key] = held
        return held

    def _with_files_read(self, config: ExperimentConfig) -> ExperimentConfig:
        if (unsplit := _without_fold(config.data)) is config.data:
            return config
        if self._preloaded is None or self._preloaded[0] != _key(unsplit):
            self._preloaded = _key(unsplit), pipeline_of(config).preload(unsplit)
        data = self._preloaded[1].model_copy(update={"test": config.data.test})
        return config.model_copy(update={"data": data})


def size_of(prepared: Prepared) -> int:
    """Data that does not tell its size is taken to fill the cache."""
    return sum(getattr(split.data, "nbytes", _ROOM + 1) for split in prepared.splits.values())


def _is_reusable(prepared: Prepared, inputs: Mapping[str, Any] | None) -> bool:
    used_up = any(is_stream(split.data) for split in prepared.splits.values())
    return not used_up and (inputs is None or inputs == prepared.pipeline.inputs())


def _without_fold(data: Any) -> Any:
    return data.model_copy(update={"test": None}) if getattr(data.test, "folds", None) else data


def _key(section: Any) -> str:
    """Live data counts by which object it is, and the jobs keep those alive."""
    values = leaves(section.written())
    return repr(
        [type(section), *((key, id(value) if is_live(value) else value) for key, value in values)]
    )
