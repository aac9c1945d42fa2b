"""Reads the values inside a model as it predicts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from stoker.config.problems import unknown
from stoker.data.batches import Batch, call, map_leaves
from stoker.engine.task import Task
from stoker.errors import ConfigError
from stoker.state.weights import Weights


def extractor(model: nn.Module, task: Task, layer: str | None) -> Callable[[nn.Module, Batch], Any]:
    """A function of (model, batch) for a layer's output or, without one, for the embeddings.

    A model may define those in an `extract_features` method. Otherwise they are the input of the
    last layer with weights to be called.
    """
    if layer is None and callable(features := getattr(model, "extract_features", None)):
        return lambda _, batch: call(features, batch)
    plain = Weights(model).plain
    layers = {plain(f"{name}.")[:-1]: module for name, module in model.named_modules()}
    if layer is not None and layer not in layers:
        raise ConfigError(unknown("layer", layer, filter(None, layers)))
    has_weights = [module for module in layers.values() if list(module.parameters(recurse=False))]
    watched = has_weights if layer is None else [layers[layer]]

    def extract(model: nn.Module, batch: Batch) -> Any:
        seen: list[Any] = []

        def keep(_: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
            # A copy, since the next layer may work in place.
            seen[:] = [map_leaves(_copy, inputs[0] if layer is None and inputs else output)]

        hooks = [module.register_forward_hook(keep) for module in watched]
        try:
            task.predict(model, batch)
        finally:
            for hook in hooks:
                hook.remove()
        if not seen:
            raise ConfigError(f"the layer {layer!r} is never called when the model predicts")
        return seen[0]

    return extract


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
