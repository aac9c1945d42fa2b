"""Faster kernels for `F.linear`, in the two cases where torch's own choice is a slow one."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

WIDE = 6_000_000  # multiply-adds, above which oneDNN repays its set-up
_NARROWEST = 64


def with_one_dnn(function: Callable[..., Any]) -> Callable[..., Any]:
    """On AMD processors MKL leaves AVX-512 unused, and oneDNN is twice as fast on wide layers."""

    def call(*arguments: Any) -> Any:
        with _OneDnnLinear():
            return function(*arguments)

    return call


class _OneDnnLinear(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.linear and not kwargs and _is_wide(*args[:2]):
            values, rest = args[0], [*args[1:], None][:2]  # the bias may be left out
            if values.ndim == 2:
                return _Wide.apply(values, *rest)
            return _Wide.apply(values.flatten(0, -2), *rest).unflatten(0, values.shape[:-1])
        return func(*args, **(kwargs or {}))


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


def _is_wide(values: Tensor, weight: Tensor) -> bool:
    rows = values.shape[:-1].numel()
    return (
        values.ndim >= weight.ndim == 2
        and min(rows, *weight.shape) >= _NARROWEST
        and rows * weight.numel() >= WIDE
        and values.dtype == weight.dtype == torch.float32
        and values.layout == torch.strided
        and not torch._C._are_functorch_transforms_active()
    )


def _one_dnn(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled():  # a gradient of a gradient, which that kernel has no rule for
        return F.linear(values, weight, bias)
    product: Tensor = torch.ops.mkldnn._linear_pointwise(values, weight, bias, "none", [], "")
    return product


class _Wide(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(values, weight)
        return _one_dnn(values, weight.contiguous(), bias if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        (values, weight), (gradient,), wanted = ctx.saved_tensors, gradients, ctx.needs_input_grad
        return (
            _one_dnn(gradient, weight.contiguous().t()) if wanted[0] else None,
            _one_dnn(gradient.t(), values.contiguous().t()) if wanted[1] else None,
            gradient.sum(0) if wanted[2] else None,
        )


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
