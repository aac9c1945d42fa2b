"""One module for each contender, with a `fit(job)` that returns the number of updates it made.

To add a contender, add a module. Each is imported only by the process that times it, so that a
cold start pays for its own imports and no others.
"""

import pkgutil

from torch.optim import Optimizer

CONTENDERS = tuple(module.name for module in pkgutil.iter_modules(__path__))


def updates_made(optimizer: Optimizer) -> int:
    """AdamW's own count, which costs the timed loop nothing."""
    return int(next(iter(optimizer.state.values()))["step"])
