"""Reads the values inside a model as it predicts."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

from stoker.config.problems import unknown
from stoker.data.batches import Batch, call, length_of, map_leaves
from stoker.engine.task import Task
from stoker.errors import ConfigError
from stoker.state.weights import Weights


def extractor(model: nn.Module, task: Task, layer: str | None) -> Callable[[nn.Module, Batch], Any]:
    """A function of (model, batch) for a layer's output or, without one, for the embeddings.

    A model may define those in an `extract_features` method. Otherwise they are the input of the
    last layer with weights to be called. A model whose layers see several rows for each sample
    regroups them in a method `by_sample(output, samples)`.
    """
    if layer is None and task.predicts_embeddings:
        return task.predict
    if layer is None and callable(features := getattr(model, "extract_features", None)):
        return lambda _, batch: call(features, batch)
    plain = Weights(model).plain
    layers = {plain(f"{name}.")[:-1]: module for name, module in model.named_modules()}
    if layer is not None and layer not in layers:
        raise ConfigError(unknown("layer", layer, filter(None, layers)))
    if layer is None:
        watched = [module for module in layers.values() if _has_weights(module)]
    else:
        watched = [layers[layer]]

    def extract(model: nn.Module, batch: Batch) -> Any:
        seen: list[Any] = []

        def keep(value: Any) -> None:
            seen[:] = [map_leaves(_copy, value)]  # a copy, as the next layer may work in place

        def before(_: nn.Module, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            if given := [*inputs, *keywords.values()]:
                keep(given[0])

        hooks = [
            # Before the call, since a model with weights of its own returns after its layers do.
            module.register_forward_pre_hook(before, with_kwargs=True)
            if layer is None
            else module.register_forward_hook(lambda _, inputs, output: keep(output))
            for module in watched
        ]
        try:
            task.predict(model, batch)
        finally:
            for hook in hooks:
                hook.remove()
        if not seen:
            what = "no layer with weights is" if layer is None else f"the layer {layer!r} is not"
            raise ConfigError(f"{what} called when the model predicts")
        by_sample = getattr(model, "by_sample", None)
        return by_sample(seen[0], length_of(batch)) if callable(by_sample) else seen[0]

    return extract


def _has_weights(module: nn.Module) -> bool:
    return bool(list(module.parameters(recurse=False))) or is_parametrized(module)


def _copy(leaf: Any) -> Any:
    return leaf.clone() if isinstance(leaf, Tensor) else leaf
