"""A number that changes from step to step, such as the learning rate."""

import math

import torch
from torch import Tensor


class Dial:
    """Kernels read it from memory. A Python number would be frozen into a captured step."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._tensor = torch.zeros((), dtype=dtype, device=device)
        self._value = math.nan

    def at(self, value: float) -> Tensor:
        """Runs no kernel if the dial is there already."""
        if value != self._value:
            self._value = value
            self._tensor.fill_(value)
        return self._tensor
