"""How clips are trained on, unless the config says otherwise. No torch."""

import math
from typing import Any, Final

DEFAULTS: Final[dict[str, Any]] = {
    "model": "efficientgcn",
    "optimizer": {"type": "adamw", "lr": 5e-3, "weight_decay": 0.05},
    "schedule": {"type": "cosine", "warmup": "10%"},
    "loss": {"type": "cross_entropy", "label_smoothing": 0.1},
}

PRESETS: Final[dict[str, dict[str, float]]] = {
    "none": {},
    "light": {"rotate": 10.0, "scale": 0.1, "crop": 0.2},
    "strong": {"rotate": 25.0, "scale": 0.2, "crop": 0.4},
}


def sized_defaults(count: int) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training clips."""
    epochs = min(max(round(1200 / math.sqrt(count)), 30), 60)
    return {"epochs": epochs, "batch_size": 16 if count < 4000 else 64}
