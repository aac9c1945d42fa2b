"""Builds each optimiser with its parameter groups, and saves what it has learned."""

import inspect
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from stoker.config.components import is_function
from stoker.config.optimization import OptimizerSpec, torch_optimizers
from stoker.config.schema import TrainingConfig
from stoker.engine.fused import FusedOptimizer, can_fuse
from stoker.engine.patterns import select
from stoker.errors import ConfigError

Parameters = Mapping[str, nn.Parameter]

log = logging.getLogger(__name__)


class Phase:
    """One optimiser, and the name under which the task is asked for its loss."""

    def __init__(self, name: str | None, optimizer: Any, parameters: Parameters) -> None:
        self.optimizer = optimizer
        self.arguments = () if name is None else (name,)
        self.label = "loss" if name is None else f"loss/{name}"
        self.parameters = [p for group in optimizer.param_groups for p in group["params"]]
        self.settings = [_settings(group) for group in optimizer.param_groups]
        """Each group's arguments as configured, before a schedule has touched them."""
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        self.needs_closure = closure is not None and closure.default is closure.empty

        names = {parameter: key for key, parameter in parameters.items()}
        if any(parameter not in names for parameter in self.parameters):
            raise ConfigError(
                "the optimizer holds parameters that are not the model's, so they could not be "
                "saved. Build it from this model, or name it: optimizer={'type': 'adamw'}."
            )
        self.names = [names[parameter] for parameter in self.parameters]
        sizes = [len(group["params"]) for group in optimizer.param_groups]
        self._layout = [getattr(optimizer, "name", type(optimizer).__name__), sizes, self.names]

    def state_dict(self) -> dict[str, Any]:
        state = self.optimizer.state_dict()
        return {"layout": self._layout, "settings": self.settings, "state": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if saved["layout"] != self._layout:
            log.warning("The optimiser or its groups have changed, so its moments start afresh.")
            return
        self.optimizer.load_state_dict(saved["state"])
        # That brought back the old arguments too, but the ones that the user edited must win.
        groups = zip(self.optimizer.param_groups, self.settings, saved["settings"], strict=True)
        for group, now, before in groups:
            group.update({key: value for key, value in now.items() if value != before.get(key)})

    def release(self) -> None:
        """Leaves a user's own optimiser with the rate that it came with."""
        for group, settings in zip(self.optimizer.param_groups, self.settings, strict=True):
            if "lr" in settings:
                group["lr"] = settings["lr"]
        for parameter in self.parameters:
            parameter.grad = None


def build_phases(config: TrainingConfig, parameters: Parameters, *, fuse: bool) -> list[Phase]:
    trainable = {name: value for name, value in parameters.items() if value.requires_grad}
    if not trainable:
        raise ConfigError("the model has no parameter to train")
    if config.optimizers is None:
        assert config.optimizer is not None
        return [Phase(None, _build(config.optimizer, trainable, "optimizer", fuse), parameters)]
    phases = []
    for name, spec in config.optimizers.items():
        setting = f"optimizers.{name}"
        own = {key: trainable[key] for key in select(trainable, spec.params, f"{setting}.params")}
        phases.append(Phase(name, _build(spec, own, setting, fuse), parameters))
    return phases


def _build(spec: OptimizerSpec, parameters: Parameters, setting: str, fuse: bool) -> Any:
    arguments, groups = _tupled(spec.arguments), _groups(spec, parameters, setting)
    if spec.is_built_in:
        if fuse and can_fuse(spec.type, complete := [arguments | group for group in groups]):
            return FusedOptimizer(spec.type, complete)
        optimizer = getattr(torch.optim, torch_optimizers()[spec.type][0])
        try:
            return optimizer(groups, **arguments)
        except ValueError as error:
            raise ConfigError(f"{setting}: {error}") from error
    target = spec.target()
    if inspect.isclass(target) or is_function(target):
        return spec.call(target, arguments, {}, groups if spec.groups else groups[0]["params"])
    if spec.groups:
        raise ConfigError(f"{setting} is already built, so it cannot take groups")
    return _beside_its_parameters(spec.build())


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
    return [{"params": list(free.values())}, *groups] if free else groups


def _tupled(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if type(value) is list else value for key, value in arguments.items()}


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    plain = (bool, int, float, str, tuple, type(None))
    settings = {key: value for key, value in group.items() if isinstance(value, plain)}
    return settings | ({"lr": float(group["lr"])} if group.get("lr") is not None else {})
