"""Moves the rows of another run's weights to where this run has the same names."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stoker.errors import ConfigError
from stoker.io.keys import by_loose_key, loose_key
from stoker.state.weights import Weights

T = TypeVar("T")
State = dict[str, Any]

_NAMED_HEAD = re.compile(r"(fc|(\w+_)?(heads?|classifier))\d*\.")
_CLASS_LAYER = re.compile(r"(class_embed|score_head|class_labels_classifier)\.(\d+\.)?")


def places_among(names: Sequence[Any], before: Sequence[Any]) -> list[int]:
    """Where each class or target was before, or -1. `Cat` finds `cat`, unless both are there."""
    exact = {str(name): place for place, name in enumerate(before)}
    loose, own = by_loose_key(exact), by_loose_key({str(name): name for name in names})
    keys = (loose_key(str(name)) for name in names)
    return [
        exact.get(str(name), loose.get(key, -1) if key in own else -1)
        for name, key in zip(names, keys, strict=True)
    ]


def kept(given: Sequence[T], fresh: Sequence[T], places: Sequence[int]) -> list[T]:
    """`given` at these places, and `fresh` at -1."""
    return [own if place < 0 else given[place] for own, place in zip(fresh, places, strict=True)]


def rebound(given: Tensor, fresh: Tensor, places: Sequence[int], axis: int) -> Tensor:
    """`given` at these places of an axis, and `fresh` at -1. As it is, if other axes differ."""
    index = torch.tensor(places, dtype=torch.int64)
    taken = given.index_select(axis, index.clamp(min=0)) if given.shape[axis] else fresh
    if taken.shape != fresh.shape:
        return given
    is_new = (index < 0).reshape(-1, *[1] * (given.ndim - axis - 1))
    return torch.where(is_new, fresh.to(taken), taken)


def with_outputs(given: Tensor, places: Sequence[int], axis: int) -> Tensor:
    """A new output is the mean of the old, so a new class wins nowhere until it is learned."""
    shape = [len(places) if each == axis else -1 for each in range(given.ndim)]
    return rebound(given, given.double().mean(axis, keepdim=True).expand(shape), places, axis)


def bind_outputs(
    weights: State, model: nn.Module, names: Sequence[Any] | None, before: Sequence[Any] | None
) -> State:
    """Leaves out a layer that cannot be bound, or has no output to keep, so it starts afresh."""
    if names is None or before is None or [*map(str, names)] == [*map(str, before)]:
        return weights
    places, own, bound = places_among(names, before), Weights(model).state_dict(), dict(weights)
    for key in _output_keys(model):
        if key not in weights or not (own[key].ndim and weights[key].ndim):
            continue
        given = bound.pop(key)
        spare = len(given) - len(before)  # such as a detector's row for no object
        if max(places) >= 0 and spare in (0, 1) and len(own[key]) == len(names) + spare:
            bound[key] = with_outputs(given, [*places, *range(len(before), len(given))], 0)
    return bound


def bind_inputs(weights: State, model: nn.Module, places: Sequence[int], before: int) -> State:
    """For a model of one matrix, which had `before` inputs. A new one starts with no weight."""
    if [*places] == [*range(before)]:
        return weights
    own = Weights(model).state_dict()
    if isinstance(model, nn.Sequential) and isinstance(model[0], nn.Linear):
        axes = [(next(iter(own)), 1)]
    else:  # the axes that have changed along with the inputs
        axes = [
            (key, axis)
            for key in own.keys() & weights.keys()
            for axis, sizes in enumerate(zip(own[key].shape, weights[key].shape, strict=False))
            if sizes == (len(places), before) and len(places) != before
        ]
    if not axes:
        raise ConfigError(
            "weights: that run had other columns or categories, and it cannot be told which of "
            "this model's weights belong to each. Use that run's columns, or a model that is an "
            "nn.Sequential and begins with nn.Linear."
        )
    bound = dict(weights)
    for key, axis in axes:
        if key in bound and bound[key].shape[axis : axis + 1] == (before,):
            fresh = torch.zeros_like(own[key]) if own[key].ndim > 1 else own[key]
            bound[key] = rebound(bound[key], fresh, places, axis)
    return bound


def is_in_head(key: str, parameters: Mapping[str, Any]) -> bool:
    """The last layer, and any part that is named as a head."""
    is_last = key.startswith(_layer_of([*parameters][-1]))
    return is_last or bool(_NAMED_HEAD.match(key) or _CLASS_LAYER.search(key))


def _output_keys(model: nn.Module) -> list[str]:
    """The last layer of each class head of a detector; else of each named head, or of the model."""
    parameters, keys = [*Weights(model).parameters()], [*Weights(model).state_dict()]
    lasts = {key[: head.end()]: key for key in keys if (head := _CLASS_LAYER.search(key))}
    lasts = lasts or {head[0]: key for key in parameters if (head := _NAMED_HEAD.match(key))}
    layers = tuple(map(_layer_of, lasts.values() or parameters[-1:]))
    return [key for key in keys if key.startswith(layers)]


def _layer_of(parameter: str) -> str:
    layer, dot, _ = parameter.rpartition(".")
    return layer + dot if layer or parameter == "bias" else parameter  # the model may be one layer
