"""What passes between a run and its task beside the batch: the step, and what the task logs.

It lies in the context and not on the task. So it is no part of what a task is or holds, and it
reaches a task that another one wraps, or that several runs share.
"""

from bisect import bisect_left
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stoker.errors import TrainingError

_STOKERS = ("loss", "lr", "grad_norm")


class Position(NamedTuple):
    step: int = 0
    """Updates made."""
    total_steps: int = 1

    @classmethod
    def of(cls, record: Mapping[str, Any]) -> "Position":
        """Of the weights that a run has left in its model."""
        updates = record.get("updates") if record["status"] == "finished" else None
        return cls(record["steps"] if updates is None else updates, record.get("total_steps", 1))

    @classmethod
    def in_checkpoint(
        cls, record: Mapping[str, Any], state: Mapping[str, Any], *, of_best: bool
    ) -> "Position":
        steps = state["best"]["step"] if of_best else state["step"]
        updates = Skipped(state.get("skipped", ())).updates_in(steps)
        return cls(updates, record.get("total_steps", 1))

    @property
    def progress(self) -> float:
        return self.step / self.total_steps


class Skipped(list[int]):
    """The numbers of the steps that made no update."""

    def state_dict(self) -> list[int]:
        return list(self)

    def load_state_dict(self, numbers: list[int]) -> None:
        self[:] = numbers

    def updates_in(self, steps: int) -> int:
        return steps - bisect_left(self, steps)


class Logged(NamedTuple):
    """The key of a logged mean. Among a loss's terms, it goes wherever they go."""

    name: str
    place: int


POSITION: ContextVar[Position | None] = ContextVar("position", default=None)
_LOGGED: ContextVar[dict[Logged, Any] | None] = ContextVar("logged", default=None)


@contextmanager
def at(position: Position) -> Iterator[None]:
    token = POSITION.set(position)
    try:
        yield
    finally:
        POSITION.reset(token)


class FromPosition:
    """Unlike a property, it gives way to a task's own attribute of that name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, task: Any, owner: type) -> Any:
        if task is None:
            return self
        if (position := POSITION.get()) is None and torch._C._current_graph_task_id() != -1:
            raise TrainingError(  # a GPU's runs in a thread of torch's, which has no context
                f"the task's {self._name} is not known during a backward pass. Read it in `loss`, "
                "and hand the number to the hook or the checkpointed function."
            )
        return getattr(position or Position(), self._name)


def with_logged(function: Any, *arguments: Any) -> tuple[Any, dict[Logged, Any]]:
    """Its result, and what it has logged."""
    logged: dict[Logged, Any] = {}
    token = _LOGGED.set(logged)
    try:
        return function(*arguments), logged
    finally:
        _LOGGED.reset(token)


def log(name: str, value: Any) -> None:
    if (logged := _LOGGED.get()) is None:
        return
    if not isinstance(name, str) or name.partition("/")[0] in _STOKERS:
        raise TrainingError(f"Task.log: {name!r} cannot be a name. Give a text of your own.")
    if isinstance(value, Tensor):
        value = value.detach().mean(dtype=torch.promote_types(value.dtype, torch.float32))
    elif isinstance(value, np.ndarray | np.bool_):
        value = float(value.mean())
    elif not isinstance(value, Real):
        kind = type(value).__name__
        raise TrainingError(f"Task.log: {name} is a {kind}. Give a number or a tensor.")
    logged[Logged(name, len(logged))] = value
