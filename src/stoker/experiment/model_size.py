"""Refuses a model that memory cannot hold, before the system would kill the process for it.

Linux grants memory that it does not have, so the sizes are added up as the model asks for them.
Every figure is a lower bound: activations are not counted.
"""

import math
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stoker.config.optimization import OptimizerSpec
from stoker.config.schema import ExperimentConfig
from stoker.engine.freezing import select
from stoker.errors import ConfigError
from stoker.state.weights import Weights

_ALWAYS_FITS = 64 << 20  # so an ordinary model never asks the system
_BY_SHAPE = {"empty", "zeros", "ones", "full", "rand", "randn", "randint", "normal", "eye"}
_BY_EXAMPLE = {"clone", *(f"{name}_like" for name in _BY_SHAPE)}
# `torch.Tensor(rows, columns)` cannot be watched, but takes no memory until one of these fills it.
_FILLING = {"uniform_", "normal_", "kaiming_uniform_", "constant_", "fill_", "zero_"}
_MOMENTS = {
    **dict.fromkeys(("adagrad", "asgd", "muon", "rmsprop"), 1),
    **dict.fromkeys(("adadelta", "adam", "adamax", "adamw", "nadam", "radam", "rprop"), 2),
}
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class ModelTooLarge(ConfigError):
    """Which holds for every seed and fold alike."""


@contextmanager
def within_memory(config: ExperimentConfig, device: torch.device | None) -> Iterator[None]:
    """Around the building of a model that is to train on `device`, if it is to train."""
    # The user's own class may freeze most of itself in its last line, so it has to get that far.
    trains_whole = config.model.is_built_in and not config.freeze
    is_here = device is not None and device.type != "cuda"
    try:
        with _Ledger(1 + _copies(config) if trains_whole and is_here else 1):
            yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "DefaultCPUAllocator" not in str(error):
            raise
        raise ModelTooLarge(
            "model: it is too large for memory, which ran out as it was built. Make it smaller."
        ) from None


def check_trainable(
    config: ExperimentConfig, model: nn.Module, device: torch.device, shards: int = 1
) -> None:
    """Whether a model that is built, and so has its weights, leaves room for the rest."""
    parameters = Weights(model).parameters()
    sizes = {key: _bytes(value) // shards for key, value in parameters.items()}
    frozen = {key for key, value in parameters.items() if not value.requires_grad}
    if config.freeze and not config.freeze.until:
        frozen.update(select(parameters, config.freeze.params, "freeze.params"))
    weights = sum(sizes.values())
    more = _copies(config) * sum(size for key, size in sizes.items() if key not in frozen)
    if weights + more <= _ALWAYS_FITS:
        return
    if device.type == "cuda":
        room, where = torch.cuda.get_device_properties(device).total_memory, "the GPU has"
    else:
        processes = config.devices if isinstance(config.devices, int) else 1
        room, where = free_memory() // processes + weights, "a process has"
    if weights + more > room:
        raise _too_large(weights, weights + more, room, where)


def free_memory() -> int:
    """The bytes that this process can still take, within a container's or a job's limit too."""
    free = psutil.virtual_memory().available
    own = psutil.Process().memory_info().rss
    free = min([free, *(limit - own for limit in _group_limits())])
    return max(free, 0) + psutil.swap_memory().free


def _group_limits() -> Iterator[int]:
    """Those of this process's control group and of the groups above it, in version 1 or 2."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else ():
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):
            group, file = Path(name.lstrip("/")), "limit_in_bytes" if controller else "max"
            for each in (group, *group.parents):
                with suppress(OSError, ValueError):  # it has none
                    yield int((_GROUPS / controller / each / f"memory.{file}").read_text())


class _Ledger(TorchFunctionMode):
    """Adds up the host's tensors that are made inside it, for as long as each lives."""

    def __init__(self, copies: int) -> None:
        super().__init__()
        self._copies = copies
        self._held: dict[int, weakref.ref[Any]] = {}
        self._bytes = 0
        self._room: int | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _FILLING:
            self._enter(args[0] if args else kwargs.get("tensor"))
            self._check(0)
        elif name in _BY_SHAPE or name in _BY_EXAMPLE:
            self._check(_asked_for(name, args, kwargs))
            self._enter(made := func(*args, **kwargs))
            return made
        return func(*args, **kwargs)

    def _enter(self, tensor: Any) -> None:
        if not (_bytes(tensor) and tensor.is_cpu and type(tensor) in (Tensor, nn.Parameter)):
            return
        try:
            storage = tensor.untyped_storage()
        except NotImplementedError:  # as inside vmap
            return
        key, size = id(storage), storage.nbytes()

        def leave(_: Any) -> None:
            del self._held[key]
            self._bytes -= size

        if key not in self._held:
            self._held[key] = weakref.ref(storage, leave)
            self._bytes += size

    def _check(self, asked: int) -> None:
        weights = self._bytes + asked
        if weights * self._copies > _ALWAYS_FITS:
            if self._room is None:
                self._room = free_memory() + min(self._bytes, _ALWAYS_FITS)
            if weights * self._copies > self._room:
                raise _too_large(weights, weights * self._copies, self._room, "a process has")


def _asked_for(name: str, args: Any, kwargs: Mapping[str, Any]) -> int:
    """The bytes on the host that a call of this factory is about to take."""
    example = args[0] if name in _BY_EXAMPLE and args and isinstance(args[0], Tensor) else None
    shape = next(
        (each for each in (kwargs.get("size"), *args) if isinstance(each, tuple | list)), args
    )
    if example is not None:
        shape = example.shape if _bytes(example) else [0]
    elif name == "eye":
        shape = (*args, *args)[:2]
    if not all(isinstance(side, int) for side in shape):
        return 0
    dtype = kwargs.get("dtype") or (torch.get_default_dtype() if example is None else example.dtype)
    size = math.prod(shape) * getattr(dtype, "itemsize", 1)
    if size < 1 << 20:  # too small to matter before it is entered
        return 0
    device = kwargs.get("device")
    if device is None:
        device = torch.get_default_device() if example is None else example.device
    return size if str(device).startswith("cpu") else 0


def _bytes(tensor: Any) -> int:
    is_sized = isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
    is_dense = is_sized and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.numel() * tensor.element_size() if is_dense else 0


def _copies(config: ExperimentConfig) -> int:
    """Of each weight that trains: its gradient, its moments, its average and its best value."""
    optimizers = list(config.optimizers.values()) if config.optimizers else [config.optimizer]
    validates = getattr(config.data, "valid", None) is not None
    return 1 + min(map(_moments, optimizers)) + bool(config.ema or config.swa) + validates


def _moments(spec: OptimizerSpec | None) -> int:
    """None are counted for an optimiser that is not one of torch's."""
    if spec is None:
        return 0
    kind = spec.type if isinstance(spec.type, str | type) else type(spec.type)
    name = str(getattr(kind, "__name__", kind)).lower()
    has_velocity = name in ("sgd", "rmsprop") and spec.arguments.get("momentum")
    return _MOMENTS.get(name, 0) + bool(has_velocity) + bool(spec.arguments.get("amsgrad"))


def _too_large(weights: int, needed: int, room: int, where: str) -> ModelTooLarge:
    training = f", and {_size(needed)} with their gradients and the optimiser's state"
    remedy = ", or train less of it with `freeze`" if weights <= room else ""
    return ModelTooLarge(
        f"model: it is too large for memory. Its weights take at least {_size(weights)}"
        f"{training if needed > weights else ''}, and {where} {_size(room)}. "
        f"Make it smaller{remedy}."
    )


def _size(count: int) -> str:
    return f"{count // 10**6:,} MB" if count < 10**10 else f"{count // 10**9:,} GB"
