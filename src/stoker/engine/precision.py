"""Mixed precision, and the loss scaling that fp16 needs."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from stoker.engine.dial import Dial
from stoker.errors import TrainingError

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
_FIRST_SCALE = 2.0**16
_LEAST_SCALE = 2.0**-14
_GROW_AFTER = 2000  # updates without an overflow


class Precision:
    def __init__(self, name: str, device: torch.device) -> None:
        self._dtype = _DTYPES.get(name)
        self._device = device
        self.scales = name == "fp16"
        self.scale = _FIRST_SCALE if self.scales else 1.0
        self._calm = 0
        self._dial = Dial(device, torch.float32)

    def load_scale(self) -> Tensor:
        return self._dial.at(self.scale)

    def autocast(self) -> AbstractContextManager[Any]:
        if self._dtype is None:
            return nullcontext()
        return torch.autocast(self._device.type, self._dtype)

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
