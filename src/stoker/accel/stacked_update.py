"""The updates of a stack's members, as one recording makes them.

Neighbours whose optimisers are alike, as those of seeds are, share one call of the kernel. It
gives each the bits of its own, so a member can go back to that at any step.
"""

from collections.abc import Hashable, Mapping, Sequence
from itertools import groupby
from typing import NamedTuple

import torch
from torch import Tensor

from stoker.accel.kernels import CACHE_LINE
from stoker.engine.optim import FusedOptimizer
from stoker.engine.step import Step


class Seat(NamedTuple):
    step: Step
    slot: int
    places: tuple[int | None, ...]
    """Of each of its optimiser's parameters, among those that the stack trains."""


class StackedUpdate:
    def __init__(self, seats: Sequence[Seat], trained: Sequence[Tensor], *, may_join: bool) -> None:
        """`seats` are in the order of their slots."""
        self._single: list[Seat] = []
        self._joints: list[_Joint] = []
        for _, alike in groupby(enumerate(seats), lambda x: _likeness(*x) if may_join else x[0]):
            if len(neighbours := [seat for _, seat in alike]) > 1:
                self._joints.append(_Joint(neighbours, trained))
            else:
                self._single += neighbours

    def load_scalars(self) -> bool:
        """False if rates that were the same have parted, as after one member's plateau."""
        for seat in self._single:
            seat.step.load_scalars()
        return all(joint.load_shared_rates() for joint in self._joints)

    def apply(self, gradients: Sequence[Tensor | None]) -> None:
        for step, slot, places in self._single:
            found = (None if place is None else gradients[place] for place in places)
            step.apply([None if each is None else each[slot] for each in found])
        for joint in self._joints:
            joint.apply(gradients)

    def tensors(self) -> list[Tensor]:
        owners: list[Step | _Joint] = [*(seat.step for seat in self._single), *self._joints]
        return [tensor for owner in owners for tensor in owner.tensors()]


def _likeness(number: int, seat: Seat) -> Hashable:
    step, phase = seat.step, seat.step.phases[0]
    if step.clip or step.average or None in seat.places or step.precision.device.type != "cpu":
        return step
    counts = [torch.stack(x["step"]).tolist() for x in phase.optimizer.state_dict() if x["step"]]
    options = phase.optimizer.name, phase.settings, counts, step.total_steps
    return seat.slot - number, seat.places, repr(options)  # an empty slot parts its neighbours


class _Joint:
    """Holds its members' moments, as the stack holds their weights."""

    def __init__(self, seats: Sequence[Seat], trained: Sequence[Tensor]) -> None:
        members: list[FusedOptimizer] = [seat.step.phases[0].optimizer for seat in seats]
        self._first, self._trained = members[0], [each.detach() for each in trained]
        self._slots = slice(seats[0].slot, seats[-1].slot + 1)
        self._groups = list(zip(*(each.param_groups for each in members), strict=True))
        places = iter(place for place in seats[0].places if place is not None)
        self._places = [[next(places) for _ in x["params"]] for x in self._first.param_groups]
        self._counts: list[Tensor] = []  # for each group: (members, parameters)
        self._moments: list[Mapping[str, list[Tensor]]] = []
        for number, group in enumerate(self._places):
            self._counts.append(counts := torch.zeros(len(seats), len(group), dtype=torch.float32))
            weights = [self._trained[place][self._slots] for place in group]
            keys = self._first.state_dict()[number].keys() - {"step"}
            self._moments.append(moments := {k: [*map(torch.zeros_like, weights)] for k in keys})
            for row, member in enumerate(members):
                own = {key: [each[row] for each in column] for key, column in moments.items()}
                member.move_moments(number, counts[row], own)

    def load_shared_rates(self) -> bool:
        self._first.load_rates()
        return all(len({each["lr"] for each in groups}) == 1 for groups in self._groups)

    def apply(self, gradients: Sequence[Tensor | None]) -> None:
        groups = zip(self._groups, self._places, self._counts, self._moments, strict=True)
        for ((group, *_), places, counts, moments), rate in zip(
            groups, self._first.load_rates(), strict=True
        ):
            weights: list[Tensor] = []
            used: list[Tensor] = []
            columns: dict[str, list[Tensor]] = {key: [] for key in (*moments, "step")}
            for n, place in enumerate(places):
                if (gradient := gradients[place]) is None:
                    continue
                weights += (parts := _parts(self._trained[place][self._slots]))
                used += _parts(gradient[self._slots])
                columns["step"] += [counts[0, n]] * len(parts)
                for key, column in moments.items():
                    columns[key] += _parts(column[n])
            stepped = [counts[:, n] for n, p in enumerate(places) if gradients[p] is not None]
            for each in [counts] if len(stepped) == len(places) else stepped:
                each.add_(1)
            if weights:
                self._first.update(group, rate, weights, used, columns)

    def tensors(self) -> list[Tensor]:
        columns = (column for moments in self._moments for column in moments.values())
        return [*self._counts, *(each for column in columns for each in column)]


def _parts(stacked: Tensor) -> Sequence[Tensor]:
    """The kernel takes values that fill no cache line one by one, and those round otherwise."""
    return stacked.unbind() if stacked[0].nbytes % CACHE_LINE else [stacked]
