"""The gradient of the mean loss over a whole update, however that is split up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from stoker.data.batches import Batch, at_own_start
from stoker.engine.determinism import Strictness
from stoker.engine.fast.kernels import Kernels
from stoker.engine.optimizers import Phase
from stoker.engine.parallel import add_up_gradients
from stoker.engine.precision import Precision
from stoker.engine.task import Loss, checked
from stoker.engine.world import World
from stoker.errors import TrainingError
from stoker.state.seeds import derive_seed


class Undivided(int):
    """The count of a loss with `reduction="sum"`: the log divides by it, but not the gradient."""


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
    nominal_count: int | None
    """Stands in for an update's count until all its pieces are seen; it keeps fp16 in range.
    None where every update is one piece."""
    kernels: Kernels
    strictly: Strictness
    captured: Callable[[Phase, Batch, int], Loss | None] | None = None
    """Stands in for `_accumulate`, whenever it can."""
    _weight: tuple[float, Tensor] | None = field(default=None, init=False)

    def __call__(self, phase: Phase, pieces: Sequence[Batch], step: int) -> Sequence[Loss]:
        losses = self.strictly(lambda: self._add_up(phase, pieces, step), self.model)
        if self.nominal_count is None and not self.precision.scales:
            return losses
        correction: Any = 1 / self.precision.scale
        if self.nominal_count is not None:
            count = sum(dividing(loss.count) for loss in losses)
            if self.world.size > 1:
                count = add_up_gradients(phase, count, self.world, bool(pieces), self.allow_unused)
            correction = correction * self.nominal_count / divisor(count)
        if gradients := gradients_of(phase):
            torch._foreach_mul_(gradients, correction)
        return losses

    def seed_of(self, phase: Phase, step: int, piece: int = 0) -> int:
        place = self.phases.index(phase), self.world.rank, *([piece] if piece else [])
        return derive_seed(self.seed, "step", step, *place)

    def derive(self, phase: Phase, piece: Batch) -> tuple[Loss, list[Tensor | None]]:
        """What `_accumulate` would add to each `.grad`, as a function that can be captured."""
        return self.strictly(lambda: self._derive(phase, piece), self.model)

    def _derive(self, phase: Phase, piece: Batch) -> tuple[Loss, list[Tensor | None]]:
        trained = [parameter for parameter in phase.parameters if parameter.requires_grad]
        with self.kernels():
            loss = self._forward(phase, piece)
            start = weighting(loss.total, 1 / divisor(self.nominal_count or loss.count))
            if self.precision.scales:
                start = start * self.precision.load_scale()
            with self.precision.exemptions():
                found = _run_backward(loss.total, start, trained, accumulate=False)
        own = dict(zip(trained, _as_backward_leaves_them(found, trained), strict=True))
        return detached(loss), [own.get(parameter) for parameter in phase.parameters]

    def _add_up(self, phase: Phase, pieces: Sequence[Batch], step: int) -> list[Loss]:
        for parameter in phase.parameters:
            parameter.grad = None
        seeds = (self.seed_of(phase, step, number) for number in range(len(pieces)))
        return [self._accumulate(phase, *pair) for pair in zip(pieces, seeds, strict=True)]

    def _accumulate(self, phase: Phase, piece: Batch, seed: int) -> Loss:
        if self.captured and (loss := self.captured(phase, piece, seed)):
            return loss
        self.seed_all(seed)
        with self.kernels():
            loss = self._forward(phase, piece)
            weight = self.precision.scale / divisor(self.nominal_count or loss.count)
            self._backward(phase, loss.total, weight)
        if self.captured or loss.terms:  # a GPU cannot record a later piece while this graph lives
            return detached(loss)
        return loss if loss.output is None else Loss(*loss[:3])

    def _forward(self, phase: Phase, piece: Batch) -> Loss:
        with self.precision.autocast():
            loss = checked(self.loss(self.model, at_own_start(piece), *phase.arguments))
        if not loss.total.requires_grad:
            raise TrainingError("the loss does not depend on any parameter that is being trained")
        return loss

    def _backward(self, phase: Phase, total: Tensor, weight: float | Tensor) -> None:
        if isinstance(weight, Tensor):
            start = weighting(total, weight)
        else:
            # Autograd may hand it on as a parameter's gradient, which is then clipped in place.
            if self._weight is None or self._weight[0] != weight or self._weight[1]._version:
                self._weight = weight, weighting(total, weight)
            start = self._weight[1]
        only = tuple(p for p in phase.parameters if p.requires_grad) if len(self.phases) > 1 else ()
        with self.precision.exemptions():
            _run_backward(total, start, only, accumulate=True)


def _run_backward(
    total: Tensor, start: Tensor, inputs: Sequence[Tensor], *, accumulate: bool
) -> Any:
    """torch's `backward` or `grad` without their checks, which take a twentieth of a small step
    and import SymPy."""
    return Variable._execution_engine.run_backward(
        (total,), (start,), False, False, tuple(inputs), True, accumulate
    )


def detached(loss: Loss) -> Loss:
    """Free of autograd's graph, and of the weights: a term may be one, which the update changes."""

    def own(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        is_computed = value.grad_fn is not None and not value._is_view()
        return value.detach() if is_computed else value.detach().clone()

    terms = loss.terms and {name: own(value) for name, value in loss.terms.items()}
    count = loss.count.detach() if isinstance(loss.count, Tensor) else loss.count
    return Loss(loss.total.detach(), count, terms)


def _as_backward_leaves_them(
    gradients: Sequence[Tensor | None], parameters: Sequence[Tensor]
) -> Iterator[Tensor | None]:
    """Each in its own memory, laid out as its parameter, for the fused kernels and clipping."""
    storages = set()
    for gradient, parameter in zip(gradients, parameters, strict=True):
        if gradient is not None and not gradient.is_sparse:
            storage = gradient.untyped_storage().data_ptr()
            if storage in storages or not _laid_out_alike(gradient, parameter):
                own = gradient.new_empty_strided(parameter.shape, parameter.stride())
                gradient = own.copy_(gradient)
            storages.add(storage)
        yield gradient


def mean_gradients(loss: Loss, parameters: Sequence[Tensor]) -> list[Tensor | None]:
    start = weighting(loss.total, 1 / divisor(loss.count))
    return list(_run_backward(loss.total, start, parameters, accumulate=False))


def weighting(total: Tensor, weight: float | Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.detach().to(total).reshape(total.shape)
    return total.new_full(total.shape, weight)


def divisor(count: Any) -> Any:
    """A batch with nothing to count, such as one of padding alone, has a gradient of zero."""
    return 1 if type(count) is Undivided else count + (count == 0)


def dividing(count: Any) -> Any:
    """What a piece adds to the count whose `divisor` is that of the whole update."""
    return 0 if type(count) is Undivided else count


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
