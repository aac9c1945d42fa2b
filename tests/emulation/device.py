"""Tensors that claim to be on cuda:0, the CPU's kernels behind them, and graphs of those."""

import warnings
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from emulation import rules

CUDA, HOST = torch.device("cuda", 0), torch.device("cpu")
SYNC_MODES = {"default": 0, "warn": 1, "error": 2}


class Device(TorchDispatchMode):
    """While entered, it runs every kernel that reads or makes a tensor on the device."""

    def __init__(self):
        super().__init__()
        self.generator = torch.Generator()
        self.recording = None
        self.replays = 0
        self.sync_mode = 0
        self.notice = lambda kind, kernel: None
        """Hears of each kernel that is `mixed`, `waits` or is `inexact`."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, kernel = kwargs or {}, _describe(func)
        if kernel.needs_no_memory:
            return func(*args, **kwargs)
        tensors, asked = tensors_in([*args, *kwargs.values()]), kwargs.get("device")
        reads_device = any(tensor.is_cuda for tensor in tensors)
        on_device = reads_device if asked is None else asked.type == "cuda"
        if not (reads_device or on_device):
            return func(*args, **kwargs)
        self._apply_rules(kernel, args, kwargs, tensors)

        originals = {}

        def lowered(tensor):
            if tensor.is_cuda:
                alias = _host_alias(tensor)
                originals[id(alias)] = alias, tensor
                return alias
            # A graph takes a scalar on the host for a constant.
            return tensor.clone() if self.recording and not tensor.ndim else tensor

        args = _map(lowered, args)
        kwargs = {key: _map(lowered, value) for key, value in kwargs.items()}
        if asked is not None:
            kwargs["device"] = HOST
        if self.recording:
            self.recording.before(args, kwargs)
        result = self.launch(func, args, kwargs)
        if self.recording:
            made = [None if id(each) in originals else each for each in tensors_in([result])]
            self.recording.kernels.append((func, args, kwargs, made))
        for alias, tensor in originals.values() if kernel.writes else ():
            if alias.shape != tensor.shape:  # resized, as `out=` may be
                tensor.data = _device_alias(alias)

        def raised(tensor):
            if id(tensor) in originals:
                return originals[id(tensor)][1]
            is_given = any(tensor is each for each in tensors)
            return _device_alias(tensor) if on_device and not is_given else tensor

        if kernel.name == "_pack_padded_sequence":  # whose sizes stay on the host
            return raised(result[0]), result[1]
        return _map(raised, result)

    def launch(self, func, args, kwargs):
        """The device has a generator of its own."""
        kernel = _describe(func)
        if not kernel.draws:
            return _STAND_INS.get(kernel.name, _plainly)(func, args, kwargs)
        hosts = torch.default_generator.get_state()
        torch.default_generator.set_state(self.generator.get_state())
        try:
            return func(*args, **kwargs)
        finally:
            self.generator.set_state(torch.default_generator.get_state())
            torch.default_generator.set_state(hosts)

    def wait(self, name):
        self.notice("waits", name)
        if self.recording:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_mode == SYNC_MODES["error"]:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_mode == SYNC_MODES["warn"]:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def _apply_rules(self, kernel, args, kwargs, tensors):
        name = kernel.name
        writes_host = kernel.writes and isinstance(args[0], Tensor) and args[0].is_cpu
        if rules.mixes_devices(name, args, tensors, writes_host):
            self.notice("mixed", name)
            raise RuntimeError(
                f"Expected all tensors to be on the same device, but found cuda:0 and cpu ({name})"
            )
        if kwargs.get("generator") is not None:
            self.notice("mixed", name)
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if rules.is_inexact(name, args):
            self.notice("inexact", name)
            _alert_not_deterministic(name)
        if rules.waits(name, args, kwargs):
            self.wait(name)


class Graph:
    """Kernels at fixed addresses, with frozen numbers. They are run as they are recorded, to learn
    their results' shapes, and all that they did is then undone."""

    def __init__(self, device):
        self._device = device
        self.kernels = []

    def capture_begin(self, pool=None, capture_error_mode="global"):
        self._device.recording = self
        self._found, self._draws = {}, self._device.generator.get_state()

    def before(self, args, kwargs):
        for tensor in tensors_in([*args, *kwargs.values()]):
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in self._found:
                self._found[storage.data_ptr()] = storage, storage.clone()

    def capture_end(self):
        self._device.recording = None
        self._device.generator.set_state(self._draws)
        for storage, content in self._found.values():
            storage.copy_(content)
        del self._found

    def replay(self):
        self._device.replays += 1
        with torch._C._DisableTorchDispatch(), torch._C._DisableAutocast(), torch.no_grad():
            for func, args, kwargs, places in self.kernels:
                values = tensors_in([self._device.launch(func, args, kwargs)])
                for place, value in zip(places, values, strict=True):
                    if place is not None:
                        place.copy_(value)


def _plainly(func, args, kwargs):
    return func(*args, **kwargs)


def _softmax(func, args, kwargs):
    """Only CUDA's can turn fp16 into fp32."""
    values, axis, widens = args
    return func(values.float() if widens else values, axis, False)


def _softmax_backward(func, args, kwargs):
    return func(*args[:3], args[0].dtype).to(args[3])


def _convolution(func, args, kwargs):
    """It adds up in fp32. oneDNN's own bf16 is slow on many processors, and wrong on tiny maps."""
    if (dtype := args[0].dtype) not in (torch.bfloat16, torch.float16):
        return func(*args, **kwargs)
    return _map(lambda result: result.to(dtype), func(*_map(Tensor.float, args), **kwargs))


_STAND_INS = {
    **dict.fromkeys(["_softmax", "_log_softmax"], _softmax),
    **dict.fromkeys(["_softmax_backward_data", "_log_softmax_backward_data"], _softmax_backward),
    **dict.fromkeys(["convolution", "convolution_backward"], _convolution),
}


class _Kernel(NamedTuple):
    name: str
    needs_no_memory: bool
    writes: bool
    draws: bool


@cache
def _describe(func):
    name, tags = func.overloadpacket.__name__, func.tags
    is_view = func.is_view or torch.Tag.inplace_view in tags
    is_view = (is_view and name != "resize_") or name.startswith(("_unsafe_view", "unsafe_split"))
    return _Kernel(
        name,
        is_view or name == "_has_compatible_shallow_copy_type",
        func._schema.is_mutable,
        torch.Tag.nondeterministic_seeded in tags,
    )


def _alert_not_deterministic(name):
    if not torch.are_deterministic_algorithms_enabled():
        return
    message = (
        f"{name}_cuda does not have a deterministic implementation, but you set "
        "'torch.use_deterministic_algorithms(True)'."
    )
    if not torch.is_deterministic_algorithms_warn_only_enabled():
        raise RuntimeError(message)
    warnings.warn(message, stacklevel=1)


def _host_alias(tensor):
    alias = torch.empty(0, dtype=tensor.dtype)
    memory = tensor.untyped_storage().host
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def _device_alias(tensor):
    memory = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), CUDA, memory.nbytes()
    )
    storage.host = memory  # which keeps it alive
    form = {"dtype": tensor.dtype, "size": tensor.shape, "stride": tensor.stride()}
    form["storage_offset"] = tensor.storage_offset()
    return torch._C._construct_CUDA_Tensor_From_Storage_And_Metadata(form, storage)


def tensors_in(values):
    """A kernel's arguments nest one level deep, and its results two."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def _map(function, value):
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        items = [_map(function, item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value
