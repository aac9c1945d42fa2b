"""Stand-ins for kernels that are slow on small tensors. Each takes its kernel's arguments, and
gives its results in the same layout, or None where the kernel itself is the faster.

They run below autograd, where `reshape`, `contiguous` and `@` would reach a recording whole, and
hide whether they copy. So they call `view`, `clone` and `mm`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from torch import Tensor

_aten = torch.ops.aten
_LEAST_VALUES = 4096  # that repay a few more kernels
_MEAN, _SUM = 1, 2  # as the losses' kernels name them


def is_traced() -> bool:
    """For the compiler, which does better with torch's own kernels."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


# MKL's tanh takes ten times as long as NumPy's on AMD's processors. As a kernel of its own,
# NumPy's is seen by whatever watches a step.
_library = torch.library.Library("stoker", "FRAGMENT")
_library.define("tanh(Tensor self) -> Tensor", tags=[torch.Tag.pointwise])
_library.define("tanh.out(Tensor self, *, Tensor(a!) out) -> Tensor(a!)")
TANH = torch.ops.stoker.tanh
LEAST_FOR_TANH = 512  # values


def numpy_tanh(x: Tensor, *, out: Tensor | None = None) -> Tensor:
    out = torch.empty_like(x) if out is None else out
    np.tanh(x.numpy(force=True), out.detach().numpy())
    return out


_library.impl("tanh", numpy_tanh, "CPU")
_library.impl("tanh.out", numpy_tanh, "CPU")


def _tanh(x: Tensor) -> Any:
    return TANH.default(x) if _is_plain(x) and x.numel() >= LEAST_FOR_TANH else None


def _tanh_in_place(x: Tensor) -> Any:
    return TANH.out(x, out=x) if _is_plain(x) and x.numel() >= LEAST_FOR_TANH else None


def _is_plain(*tensors: Tensor) -> bool:
    return all(x.is_cpu and x.dtype == torch.float32 and x.layout == torch.strided for x in tensors)


def _in_order(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


VECTOR = 8  # channels that pooling takes at a time, if they lie side by side


def _max_pool(x: Tensor, *window: Any) -> Any:
    """In channels_last, where the channels of a few samples together fill the vectors."""
    if x.ndim != 4 or x.numel() < _LEAST_VALUES or not (_is_plain(x) and x.is_contiguous()):
        return None
    samples, channels, *sides = x.shape
    together = math.gcd(samples, VECTOR // math.gcd(channels, VECTOR))
    if together * channels < VECTOR:
        return None
    planes = x.view(-1, together * channels, *sides).clone(memory_format=torch.channels_last)
    results = _aten.max_pool2d_with_indices.default(planes, *window)
    return tuple(_in_order(each).view(samples, channels, *each.shape[2:]) for each in results)


_LINE = 16  # values in a cache line


def _batch_norm_backward(outer: Tensor, x: Tensor, *rest: Any) -> Any:
    """In channels_last each thread sums into a row of its own, and short rows share a cache line,
    for which the cores then fight at every pixel."""
    if x.ndim != 4 or x.numel() < _LEAST_VALUES or not _is_plain(outer, x) or x.is_contiguous():
        return None
    is_short = x.shape[1] < 2 * _LINE and x.shape[1] != _LINE
    if not (is_short and x.is_contiguous(memory_format=torch.channels_last)):
        return None
    to_x, *others = _aten.native_batch_norm_backward.default(_in_order(outer), _in_order(x), *rest)
    return None if to_x is None else torch.empty_like(x).copy_(to_x), *others


_SHORTEST = 16  # places in an output, below which the copies are slow
_MOST_UNFOLDED = 400_000  # values, so that they stay in the cache


def _unfolds(x: Tensor, weight: Tensor, *options: Any) -> bool:
    """Whether a convolution is quicker as one matrix product than through oneDNN's reordering."""
    stride, _, _, is_transposed, _, groups = options
    if x.ndim != 3 or is_transposed or groups != 1 or not _is_plain(x, weight):
        return False
    if not weight.is_contiguous():  # its layout would decide that of the results
        return False
    unfolded = x.numel() * weight.shape[2] // stride[0]
    return bool(x.shape[2] >= _SHORTEST * stride[0] and 0 < unfolded <= _MOST_UNFOLDED)


def _padded_zeros(x: Tensor, padding: int) -> tuple[Tensor, Tensor]:
    """All of them, and the part that is like `x`."""
    whole = x.new_zeros(*x.shape[:2], x.shape[2] + 2 * padding)
    return whole, whole[..., padding : padding + x.shape[2]]


def _windows(padded: Tensor, taps: int, stride: int, dilation: int) -> Tensor:
    """A view, as (channels, taps, samples, places)."""
    windows = padded.unfold(2, dilation * (taps - 1) + 1, stride)[..., ::dilation]
    return windows.permute(1, 3, 0, 2)


def _unfolded(x: Tensor, taps: int, stride: int, padding: int, dilation: int) -> Tensor:
    """As (channels × taps, samples × places)."""
    padded, inside = _padded_zeros(x, padding)
    inside.copy_(x)
    return _in_order(_windows(padded, taps, stride, dilation)).view(x.shape[1] * taps, -1)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    if not _unfolds(x, weight, *options):
        return None
    (stride,), (padding,), (dilation,) = options[:3]
    unfolded = _unfolded(x, weight.shape[2], stride, padding, dilation)
    product = weight.view(len(weight), -1).mm(unfolded)
    by_sample = product.view(len(weight), len(x), -1).transpose(0, 1)
    if bias is None:
        return _in_order(by_sample)
    return torch.add(by_sample, bias[:, None], out=x.new_empty(by_sample.shape))


def _convolution_backward(
    outer: Tensor, x: Tensor, weight: Tensor, _: Sequence[int], *options: Any
) -> Any:
    if not _unfolds(x, weight, *options[:-1]):
        return None
    (stride,), (padding,), (dilation,) = options[:3]
    flat = _in_order(outer.transpose(0, 1)).view(len(weight), -1)
    taps, wanted = weight.shape[2], options[-1]
    to_x = to_weight = None
    if wanted[0]:
        padded, inside = _padded_zeros(x, padding)
        windows = _windows(padded, taps, stride, dilation)
        parts = weight.view(len(weight), -1).t().mm(flat).view(windows.shape)
        for window, part in zip(windows.unbind(1), parts.unbind(1), strict=True):
            window.add_(part)
        to_x = _in_order(inside)
    if wanted[1]:
        to_weight = flat.mm(_unfolded(x, taps, stride, padding, dilation).t()).view(weight.shape)
    return to_x, to_weight, flat.sum(1) if wanted[2] else None


def _binary_cross_entropy(chance: Tensor, target: Tensor, weight: Any = None, how: int = 1) -> Any:
    """torch's takes its logarithms one by one."""
    is_usual = weight is None and chance.shape == target.shape and _is_plain(chance, target)
    if not (is_usual and chance.numel() >= _LEAST_VALUES and how in (_MEAN, _SUM)):
        return None
    rest, missing = _aten.rsub.Scalar(chance, 1), target - 1
    margin = torch.minimum(chance * rest, torch.addcmul(target, target, target, value=-1))
    _aten._assert_async.msg(margin.amin() >= 0, "all inputs and targets should be between 0 and 1")
    of_one, of_zero = chance.log().clamp_min(-100), rest.log().clamp_min(-100)
    losses = torch.addcmul(of_zero * missing, of_one, target, value=-1)
    return losses.mean() if how == _MEAN else losses.sum()


def _safe_softmax(x: Tensor, dim: int, dtype: Any = None) -> Any:
    """Attention's, which gives zeros for a row that is all masked. torch's finds them slowly."""
    if dtype or x.numel() < _LEAST_VALUES or not (_is_plain(x) and x.is_contiguous()):
        return None
    is_open = torch.ne(x, -math.inf, out=torch.empty_like(x)).sum([dim], True).clamp_max(1)
    floor = _aten.rsub.Scalar(is_open, 1).reciprocal().neg()  # −∞, but −1 for such a row
    return _aten._softmax.default(torch.maximum(x, floor), dim, False).mul_(is_open)


def _divided(x: Tensor, number: Any) -> Any:
    """A mean's gradient is one value for many places, which torch would divide in each."""
    if 0 not in x.stride() or x.numel() < _LEAST_VALUES or not _is_plain(x):
        return None
    once = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    return torch.empty_like(x).copy_(once / number)


SUBSTITUTES: Mapping[Any, Callable[..., Any]] = MappingProxyType(
    {
        _aten.binary_cross_entropy.default: _binary_cross_entropy,
        _aten._safe_softmax.default: _safe_softmax,
        _aten.div.Scalar: _divided,
        _aten.tanh.default: _tanh,
        _aten.tanh_.default: _tanh_in_place,
        _aten.max_pool2d_with_indices.default: _max_pool,
        _aten.native_batch_norm_backward.default: _batch_norm_backward,
        _aten.convolution.default: _convolution,
        _aten.convolution_backward.default: _convolution_backward,
    }
)
