"""One step: forward, backward, unscale, finite check, clip, update, average, `after_step`.

This is its only definition. A backend may give the same result sooner, or else declines.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stoker.data.batches import Batch, at_own_start
from stoker.distributed.gradients import GradientSum
from stoker.distributed.world import World
from stoker.engine.averaging import MovingAverage
from stoker.engine.freezing import Freezer
from stoker.engine.gradients import (
    Clipping,
    Strictness,
    as_backward_leaves_them,
    detached,
    dividing,
    divisor,
    gradient_norm,
    gradients_of,
    run_backward,
    weighting,
)
from stoker.engine.halving import Attempts, Halving
from stoker.engine.optim import FusedOptimizer, Phase
from stoker.engine.position import POSITION, Position, Skipped, with_logged
from stoker.engine.precision import Precision
from stoker.engine.scalars import LossMeter
from stoker.engine.schedules import Schedule
from stoker.engine.task import Loss, training_loss
from stoker.errors import TrainingError
from stoker.state.seeds import derive_seed
from stoker.state.tree import Stateful


class Backend:
    """What a step asks before it does the work itself. This one declines everything."""

    records = False
    """Whether it may record a later pass, which it cannot while an earlier one's graph lives."""

    def __init__(self) -> None:
        self.parts: dict[str, Stateful] = {}
        """What it needs saved with the run."""

    def whole_step(self, batch: Batch, number: int) -> Loss | None:
        """Does all that the step does on the device, or returns None."""
        return None

    def found_gradients(self) -> Loss | None:
        """The loss, if the update's gradients are in `.grad` already."""
        return None

    def add_gradients(self, phase: Phase, batch: Batch, seed: int) -> Loss | None:
        """Adds one micro-batch's gradients to `.grad`, or returns None."""
        return None

    def before_thaw(self) -> None:
        """The run itself is about to change the model."""

    def close(self) -> None:
        """Lets go of its memory, without waiting for the collector."""


@dataclass(eq=False)
class Step:
    """Serves any model, any number of micro-batches and any number of processes."""

    model: nn.Module
    loss: Callable[..., Loss]
    phases: Sequence[Phase]
    schedule: Schedule
    precision: Precision
    freezer: Freezer
    average: MovingAverage | None
    clip: Clipping
    meter: LossMeter
    world: World
    seed: int
    seed_all: Callable[[int], None]
    strictly: Strictness
    allow_unused: bool
    nominal_count: int | None
    """Stands in for an update's count until all its micro-batches are seen; it keeps fp16 in range.
    None where every update is one of them."""
    kernels: Callable[[], AbstractContextManager[Any]]
    """Is entered around each forward and backward pass."""
    after_step: Callable[[nn.Module], None] | None
    total_steps: int
    is_reported: Callable[[int], bool]
    """Whether a row may be logged after this many steps."""
    clipped_norm: Tensor
    """The gradient's before it was last clipped. A recording writes it here too."""
    halving: Halving | None = None
    overlaps: bool = False
    """Whether gradients may be sent during a pass, which must then exchange nothing else."""
    updates: int = 0
    """Steps that changed the weights, which fp16 does not always do."""
    skipped: Skipped = field(default_factory=Skipped, init=False)
    _weight: tuple[float, Tensor] | None = field(default=None, init=False)

    def __call__(self, micro_batches: Sequence[Batch], number: int, backend: Backend) -> None:
        if number == self.freezer.thaws_at:
            backend.before_thaw()
            self.freezer.apply(number)
        self._take_in_thawed()
        self.schedule.set_rates(self.updates)
        self.meter.latest = {}
        POSITION.set(Position(self.updates, self.total_steps))
        if micro_batches and (loss := backend.whole_step(micro_batches[0], number)):
            self.meter.add(number, self.phases[0].label, loss)
            self._note_norm(self.phases[0], number)
            self._count_update(number)
            return
        updated = False
        for phase in self.phases:
            if phase.needs_closure:
                losses = self._update_by_closure(phase, micro_batches, number, backend)
            else:
                losses = self._find_gradients(phase, micro_batches, number, backend)
            for loss in losses:
                self.meter.add(number, phase.label, loss)
            updated |= phase.needs_closure or self._update(phase, number)
        if self.world.size > 1:
            self.world.follow_leader(list(self.model.buffers()))
        if updated:
            if self.average:
                self.average.update(self.updates + 1)
            self._count_update(number)
        else:
            self.skipped.append(number)

    def _count_update(self, number: int) -> None:
        self.updates += 1
        POSITION.set(Position(self.updates, self.total_steps))
        if self.after_step:
            self.seed_all(derive_seed(self.seed, "after_step", number))  # alike in all processes
            with torch.no_grad():
                self.meter.add_logged(number, with_logged(self.after_step, self.model)[1])

    def position_after(self, steps: int) -> Position:
        return Position(self.skipped.updates_in(steps), self.total_steps)

    def _find_gradients(
        self, phase: Phase, micro_batches: Sequence[Batch], number: int, backend: Backend
    ) -> list[Loss]:
        """Leaves the gradient of the whole update's mean loss in `.grad`."""
        if found := backend.found_gradients():
            return [found]
        attempts: Callable[[], Attempts] = partial(self.strictly.attempts, self.model)
        if shared := self._gradient_sum(phase):
            attempts = partial(shared.over, attempts)
        for attempt in self.halving.attempts(attempts) if self.halving else attempts():
            with attempt:
                for parameter in phase.parameters:
                    parameter.grad = None
                losses = []
                for place, batch in enumerate(micro_batches):
                    seed = self.seed_of(phase, number, place)
                    loss = backend.add_gradients(phase, batch, seed)
                    sends = shared if place == len(micro_batches) - 1 else None
                    losses.append(loss or self._add_gradients(phase, batch, seed, backend, sends))
        if self.nominal_count is None and not self.precision.scales:
            return losses
        correction: Any = 1 / self.precision.scale
        if self.nominal_count is not None:
            count = sum(dividing(loss.count) for loss in losses)
            if shared:
                count = shared.finish(
                    count, has_samples=bool(losses), allow_unused=self.allow_unused
                )
            correction = correction * self.nominal_count / divisor(count)
        if gradients := gradients_of(phase):
            torch._foreach_mul_(gradients, correction)
        return losses

    def _gradient_sum(self, phase: Phase) -> GradientSum | None:
        if self.world.size == 1:
            return None
        named = dict(zip(phase.names, phase.parameters, strict=True))
        return GradientSum(named, self.world, self.model.parameters() if self.overlaps else None)

    def _add_gradients(
        self,
        phase: Phase,
        batch: Batch,
        seed: int,
        backend: Backend,
        sends: GradientSum | None = None,
    ) -> Loss:
        self.seed_all(seed)
        only = tuple(p for p in phase.parameters if p.requires_grad) if len(self.phases) > 1 else ()
        with self.kernels():
            loss = self._forward(phase, batch)
            weight = self.precision.scale / divisor(self.nominal_count or loss.count)
            with self.precision.exemptions(), sends.overlapping() if sends else nullcontext():
                run_backward(loss.total, self._start(loss.total, weight), only, accumulate=True)
        if backend.records or loss.terms:
            return detached(loss)
        return loss if loss.output is None else Loss(*loss[:3])

    def _forward(self, phase: Phase, batch: Batch) -> Loss:
        with self.precision.autocast():
            loss = training_loss(self.loss, self.model, at_own_start(batch), *phase.arguments)
        if not loss.total.requires_grad:
            raise TrainingError("the loss does not depend on any parameter that is being trained")
        return loss

    def _start(self, total: Tensor, weight: float | Tensor) -> Tensor:
        """The loss's own gradient, made once where it stays the same."""
        if isinstance(weight, Tensor):
            return weighting(total, weight)
        # Autograd may hand it on as a parameter's gradient, which is then clipped in place.
        if self._weight is None or self._weight[0] != weight or self._weight[1]._version:
            self._weight = weight, weighting(total, weight)
        return self._weight[1]

    def _update(self, phase: Phase, number: int) -> bool:
        self._take_in_thawed()  # a model may thaw a part of itself
        if self.precision.scales and not self.precision.accepts(gradients_of(phase), number):
            return False
        self._clip(phase)
        self._note_norm(phase, number)
        phase.optimizer.step()
        return True

    def _update_by_closure(
        self, phase: Phase, micro_batches: Sequence[Batch], number: int, backend: Backend
    ) -> list[Loss]:
        """For optimisers such as LBFGS, which evaluate the same batch as often as they like."""
        first: list[list[Loss]] = []

        def mean_loss() -> Tensor:
            losses = self._find_gradients(phase, micro_batches, number, backend)
            self._clip(phase)
            if not first:
                first.append(losses)
                self._note_norm(phase, number)
            sums = self.world.gather([(x.total.item(), float(dividing(x.count))) for x in losses])
            total, count = (sum(pair[n] for part in sums for pair in part) for n in (0, 1))
            return torch.tensor(total / (count or 1), dtype=torch.float64)

        phase.optimizer.step(mean_loss)
        return first[0]

    def _clip(self, phase: Phase) -> None:
        if self.clip and (gradients := gradients_of(phase)):
            self.clipped_norm.copy_(self.clip(gradients))
        elif self.clip:
            self.clipped_norm.zero_()

    def _note_norm(self, phase: Phase, number: int) -> None:
        if self.is_reported(number + 1):
            norm = (
                self.clipped_norm.clone() if self.clip else gradient_norm(phase, self.clip.shards)
            )
            self.meter.latest["/".join(("grad_norm", *phase.arguments))] = norm

    def _take_in_thawed(self) -> None:
        for phase in self.phases:
            phase.refresh()
        if self.average:
            self.average.refresh()

    def seed_of(self, phase: Phase, number: int, micro_batch: int = 0) -> int:
        place = self.phases.index(phase), self.world.rank, *([micro_batch] if micro_batch else [])
        return derive_seed(self.seed, "step", number, *place)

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

    def state_dict(self) -> int:
        return self.updates

    def load_state_dict(self, updates: int) -> None:
        self.updates = updates
        POSITION.set(Position(updates, self.total_steps))

    # The same work as functions of tensors, for a backend to record.

    def forward_backward(self, phase: Phase, batch: Batch) -> tuple[Loss, list[Tensor | None]]:
        """A micro-batch's loss, and what it would add to each `.grad`."""
        trained = [parameter for parameter in phase.parameters if parameter.requires_grad]
        for attempt in self.strictly.attempts(self.model):
            with attempt, self.kernels():
                loss = self._forward(phase, batch)
                start = weighting(loss.total, 1 / divisor(self.nominal_count or loss.count))
                if self.precision.scales:
                    start = start * self.precision.load_scale()
                with self.precision.exemptions():
                    found = run_backward(loss.total, start, trained, accumulate=False)
        own = dict(zip(trained, as_backward_leaves_them(found, trained), strict=True))
        return detached(loss), [own.get(parameter) for parameter in phase.parameters]

    @property
    def needs_host(self) -> bool:
        """Whether the update does. The three methods below serve a step that does not."""
        phase, *others = self.phases
        is_split = bool(others or self.nominal_count)
        return is_split or self.precision.scales or type(phase.optimizer) is not FusedOptimizer

    def load_scalars(self) -> None:
        """Sets the numbers that a recording of `apply` reads."""
        self.phases[0].optimizer.load_rates()
        if self.average:
            self.average.load_weight(self.updates + 1)

    def apply(self, gradients: Sequence[Tensor | None]) -> None:
        """All that follows the gradients."""
        self.phases[0].show(gradients)
        self._clip(self.phases[0])
        self.phases[0].optimizer.step()
        if self.average:
            self.average.update(self.updates + 1)

    def tensors(self) -> list[Tensor]:
        """What `apply` changes, besides the model."""
        return [
            *self.phases[0].optimizer.tensors(),
            *(self.average.tensors() if self.average else ()),
            self.clipped_norm,
        ]
