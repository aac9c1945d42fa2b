"""Finds a small model's gradients without its Python and without autograd.

The kernels of a forward and backward pass are recorded once for each shape of batch, and then
called directly. A recording is trusted only after it has given the eager bits on another batch,
so a replayed run and an eager one are the same run.
"""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stoker.data.batches import Batch
from stoker.engine.fast.purity import Impure, Reach
from stoker.engine.fast.recording import Program, record
from stoker.engine.task import Loss

Derive = Callable[[Batch], tuple[Loss, list[Tensor | None]]]
"""A batch's loss, and the gradient of its mean for each parameter."""

_RECORD_AFTER = 4  # batches of one shape; a recording costs about as much as ten steps
_MOST_SHAPES = 4
_LARGEST_BATCH = 1_000_000  # values; a recording keeps every intermediate tensor for a moment

log = logging.getLogger(__name__)


class Replay:
    """`derive` must be pure: it works on its batch, what is in `reach` and torch's generator."""

    def __init__(self, derive: Derive, reach: Reach, seed_all: Callable[[int], None]) -> None:
        self._derive = derive
        self._reach = reach
        self._is_unchanged: Callable[[], bool] | None = None
        self._seed_all = seed_all
        self._seen: dict[Any, int] = {}
        self._on_trial: dict[Any, Program] = {}
        self._trusted: dict[Any, Program] = {}
        self._terms: list[str] = []
        self._given_up = False

    def __call__(self, batch: Batch, seed: int) -> tuple[Loss, list[Tensor | None]]:
        inputs = _fields(batch)
        shape = _shape(batch, inputs)
        if self._is_unchanged and not self._is_unchanged():
            self._give_up("something outside the step has changed the model")
        if program := self._trusted.get(shape):
            try:
                return self._play(program, inputs, seed)
            except (RuntimeError, IndexError):
                pass  # the eager pass fails too, and with a better message
        elif inputs and not self._given_up:
            self._seen[shape] = self._seen.get(shape, 0) + 1
            if len(self._seen) > _MOST_SHAPES or sum(map(Tensor.numel, inputs)) > _LARGEST_BATCH:
                self._give_up("its batches are large, or of many shapes")
            elif self._seen[shape] > _RECORD_AFTER:
                return self._learn(batch, inputs, seed)
        self._seed_all(seed)
        return self._derive(batch)

    def _play(
        self, program: Program, inputs: Sequence[Tensor], seed: int
    ) -> tuple[Loss, list[Tensor | None]]:
        if program.is_random:
            self._seed_all(seed)
        with torch._C._AutoDispatchBelowAutograd():
            total, count, *rest = program.run(*inputs)
        terms = {name: rest.pop(0) for name in self._terms}
        return Loss(total, count, terms), rest

    def _learn(
        self, batch: Batch, inputs: Sequence[Tensor], seed: int
    ) -> tuple[Loss, list[Tensor | None]]:
        """Records, or tries the recording out. Either way the eager pass is the one that counts."""
        shape, played = _shape(batch, inputs), None
        program = self._on_trial.pop(shape, None)
        try:
            with self._rehearsing(inputs, seed):
                if program is None:
                    self._is_unchanged = self._is_unchanged or self._reach.watch()
                    self._on_trial[shape] = record(lambda: self._flat(*self._derive(batch)), inputs)
                else:
                    outputs = self._flat(*self._play(program, inputs, seed))
                    played = _copies([*outputs, *self._reach.tensors])
        except Exception as error:  # whatever went wrong, the eager pass does not need a recording
            self._give_up(str(error) if isinstance(error, Impure) else repr(error))
        self._seed_all(seed)
        result = self._derive(batch)
        if program is not None and played is not None:
            if all(map(_same, played, [*self._flat(*result), *self._reach.tensors])):
                self._trusted[shape] = program
            else:
                self._give_up("a recording of it gave other bits")
        return result

    def _flat(self, loss: Loss, gradients: list[Tensor | None]) -> list[Any]:
        self._terms = list(loss.terms or ())
        return [loss.total, loss.count, *(loss.terms or {}).values(), *gradients]

    @contextmanager
    def _rehearsing(self, inputs: Sequence[Tensor], seed: int) -> Iterator[None]:
        changing = [*self._reach.tensors, *inputs]
        before = _copies(changing)
        self._seed_all(seed)
        try:
            yield
        finally:
            with torch.no_grad():
                for tensor, value in zip(changing, before, strict=True):
                    tensor.copy_(value)

    def _give_up(self, reason: str) -> None:
        self._given_up, self._is_unchanged = True, None
        self._trusted.clear()
        log.debug("The step is not replayed: %s.", reason)


def _fields(batch: Batch) -> Sequence[Tensor]:
    """None, unless the batch is a tensor or a flat tuple, list or dict of distinct tensors."""
    fields = (
        batch
        if isinstance(batch, tuple | list)
        else [*batch.values()]
        if type(batch) is dict
        else [batch]
    )
    distinct = {field.data_ptr() for field in fields if type(field) is Tensor}
    return fields if len(distinct) == len(fields) else ()


def _shape(batch: Batch, inputs: Sequence[Tensor]) -> tuple[Any, ...]:
    """The fields' names belong to it: they decide what the model does with each."""
    names = tuple(batch) if type(batch) is dict else type(batch)
    return names, *[(tensor.shape, tensor.stride(), tensor.dtype) for tensor in inputs]


def _copies(values: Sequence[Any]) -> list[Any]:
    return [value.detach().clone() if isinstance(value, Tensor) else value for value in values]


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, Tensor) and isinstance(other, Tensor):
        return one.shape == other.shape and torch.allclose(one, other, 0, 0, equal_nan=True)
    return type(one) is type(other) and bool(one == other)
