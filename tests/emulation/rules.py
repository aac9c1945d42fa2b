"""What a real CUDA device refuses, waits for, or does in no fixed order. Kernels go by name."""

import torch

_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_COPYING = {"copy_", "_to_copy"}
_TAKES_HOST_TENSORS = _INDEXING | _COPYING | {"_pack_padded_sequence"}

# The host needs their result, or its size.
_WAITING = {
    *("_local_scalar_dense", "is_nonzero", "equal", "allclose", "nonzero", "masked_select"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "bincount"),
}

# As the documentation of torch.use_deterministic_algorithms lists them.
_INEXACT = {
    *("avg_pool3d_backward", "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward"),
    *("adaptive_max_pool2d_backward", "max_unpool2d", "max_unpool3d"),
    *("fractional_max_pool2d_backward", "fractional_max_pool3d_backward"),
    *("upsample_linear1d_backward", "upsample_bilinear2d_backward"),
    *("upsample_bicubic2d_backward", "upsample_trilinear3d_backward"),
    *("reflection_pad1d_backward", "reflection_pad2d_backward", "reflection_pad3d_backward"),
    *("grid_sampler_2d_backward", "grid_sampler_3d_backward"),
    *("_ctc_loss_backward", "histc", "put_"),
}
_NO_REDUCTION = 0


def mixes_devices(name, args, tensors, writes_host):
    """A scalar on the host may be read, as a Python number may."""
    if not any(tensor.is_cuda for tensor in tensors):
        return False
    if name in _TAKES_HOST_TENSORS:
        return name in _INDEXING and args[0].is_cpu
    return writes_host or any(tensor.is_cpu and tensor.ndim for tensor in tensors)


def waits(name, args, kwargs):
    if name in _COPYING and not args[0].numel():
        return False
    if name == "copy_":
        return args[0].is_cuda != args[1].is_cuda and not (any(args[2:]) or _is_async(kwargs))
    if name == "_to_copy":
        return (kwargs.get("device") or args[0].device).type != args[0].device.type and (
            not _is_async(kwargs)
        )
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        return any(index.dtype == torch.bool or index.is_cpu for index in indices)
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    return name in _WAITING


def is_inexact(name, args):
    if name == "nll_loss2d_forward":  # NLLLoss2d.cu
        return args[3] != _NO_REDUCTION
    return name in _INEXACT


def _is_async(kwargs):
    return kwargs.get("non_blocking", False)
