"""One step: forward, backward, unscale, finite check, clip, update, average."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stoker.data.batches import Batch
from stoker.engine.averaging import MovingAverage
from stoker.engine.clipping import Clipping
from stoker.engine.freezing import Freezer
from stoker.engine.fused import FusedOptimizer
from stoker.engine.gradients import Gradients, dividing, gradients_of
from stoker.engine.optimizers import Phase
from stoker.engine.precision import Precision
from stoker.engine.schedules import Schedule
from stoker.engine.tally import LossTally
from stoker.engine.task import Loss
from stoker.engine.world import World


@dataclass
class Step:
    model: nn.Module
    find_gradients: Gradients
    phases: Sequence[Phase]
    schedule: Schedule
    precision: Precision
    freezer: Freezer
    average: MovingAverage | None
    tally: LossTally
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

    def load_dials(self) -> None:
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
