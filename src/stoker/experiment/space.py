"""The settings that a sweep stands for: all of them, random ones, or those that TPE proposes."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count, product
from typing import Any

from stoker.config.components import leaves
from stoker.config.experiments import Range, choice_key
from stoker.errors import needs_extra
from stoker.state.seeds import derive_seed

Axis = list[Any] | Range
Pick = Callable[[str, Axis], float]
"""Given an axis and its name: a number in the range, or a place in the list."""

_TRIES = 100
_CANDIDATES = 100  # for each proposal. With Optuna's 24, much of a large round lands far off.
_OFF = 0.5  # TPE's range goes on below 0 by this share of its width, and all that part means 0


@dataclass(frozen=True)
class Point:
    values: dict[str, Any]
    """The setting's overrides."""
    picks: Mapping[str, tuple[Axis, float]]
    """By name, each axis that it has, and where it lies on it."""


@dataclass(frozen=True)
class Space:
    axes: Mapping[str, Axis]
    """By dotted key. A choice may hold ranges, which are axes only where it is chosen."""

    @property
    def size(self) -> float:
        has_ranges = any(isinstance(leaf, Range) for _, leaf in leaves(dict(self.axes)))
        return math.inf if has_ranges else math.prod(map(len, self.axes.values()))  # type: ignore[arg-type]

    def grid(self) -> list[dict[str, Any]]:
        return [dict(zip(self.axes, each, strict=True)) for each in product(*self.axes.values())]

    def random(self, seed: int, *, tries_off: bool = False) -> Iterator[Point]:
        """Different points, for as long as new ones turn up.

        With `tries_off`, what can be switched off is so in half of them.
        """
        seen, misses, patience = set(), 0, _TRIES * min(self.size, _TRIES)
        for draw in count():
            point = self._point(_at_random(seed, draw, tries_off))
            misses = misses + 1 if (key := choice_key(point.values)) in seen else 0
            if not misses:
                seen.add(key)
                yield point
            if len(seen) == self.size or misses > max(patience, _TRIES * len(seen)):
                return

    def extremes(self) -> list[dict[str, Any]]:
        """A few settings that between them have each choice, and both ends of each range."""
        longest = max((len(a) for a in self.axes.values() if isinstance(a, list)), default=1)
        picks = (_at_end(end, place) for place in range(longest) for end in ("min", "max"))
        return [self._point(pick).values for pick in picks]

    def proposed(self, seed: int, standings: Sequence[tuple[Point, int]]) -> Iterator[Point]:
        """Optuna's, given each earlier point with its place. TPE needs no more of a score.

        The sampler is new each time, as it has no state worth saving. It keeps away from the
        points that it has just proposed, which it takes to be running.
        """
        optuna = import_optuna()
        with _quietly(optuna):
            sampler = optuna.samplers.TPESampler(
                seed=seed % 2**32,
                n_startup_trials=0,
                multivariate=True,
                group=True,
                constant_liar=True,
                n_ei_candidates=_CANDIDATES,
            )
            study = optuna.create_study(sampler=sampler)
            study.add_trials(_told(optuna, point, place) for point, place in standings)
        for _ in range(_TRIES):
            with _quietly(optuna):
                point = self._point(_suggested_by(study.ask()))
            yield point

    def _point(self, pick: Pick) -> Point:
        picks: dict[str, tuple[Axis, float]] = {}

        def along(name: str, axis: Axis) -> Any:
            picked = pick(name, axis)
            picks[name] = axis, (value := _rounded(picked, axis))
            return value if isinstance(axis, Range) else fill(f"{name}[{value}]", axis[int(value)])

        def fill(name: str, value: Any) -> Any:
            if type(value) is dict:
                return {key: fill(f"{name}.{key}", item) for key, item in value.items()}
            if type(value) is list:
                return [fill(f"{name}.{place}", item) for place, item in enumerate(value)]
            return along(name, value) if isinstance(value, Range) else value

        return Point({key: along(key, axis) for key, axis in self.axes.items()}, picks)


def _at_random(seed: int, draw: int, tries_off: bool) -> Pick:
    """A function of the axis and the draw alone, so more draws keep the earlier ones."""

    def pick(name: str, axis: Axis) -> float:
        share = (derive_seed(seed, f"sweep/{name}", draw) >> 11) / 2**53
        if not isinstance(axis, Range):
            return int(share * len(axis))
        if tries_off and _can_be_off(name, axis):
            return max(0.0, (2 * share - 1) * axis.max)
        low, high = axis.min, axis.max + axis.is_whole
        return float(low * (high / low) ** share if axis.log else low + (high - low) * share)

    return pick


def _can_be_off(name: str, axis: Range) -> bool:
    """No dropout, decay or smoothing is often the best, and an even draw would never try it."""
    return axis.min == 0 and not axis.is_whole and not name.endswith(".lr")


def _at_end(end: str, place: int) -> Pick:
    return lambda _, axis: getattr(axis, end) if isinstance(axis, Range) else place % len(axis)


def _rounded(value: float, axis: Axis) -> float:
    """Three digits, of the range's width where that is narrow, keep the folder's name readable."""
    if not isinstance(axis, Range):
        return value
    width = axis.max - axis.min
    digits = 2 - math.floor(math.log10(value if axis.log and value < width else width))
    return min(
        max(math.floor(value) if axis.is_whole else round(value, digits), axis.min), axis.max
    )


def import_optuna() -> Any:
    with needs_extra("search", "`search: tpe` (unlike `search: random`)"):
        import optuna

    return optuna


@contextmanager
def _quietly(optuna: Any) -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):  # of options that it calls experimental
            yield
    finally:
        optuna.logging.set_verbosity(verbosity)


def _suggested_by(trial: Any) -> Pick:
    def pick(name: str, axis: Axis) -> Any:
        if not isinstance(axis, Range):
            return trial.suggest_categorical(name, range(len(axis)))
        if _can_be_off(name, axis):
            return max(0.0, trial.suggest_float(name, -_OFF * axis.max, axis.max))
        suggest = trial.suggest_int if axis.is_whole else trial.suggest_float
        return suggest(name, axis.min, axis.max, log=axis.log)

    return pick


def _told(optuna: Any, point: Point, place: int) -> Any:
    kinds = optuna.distributions

    def described(name: str, axis: Axis, value: float) -> tuple[float, Any]:
        if not isinstance(axis, Range):
            return value, kinds.CategoricalDistribution(range(len(axis)))
        if _can_be_off(name, axis):
            lowest = -_OFF * axis.max
            return value or lowest / 2, kinds.FloatDistribution(lowest, axis.max)
        kind = kinds.IntDistribution if axis.is_whole else kinds.FloatDistribution
        return value, kind(axis.min, axis.max, log=axis.log)

    told = {name: described(name, *pick) for name, pick in point.picks.items()}
    return optuna.trial.create_trial(
        value=place,
        params={name: value for name, (value, _) in told.items()},
        distributions={name: kind for name, (_, kind) in told.items()},
    )
