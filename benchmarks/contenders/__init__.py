"""One module for each contender, with a `fit(job)` that returns the number of updates it made.

To add a contender, add a module. Each is imported only by the process that times it, so that a
cold start pays for its own imports and no others.
"""

from torch.optim import Optimizer


def updates_made(optimizer: Optimizer) -> int:
    """AdamW's own count, which costs the timed loop nothing."""
    return int(next(iter(optimizer.state.values()))["step"])
