"""Builds each optimiser with its parameter groups, and saves what it has learned."""

import inspect
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from stoker.config.components import is_function
from stoker.config.optimization import OptimizerSpec, optimizer_defaults, torch_optimizers
from stoker.config.schema import TrainingConfig
from stoker.engine.freezing import select
from stoker.engine.scalars import DeviceScalar
from stoker.errors import ConfigError, TrainingError

# On a small model torch.optim's Python costs several times the update itself, and its first
# constructor spends a second importing the compiler.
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
        self._rates = [(DeviceScalar(device, dtype), group) for group in self.param_groups]

    def load_rates(self) -> list[Tensor]:
        return [rate.at(group["lr"]) for rate, group in self._rates]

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

    def move_moments(self, number: int, steps: Tensor, columns: dict[str, list[Tensor]]) -> None:
        """From now on a group keeps them in these tensors."""
        state = self.state_dict()
        columns = {key: columns.get(key) or list(steps.unbind()) for key in state[number]}
        self._moments[number] = _Moments(steps, torch.ones_like(steps), columns)
        self.load_state_dict(state)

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
                self.update(group, rate, parameters, gradients, columns)

    def update(
        self,
        group: Mapping[str, Any],
        rate: Tensor,
        parameters: list[Tensor],
        gradients: list[Tensor],
        columns: Mapping[str, list[Tensor]],
    ) -> None:
        """The kernel alone. `columns` has the moments, and counts that include this step."""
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


Parameters = Mapping[str, nn.Parameter]
Frozen = Sequence[tuple[nn.Parameter, int | None]]
"""Each with the number of the group that it joins once it is thawed, if that is known."""

log = logging.getLogger(__name__)


class Phase:
    """One optimiser, and the name under which the task is asked for its loss."""

    def __init__(
        self, name: str | None, optimizer: Any, parameters: Parameters, frozen: Frozen = ()
    ) -> None:
        self.optimizer = optimizer
        self.arguments = () if name is None else (name,)
        self.label = "loss" if name is None else f"loss/{name}"
        self.settings: list[dict[str, Any]] = []
        """Each group's arguments as configured, before a schedule has touched them."""
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty
        self._by_name, self._frozen = parameters, list(frozen)
        self.is_fused = isinstance(optimizer, FusedOptimizer)
        self._take_stock()

    def refresh(self) -> None:
        """Takes in what has been thawed, and groups that the user has added to the optimiser."""
        if self._frozen and any(parameter.requires_grad for parameter, _ in self._frozen):
            groups = [list(group["params"]) for group in self.optimizer.param_groups]
            for parameter, number in self._frozen:
                if parameter.requires_grad and number is None:
                    raise TrainingError(
                        "a parameter was thawed, but which of your optimizer's groups it belongs "
                        "in cannot be told. Build the optimizer yourself, from all the parameters."
                    )
                if parameter.requires_grad and number is not None:
                    groups[number].append(parameter)
            self._regroup(groups)
        elif not self.is_fused and self._sizes != _sizes(self.optimizer):
            self._take_stock()

    def show(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient

    def set_mode(self, mode: Literal["train", "eval"]) -> None:
        """A schedule-free optimiser keeps other weights for scoring than for training."""
        if callable(switch := getattr(self.optimizer, mode, None)):
            switch()

    def state_dict(self) -> dict[str, Any]:
        self.refresh()
        layout = [self._kind, self._sizes, self.names]
        return {"layout": layout, "settings": self.settings, "state": self.optimizer.state_dict()}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        kind, sizes, names = saved["layout"]
        remaining = (self._by_name.get(name) for name in names)
        groups: list[list[Any]] = [list(islice(remaining, size)) for size in sizes]
        if kind != self._kind or not self._can_grow_into(groups):
            log.warning("The optimiser or its groups have changed, so its moments start afresh.")
            return
        if [sizes, names] != [self._sizes, self.names]:
            known = len(self.settings)
            self._regroup(groups)
            self.settings[known:] = saved["settings"][known:]
        self.optimizer.load_state_dict(saved["state"])
        # That brought back the old arguments too, but the ones that the user edited must win.
        each = zip(self.optimizer.param_groups, self.settings, saved["settings"], strict=True)
        for group, now, before in each:
            group.update({key: value for key, value in now.items() if value != before.get(key)})

    def _can_grow_into(self, groups: list[list[Any]]) -> bool:
        """As this optimiser would have, by the time of the checkpoint."""
        own = [set(group["params"]) for group in self.optimizer.param_groups]
        if len(groups) < len(own) or (self.is_fused and len(groups) > len(own)):
            return False
        added = {parameter for group in groups[len(own) :] for parameter in group}
        homes = dict(self._frozen)
        return None not in added and all(
            mine <= set(group) and all(homes.get(p) == n for p in set(group) - mine)
            for n, (mine, group) in enumerate(zip(own, groups, strict=False))
        )

    def _regroup(self, groups: list[list[nn.Parameter]]) -> None:
        for number, parameters in enumerate(groups):
            if self.is_fused:
                self.optimizer.regroup(number, parameters)
            elif number < len(self.optimizer.param_groups):
                self.optimizer.param_groups[number]["params"][:] = parameters
            else:
                self.optimizer.add_param_group({"params": parameters})
        self._take_stock()

    def _take_stock(self) -> None:
        groups = self.optimizer.param_groups
        self.parameters = [parameter for group in groups for parameter in group["params"]]
        self.settings += [_settings(group) for group in groups[len(self.settings) :]]
        names = {parameter: key for key, parameter in self._by_name.items()}
        if any(parameter not in names for parameter in self.parameters):
            raise ConfigError(
                "the optimizer holds parameters that are not the model's, so they could not be "
                "saved. Build it from this model, or name it: optimizer={'type': 'adamw'}."
            )
        self.names = [names[parameter] for parameter in self.parameters]
        self._kind = getattr(self.optimizer, "name", type(self.optimizer).__name__)
        self._sizes, held = _sizes(self.optimizer), set(self.parameters)
        self._frozen = [pair for pair in self._frozen if pair[0] not in held]

    def release(self) -> None:
        """Leaves a user's own optimiser with the rate that it came with."""
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=False):
            if "lr" in settings:
                group["lr"] = settings["lr"]
        for parameter in self.parameters:
            parameter.grad = None


def build_phases(config: TrainingConfig, parameters: Parameters, *, fuse: bool) -> list[Phase]:
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigError("the model has no parameter to train")
    if config.optimizers is None:
        assert config.optimizer is not None
        return [_phase(None, config.optimizer, parameters, parameters, fuse)]
    phases = []
    for name, spec in config.optimizers.items():
        chosen = select(parameters, spec.params, f"optimizers.{name}.params")
        if not any(parameters[key].requires_grad for key in chosen):
            raise ConfigError(f"optimizers.{name}.params: all that it matches is frozen")
        phases.append(
            _phase(name, spec, {key: parameters[key] for key in chosen}, parameters, fuse)
        )
    return phases


def _phase(
    name: str | None, spec: OptimizerSpec, own: Parameters, parameters: Parameters, fuse: bool
) -> Phase:
    """What is frozen stays out of the optimiser until it is thawed, and so has no moments."""
    setting = "optimizer" if name is None else f"optimizers.{name}"
    groups = _groups(spec, own, setting)
    frozen = [
        (p, n) for n, group in enumerate(groups) for p in group["params"] if not p.requires_grad
    ]
    groups = [each | {"params": [p for p in each["params"] if p.requires_grad]} for each in groups]
    if not (spec.is_built_in or inspect.isclass(target := spec.target()) or is_function(target)):
        if spec.groups:
            raise ConfigError(f"{setting} is already built, so it cannot take groups")
        return Phase(name, _beside_its_parameters(spec.build()), parameters)
    optimizer = _build(spec, groups, setting, fuse)
    has_own_groups = len(optimizer.param_groups) != len(groups)
    return Phase(
        name, optimizer, parameters, [(p, None if has_own_groups else n) for p, n in frozen]
    )


def _build(spec: OptimizerSpec, groups: list[dict[str, Any]], setting: str, fuse: bool) -> Any:
    arguments = _tupled(spec.arguments)
    if not spec.is_built_in:
        return spec.call(
            spec.target(), arguments, {}, groups if spec.groups else groups[0]["params"]
        )
    if fuse and can_fuse(spec.type, complete := [arguments | group for group in groups]):
        return FusedOptimizer(spec.type, complete)
    optimizer = getattr(torch.optim, torch_optimizers()[spec.type][0])
    try:
        return optimizer(groups, **arguments)
    except ValueError as error:
        raise ConfigError(f"{setting}: {error}") from error


def _beside_its_parameters(optimizer: Any) -> Any:
    """One that was built, or has stepped, before the model moved has its state where that was."""
    if any(
        isinstance(value, torch.Tensor) and name != "step" and value.device != parameter.device
        for parameter, state in getattr(optimizer, "state", {}).items()
        if isinstance(parameter, torch.Tensor)
        for name, held in state.items()
        for value in tree_leaves(held)
    ):
        optimizer.load_state_dict(optimizer.state_dict())  # which puts each where torch wants it
    return optimizer


def _groups(spec: OptimizerSpec, parameters: Parameters, setting: str) -> list[dict[str, Any]]:
    """The parameters that no group claims come first."""
    free, groups = dict(parameters), []
    for index, group in enumerate(spec.groups):
        where = f"{setting}.groups.{index}"
        claimed = [free.pop(key) for key in select(parameters, group.params, where) if key in free]
        if not claimed:
            raise ConfigError(f"{where} is empty: earlier groups take all that it matches")
        groups.append({"params": claimed} | _tupled(group.model_extra or {}))
    rest = [{"params": list(free.values())}] if free else []
    # The first group's rate is the one that is logged.
    return [*rest, *groups] if any(p.requires_grad for p in free.values()) else [*groups, *rest]


def _sizes(optimizer: Any) -> list[int]:
    return [len(group["params"]) for group in optimizer.param_groups]


def _tupled(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if type(value) is list else value for key, value in arguments.items()}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    plain = (bool, int, float, str, tuple, type(None))
    settings = {key: value for key, value in group.items() if isinstance(value, plain)}
    return settings | ({"lr": float(group["lr"])} if group.get("lr") is not None else {})
