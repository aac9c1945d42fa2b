"""How an estimator trains, unless its parameters say otherwise."""

import math
from collections.abc import Mapping
from typing import Any

from stoker.tasks.tabular.recipe import label_smoothing

_MLP = {"type": "mlp", "hidden": [128, 128]}


def model_of(given: Any) -> Any:
    section = given if isinstance(given, Mapping) else {"type": "mlp" if given is None else given}
    return {**_MLP, **section} if section.get("type", "mlp") == "mlp" else section


def with_defaults(
    given: Mapping[str, Any], rows: int, loss: str, *, is_built_in: bool
) -> dict[str, Any]:
    """The work and the batch grow as the root of the rows. Nothing regularises a user's model."""
    defaults: dict[str, Any] = {
        "device": "cpu",
        "loss": {"type": loss},
        "batch_size": min(max(2 ** round(math.log2(2 * math.sqrt(rows))), 64), 1024),
        "epochs": min(max(round(3000 / math.sqrt(rows)), 3), 100),
        "optimizer": {"type": "adamw", "lr": 5e-3, "betas": [0.9, 0.95]},
        "schedule": {"type": "cosine", "warmup": "5%"},
    }
    if is_built_in:
        # No rows are held out to stop on, so a small table is kept from being memorised this way.
        defaults["optimizer"]["weight_decay"] = min(1.5 * (1000 / rows) ** 0.75, 3)
        if loss == "cross_entropy":
            defaults["loss"]["label_smoothing"] = label_smoothing(rows)
    for key, rival in (("epochs", "steps"), ("optimizer", "optimizers")):
        if rival in given:
            del defaults[key]
    return defaults | {key: _completed(value, defaults.get(key)) for key, value in given.items()}


def _completed(given: Any, usual: Any) -> Any:
    """A section that names no `type` changes some keys of the default."""
    is_partial = isinstance(given, Mapping) and isinstance(usual, Mapping) and "type" not in given
    return {**usual, **given} if is_partial else given
