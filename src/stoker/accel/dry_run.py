"""Whether a stack would train each member as it trains alone.

vmap runs one copy of the model on each member's tensors. It passes over any way to a tensor but
through that copy, and it does so without a word.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from stoker.accel.audit import dry_running
from stoker.accel.kernels import Kernels
from stoker.accel.purity import Impure, Pure
from stoker.accel.stack import Stack
from stoker.data.batches import Batch, map_leaves
from stoker.engine.freezing import modes_kept
from stoker.engine.precision import Precision
from stoker.engine.step import mean_gradients
from stoker.engine.task import Task, checked
from stoker.state.randomness import seeder
from stoker.state.reach import Reach, memory_of

# Of a gradient's norm. A GPU's convolutions round to 10 bits.
_TOLERANCE = {"cpu": 1e-4, "cuda": 3e-3, "mps": 3e-3}
_TRIES = 3  # rounding can flip a ReLU, but not each time


def rehearse(
    models: Sequence[nn.Module],
    tasks: Sequence[Task],
    batches: Sequence[Batch],
    trials: Sequence[Pure],
    precision: Precision | None,
    device: torch.device,
) -> None:
    """Raises where a stack of these members would differ, and leaves them as they are.

    `trials` are of the first one's passes. `precision` is None for fp32.
    """
    seed_all, task = seeder(device), tasks[0]
    own = [Reach({"model": model}, lazy=True).tensors for model in models]
    stack = Stack(models[0], task, len(models), Precision("fp32", device), 0, seed_all, Kernels())
    _require_apart(stack, task, own, trials)
    tensors = list(
        dict.fromkeys([*trials[0].tensors, *(each for held in own for each in held.values())])
    )

    def alone(slot: int, seed: int = 0) -> list[Tensor | None]:
        seed_all(seed)
        loss = checked(tasks[slot].loss(models[slot], map_leaves(torch.clone, batches[slot])))
        return mean_gradients(
            loss, [each for each in models[slot].parameters() if each.requires_grad]
        )

    def misfits(attempt: int) -> dict[int, str]:
        """By slot, the first parameter that would get another gradient."""
        seed_all(attempt)
        for parameter in (p for model in models for p in model.parameters() if p.requires_grad):
            # So that members differ in every layer, and none of zeros hides those before it.
            parameter.data.add_(torch.randn_like(parameter), alpha=0.02)
        seed_all(0)
        stacked = stack.rehearse(models, batches)
        found = {}
        for slot in range(len(models)):
            together = [None if each is None else each[slot] for each in stacked]
            if name := _first_difference(names, together, alone(slot), device):
                found[slot] = name
        return found

    names = [name for name, each in models[0].named_parameters() if each.requires_grad]
    with dry_running(tensors, device), ExitStack() as modes:
        wrong = misfits(0)
        # Not every kernel of dropout draws the same mask under vmap.
        if wrong and _first_difference(names, alone(0), alone(0, seed=1), device):
            for model in (stack.model, *models):
                modes.enter_context(modes_kept(model))
                model.eval()
        for attempt in range(1, _TRIES):
            wrong = wrong and {
                slot: name for slot, name in misfits(attempt).items() if slot in wrong
            }
        if wrong:
            raise Impure(f"{next(iter(wrong.values()))} would get another gradient")
        if precision:  # its kernels may have no rule for vmap
            Stack(models[0], task, 2, precision, 0, seed_all, Kernels()).rehearse(
                models[:2], batches[:2]
            )


def _require_apart(
    stack: Stack, task: Task, own: Sequence[Mapping[str, Tensor]], trials: Sequence[Pure]
) -> None:
    """Each tensor has one slot, and the copy no way to a member, as by a closure over `self`."""
    first: dict[Any, str] = {}
    for path, tensor in own[0].items():
        if (other := first.setdefault(memory_of(tensor), path)) != path:
            raise Impure(f"{path} and {other} share their memory")
    holders = Counter(memory for held in own for memory in set(map(memory_of, held.values())))
    for trial in trials:
        written = set(map(id, trial.written))
        for path, tensor in trial.reach.tensors.items():
            if id(tensor) in written and holders[memory_of(tensor)] != 1:
                raise Impure(f"the step changes {path}, which all the runs share")
    reach = Reach({"model": stack.model, "task": task}, lazy=True)
    for function in reach.functions:  # which grows meanwhile
        if any(function.__code__ in trial.code for trial in trials):
            reach.open(function)
    for path, tensor in reach.tensors.items():
        if 0 < holders[memory_of(tensor)] < len(own):
            raise Impure(f"{path} would be one member's for all")


def _first_difference(
    names: Sequence[str],
    found: Sequence[Tensor | None],
    expected: Sequence[Tensor | None],
    device: torch.device,
) -> str | None:
    whole = sum(each.norm().item() ** 2 for each in expected if each is not None) ** 0.5
    if not math.isfinite(whole):
        return None  # that member fails, alone or not
    for name, one, other in zip(names, found, expected, strict=True):
        if one is None or other is None:
            if one is not other:
                return name
        # A gradient that should be zero, as that of a bias before BatchNorm, is all rounding.
        elif not (one - other).norm().item() <= _TOLERANCE[device.type] * (
            other.norm().item() + whole / 10
        ):
            return name
    return None
