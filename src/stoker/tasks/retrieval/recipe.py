"""How retrieval is trained, unless the config says otherwise. No torch."""

import math
from typing import Any, Final

COOT_FRAMES: Final = 80
LONGEST_SEQUENCE: Final = 512

TWO_TOWER: Final[dict[str, Any]] = {
    "model": "two_tower",
    "loss": "infonce",
    "optimizer": {"type": "adamw", "lr": 3e-3, "weight_decay": 0.1},
    "schedule": {"type": "cosine", "warmup": "10%"},
}
COOT: Final[dict[str, Any]] = TWO_TOWER | {
    "model": "coot",
    "loss": {"type": "max_margin", "cluster": 1.0, "cycle": 0.01},
    "optimizer": {"type": "adamw", "lr": 1e-3, "weight_decay": 0.01},
}

_FEW_PAIRS, _MANY_PAIRS = 3_000, 50_000


def by_size(count: int, few: float, many: float) -> float:
    """A few thousand pairs are soon learned by heart, and so need a firmer hand than many."""
    share = math.log(count / _FEW_PAIRS) / math.log(_MANY_PAIRS / _FEW_PAIRS)
    return round(few + (many - few) * min(max(share, 0), 1), 3)


def sized_defaults(count: int, *, are_vectors: bool) -> dict[str, int]:
    """The `epochs` and `batch_size` for this many training pairs."""
    batch_size = min(max(2 ** round(math.log2(count / 12)), 32), 512 if are_vectors else 64)
    epochs = min(max(round(2000 / math.sqrt(count)), 10), 100 if are_vectors else 30)
    return {"epochs": epochs, "batch_size": batch_size}
