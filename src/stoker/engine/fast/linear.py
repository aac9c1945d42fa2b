"""A faster `F.linear` for the members of a stack."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode


class StackedLinear(TorchFunctionMode):
    """Under vmap, autograd would give each weight's gradient transposed, and add the bias apart."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_plain = func is F.linear and not kwargs and len(args) == 3 and args[2] is not None
        if (
            is_plain
            and args[0].ndim == args[1].ndim == 2
            and not torch.is_autocast_enabled(args[0].device.type)
        ):
            return _Member.apply(*args)
        return func(*args, **(kwargs or {}))


class _Member(torch.autograd.Function):
    """One member's layer, as vmap sees it."""

    @staticmethod
    def forward(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return F.linear(values, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (values, weight), (gradient,), wanted = ctx.saved_tensors, gradients, ctx.needs_input_grad
        return (
            gradient @ weight if wanted[0] else None,
            gradient.mT @ values if wanted[1] else None,
            gradient.sum(-2) if wanted[2] else None,
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, *operands: Tensor) -> tuple[Tensor, int]:
        stacked = (
            each.expand(info.batch_size, *each.shape) if axis is None else each.movedim(axis, 0)
            for each, axis in zip(operands, in_dims, strict=True)
        )
        return _Members.apply(*stacked), 0


class _Members(_Member):
    @staticmethod
    def forward(values: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        """(members, batch, in), (members, out, in), (members, out) -> (members, batch, out)"""
        return torch.bmm(values, weight.mT).add_(bias[:, None])
