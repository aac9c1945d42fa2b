"""Makes state that lies outside the model follow it to its device."""

import copy
from collections import deque
from collections.abc import Callable, Collection
from dataclasses import is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


def move_attributes(owner: Any, device: torch.device, keep: Collection[Any] = ()) -> None:
    """Its tensors and modules, however deep in lists, tuples, dicts and records, except `keep`.

    Containers are changed in place, and a tensor that is held twice is still one afterwards.
    """
    _Mover(device, keep).enter(owner)


class _Mover:
    def __init__(self, device: torch.device, keep: Collection[Any]) -> None:
        self._device = device
        # The original stays alive beside its result, so that no id is used twice.
        self._done: dict[int, tuple[Any, Any]] = {id(each): (each, each) for each in keep}

    def enter(self, owner: Any) -> None:
        self._done[id(owner)] = owner, owner
        if isinstance(owner, nn.Module):
            before = dict(owner.named_buffers())
            owner.to(self._device)
            for name, buffer in before.items():
                self._done.setdefault(id(buffer), (buffer, owner.get_buffer(name)))
            for child in owner.children():
                self._moved(child)
        for name, held in _attributes(owner).items():
            if (moved := self._moved(held)) is not held:
                object.__setattr__(owner, name, moved)

    def _moved(self, value: Any) -> Any:
        if value is None or isinstance(value, int | float | str):
            return value
        if id(value) in self._done:
            return self._done[id(value)][1]
        self._done[id(value)] = value, value
        if isinstance(value, Tensor):
            self._done[id(value)] = value, self._tensor(value)
        elif isinstance(value, tuple):
            items = [self._moved(item) for item in value]
            if any(new is not old for new, old in zip(items, value, strict=True)):
                self._done[id(value)] = value, getattr(value, "_make", type(value))(items)
        elif type(value) is partial:
            given = value.args, tuple(value.keywords.items())
            if (moved := self._moved(given)) is not given:
                self._done[id(value)] = value, partial(value.func, *moved[0], **dict(moved[1]))
        elif isinstance(value, list | deque | dict):
            for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
                if (moved := self._moved(item)) is not item:
                    value[key] = moved
        elif isinstance(value, nn.Module | SimpleNamespace) or is_dataclass(type(value)):
            self.enter(value)
        return self._done[id(value)][1]

    def _tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device == self._device or _is_generator_state(tensor):
            return tensor
        if tensor.is_leaf and tensor.requires_grad:  # a copy would take the gradient from it
            tensor.data = _on(self._device, tensor.detach())
            return tensor
        return _on(self._device, tensor)


def _attributes(owner: Any) -> dict[str, Any]:
    """With its class's tensors, which become its own as they move."""
    if not hasattr(owner, "__dict__"):
        return {name: getattr(owner, name) for name in getattr(owner, "__dataclass_fields__", ())}
    shared = {k: v for kind in reversed(type(owner).__mro__) for k, v in vars(kind).items()}
    found = {name: value for name, value in shared.items() if isinstance(value, Tensor)}
    internal = _MODULE_INTERNALS if isinstance(owner, nn.Module) else ()
    return found | {name: value for name, value in vars(owner).items() if name not in internal}


def paths_on_host(state: Any) -> dict[str, bool]:
    """For each tensor of a state tree, whether it lies in the host's memory."""
    found: dict[str, bool] = {}
    _map_tensors(lambda path, tensor: found.setdefault(path, tensor.is_cpu), state)
    return found


def put_back(state: Any, on_host: dict[str, bool], device: torch.device) -> Any:
    """A state tree from a checkpoint, which holds all on the host, as `paths_on_host` saw it."""

    def placed(path: str, tensor: Tensor) -> Tensor:
        return tensor if on_host.get(path, _is_generator_state(tensor)) else _on(device, tensor)

    return _map_tensors(placed, state)


def _map_tensors(function: Callable[[str, Tensor], Any], tree: Any, path: str = "") -> Any:
    if isinstance(tree, Tensor):
        return function(path, tree)
    if isinstance(tree, tuple):
        return tuple(_map_tensors(function, list(tree), path))
    if not isinstance(tree, list | deque | dict):
        return tree
    mapped = copy.copy(tree)  # of the same kind, such as a Counter or a deque with a limit
    for key, item in tree.items() if isinstance(tree, dict) else enumerate(tree):
        mapped[key] = _map_tensors(function, item, f"{path}/{key}")
    return mapped


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    lacks_doubles = device.type == "mps" and tensor.dtype == torch.float64
    return tensor.to(device, torch.float32 if lacks_doubles else None)


def _is_generator_state(tensor: Tensor) -> bool:
    """torch takes one only from the host."""
    return tensor.dtype == torch.uint8 and tensor.shape == torch.get_rng_state().shape
