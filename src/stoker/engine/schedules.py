"""Learning rates as a function of the number of real updates."""

import inspect
import logging
import math
import warnings
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from stoker.config.components import is_function
from stoker.config.durations import Timeline
from stoker.config.optimization import ScheduleSpec
from stoker.engine.optim import Phase
from stoker.engine.selection import Patience
from stoker.errors import ConfigError

Curve = Callable[[int], float]
"""The share of the configured rate that an update uses, given how many came before it."""

log = logging.getLogger(__name__)


class Schedule(Protocol):
    @property
    def patience(self) -> Patience | None:
        """Of a schedule that follows the validation score."""

    def set_rates(self, updates: int) -> None: ...

    def observe(self, cost: float, step: int) -> None: ...

    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> None: ...


class CurveSchedule:
    def __init__(self, phases: Sequence[Phase], curve: Curve, plateau: "Plateau | None") -> None:
        self._phases = phases
        self._curve = curve
        self._plateau = plateau
        self._factor, self._groups = 1.0, self._count_groups()
        self.patience = plateau.patience if plateau else None

    def set_rates(self, updates: int) -> None:
        factor = self._curve(updates) * (self._plateau.level if self._plateau else 1.0)
        groups = self._count_groups()  # the user may add one
        if factor == self._factor and groups == self._groups:
            return
        # Those that are up to date are left alone, as a callback may have set their rates.
        known = self._groups if factor == self._factor else [0] * len(groups)
        self._factor, self._groups = factor, groups
        for phase, start in zip(self._phases, known, strict=True):
            pairs = zip(phase.optimizer.param_groups[start:], phase.settings[start:], strict=True)
            for group, settings in pairs:
                if settings.get("lr") is not None:
                    group["lr"] = settings["lr"] * factor

    def _count_groups(self) -> list[int]:
        return [len(phase.settings) for phase in self._phases]

    def _rates(self) -> list[float | None]:
        return [settings.get("lr") for phase in self._phases for settings in phase.settings]

    def observe(self, cost: float, step: int) -> None:
        if self._plateau:
            self._plateau.observe(cost, step)

    def state_dict(self) -> dict[str, Any]:
        state = {"factor": self._factor, "rates": self._rates()}
        if self._plateau is None:
            return state
        return state | {
            "level": self._plateau.level,
            "patience": self._plateau.patience.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # torch's optimisers come back with their last rates, which a callback may have set.
        rates = self._rates()
        have_rates = state.get("rates") == rates and not any(p.is_fused for p in self._phases)
        self._factor = state["factor"] if have_rates else math.nan
        self._groups = self._count_groups()
        if self._plateau and "level" in state:
            self._plateau.level = state["level"]
            self._plateau.patience.load_state_dict(state["patience"])


class Plateau:
    def __init__(self, options: Mapping[str, Any], timeline: Timeline) -> None:
        steps = timeline.steps(options["patience"])
        self.patience = Patience(steps, options["min_delta"], options["relative"])
        self.level = 1.0
        self._factor, self._floor = options["factor"], options["floor"]

    def observe(self, cost: float, step: int) -> None:
        if self.patience.runs_out(cost, step):
            self.level = max(self.level * self._factor, self._floor)
            self.patience.since = step


class TorchSchedule:
    """Schedulers in the style of torch.optim.lr_scheduler, stepped once for each update."""

    patience = None

    def __init__(self, schedulers: Sequence[Any], settings: Any) -> None:
        self._schedulers = schedulers
        self._settings = settings
        self._updates = 0
        self._first_rates = [[g["lr"] for g in each.optimizer.param_groups] for each in schedulers]

    def set_rates(self, updates: int) -> None:
        while self._updates < updates:
            self._updates += 1
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # about call order
                for scheduler in self._schedulers:
                    scheduler.step()

    def observe(self, cost: float, step: int) -> None:
        pass

    def state_dict(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        return {"settings": self._settings, "updates": self._updates, "schedulers": states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("settings") == self._settings:
            self._updates = state["updates"]
            for scheduler, saved in zip(self._schedulers, state["schedulers"], strict=True):
                scheduler.load_state_dict(saved)
            return
        # The saved state holds the old arguments, so an edited schedule is replayed instead.
        for scheduler, rates in zip(self._schedulers, self._first_rates, strict=True):
            for group, rate in zip(scheduler.optimizer.param_groups, rates, strict=True):
                group["lr"] = rate


def wraps_optimizer(spec: ScheduleSpec | None) -> bool:
    """Whether the schedule is built around a torch optimiser, as torch's own are."""
    if spec is None or spec.is_built_in:
        return False
    target = spec.target()
    if not callable(target):
        raise ConfigError(
            "schedule: give the scheduler's class and its arguments, or a function of the "
            "optimizer, not a scheduler that is already built"
        )
    first = next(iter(inspect.signature(target).parameters), None)
    takes_one = is_function(target) and len(inspect.signature(target).parameters) == 1
    return first == "optimizer" or (takes_one and first not in ("step", "update", "updates"))


def build_schedule(
    spec: ScheduleSpec | None, phases: Sequence[Phase], timeline: Timeline
) -> Schedule:
    if spec is None:
        return CurveSchedule(phases, lambda updates: 1.0, None)
    if wraps_optimizer(spec):
        return _torch_schedule(spec, phases, timeline.total_steps)
    warmup = timeline.steps(spec.warmup) if spec.warmup else 0
    if warmup > timeline.total_steps:
        log.warning("The warm-up of %s is longer than the whole run.", spec.warmup)
    if spec.type == "onecycle":
        return CurveSchedule(phases, _one_cycle(spec, timeline), None)
    curve = _curve(spec, warmup, timeline)
    plateau = Plateau(spec.arguments, timeline) if spec.type == "plateau" else None
    return CurveSchedule(phases, lambda n: curve(n) * min((n + 1) / (warmup or 1), 1.0), plateau)


def _curve(spec: ScheduleSpec, warmup: int, timeline: Timeline) -> Curve:
    options, total = spec.arguments, timeline.total_steps
    match spec.type:
        case "constant" | "plateau":
            return lambda n: 1.0
        case "linear":
            fall = (1 - options["floor"]) / max(total - warmup, 1)
            return lambda n: 1 - fall * max(n - warmup, 0)
        case "cosine":
            return lambda n: _glide(1.0, options["floor"], (n - warmup) / max(total - warmup, 1))
        case "step" if options["every"]:
            every = timeline.steps(options["every"])
            return lambda n: float(options["factor"] ** (n // every))
        case "step":
            drops = sorted(map(timeline.steps, options["at"]))
            return lambda n: float(options["factor"] ** bisect_right(drops, n))
    own = spec.bind({"total_steps": total, "steps_per_epoch": timeline.steps_per_epoch})
    parameters = inspect.signature(own).parameters.values()
    wants_total = sum(parameter.default is parameter.empty for parameter in parameters) > 1
    return (lambda n: float(own(n, total))) if wants_total else (lambda n: float(own(n)))


def _one_cycle(spec: ScheduleSpec, timeline: Timeline) -> Curve:
    last = timeline.total_steps - 1
    peak = (timeline.steps(spec.warmup) if spec.warmup else 0.3 * timeline.total_steps) - 1
    start, floor = spec.arguments["start"], spec.arguments["floor"]

    def curve(updates: int) -> float:
        if updates < peak:
            return _glide(start, 1.0, updates / peak)
        return _glide(1.0, floor, (updates - max(peak, 0)) / max(last - max(peak, 0), 1))

    return curve


def _glide(start: float, end: float, progress: float) -> float:
    """Half a cosine wave from `start` to `end`."""
    return end + (start - end) * (1 + math.cos(math.pi * min(max(progress, 0.0), 1.0))) / 2


def _torch_schedule(spec: ScheduleSpec, phases: Sequence[Phase], total: int) -> TorchSchedule:
    if spec.warmup:
        raise ConfigError("schedule.warmup cannot be added to a scheduler that sets rates itself")
    facts = dict.fromkeys(("total_steps", "T_max", "num_training_steps"), total)
    built = [spec.call(spec.target(), spec.arguments, facts, phase.optimizer) for phase in phases]
    if "metrics" in inspect.signature(built[0].step).parameters:
        raise ConfigError("schedule: for a rate that follows the validation score, use `plateau`")
    plain = {key: value for key, value in spec.arguments.items() if not callable(value)}
    rates = [settings.get("lr") for phase in phases for settings in phase.settings]
    return TorchSchedule(built, repr((type(built[0]).__name__, plain, rates, total)))
