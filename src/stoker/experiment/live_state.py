"""Lets each of several runs meet the user's live objects as the first one did."""

import copy
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from stoker.config.components import leaves
from stoker.config.schema import ExperimentConfig
from stoker.config.values import Given
from stoker.config.writing import is_live
from stoker.data.own_state import reach_of, small_values
from stoker.errors import ConfigError
from stoker.identity.own_code import callback_specs, changing_callbacks, given_data, own_settings
from stoker.state.attributes import WIDEST
from stoker.state.reach import Reach
from stoker.state.snapshot import (
    Snapshot,
    contents,
    copy_of,
    has_same_bits,
    is_writable,
    overwrite,
    refill,
)
from stoker.state.tree import Stateful

_MOST_BYTES = 64 << 20  # of a tensor that is copied in order to be put back


def live_values(config: ExperimentConfig) -> dict[str, Any]:
    """By dotted key, and with the data out of its wrapper."""
    live = ((key, value) for key, value in leaves(config.written()) if is_live(value))
    return {key: value.data if isinstance(value, Given) else value for key, value in live}


class LiveState:
    """Of the task, the loss, the data, and the callbacks that can change a run.

    What the runs have collected in lists and dicts is all there again after the last of them.
    """

    def __init__(self, shared: Sequence[ExperimentConfig]) -> None:
        stateful: dict[int, Stateful] = {}
        reach, data = Reach({}, widest=WIDEST), []
        for config in shared:
            for key, live in live_values(config).items():
                if (
                    isinstance(live, Stateful)
                    and not isinstance(live, type)
                    and key != "model.type"
                ):
                    stateful[id(live)] = live
                elif isinstance(live, Iterator):
                    raise ConfigError(
                        f"{key}: one run would use up this iterator, and there are several. "
                        "Give the function that makes it."
                    )
            data += given_data(config)
            for key, value in own_settings(config).items():
                if is_live(value):
                    reach.add(key, value)
            specs = {
                key: spec for key, spec in callback_specs(config).items() if is_live(spec.type)
            }
            for key in changing_callbacks(specs, reach, [data])[0]:
                reach.add(key, [specs[key].type, specs[key].arguments])
        of_data = reach_of(data)
        self._states = [(live, copy.deepcopy(live.state_dict())) for live in stateful.values()]
        self._snapshots = [Snapshot(reach), Snapshot(of_data)]
        values = (reach.tensors | reach.arrays | small_values(of_data)).items()
        writable = {path: value for path, value in values if is_writable(value)}
        self._values = [
            (each, copy_of(each)) for each in writable.values() if each.nbytes <= _MOST_BYTES
        ]
        self._large = {
            path: (each, each._version)
            for path, each in writable.items()
            if isinstance(each, Tensor) and each.nbytes > _MOST_BYTES
        }
        if path := reach.first_iterator():
            raise ConfigError(
                f"{path} is an iterator, so each run would go on where "
                "the last one stopped. Make it in the constructor of a class that the config names."
            )
        self._collected: dict[str, list[Any]] = defaultdict(list)

    def reset(self) -> None:
        for path, (tensor, version) in self._large.items():
            if tensor._version != version:
                raise ConfigError(
                    f"a run has changed {path}, which is too large to be put back for the next. "
                    "Make it in the constructor of a class that the config names."
                )
        for path, items in self._snapshots[0].growth().items():
            self._collected[path] += items
        for snapshot in self._snapshots:
            snapshot.restore()
        for value, first in self._values:
            if not has_same_bits(
                value, first.to(value.device) if isinstance(first, Tensor) else first
            ):
                overwrite(value, first)
        for live, state in self._states:
            live.load_state_dict(copy.deepcopy(state))

    def close(self) -> None:
        last = self._snapshots[0].growth()
        for path, items in self._collected.items():
            container, first = self._snapshots[0].containers[path]
            items = [*items, *last.get(path, ())]
            if isinstance(container, dict):
                items = _joined(items)
            if path in last or len(contents(container)) == len(first):
                refill(container, [*first, *items])


def _joined(items: list[Any]) -> list[Any]:
    """Keys and values in turn. Lists that several runs began under one key become one."""
    joined: dict[Any, Any] = {}
    for key, value in zip(items[::2], items[1::2], strict=True):
        are_lists = type(value) is type(joined.get(key)) and isinstance(value, list | deque)
        joined[key] = joined[key] + value if are_lists else value
    return contents(joined)
