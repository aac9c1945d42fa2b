"""Mixed precision, and the loss scaling that fp16 needs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from stoker.engine.scalars import DeviceScalar
from stoker.errors import TrainingError

T = TypeVar("T")

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE = 2.0**16
_LEAST_SCALE = 2.0**-14
_GROW_AFTER = 2000  # updates without an overflow

# CUDA's autocast refuses BCELoss. It also runs cuDNN's recurrent layers in fp16 whatever type was
# asked for (aten/src/ATen/cudnn/AutocastRNN.cpp), and under bf16 nothing scales their gradients.
_REFUSED = (F.binary_cross_entropy, torch._C._nn.binary_cross_entropy)
_RECURRENT = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)
_EXEMPT = {"bf16": frozenset(_REFUSED + _RECURRENT), "fp16": frozenset(_REFUSED)}


class Precision:
    def __init__(self, name: str, device: torch.device, *, exempts: bool = True) -> None:
        """Looking out for what it `exempts` from autocast costs a little on each call of torch."""
        self._dtype = _DTYPES.get(name)
        self._exempt = _EXEMPT.get(name) if exempts and device.type != "cpu" else None
        self.device = device
        self.scales = name == "fp16"
        self.scale = _FIRST_SCALE if self.scales else 1.0
        self._calm = 0
        self._on_device = DeviceScalar(device, torch.float32)

    def load_scale(self) -> Tensor:
        return self._on_device.at(self.scale)

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self._dtype is None else self._autocast()

    def exemptions(self) -> AbstractContextManager[Any]:
        """For a backward pass too, in which activation checkpointing runs layers again."""
        return _Exempting(self._exempt) if self._exempt else nullcontext()

    @contextmanager
    def _autocast(self) -> Iterator[None]:
        with torch.autocast(self.device.type, self._dtype), self.exemptions():
            yield

    def accepts(self, gradients: Sequence[Tensor], step: int) -> bool:
        """Whether the gradients did not overflow. The scale adapts either way."""
        if all_finite(gradients):
            self._calm += 1
            if self._calm == _GROW_AFTER:
                self.scale, self._calm = self.scale * 2, 0
            return True
        self.scale, self._calm = self.scale / 2, 0
        if self.scale < _LEAST_SCALE:
            raise TrainingError(
                f"at step {step + 1} the gradients overflow fp16 at every loss scale. "
                "Use precision: bf16 or fp32."
            )
        return False

    def state_dict(self) -> dict[str, Any]:
        return {"scale": self.scale, "calm": self._calm} if self.scales else {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if self.scales and state:
            self.scale, self._calm = state["scale"], state["calm"]


class _Exempting(TorchFunctionMode):
    def __init__(self, functions: frozenset[Any]) -> None:
        super().__init__()
        self._functions = functions

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._functions:
            return in_full_precision(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class WithoutAutocast(TorchFunctionMode):
    """While entered, code that turns autocast on still computes in full precision."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (device := autocast_device()) is None:
            return func(*args, **(kwargs or {}))
        with torch.autocast(device, enabled=False):
            return func(*args, **(kwargs or {}))


def autocast_device() -> str | None:
    """The kind of device for which autocast is on."""
    for kind in ("cuda", "cpu", "mps"):
        if torch.is_autocast_enabled(kind):
            return kind
    return None


def in_full_precision(function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Under autocast, calls it outside and on fp32 tensors. Otherwise this is a plain call."""
    if (device := autocast_device()) is None:
        return function(*args, **kwargs)
    leaves, layout = pytree.tree_flatten((args, kwargs))
    args, kwargs = pytree.tree_unflatten([widened(leaf) for leaf in leaves], layout)
    if not all(leaf is None or isinstance(leaf, Tensor | int | float | str) for leaf in leaves):
        return function(*args, **kwargs)  # autocast must see to the narrow tensors inside it
    with torch.autocast(device, enabled=False):
        return function(*args, **kwargs)


def widened(leaf: Any) -> Any:
    narrow = isinstance(leaf, Tensor) and leaf.dtype in (torch.float16, torch.bfloat16)
    return leaf.float() if narrow else leaf


def all_finite(tensors: Sequence[Tensor]) -> bool:
    """Waits for the device, once."""
    if {(tensor.device.type, tensor.dtype) for tensor in tensors} == {("cuda", torch.float32)}:
        found = tensors[0].new_zeros(1)  # in a few launches, however many tensors there are
        with torch.no_grad():
            torch._amp_foreach_non_finite_check_and_unscale_(list(tensors), found, found + 1)
        return not found.item()
    with torch.no_grad():
        # x * 0 is NaN exactly where x is not finite, and a sum of zeros cannot overflow.
        sums = [tensor.mul(0).sum() for tensor in tensors]
        return not sums or not torch.stack(sums).isnan().any().item()
