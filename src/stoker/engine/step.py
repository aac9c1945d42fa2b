"""One step: forward, backward, unscale, finite check, clip, update, average."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable

from stoker.config.schema import TrainingConfig
from stoker.data.batches import Batch
from stoker.engine.averaging import MovingAverage
from stoker.engine.freezing import Freezer
from stoker.engine.optimizers import Phase
from stoker.engine.parallel import add_up_gradients
from stoker.engine.precision import Precision
from stoker.engine.schedules import Schedule
from stoker.engine.tally import LossTally
from stoker.engine.task import Loss, checked
from stoker.engine.world import World
from stoker.errors import TrainingError
from stoker.state.seeds import derive_seed


@dataclass
class Step:
    config: TrainingConfig
    model: nn.Module
    loss: Callable[..., Loss]
    phases: Sequence[Phase]
    schedule: Schedule
    precision: Precision
    freezer: Freezer
    average: MovingAverage | None
    tally: LossTally
    world: World
    seed_all: Callable[[int], None]
    nominal_count: int
    """Stands in for an update's count until all its pieces are seen; it keeps fp16 in range."""
    updates: int = 0
    """Steps that changed the weights, which fp16 does not always do."""
    _weight: tuple[float, Tensor] | None = field(default=None, init=False)

    def __call__(self, pieces: Sequence[Batch], step: int) -> None:
        if step == self.freezer.thaws_at:
            self.freezer.apply(step)
        self.schedule.set_rates(self.updates)
        updated = False
        for number, phase in enumerate(self.phases):
            seed = derive_seed(self.config.seed, "step", step, number, self.world.rank)
            updated |= self._update(phase, pieces, step, seed)
        if self.world.size > 1:
            self.world.follow_leader(list(self.model.buffers()))
        if updated:
            self.updates += 1
            if self.average:
                self.average.update(self.updates)

    def _update(self, phase: Phase, pieces: Sequence[Batch], step: int, seed: int) -> bool:
        if phase.needs_closure:
            return self._update_by_closure(phase, pieces, step, seed)
        for loss in self._find_gradients(phase, pieces, seed):
            self.tally.add(step, phase.label, loss)
        if self.precision.scales and not self.precision.accepts(_gradients(phase), step):
            return False
        self._clip(phase)
        phase.optimizer.step()
        return True

    def _update_by_closure(
        self, phase: Phase, pieces: Sequence[Batch], step: int, seed: int
    ) -> bool:
        """For optimisers such as LBFGS, which evaluate the same batch as often as they like."""
        evaluations: list[list[Loss]] = []

        def mean_loss() -> Tensor:
            evaluations.append(losses := self._find_gradients(phase, pieces, seed))
            self._clip(phase)
            sums = self.world.gather([(loss.total.item(), float(loss.count)) for loss in losses])
            total, count = (sum(pair[n] for part in sums for pair in part) for n in (0, 1))
            return torch.tensor(total / (count or 1), dtype=torch.float64)

        phase.optimizer.step(mean_loss)
        for loss in evaluations[0]:
            self.tally.add(step, phase.label, loss)
        return True

    def _find_gradients(self, phase: Phase, pieces: Sequence[Batch], seed: int) -> list[Loss]:
        """Leaves in `.grad` the gradient of the mean loss over the whole update."""
        self.seed_all(seed)
        for parameter in phase.parameters:
            parameter.grad = None
        whole = len(pieces) == 1 and self.world.size == 1
        scale, losses = self.precision.scale, []
        for piece in pieces:
            with self.precision.autocast():
                loss = checked(self.loss(self.model, piece, *phase.arguments))
            self._backward(
                phase, loss.total, scale / _divisor(loss.count if whole else self.nominal_count)
            )
            losses.append(loss if whole else loss._replace(output=None))
        if whole and scale == 1.0:
            return losses
        correction: Any = 1 / scale
        if not whole:
            count = sum(loss.count for loss in losses)
            if self.world.size > 1:
                allow_unused = self.config.find_unused_parameters
                count = add_up_gradients(phase, count, self.world, bool(pieces), allow_unused)
            correction = correction * self.nominal_count / _divisor(count)
        if gradients := _gradients(phase):
            torch._foreach_mul_(gradients, correction)
        return losses

    def _backward(self, phase: Phase, total: Tensor, weight: float | Tensor) -> None:
        if not total.requires_grad:
            raise TrainingError("the loss does not depend on any parameter that is being trained")
        if isinstance(weight, Tensor):
            start = weight.detach().to(total).reshape(())
        else:
            if self._weight is None or self._weight[0] != weight:
                self._weight = weight, total.new_tensor(weight)
            start = self._weight[1]
        only = tuple(p for p in phase.parameters if p.requires_grad) if len(self.phases) > 1 else ()
        # Tensor.backward without its argument checks, which take a twentieth of a small step.
        Variable._execution_engine.run_backward(
            (total,), (start,), False, False, only, allow_unreachable=True, accumulate_grad=True
        )

    def _clip(self, phase: Phase) -> None:
        most_value, most_norm = self.config.clip_value, self.config.clip_norm
        if not (most_value or most_norm) or not (gradients := _gradients(phase)):
            return
        if most_value:
            torch._foreach_clamp_min_(gradients, -most_value)
            torch._foreach_clamp_max_(gradients, most_value)
        if most_norm:
            norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
            torch._foreach_mul_(gradients, (most_norm / (norm + 1e-6)).clamp_(max=1.0))

    def state_dict(self) -> int:
        return self.updates

    def load_state_dict(self, updates: int) -> None:
        self.updates = updates


def _gradients(phase: Phase) -> list[Tensor]:
    """Of a sparse gradient, the values: scaling and clipping them in place does the same to it."""
    found = []
    for parameter in phase.parameters:
        if (gradient := parameter.grad) is not None:
            if gradient.is_sparse:
                parameter.grad = gradient.coalesce()
                gradient = parameter.grad._values()
            found.append(gradient)
    return found


def _divisor(count: Any) -> Any:
    """A batch with nothing to count, such as one of padding alone, has a gradient of zero."""
    return count + (count == 0)
