"""When to log, evaluate and save."""

import math
from time import monotonic

from stoker.config.durations import Duration, Timeline
from stoker.config.schema import TrainingConfig

_SAVE_SECONDS = 60.0
_SAVE_SHARE = 0.01  # of the run's time, where saving is slow
_SAVE_SECONDS_PER_WEIGHT = 16 / 300e6  # until one has been timed: four floats each, at 300 MB/s


class Cadence:
    def __init__(self, config: TrainingConfig, timeline: Timeline) -> None:
        epoch, evaluations = timeline.steps_per_epoch, config.eval_every
        self._log_every = epoch if epoch and epoch <= 500 else 100
        if config.log_every:
            self._log_every = timeline.steps(config.log_every)
        self._eval_every = epoch or timeline.steps(Duration(10.0, "%"))
        if evaluations:
            self._eval_every = timeline.steps(evaluations.every)
        self._denser_after, self._denser_every = math.inf, 1
        if evaluations and evaluations.after and evaluations.then:
            self._denser_after = timeline.steps(evaluations.after)
            self._denser_every = timeline.steps(evaluations.then)

    def logs(self, step: int) -> bool:
        return step % self._log_every == 0

    def evaluates(self, step: int) -> bool:
        return step % (self._denser_every if step > self._denser_after else self._eval_every) == 0


class SaveClock:
    """The one thing in a run that looks at the time. Saving never changes a result."""

    def __init__(
        self, every: Duration | None, timeline: Timeline, weights: int, *, periodic: bool
    ) -> None:
        self._adapts = every is None and periodic
        self._steps = timeline.steps(every) if every and every.seconds is None else None
        self._seconds = _SAVE_SECONDS if self._adapts else (every and every.seconds) or math.inf
        self._wait(monotonic(), weights * _SAVE_SECONDS_PER_WEIGHT)

    def is_due(self, step: int, now: float) -> bool:
        return now >= self._next or (self._steps is not None and step % self._steps == 0)

    def saved(self, started: float) -> None:
        now = monotonic()
        self._wait(now, now - started)

    def _wait(self, now: float, save_seconds: float) -> None:
        self._next = now + max(self._seconds, save_seconds / _SAVE_SHARE if self._adapts else 0.0)
