"""Clips gradients in place, without waiting for the device."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.linalg import vector_norm


@dataclass(frozen=True)
class Clipping:
    value: float | None
    norm: float | None
    is_stacked: bool = False
    """Whether each gradient's first axis runs over the members of a stack."""

    def __bool__(self) -> bool:
        return bool(self.value or self.norm)

    def __call__(self, gradients: list[Tensor]) -> None:
        if self.value:
            torch._foreach_clamp_min_(gradients, -self.value)
            torch._foreach_clamp_max_(gradients, self.value)
        if self.norm and self.is_stacked:
            rows = [gradient.view(len(gradient), -1) for gradient in gradients]
            factors = _factor([vector_norm(row, dim=1, keepdim=True) for row in rows], self.norm)
            for row in rows:
                row.mul_(factors)
        elif self.norm:
            torch._foreach_mul_(gradients, _factor(torch._foreach_norm(gradients), self.norm))


def _factor(norms: list[Tensor] | tuple[Tensor, ...], limit: float) -> Tensor:
    whole: Tensor = vector_norm(torch.stack(norms), dim=0)
    return (limit / (whole + 1e-6)).clamp_(max=1.0)
