"""Makes `torch.cuda` answer for the emulated device, for the rest of the process."""

from contextlib import nullcontext
from functools import partial

import torch
from torch import Tensor

from emulation import driver, recurrent
from emulation.device import SYNC_MODES, Device, Graph

_MEMORY = 8 << 30


def install():
    """Returns the device, which must be entered for its kernels to run."""
    device = Device()
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor then makes it on the host, and copies
    driver.show_devices(8)  # as many as torch's stand-in for a device guard counts
    vars(torch.cuda).update(_machine() | _streams(device) | _randomness(device.generator))
    # Or else DataLoader and torch.optim would ask the driver.
    torch.accelerator.is_available = _always(False)
    torch.accelerator.current_accelerator = _nothing
    # The CPU has no counterpart of these libraries' kernels.
    torch.backends.cudnn.enabled = False
    for attention in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{attention}_sdp")(False)
    device.recurrent_layers = recurrent.register()
    Tensor.pin_memory = lambda tensor, *_: tensor
    Tensor.record_stream = _nothing
    _patch_deep_copies()
    return device


def _machine():
    return {
        "_initialized": True,
        "_lazy_init": _nothing,
        "init": _nothing,
        "is_available": _always(True),
        "device_count": _always(1),
        "current_device": _always(0),
        "device": _Idle,
        "get_device_name": _always("emulated"),
        "is_bf16_supported": _always(True),
        "mem_get_info": _always((_MEMORY, _MEMORY)),
        "memory_reserved": _always(0),
        "memory_allocated": _always(0),
        "max_memory_allocated": _always(1 << 20),
        "empty_cache": _nothing,
        "utilization": _always(0),
    }


def _streams(device):
    def set_sync_debug_mode(mode):
        device.sync_mode = SYNC_MODES.get(mode, mode)

    def synchronize(*_):
        device.notice("waits", "synchronize")
        if device.recording:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    return {
        **dict.fromkeys(["Stream", "Event", "stream", "current_stream"], _Idle),
        "synchronize": synchronize,
        "get_sync_debug_mode": lambda: device.sync_mode,
        "set_sync_debug_mode": set_sync_debug_mode,
        "CUDAGraph": partial(Graph, device),
        "graph_pool_handle": _nothing,
        # Not a function of this file's, which a trial would take for the user's code.
        "is_current_stream_capturing": partial(getattr, device, "recording"),
    }


def _randomness(generator):
    return {
        "default_generators": (generator,),
        "manual_seed": generator.manual_seed,
        "manual_seed_all": generator.manual_seed,
        "get_rng_state": lambda *_: generator.get_state(),
        "set_rng_state": lambda state, *_: generator.set_state(state),
    }


def _patch_deep_copies():
    """torch's own copies the storage, for which it asks CUDA's allocator."""
    deep_copy = Tensor.__deepcopy__

    def copied(tensor, memo):
        if not tensor.is_cuda:
            return deep_copy(tensor, memo)
        twin = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return memo.setdefault(id(tensor), twin)

    Tensor.__deepcopy__ = copied


class _Idle(nullcontext):
    """A stream, an event or a context. Each kernel has finished by the time that it returns."""

    def __init__(self, *_, **__):
        super().__init__()

    def record(self, *_):
        pass

    synchronize = wait_stream = record


def _always(value):
    return lambda *_, **__: value


_nothing = _always(None)
