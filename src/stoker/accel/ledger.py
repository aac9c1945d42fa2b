"""Which passes are worth a recording. Replays give the eager bits, so this decides only the speed.

A kind of pass is a shape of batch, with what the pass was seen to read before it left the ways
that are recorded.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stoker.accel.guards import Outcome
from stoker.accel.purity import Impure
from stoker.engine.position import POSITION, Position

_PAYBACK = 40  # replays that save as much as a recording costs
_FEW = 4  # shapes, or outcomes of one, that are recorded without a forecast
_FREE_RECORDINGS = 12  # after which each must be earned by replays, or by so many other passes:
_EARNED_AFTER = 500
_PATIENCE = 32  # passes that stop at a guard and run eagerly, beyond those that are replayed
_MOST_KINDS = 1024  # shapes, or outcomes of one, that are counted
_MOST_RECORDINGS, _MOST_BYTES = 64, 512 << 20


@dataclass
class _Tally:
    first_step: int
    count: int = 0
    is_refused: bool = False


class Ledger:
    def __init__(self, watch_after: int) -> None:
        self.replays = self.recordings = 0
        self._watch_after = watch_after
        self._passes = self._replays_counted = 0
        self.start_over()

    def start_over(self) -> None:
        self._tallies: dict[Any, dict[Outcome, _Tally]] = {}
        self._first_step: int | None = None
        self._patience = _PATIENCE

    def is_due(self, shape: Any, outcome: Outcome) -> bool:
        """Counts a pass that runs eagerly. Raises where looking on costs more than it may gain."""
        step, total = POSITION.get() or Position()
        self._first_step = step if self._first_step is None else self._first_step
        self._passes += 1
        if outcome:
            self._lose_patience()
        if shape not in self._tallies and len(self._tallies) == _MOST_KINDS:
            if not self.replays:
                raise Impure("its batches hardly ever have the same shape")
            return False
        tallies = self._tallies.setdefault(shape, {})
        if outcome not in tallies and len(tallies) == _MOST_KINDS:
            return False
        tally = tallies.setdefault(outcome, _Tally(step))
        tally.count += 1
        earned = self._passes // _EARNED_AFTER + self.replays // _PAYBACK
        if tally.is_refused or tally.count < self._watch_after:
            return False
        if self.recordings >= _FREE_RECORDINGS + earned:
            return False
        if len(self._tallies) <= _FEW and len(tallies) <= _FEW:
            return True
        # Of many kinds some recur by chance, and sorted batches recur only for a while.
        steps, left = step - self._first_step + 1, total - step
        is_spread = 2 * (step - tally.first_step) >= steps or tally.count >= _PAYBACK
        return is_spread and (tally.count - 2) / steps * left >= _PAYBACK

    def refuse(self, shape: Any, outcome: Outcome) -> None:
        self._tallies[shape][outcome].is_refused = True

    def _lose_patience(self) -> None:
        regained, self._replays_counted = self.replays - self._replays_counted, self.replays
        self._patience = min(self._patience + regained, _PATIENCE) - 1
        if self._patience < 0:
            raise Impure("it reads a tensor's value, or a shape, that keeps changing")


def has_room(sizes: Sequence[int]) -> bool:
    """For one more recording, beside some that keep so many bytes each."""
    return len(sizes) < _FEW or (len(sizes) < _MOST_RECORDINGS and sum(sizes) < _MOST_BYTES)
