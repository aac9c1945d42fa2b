"""Captured stand-ins: for the whole step, and where that cannot be, for each piece's gradients."""

from collections.abc import Callable, Mapping
from functools import partial
from operator import is_not

import torch
from torch import Tensor

from stoker.data.batches import Batch
from stoker.engine.fast.capture import Capture, Stage, Update
from stoker.engine.fast.compiling import Compilation
from stoker.engine.gradients import Backpropagation
from stoker.engine.optimizers import Phase
from stoker.engine.step import Step
from stoker.engine.task import Loss


class WholeStep:
    """Forward, backward, clipping, update and average, as one recording."""

    def __init__(
        self,
        step: Step,
        eager: Backpropagation,
        stage: Stage,
        compilation: Compilation | None,
        is_watched: bool,
        is_undisturbed: Callable[[int], bool],
    ) -> None:
        """Where it `is_watched`, a callback may keep a step's gradients, or drop them.
        `is_undisturbed` tells of a step that no code but Stoker's has run since the last."""
        self._is_undisturbed = is_undisturbed
        self._step, self._eager, self._is_watched = step, eager, is_watched
        (self._phase,) = step.phases
        update = Update(partial(_apply, step), step.tensors)
        self._capture = Capture(partial(eager.derive, self._phase), stage, compilation, update)
        self._shown: list[Tensor | None] = []

    def __call__(self, batch: Batch, step: int) -> Loss | None:
        self._step.load_dials()
        seed = self._eager.seed_of(self._phase, step)
        if not (derived := self._capture(batch, seed, undisturbed=self._is_undisturbed(step))):
            self._shown = []
            return None
        loss, gradients = derived
        if self._is_watched:
            own = iter(torch._foreach_mul([each for each in gradients if each is not None], 1))
            _show(self._phase, [None if each is None else next(own) for each in gradients])
        elif not self._shown or any(map(is_not, gradients, self._shown)):
            self._shown = gradients
            _show(self._phase, gradients)
        return loss


def _apply(step: Step, gradients: list[Tensor | None]) -> None:
    _show(step.phases[0], gradients)
    step.apply()


def _show(phase: Phase, gradients: list[Tensor | None]) -> None:
    for parameter, gradient in zip(phase.parameters, gradients, strict=True):
        parameter.grad = gradient


class CapturedPieces:
    """Serves any optimiser, several of them, `micro_batch` and fp16."""

    def __init__(
        self, eager: Backpropagation, stage: Stage, compilations: Mapping[str, Compilation]
    ) -> None:
        self._precision = eager.precision
        self._captures = {
            phase: Capture(partial(eager.derive, phase), stage, compilations.get(phase.label))
            for phase in eager.phases
        }

    def __call__(self, phase: Phase, piece: Batch, seed: int) -> Loss | None:
        if self._precision.scales:
            self._precision.load_scale()
        if not (derived := self._captures[phase](piece, seed)):
            return None
        loss, gradients = derived
        for parameter, gradient in zip(phase.parameters, gradients, strict=True):
            if gradient is None:
                continue
            if parameter.grad is not None:
                parameter.grad.add_(gradient)
            else:  # the recording will write over its own
                parameter.grad = gradient.clone()
        return loss
