"""Adam, AdamW and SGD as bare calls of torch's fused kernels.

On a small model torch.optim's Python costs several times the update itself, and its first
constructor spends a second importing the compiler.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stoker.config.optimization import optimizer_defaults
from stoker.engine.dial import Dial

_ADAM_OPTIONS = frozenset({"lr", "betas", "eps", "weight_decay", "amsgrad", "maximize"})
_OPTIONS = {
    "adam": _ADAM_OPTIONS,
    "adamw": _ADAM_OPTIONS,
    "sgd": frozenset({"lr", "momentum", "weight_decay", "nesterov", "maximize"}),
}


def can_fuse(name: str, groups: Sequence[Mapping[str, Any]]) -> bool:
    """Whatever is unusual, or wrong, is left to torch.optim."""
    parameters = [parameter for group in groups for parameter in group["params"]]
    return (
        name in _OPTIONS
        and all(group.keys() - {"params"} <= _OPTIONS[name] for group in groups)
        and all(group.get("momentum") for group in groups if group.get("nesterov"))
        and {parameter.dtype for parameter in parameters} in ({torch.float32}, {torch.float64})
        and all(map(_is_plain, parameters))
    )


def _is_plain(parameter: Tensor) -> bool:
    dense = parameter.is_contiguous() or parameter.is_contiguous(memory_format=torch.channels_last)
    return dense and type(parameter) is torch.nn.Parameter and parameter.device.type != "mps"


@dataclass
class _Moments:
    """A group's state, as the lists that the kernels take."""

    steps: Tensor  # (parameters,), so that one addition counts a step for all
    ones: Tensor
    columns: dict[str, list[Tensor]]


class FusedOptimizer:
    """Has as much of torch.optim's interface as the step uses."""

    def __init__(self, name: str, groups: Iterable[Mapping[str, Any]]) -> None:
        self.name = name
        defaults = {key: optimizer_defaults(name)[key] for key in sorted(_OPTIONS[name])}
        self.param_groups = [defaults | dict(group) for group in groups]
        self._device = device = next(p for g in self.param_groups for p in g["params"]).device
        self._moments = [self._start(group) for group in self.param_groups]
        dtype = torch.float32 if device.type == "cuda" else torch.float64  # as the kernels read it
        self._dials = [(Dial(device, dtype), group) for group in self.param_groups]

    def load_rates(self) -> list[Tensor]:
        return [dial.at(group["lr"]) for dial, group in self._dials]

    def regroup(self, number: int, parameters: list[Tensor]) -> None:
        """Those that were in the group keep their moments."""
        group, old = self.param_groups[number], self._moments[number].columns
        places = {parameter: place for place, parameter in enumerate(group["params"])}
        group["params"] = parameters
        self._moments[number] = new = self._start(group)
        for key, column in new.columns.items():
            for moment, parameter in zip(column, parameters, strict=True):
                if parameter in places:
                    moment.copy_(old[key][places[parameter]])

    def step(self) -> None:
        rates = self.load_rates()
        for group, moments, rate in zip(self.param_groups, self._moments, rates, strict=True):
            parameters, columns = group["params"], moments.columns
            gradients = [parameter.grad for parameter in parameters]
            present = [place for place, gradient in enumerate(gradients) if gradient is not None]
            if present and len(present) == len(parameters):
                moments.steps.add_(moments.ones)
            elif present:  # frozen or unused parameters stand still, as under torch.optim
                parameters, gradients = (
                    [items[n] for n in present] for items in (parameters, gradients)
                )
                columns = {key: [items[n] for n in present] for key, items in columns.items()}
                torch._foreach_add_(columns["step"], 1.0)
            else:
                continue
            with torch._C._AutoDispatchBelowAutograd():  # no_grad, at a fifth of its cost
                self._update(group, rate, parameters, gradients, columns)

    def _update(
        self,
        group: Mapping[str, Any],
        rate: Tensor,
        parameters: list[Tensor],
        gradients: list[Tensor],
        columns: Mapping[str, list[Tensor]],
    ) -> None:
        if self.name == "sgd":
            # Without dampening, a buffer of zeros makes the first step like any other.
            torch._fused_sgd_(
                parameters,
                gradients,
                columns.get("momentum_buffer", []),
                lr=rate,
                momentum=group["momentum"],
                weight_decay=group["weight_decay"],
                dampening=0.0,
                nesterov=group["nesterov"],
                maximize=group["maximize"],
                is_first_step=False,
            )
            return
        kernel = torch._fused_adamw_ if self.name == "adamw" else torch._fused_adam_
        kernel(
            parameters,
            gradients,
            columns["exp_avg"],
            columns["exp_avg_sq"],
            columns.get("max_exp_avg_sq", []),
            columns["step"],
            lr=rate,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            eps=group["eps"],
            weight_decay=group["weight_decay"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
        )

    def _start(self, group: Mapping[str, Any]) -> _Moments:
        parameters = group["params"]
        if self.name == "sgd":
            keys = ["momentum_buffer"] if group["momentum"] else []
        else:
            keys = ["exp_avg", "exp_avg_sq", *(["max_exp_avg_sq"] if group["amsgrad"] else [])]
        steps = torch.zeros(len(parameters), dtype=torch.float32, device=self._device)
        columns = {key: [torch.zeros_like(parameter) for parameter in parameters] for key in keys}
        return _Moments(steps, torch.ones_like(steps), columns | {"step": list(steps.unbind())})

    def tensors(self) -> list[Tensor]:
        return [each for part in self._moments for items in part.columns.values() for each in items]

    def state_dict(self) -> list[dict[str, list[Tensor]]]:
        return [moments.columns for moments in self._moments]

    def load_state_dict(self, state: list[dict[str, list[Tensor]]]) -> None:
        for moments, saved in zip(self._moments, state, strict=True):
            for key in moments.columns.keys() & saved.keys():
                for own, value in zip(moments.columns[key], saved[key], strict=True):
                    own.copy_(value)
