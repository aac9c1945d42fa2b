"""Dropout and attention for a CPU: the same mathematics as torch's, in less time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

_LEAST_CHANCE = 0.01  # 16 bits meet this to within a thousandth of it
_SHORT = 128  # tokens in a row, up to which the fused attention is the slower


class CpuKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        own = _dropout if func is F.dropout else func
        own = _attention if func is F.scaled_dot_product_attention else own
        return own(*args, **(kwargs or {}))


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Draws 16 bits for a value, where torch draws 64."""
    if inplace or not (training and _LEAST_CHANCE <= p <= 1 - _LEAST_CHANCE):
        return F.dropout(input, p, training, inplace)
    words = torch.empty(-(-input.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
    draws = words.view(torch.int16)[: input.numel()].view(input.shape)
    kept = draws.float().ge_(round(p * 2**16) - 2**15).div_(1 - p)
    return (input * kept).to(input.dtype)


def _attention(query: Tensor, key: Tensor, value: Tensor, *more: Any, **named: Any) -> Tensor:
    mask, chance = named.get("attn_mask"), named.get("dropout_p", 0.0)
    is_plain = not (more or named.get("is_causal") or named.get("enable_gqa"))
    is_faster = chance or key.shape[-2] <= _SHORT  # with dropout, torch fuses nothing either
    if not (is_plain and is_faster and mask is not None and mask.is_floating_point()):
        return F.scaled_dot_product_attention(query, key, value, *more, **named)
    scores = (query * (named.get("scale") or query.shape[-1] ** -0.5)) @ key.mT
    return _dropout((scores + mask).softmax(-1), chance) @ value
