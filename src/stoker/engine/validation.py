"""What follows from each validation score."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

from stoker.data.sources import Pass
from stoker.engine.evaluation import Evaluator
from stoker.engine.schedules import Schedule
from stoker.engine.selection import Best, Patience
from stoker.state.tree import snapshot
from stoker.state.weights import Weights


@dataclass(frozen=True)
class Validation:
    source: Pass
    evaluator: Evaluator
    weights: Weights
    scored_weights: Callable[[], AbstractContextManager[None]]
    best: Best
    schedule: Schedule
    patience: Patience | None

    def judge(self, step: int) -> tuple[dict[str, float], bool]:
        """The scores, and whether it is time to stop."""
        with self.scored_weights():
            metrics = self.evaluator.score(self.source)
            self.best.consider(step, metrics, self.weights.state_dict)
        cost = self.best.goal.cost(metrics)
        self.schedule.observe(cost, step)
        return metrics, self.patience is not None and self.patience.runs_out(cost, step)

    def reopen(self, step: int, *, was_stopped: bool) -> None:
        """After a fork, whose code or metrics may score the parent's best weights differently."""
        before = self.best.metrics.get(self.best.goal.metric)
        if self.best.weights is not None:
            live = snapshot(self.weights.state_dict())
            self.weights.load_state_dict(self.best.weights)
            self.best.metrics = self.evaluator.score(self.source)
            self.weights.load_state_dict(live)
        comparable = before == self.best.metrics.get(self.best.goal.metric) and self.best.same_goal
        for patience in filter(None, (self.patience, self.schedule.patience)):
            if not comparable:
                patience.lowest = self.best.goal.cost(self.best.metrics)
            if was_stopped or not comparable:
                patience.since = step
