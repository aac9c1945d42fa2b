"""The arithmetic around a gradient: finding it, dividing it by the loss's count, clipping it."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Variable
from torch.linalg import vector_norm

from stoker.distributed.world import World
from stoker.engine.optim import Phase
from stoker.engine.task import Loss
from stoker.state.snapshot import is_writable

NOT_DETERMINISTIC = ("deterministic implementation", "non-deterministic", "not deterministic")
_AS_THEY_ARE = (nullcontext(),)
_ALONE = World()


class Undivided(int):
    """The count of a loss with `reduction="sum"`: the log divides by it, but not the gradient."""


def run_backward(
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


def as_backward_leaves_them(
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
    return list(run_backward(loss.total, start, parameters, accumulate=False))


def weighting(total: Tensor, weight: float | Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return weight.detach().to(total).reshape(total.shape)
    return total.new_full(total.shape, weight)


def divisor(count: Any) -> Any:
    """A batch with nothing to count, such as one of padding alone, has a gradient of zero."""
    return 1 if type(count) is Undivided else count + (count == 0)


def dividing(count: Any) -> Any:
    """What a micro-batch adds to the count whose `divisor` is that of the whole update."""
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


@dataclass(frozen=True)
class Clipping:
    value: float | None
    norm: float | None
    shards: World = _ALONE
    """The processes that each have a part of every gradient."""

    def __bool__(self) -> bool:
        return bool(self.value or self.norm)

    def __call__(self, gradients: list[Tensor]) -> Tensor:
        """Returns the norm that they had."""
        before = norm = _norm(gradients, self.shards)
        if self.value:
            torch._foreach_clamp_min_(gradients, -self.value)
            torch._foreach_clamp_max_(gradients, self.value)
            norm = _norm(gradients, self.shards) if self.norm else norm
        if self.norm:
            torch._foreach_mul_(gradients, (self.norm / (norm + 1e-6)).clamp_(max=1.0))
        return before


def gradient_norm(phase: Phase, shards: World = _ALONE) -> Tensor:
    """It leaves a sparse gradient as it is, since adding up its rows would change the rounding."""
    found = [each.grad for each in phase.parameters if each.grad is not None]
    dense = [each.coalesce()._values() if each.is_sparse else each for each in found]
    return _norm(dense, shards).detach() if dense else torch.zeros(())


def _norm(gradients: list[Tensor], shards: World) -> Tensor:
    whole: Tensor = vector_norm(torch.stack(torch._foreach_norm(gradients)), dim=0)
    if shards.size > 1:
        shards.add_up([squares := whole.double().square()])
        return squares.sqrt().to(whole)
    return whole


def is_about_determinism(message: object) -> bool:
    return any(phrase in str(message) for phrase in NOT_DETERMINISTIC)


class Strictness:
    """Where torch is only to warn, attention takes its quicker form, though it has an exact one."""

    def __init__(self, device: torch.device) -> None:
        self._on_gpu = device.type == "cuda"
        self._has_run = False

    def attempts(self, model: nn.Module) -> Iterable[AbstractContextManager[None]]:
        """Passes that have a kernel with no exact form are run again, and torch warns of it."""
        if self._on_gpu and torch.is_deterministic_algorithms_warn_only_enabled():
            return self._strictly_first(model)
        return _AS_THEY_ARE

    def _strictly_first(self, model: nn.Module) -> Iterator[AbstractContextManager[None]]:
        # That nearly always shows at once, and BatchNorm must not then count its batch twice.
        buffers = [] if self._has_run else [each for each in model.buffers() if is_writable(each)]
        before, self._has_run = [each.clone() for each in buffers], True
        refusals: list[RuntimeError] = []
        yield _strictly(refusals)
        if refusals:
            for buffer, value in zip(buffers, before, strict=True):
                buffer.detach().copy_(value)
            yield nullcontext()
            torch._C._set_deterministic_algorithms(False)  # other exact kernels would be in vain


@contextmanager
def _strictly(refusals: list[RuntimeError]) -> Iterator[None]:
    torch._C._set_deterministic_algorithms(True, warn_only=False)
    try:
        yield
    except RuntimeError as error:
        if not is_about_determinism(error):
            raise
        refusals.append(error.with_traceback(None))
    finally:
        torch._C._set_deterministic_algorithms(True, warn_only=True)
