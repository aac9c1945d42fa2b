"""Judging validation scores: which weights are best, and when patience has run out."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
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
    """The evaluation with the lowest cost so far, and its weights. The earliest wins a tie."""

    def __init__(self, goal: Goal, live: Callable[[], dict[str, Any]], frozen: Frozen) -> None:
        self.goal, self._live, self._frozen = goal, live, frozen
        self.same_goal = True  # as that of the run whose state was loaded
        self.step: int | None = None
        self.metrics: dict[str, float] = {}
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

    def consider(self, step: int, metrics: Mapping[str, float]) -> None:
        """Until there is a finite score, the latest weights stand in."""
        lowest = self.goal.cost(self.metrics) if self.metrics else math.inf
        if self.goal.cost(metrics) < lowest or lowest == math.inf:
            self.step, self.metrics, self.weights = step, dict(metrics), self._live()

    def state_dict(self) -> dict[str, Any]:
        kept = {"step": self.step, "metrics": self.metrics, "weights": self.weights}
        return {"goal": str(self.goal)} | kept

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.step, self.metrics, self.weights = state["step"], state["metrics"], state["weights"]
        self.same_goal = state["goal"] == str(self.goal)
