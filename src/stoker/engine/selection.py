"""Judging validation scores: which weights are best, and when patience has run out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

from stoker.config.problems import unknown
from stoker.errors import ConfigError
from stoker.state.frozen import Frozen, has_digest
from stoker.state.tree import snapshot


@dataclass(frozen=True)
class Goal:
    metric: str
    mode: str
    split: str = "valid"

    def cost(self, metrics: Mapping[str, float]) -> float:
        """The score, signed so that lower is better. One that is not finite is the worst."""
        if self.metric not in metrics:
            raise ConfigError(f"monitor: {unknown('metric', self.metric, metrics)}")
        score = metrics[self.metric]
        return math.inf if not math.isfinite(score) else score if self.mode == "min" else -score

    def __str__(self) -> str:
        return f"{self.mode} {self.metric}" + f" of {self.split}" * (self.split != "valid")


@dataclass
class Patience:
    steps: int
    min_delta: float = 0.0
    relative: bool = False
    lowest: float = math.inf
    since: int = 0

    def runs_out(self, cost: float, step: int) -> bool:
        scale = abs(self.lowest) if self.relative and math.isfinite(self.lowest) else 1.0
        if cost < self.lowest - self.min_delta * scale:
            self.lowest, self.since = cost, step
        return step - self.since >= self.steps

    def state_dict(self) -> dict[str, Any]:
        return {"lowest": self.lowest, "since": self.since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.lowest, self.since = state["lowest"], state["since"]


class Best:
    """The evaluation with the lowest cost so far, and its weights. The earliest wins a tie.

    In a bagged model, `step` and `metrics` are the first bag's, and each bag has the weights of its
    own best evaluation. Its members take turns with the others' along every weight's first axis.
    """

    def __init__(self, goal: Goal, live: Callable[[], dict[str, Any]], frozen: Frozen) -> None:
        self.goal, self._live, self._frozen = goal, live, frozen
        self.same_goal = True  # as that of the run whose state was loaded
        self.step: int | None = None
        self.metrics: dict[str, float] = {}
        self.other_costs: list[float] = []  # the lowest of each bag after the first
        self._copy: dict[str, Any] | None = None
        self._digests: dict[str, str] = {}  # of the weights that are not copied

    @property
    def weights(self) -> dict[str, Any] | None:
        """To be used at once: a frozen one is the model's own, unless that has changed since."""
        if not (self._copy and self._digests):
            return self._copy
        live = self._live()
        lost = {
            k: whole for k, whole in self._digests.items() if not has_digest(live.get(k), whole)
        }
        return self._copy | {key: live.get(key) for key in self._digests} | self._frozen.find(lost)

    @weights.setter
    def weights(self, weights: dict[str, Any] | None) -> None:
        self._digests = digests = self._frozen.leave_out(weights or {})
        self._copy = snapshot(weights and weights | dict.fromkeys(digests))

    def consider(
        self, step: int, metrics: Mapping[str, float], other_costs: Sequence[float] = ()
    ) -> None:
        """Until there is a finite score, the latest weights stand in."""
        costs = [self.goal.cost(metrics), *other_costs]
        lowest = [self.goal.cost(self.metrics), *self.other_costs] if self.metrics else []
        lowest = lowest if len(lowest) == len(costs) else [math.inf] * len(costs)
        is_better = [cost < low or low == math.inf for cost, low in zip(costs, lowest, strict=True)]
        self.other_costs = list(map(min, costs, lowest))[1:]
        if is_better[0]:
            self.step, self.metrics = step, dict(metrics)
        if all(is_better):
            self.weights = self._live()
        elif any(is_better):
            kept, count = snapshot(self.weights), len(costs)
            for name, live in self._live().items():
                for bag in compress(range(count), is_better):
                    kept[name][bag::count] = live[bag::count]
            self.weights = kept

    def state_dict(self) -> dict[str, Any]:
        kept = {"step": self.step, "metrics": self.metrics, "weights": self.weights}
        others = {"other_costs": self.other_costs} if self.other_costs else {}
        return {"goal": str(self.goal)} | kept | others

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.metrics, self.weights = state["step"], state["metrics"], state["weights"]
        self.other_costs = list(state.get("other_costs", ()))
        self.same_goal = state["goal"] == str(self.goal)
