"""One step: forward, backward, unscale, finite check, clip, update, average."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.linalg import vector_norm

from stoker.accel.kernels import Kernels
from stoker.data.batches import Batch, at_own_start
from stoker.distributed.exchange import add_up_gradients
from stoker.distributed.world import World
from stoker.engine.averaging import MovingAverage
from stoker.engine.freezing import Freezer
from stoker.engine.optim import FusedOptimizer, Phase
from stoker.engine.precision import Precision
from stoker.engine.scalars import LossMeter
from stoker.engine.schedules import Schedule
from stoker.engine.task import Loss, checked
from stoker.errors import TrainingError
from stoker.state.seeds import derive_seed


@dataclass(frozen=True)
class Clipping:
    value: float | None
    norm: float | None
    is_stacked: bool = False
    """Whether each gradient's first axis runs over the members of a stack."""

    def __bool__(self) -> bool:
        return bool(self.value or self.norm)

    def __call__(self, gradients: list[Tensor]) -> None:
        if self.value:
            torch._foreach_clamp_min_(gradients, -self.value)
            torch._foreach_clamp_max_(gradients, self.value)
        if self.norm and self.is_stacked:
            rows = [gradient.view(len(gradient), -1) for gradient in gradients]
            factors = _factor([vector_norm(row, dim=1, keepdim=True) for row in rows], self.norm)
            for row in rows:
                row.mul_(factors)
        elif self.norm:
            torch._foreach_mul_(gradients, _factor(torch._foreach_norm(gradients), self.norm))


def _factor(norms: list[Tensor] | tuple[Tensor, ...], limit: float) -> Tensor:
    whole: Tensor = vector_norm(torch.stack(norms), dim=0)
    return (limit / (whole + 1e-6)).clamp_(max=1.0)


T = TypeVar("T")

NOT_DETERMINISTIC = ("deterministic implementation", "non-deterministic", "not deterministic")


def is_about_determinism(message: object) -> bool:
    return any(phrase in str(message) for phrase in NOT_DETERMINISTIC)


def is_writable(buffer: Tensor) -> bool:
    """Whether its values can be copied, and put back in place."""
    is_whole = buffer.layout is torch.strided and not nn.parameter.is_lazy(buffer)
    return is_whole and 0 not in buffer.stride()


class Strictness:
    """Where torch is only to warn, attention takes its quicker form, though it has an exact one."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._has_run = False

    def __call__(self, passes: Callable[[], T], model: nn.Module) -> T:
        """If they have a kernel with no exact form, they are run again, and torch warns of it."""
        if not (self._on_gpu and torch.is_deterministic_algorithms_warn_only_enabled()):
            return passes()
        # That nearly always shows at once, and BatchNorm must not then count its batch twice.
        buffers = [] if self._has_run else [each for each in model.buffers() if is_writable(each)]
        before, self._has_run = [each.clone() for each in buffers], True
        torch._C._set_deterministic_algorithms(True, warn_only=False)
        try:
            return passes()
        except RuntimeError as error:
            if not is_about_determinism(error):
                raise
        finally:
            torch._C._set_deterministic_algorithms(True, warn_only=True)
        for buffer, value in zip(buffers, before, strict=True):
            buffer.detach().copy_(value)
        result = passes()
        torch._C._set_deterministic_algorithms(False)  # the other exact kernels would be in vain
        return result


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


@dataclass
class Step:
    model: nn.Module
    find_gradients: Gradients
    phases: Sequence[Phase]
    schedule: Schedule
    precision: Precision
    freezer: Freezer
    average: MovingAverage | None
    tally: LossMeter
    world: World
    clip: Clipping
    captured: Callable[[Batch, int], Loss | None] | None = None
    """Stands in for all that the step does on the device, whenever it can."""
    before_thaw: Sequence[Callable[[], None]] = ()
    updates: int = 0
    """Steps that changed the weights, which fp16 does not always do."""

    def __call__(self, pieces: Sequence[Batch], step: int) -> None:
        if step == self.freezer.thaws_at:
            for prepare in self.before_thaw:
                prepare()
            self.freezer.apply(step)
        self.take_in_thawed()
        self.schedule.set_rates(self.updates)
        if self.captured and (loss := self.captured(pieces[0], step)):
            self.tally.add(step, self.phases[0].label, loss)
            self.updates += 1
            return
        updated = False
        for phase in self.phases:
            update = self._update_by_closure if phase.needs_closure else self._update
            updated |= update(phase, pieces, step)
        if self.world.size > 1:
            self.world.follow_leader(list(self.model.buffers()))
        if updated:
            self.updates += 1
            if self.average:
                self.average.update(self.updates)

    def take_in_thawed(self) -> None:
        for phase in self.phases:
            phase.refresh()
        if self.average:
            self.average.refresh()

    @contextmanager
    def scored_weights(self) -> Iterator[None]:
        """For a while the model holds those that are scored and kept, such as their average."""
        for phase in self.phases:
            phase.set_mode("eval")
        try:
            with self.average.applied() if self.average else nullcontext():
                yield
        finally:
            for phase in self.phases:
                phase.set_mode("train")

    def _update(self, phase: Phase, pieces: Sequence[Batch], step: int) -> bool:
        for loss in self.find_gradients(phase, pieces, step):
            self.tally.add(step, phase.label, loss)
        self.take_in_thawed()  # a model may thaw a part of itself
        if self.precision.scales and not self.precision.accepts(gradients_of(phase), step):
            return False
        self._clip(phase)
        phase.optimizer.step()
        return True

    def _update_by_closure(self, phase: Phase, pieces: Sequence[Batch], step: int) -> bool:
        """For optimisers such as LBFGS, which evaluate the same batch as often as they like."""
        first: list[Sequence[Loss]] = []

        def mean_loss() -> Tensor:
            losses = self.find_gradients(phase, pieces, step)
            first[:] = first or [losses]
            self._clip(phase)
            sums = self.world.gather([(x.total.item(), float(dividing(x.count))) for x in losses])
            total, count = (sum(pair[n] for part in sums for pair in part) for n in (0, 1))
            return torch.tensor(total / (count or 1), dtype=torch.float64)

        phase.optimizer.step(mean_loss)
        for loss in first[0]:
            self.tally.add(step, phase.label, loss)
        return True

    def _clip(self, phase: Phase) -> None:
        if self.clip and (gradients := gradients_of(phase)):
            self.clip(gradients)

    @property
    def needs_host(self) -> bool:
        """Whether the update does. The three methods below serve a step that does not."""
        phase, *others = self.phases
        return bool(others) or self.precision.scales or type(phase.optimizer) is not FusedOptimizer

    def load_scalars(self) -> None:
        """Sets the numbers that a recording of `apply` reads."""
        self.phases[0].optimizer.load_rates()
        if self.average:
            self.average.load_weight(self.updates + 1)

    def apply(self) -> None:
        """All that follows the gradients."""
        self._clip(self.phases[0])
        self.phases[0].optimizer.step()
        if self.average:
            self.average.update(self.updates + 1)

    def tensors(self) -> list[Tensor]:
        """What `apply` changes, besides the model."""
        return [
            *self.phases[0].optimizer.tensors(),
            *(self.average.tensors() if self.average else ()),
        ]

    def state_dict(self) -> int:
        return self.updates

    def load_state_dict(self, updates: int) -> None:
        self.updates = updates
