"""How a table is trained on, unless the config says otherwise."""

import math
from typing import Any, Final

DEFAULTS: Final[dict[str, Any]] = {
    "optimizer": {"type": "adamw", "lr": 5e-3, "weight_decay": 0.5, "betas": [0.9, 0.95]},
    "schedule": {"type": "cosine", "warmup": "5%"},
    "ema": 0.98,
}


def sized_defaults(num_samples: int, in_features: int) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training rows and encoded columns.

    Both the work and the batch grow as the square root of the rows: 100 rows get 150 updates,
    15,000 get 61 epochs in batches of 1,024, and 5 million get 3 epochs in batches of 4,096.
    """
    row_cost = max(in_features / 128, 1)  # beyond this width, the first layer is most of the work
    epochs = round(7500 / math.sqrt(num_samples * row_cost))
    batch_size = 2 ** round(math.log2(8 * math.sqrt(num_samples)))
    return {"epochs": min(max(epochs, 3), 150), "batch_size": min(max(batch_size, 256), 4096)}


def label_smoothing(num_samples: int) -> float:
    """The smoothing for cross-entropy: as if ten rows had random labels, and at most 0.05.

    A small table is soon separated perfectly, and its probabilities would then grow overconfident.
    On a large one this is too slight to bias the probability of a rare class.
    """
    return min(10 / num_samples, 0.05)
