"""Scoring and predicting, which never change the model, and what follows from a score."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.data.batches import Batch, length_of, map_leaves, tensors_of
from stoker.data.sources import Pass
from stoker.distributed.world import World
from stoker.engine.precision import Precision, widened
from stoker.engine.scalars import LossMeter
from stoker.engine.schedules import Schedule
from stoker.engine.selection import Best, Patience
from stoker.engine.task import Task, checked, modules_of
from stoker.errors import DataError, TrainingError
from stoker.metrics.base import Metric
from stoker.metrics.catalog import FunctionMetric, TorchMetric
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

    def score(self, source: Pass) -> dict[str, float]:
        """Over the whole set, however it is batched and shared out."""
        meter, metrics = LossMeter(self.world), copy.deepcopy(self.metrics)
        device = None
        with self._evaluating():
            for number, batch in self._batches(source):
                output = None
                for phase in self.phases or [""]:
                    with self.precision.autocast():
                        loss = checked(self.task.loss(self.model, batch, *filter(None, [phase])))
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
        results = []
        with self._evaluating():
            for _, batch in self._batches(source):
                with self.precision.autocast():
                    results.append(_per_sample(function(self.model, batch), batch))
                _gather_up(results)
        if not results:
            raise DataError("there is nothing to predict: the data is empty")
        return map_leaves(
            lambda leaf: leaf.numpy() if isinstance(leaf, Tensor) else leaf, _join(results)
        )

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
    def _evaluating(self) -> Iterator[None]:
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
            with torch.no_grad():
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
    for metric in metrics.values():
        if not isinstance(metric, FunctionMetric | TorchMetric):  # which see to that themselves
            move_attributes(metric, device)


def _learned_buffers(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    for name, buffer in module.named_buffers(recurse=False):
        if name not in module._non_persistent_buffers_set and is_writable(buffer):
            yield name, buffer


def _to_host(leaf: Any) -> Any:
    return widened(leaf).detach().cpu() if isinstance(leaf, Tensor) else leaf


def _per_sample(result: Any, batch: Batch) -> Any:
    """On the host. A list that is not one item a sample, as of several heads, becomes a tuple."""
    if isinstance(result, Mapping):
        return {key: _per_sample(part, batch) for key, part in result.items()}
    is_heads = type(result) is list and all(isinstance(part, Tensor) for part in result)
    if isinstance(result, tuple) or (is_heads and result and _are_heads(result, batch)):
        return tuple(_per_sample(part, batch) for part in result)
    return map_leaves(_to_host, result)


def _are_heads(parts: list[Tensor], batch: Batch) -> bool:
    sizes = {part.shape[:1] for part in parts}
    return len(sizes) == 1 and sizes == {(length_of(batch),)} != {(len(parts),)}


def _gather_up(results: list[Any]) -> None:
    """Keeps the parts few: each would stop the allocator from reusing a batch's activations."""
    while len(results) > 1:
        older, newer = results[-2:]
        are_rows = all(isinstance(part, Tensor) and part.ndim for part in (older, newer))
        if not (are_rows and older.shape[1:] == newer.shape[1:] and len(older) <= len(newer)):
            return
        results[-2:] = [torch.cat([older, newer])]


def _join(results: list[Any]) -> Any:
    """Tensors are concatenated, and so are lists, which hold one item for each sample."""
    first = results[0]
    if isinstance(first, Mapping):
        return {key: _join([result[key] for result in results if key in result]) for key in first}
    if any(isinstance(result, tuple) for result in results):
        return tuple(_join(list(parts)) for parts in zip(*results, strict=True))
    if first is None:
        return None
    if isinstance(first, np.ndarray) and len({result.shape[1:] for result in results}) == 1:
        return np.concatenate(results)
    if not isinstance(first, Tensor | np.ndarray | list):
        return results  # one for each batch, such as a model's cache
    if isinstance(first, Tensor):
        # A model that ends in squeeze() takes the first axis from a last batch of one.
        ndim = max(1, *(result.ndim for result in results))
        results = [result if result.ndim == ndim else result[None] for result in results]
        if len({result.shape[1:] for result in results}) == 1:
            return torch.cat(results)
    return [sample for result in results for sample in result]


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

    def judge(self, step: int) -> tuple[dict[str, dict[str, float]], bool]:
        """The scores by split, and whether it is time to stop."""
        with self.scored_weights():
            scores = {name: self.evaluator.score(each) for name, each in self.sources.items()}
            if (metrics := scores.get(self.best.goal.split)) is None:
                return scores, False
            self.best.consider(step, metrics, self.weights.state_dict)
        cost = self.best.goal.cost(metrics)
        self.schedule.observe(cost, step)
        return scores, self.patience is not None and self.patience.runs_out(cost, step)

    def reopen(self, step: int, *, was_stopped: bool) -> None:
        """After a fork, whose code or metrics may score the parent's best weights differently."""
        if (source := self.sources.get(self.best.goal.split)) is None:
            self.best.step, self.best.metrics, self.best.weights = None, {}, None
        if source is None or self.best.weights is None:
            return
        before = self.best.metrics.get(self.best.goal.metric)
        live = snapshot(self.weights.state_dict())
        self.weights.load_state_dict(self.best.weights)
        self.best.metrics = self.evaluator.score(source)
        self.weights.load_state_dict(live)
        comparable = before == self.best.metrics.get(self.best.goal.metric) and self.best.same_goal
        for patience in filter(None, (self.patience, self.schedule.patience)):
            if not comparable:
                patience.lowest = self.best.goal.cost(self.best.metrics)
            if was_stopped or not comparable:
                patience.since = step
