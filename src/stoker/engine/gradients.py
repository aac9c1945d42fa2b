"""The gradient of the mean loss over a whole update, however that is split up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from stoker.data.batches import Batch
from stoker.engine.fast.purity import Reach
from stoker.engine.fast.replay import Replay
from stoker.engine.optimizers import Phase
from stoker.engine.parallel import add_up_gradients
from stoker.engine.precision import Precision
from stoker.engine.task import Loss, checked
from stoker.engine.world import World
from stoker.errors import TrainingError
from stoker.state.seeds import derive_seed


class Gradients(Protocol):
    def __call__(self, phase: Phase, pieces: Sequence[Batch], step: int) -> Sequence[Loss]:
        """Leaves the gradient in `.grad`, and returns the loss of each of this process's pieces."""


@dataclass
class Backpropagation:
    """Serves any model, any number of pieces and any number of processes."""

    model: nn.Module
    loss: Callable[..., Loss]
    phases: Sequence[Phase]
    precision: Precision
    world: World
    seed: int
    seed_all: Callable[[int], None]
    allow_unused: bool
    nominal_count: int
    """Stands in for an update's count until all its pieces are seen; it keeps fp16 in range."""
    _weight: tuple[float, Tensor] | None = field(default=None, init=False)

    def __call__(self, phase: Phase, pieces: Sequence[Batch], step: int) -> Sequence[Loss]:
        self.seed_all(self.seed_of(phase, step))
        for parameter in phase.parameters:
            parameter.grad = None
        whole = len(pieces) == 1 and self.world.size == 1
        scale, losses = self.precision.scale, []
        for piece in pieces:
            loss = self.forward(phase, piece)
            weight = scale / divisor(loss.count if whole else self.nominal_count)
            self._backward(phase, loss.total, weight)
            losses.append(loss if whole else loss._replace(output=None))
        if whole and scale == 1.0:
            return losses
        correction: Any = 1 / scale
        if not whole:
            count = sum(loss.count for loss in losses)
            if self.world.size > 1:
                count = add_up_gradients(phase, count, self.world, bool(pieces), self.allow_unused)
            correction = correction * self.nominal_count / divisor(count)
        if gradients := gradients_of(phase):
            torch._foreach_mul_(gradients, correction)
        return losses

    def seed_of(self, phase: Phase, step: int) -> int:
        return derive_seed(self.seed, "step", step, self.phases.index(phase), self.world.rank)

    def forward(self, phase: Phase, piece: Batch) -> Loss:
        with self.precision.autocast():
            loss = checked(self.loss(self.model, piece, *phase.arguments))
        if not loss.total.requires_grad:
            raise TrainingError("the loss does not depend on any parameter that is being trained")
        return loss

    def _backward(self, phase: Phase, total: Tensor, weight: float | Tensor) -> None:
        if isinstance(weight, Tensor):
            start = weighting(total, weight)
        else:
            if self._weight is None or self._weight[0] != weight:
                self._weight = weight, weighting(total, weight)
            start = self._weight[1]
        only = tuple(p for p in phase.parameters if p.requires_grad) if len(self.phases) > 1 else ()
        # Tensor.backward without its argument checks, which take a twentieth of a small step.
        Variable._execution_engine.run_backward(
            (total,), (start,), False, False, only, allow_unreachable=True, accumulate_grad=True
        )


class Replayed:
    """The same bits as `Backpropagation`, for one piece, one phase and one process."""

    def __init__(self, eager: Backpropagation, reach: Reach) -> None:
        self._eager = eager
        (self._phase,) = eager.phases
        self._parameters = [p for p in self._phase.parameters if p.requires_grad]
        self._replay = Replay(self._derive, reach, eager.seed_all)

    def __call__(self, phase: Phase, pieces: Sequence[Batch], step: int) -> Sequence[Loss]:
        loss, gradients = self._replay(pieces[0], self._eager.seed_of(phase, step))
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient
        return (loss,)

    def _derive(self, batch: Batch) -> tuple[Loss, list[Tensor | None]]:
        loss = self._eager.forward(self._phase, batch)
        gradients, storages = mean_gradients(loss, self._parameters), set()
        for place, (parameter, gradient) in enumerate(
            zip(self._parameters, gradients, strict=True)
        ):
            if gradient is None or gradient.is_sparse:
                continue
            # What `.backward()` sees to: the fused kernels and in-place clipping depend on it.
            storage = gradient.untyped_storage().data_ptr()
            if storage in storages or not _laid_out_alike(gradient, parameter):
                gradients[place] = gradient.new_empty_strided(
                    parameter.shape, parameter.stride()
                ).copy_(gradient)
            storages.add(storage)
        return loss, gradients


def mean_gradients(loss: Loss, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    start = weighting(loss.total, 1 / divisor(loss.count))
    return list(torch.autograd.grad(loss.total, parameters, start, allow_unused=True))


def weighting(total: Tensor, weight: float | Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.detach().to(total).reshape(total.shape)
    return total.new_full(total.shape, weight)


def divisor(count: Any) -> Any:
    """A batch with nothing to count, such as one of padding alone, has a gradient of zero."""
    return count + (count == 0)


def gradients_of(phase: Phase) -> list[Tensor]:
    """Of a sparse gradient, the values: scaling and clipping them in place does the same to it."""
    found = []
    for parameter in phase.parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad._values()
            found.append(gradient)
    return found


def _laid_out_alike(one: Tensor, other: Tensor) -> bool:
    steps = zip(one.shape, one.stride(), other.stride(), strict=True)
    return all(size == 1 or mine == theirs for size, mine, theirs in steps)
