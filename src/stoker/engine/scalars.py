"""Numbers that stay on the device: rates on their way in, and losses on their way out."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stoker.distributed.world import World
from stoker.engine.position import Logged
from stoker.engine.task import Loss


class DeviceScalar:
    """Kernels read it from memory. A Python number would be frozen into a captured step."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._tensor = torch.zeros((), dtype=dtype, device=device)
        self._value = math.nan

    def at(self, value: float) -> Tensor:
        """Runs no kernel if it has that value already."""
        if value != self._value:
            self._value = value
            self._tensor.fill_(value)
        return self._tensor


Entry = tuple[int, str | Logged, Any, Any]  # position, name, total (or logged mean), count


class LossMeter:
    """Sums are taken on the host in a fixed order, so it never matters when they are fetched."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._queue: list[Entry] = []
        self._sums: dict[str, list[float]] = {}  # name: [total, count]
        self.latest: dict[str, Tensor] = {}
        """What was measured on the last step alone, and is the same in every process."""

    def add(self, position: int, name: str, loss: Loss) -> None:
        count = _kept(loss.count)
        self._queue.append((position, name, _kept(loss.total), count))
        for term, total in loss.terms.items() if loss.terms else ():
            key = term if isinstance(term, Logged) else f"{name}/{term}"
            self._queue.append((position, key, _kept(total), count))

    def add_logged(self, position: int, logged: Mapping[Logged, Any]) -> None:
        self._queue += [(position, key, _kept(value), 1) for key, value in logged.items()]

    def fetch(self) -> list[tuple[int, str, float]]:
        """Empties the queue, in all processes at once. Returns what was not finite."""
        queue, self._queue = self._queue, []
        totals, counts = _floats([e[2] for e in queue]), _floats([e[3] for e in queue])
        mine = [(e[0], e[1], t, c) for e, t, c in zip(queue, totals, counts, strict=True)]
        entries = [entry for part in self._world.gather(mine) for entry in part]
        faults = []
        for position, name, total, count in sorted(entries, key=lambda entry: entry[0]):
            if isinstance(name, Logged):
                name, total = name.name, total * count if count else 0.0
            sums = self._sums.setdefault(name, [0.0, 0.0])
            sums[0] += total
            sums[1] += count
            if not math.isfinite(total):
                faults.append((position, name, total))
        return faults

    def take_means(self) -> dict[str, float]:
        """The means since the last call. With several phases, `loss` is the sum of theirs."""
        sums, self._sums = self._sums, {}
        means = {name: total / n if n else math.nan for name, (total, n) in sums.items()}
        means |= zip(self.latest, _floats(list(self.latest.values())), strict=True)
        if means and "loss" not in means:
            phases = (name for name in means if name.rpartition("/")[0] == "loss")
            return {"loss": sum(means[name] for name in phases)} | means
        return means

    def state_dict(self) -> dict[str, list[float]]:
        assert not self._queue
        return self._sums

    def load_state_dict(self, state: dict[str, list[float]]) -> None:
        self._sums = state


def _kept(value: Any) -> Any:
    """On the CPU a number is free to read, and a small tensor would pin a hole in the heap."""
    if not isinstance(value, Tensor):
        return value
    return value.item() if value.is_cpu else value.detach()


def _floats(values: list[Any]) -> list[float]:
    """One transfer for each kind of tensor, however many values there are."""
    places: dict[Any, list[int]] = {}
    for place, value in enumerate(values):
        if isinstance(value, Tensor):
            places.setdefault((value.device, value.dtype, value.shape), []).append(place)
    for alike in places.values():
        fetched = torch.stack([values[place] for place in alike]).reshape(len(alike)).tolist()
        for place, value in zip(alike, fetched, strict=True):
            values[place] = value
    return [float(value) for value in values]
