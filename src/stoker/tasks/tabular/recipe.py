"""How tables are trained unless the config says otherwise."""

import math
from typing import Any, Final

DEFAULTS: Final[dict[str, Any]] = {
    "optimizer": {"type": "adamw", "lr": 1e-2, "weight_decay": 0.2, "betas": [0.9, 0.95]},
    "schedule": {"type": "cosine", "warmup": "5%"},
    "monitor": "loss",
}


def sized_defaults(num_samples: int, in_features: int) -> dict[str, int]:
    """The `epochs` and `batch_size` for a table of this many training rows and encoded columns."""
    batch_size = 256 if num_samples < 4000 else 1024
    return {
        "epochs": math.ceil(1500 / math.ceil(num_samples / batch_size)),
        "batch_size": batch_size,
    }
