"""Whether a stack would train a model as it trains alone.

vmap runs a copy of the model on borrowed weights. It passes over hooks on gradients, and over any
way to a weight but through its module, and it does so without a word.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from stoker.data.batches import Batch, map_leaves
from stoker.engine.fast.kernels import Kernels
from stoker.engine.fast.purity import Impure, require_torch_randomness
from stoker.engine.fast.stack import Stack
from stoker.engine.gradients import mean_gradients
from stoker.engine.precision import Precision
from stoker.engine.task import Task, checked
from stoker.state.randomness import seeder

_TOLERANCE = 0.01  # of the whole gradient's norm; rounding can flip a ReLU


def rehearse(
    model: nn.Module, task: Task, batch: Batch, precision: Precision, device: torch.device
) -> None:
    """Raises where a stack would differ. The model is of no use afterwards."""
    _require_no_hooks(model)
    seed_all = seeder(device)
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    seed_all(0)
    for parameter in trained.values():
        if not parameter.any():  # a layer of zeros hides the gradients of those before it
            parameter.data.add_(torch.randn_like(parameter), alpha=0.1)

    def alone(seed: int) -> list[Tensor | None]:
        seed_all(seed)
        loss = checked(task.loss(model, map_leaves(torch.clone, batch)))
        return mean_gradients(loss, list(trained.values()))

    def stacked(precision: Precision) -> list[Tensor | None]:
        stack = Stack(model, task, 2, precision, 0, seed_all, Kernels())
        seed_all(0)
        return stack.rehearse(batch)

    def first_difference() -> str | None:
        return _first_difference(list(trained), stacked(Precision("fp32", device)), alone(0))

    stacked(precision)
    seed_all(0)
    with require_torch_randomness():
        alone(0)
    name = first_difference()
    if name and _first_difference(list(trained), alone(0), alone(1)):
        model.eval()  # not every kernel of dropout draws the same mask under vmap
        name = first_difference()
    if name:
        raise Impure(f"{name} would get another gradient")


def _require_no_hooks(model: nn.Module) -> None:
    """Such a hook may act on rare batches alone, as one that clips does."""
    for name, parameter in model.named_parameters():
        if parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            raise Impure(f"{name} has a hook")
    for module in model.modules():
        if module._backward_hooks or module._backward_pre_hooks:
            raise Impure(f"a {type(module).__name__} has a backward hook")


def _first_difference(
    names: Sequence[str], found: Sequence[Tensor | None], expected: Sequence[Tensor | None]
) -> str | None:
    scale = sum(each.norm().item() ** 2 for each in expected if each is not None) ** 0.5
    for name, one, other in zip(names, found, expected, strict=True):
        if one is None or other is None:
            if one is not other:
                return name
        elif (one - other).norm().item() > _TOLERANCE * scale:
            return name
    return None
