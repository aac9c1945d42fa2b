"""Scoring and predicting, which never change the model, and what follows from a score."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from stoker.data.batches import Batch, cut, length_of, map_leaves, tensors_of
from stoker.data.joining import Joined, count_of
from stoker.data.own_state import reading_undone
from stoker.data.sources import IndexedBatches, Pass
from stoker.distributed.sharding import Sharding
from stoker.distributed.world import World
from stoker.engine.position import Position, at
from stoker.engine.precision import Precision, widened
from stoker.engine.scalars import LossMeter
from stoker.engine.schedules import Schedule
from stoker.engine.selection import Best, Patience
from stoker.engine.task import Task, checked, modules_of
from stoker.errors import DataError, TrainingError
from stoker.metrics.base import Metric
from stoker.metrics.catalog import Adapted, FunctionMetric, TorchMetric
from stoker.state.devices import move_attributes
from stoker.state.seeds import derive_seed
from stoker.state.snapshot import is_writable
from stoker.state.tree import snapshot
from stoker.state.weights import Weights

_HOST = torch.device("cpu")


@dataclass(frozen=True)
class Evaluator:
    model: nn.Module
    task: Task
    metrics: Mapping[str, Metric]
    phases: Sequence[str]
    """The optimisers' names, where there are several."""
    precision: Precision
    seed_all: Callable[[int], None]
    seed: int
    world: World
    most_batches: int | None = None
    sharding: Sharding | None = None

    def score(self, source: Pass) -> dict[str, float]:
        """Over the whole set, however it is batched and shared out."""
        meter, metrics = LossMeter(self.world), copy.deepcopy(self.metrics)
        device = None
        with self.evaluating():
            for number, batch in self._in_step(self._batches(source)):
                output = None
                for phase in self.phases or [""]:
                    loss = checked(self._call(self.task.loss, batch, *filter(None, [phase])))
                    meter.add(number, f"loss/{phase}" if phase else "loss", loss)
                    output = output if loss.output is None else loss.output
                if metrics:
                    outcome = self._outcome(output, batch)
                    if device is None:
                        device = next((each.device for each in tensors_of(outcome)), _HOST)
                        _move(metrics, device)
                    for metric in metrics.values():
                        metric.update(*outcome)
        meter.fetch()
        if not (scores := meter.take_means()):
            raise DataError(
                "there is nothing to evaluate: the data is empty, or a used-up iterator"
            )
        first, *others = self.world.gather(metrics, like=self.metrics)
        for each in (first, *others) if others else ():
            _move(each, device or _HOST)
        for name, metric in first.items():
            for other in others:
                metric.merge(other[name])
            result = metric.compute()
            parts = result.items() if isinstance(result, Mapping) else [("", result)]
            scores |= {f"{name}/{part}" if part else name: float(value) for part, value in parts}
        return scores

    def collect(self, source: Pass, function: Callable[[nn.Module, Batch], Any]) -> Any:
        """The function's results for all batches, joined, as NumPy where they are tensors."""
        results, first = Joined(), None

        def result_of(batch: Batch) -> Any:
            return map_leaves(_to_host, self._call(function, batch))

        @cache
        def trial() -> Any:
            # A model may well refuse a batch of another size. Then the shapes alone must tell.
            with suppress(Exception), reading_undone(self.model, self.task):
                if isinstance(source, IndexedBatches):
                    return result_of(source.first_with_one_more())
                return result_of(cut(first, slice(1, None), length_of(first)))
            return None

        with self.evaluating():
            for number, batch in self._batches(source):
                first = batch if first is None else first
                size = source.size_of(number) if isinstance(source, IndexedBatches) else None
                results.add(result_of(batch), size or count_of(batch))
            if not results:
                raise DataError("there is nothing to predict: the data is empty")
            whole = results.whole(trial)
        return map_leaves(lambda leaf: leaf.numpy() if isinstance(leaf, Tensor) else leaf, whole)

    def _call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with self.precision.autocast():
            if self.sharding:
                return self.sharding.call(function, self.model, *arguments)
            return function(self.model, *arguments)

    def _in_step(self, batches: Iterator[tuple[int, Batch]]) -> Iterator[tuple[int, Batch]]:
        """A process that has run out of batches must still lend the others its shards."""
        if self.sharding is None:
            yield from batches
            return
        for (number, batch), counts in self.sharding.in_step(batches):
            if counts:
                yield number, batch
            else:
                self._call(self.task.loss, batch)

    def _outcome(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        if output is None:
            raise TrainingError("metrics need the model's output: return Loss(..., output=output)")
        return self.task.outcome(map_leaves(widened, output), batch)

    def _batches(self, source: Pass) -> Iterator[tuple[int, Batch]]:
        for number, batch in islice(source.once(), self.most_batches):
            # The same draws every time, so a model with noise in it is judged on equal terms.
            self.seed_all(derive_seed(self.seed, "evaluate", number))
            yield number, batch

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """In eval mode and without gradients. Modes and buffers are as they were afterwards."""
        held = list(modules_of(self.task).modules())
        modes = [(module, module.training) for module in (*self.model.modules(), *held)]
        # Some modules, such as quantisers, keep statistics in eval mode too.
        buffers = [
            (module, name, buffer, buffer.clone())
            for module, _ in modes
            for name, buffer in _learned_buffers(module)
        ]
        self.model.eval()
        for module in held:
            module.training = False
        try:
            with torch.no_grad(), self.sharding.engaged() if self.sharding else nullcontext():
                yield
        finally:
            with torch.no_grad():
                for module, name, buffer, before in buffers:
                    if getattr(getattr(module, name), "shape", None) == before.shape:
                        buffer.data.copy_(before)  # which a stack does not take for a change
                        module._buffers[name] = buffer  # it may have been rebound
            if modes[0][1]:
                self.model.train()  # a module may override this to do more than set its flag
            for module, training in modes:
                if module.training != training:
                    module.training = training


def _move(metrics: Mapping[str, Metric], device: torch.device) -> None:
    for each in metrics.values():
        metric = each.metric if isinstance(each, Adapted) else each
        if not isinstance(metric, FunctionMetric | TorchMetric):  # which see to that themselves
            move_attributes(metric, device)


def _learned_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set and is_writable(buffer):
            yield name, buffer


def _to_host(leaf: Any) -> Any:
    return widened(leaf).detach().cpu() if isinstance(leaf, Tensor) else leaf


@dataclass(frozen=True)
class Validation:
    sources: Mapping[str, Pass]
    """By split. If the goal's is not among them, they are scored and choose nothing."""
    evaluator: Evaluator
    weights: Weights
    scored_weights: Callable[[], AbstractContextManager[None]]
    best: Best
    schedule: Schedule
    patience: Patience | None
    position_after: Callable[[int], Position]
    bags: Sequence[Pass] = ()
    """What each bag of members after the first holds out, in the place of `valid`."""

    def judge(self, step: int) -> tuple[dict[str, dict[str, float]], bool]:
        """The scores by split, and whether it is time to stop."""
        with self.scored_weights():
            scores = {name: self.evaluator.score(each) for name, each in self.sources.items()}
            if (metrics := scores.get(self.best.goal.split)) is None:
                return scores, False
            self.best.consider(step, metrics, self._other_costs())
        cost = self.best.goal.cost(metrics)
        self.schedule.observe(cost, step)
        return scores, self.patience is not None and self.patience.runs_out(cost, step)

    def _other_costs(self) -> list[float]:
        goal = self.best.goal
        if not self.bags or goal.split != "valid":
            return []
        metrics = {k: v for k, v in self.evaluator.metrics.items() if goal.metric.startswith(k)}
        return [goal.cost(replace(self.evaluator, metrics=metrics).score(bag)) for bag in self.bags]

    def reopen(self, step: int, *, was_stopped: bool) -> None:
        """After a fork, whose code or metrics may score the parent's best weights differently."""
        if (source := self.sources.get(self.best.goal.split)) is None:
            self.best.step, self.best.metrics, self.best.weights = None, {}, None
        if source is None or self.best.weights is None:
            return
        before = self.best.metrics.get(self.best.goal.metric)
        live = snapshot(self.weights.state_dict())
        self.weights.load_state_dict(self.best.weights)
        with at(self.position_after(self.best.step or 0)):
            self.best.metrics = self.evaluator.score(source)
            self.best.other_costs = self._other_costs()
        self.weights.load_state_dict(live)
        comparable = before == self.best.metrics.get(self.best.goal.metric) and self.best.same_goal
        for patience in filter(None, (self.patience, self.schedule.patience)):
            if not comparable:
                patience.lowest = self.best.goal.cost(self.best.metrics)
            if was_stopped or not comparable:
                patience.since = step
