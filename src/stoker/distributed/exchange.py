"""Data parallelism: gathered rows and BatchNorm statistics over all processes.

The model is not wrapped, so a task may call any part of it, any number of times.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from stoker.distributed.world import World


def join_rows(world: World, rows: Tensor) -> Tensor:
    """A sum of zeros around each process's rows, so that they may differ in number."""
    counts = world.greatest(*(len(rows) * (rank == world.rank) for rank in range(world.size)))
    before, after = (
        rows.new_zeros(sum(part), *rows.shape[1:])
        for part in (counts[: world.rank], counts[world.rank + 1 :])
    )
    joined: Tensor = _Sum.apply(torch.cat([before, rows, after]), world)
    return joined


def batch_norms(model: nn.Module) -> list[_BatchNorm]:
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


@contextmanager
def shared_statistics(model: nn.Module, world: World) -> Iterator[None]:
    """BatchNorm layers train on the statistics of all processes, on any kind of device."""
    layers = batch_norms(model)
    for layer in layers:
        layer.forward = partial(_forward, layer, world)  # type: ignore[method-assign]
    try:
        yield
    finally:
        for layer in layers:
            del layer.forward


def _forward(layer: _BatchNorm, world: World, *inputs: Any, **options: Any) -> Any:
    """The layer's own code runs, so a subclass that adds an activation keeps it."""
    own = _BatchNorm if type(layer) is nn.SyncBatchNorm else type(layer)
    with _Sharing(world) if layer.training else nullcontext():
        return own.forward(layer, *inputs, **options)


class _Sharing(TorchFunctionMode):
    def __init__(self, world: World) -> None:
        super().__init__()
        self._world = world

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        shares = func is F.batch_norm and kwargs["training"]
        return (partial(_normalise, self._world) if shares else func)(*args, **(kwargs or {}))


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, world: World) -> Tensor:
        ctx.world, total = world, local.clone(memory_format=torch.contiguous_format)
        world.add_up([total])
        return total

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        return _Sum.apply(gradients[0], ctx.world), None


def _normalise(
    world: World,
    values: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
) -> Tensor:
    """Takes the arguments of `F.batch_norm`."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))  # (batch, channel, ...)
    axes = [0, *range(2, values.ndim)]
    shape = [1, -1] + [1] * (values.ndim - 2)
    variance, mean = (moment.double() for moment in torch.var_mean(wide, axes, correction=0))
    moments = torch.stack([torch.ones_like(mean), mean, variance + mean**2])  # (3, channel)
    count, total, squares = _Sum.apply(moments * (values.numel() // values.shape[1]), world)
    mean = total / count
    variance = squares / count - mean**2
    if running_mean is not None and running_var is not None:
        with torch.no_grad():
            running_mean.lerp_(mean.to(running_mean), momentum)
            running_var.lerp_((variance * count / (count - 1)).to(running_var), momentum)
    gain = (variance + eps).rsqrt().to(wide) * (1 if weight is None else weight)
    normalised = (wide - mean.to(wide).view(shape)) * gain.view(shape)
    shifted: Tensor = normalised if bias is None else normalised + bias.view(shape)
    return shifted.to(values)
