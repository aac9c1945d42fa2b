"""What stacking needs of a run's step and of its batches."""

from typing import Any

from stoker.config.schema import TrainingConfig
from stoker.data.loaders import as_tensors, has_own_sampler


def irregularity(config: TrainingConfig) -> str | None:
    """What keeps a step from being one forward and one backward pass, the same every time."""
    optimizer = config.optimizer
    obstacles = {
        "it has several optimizers": optimizer is None,
        "its optimizer is LBFGS, or your own": optimizer
        and (not optimizer.is_built_in or optimizer.type == "lbfgs"),
        "it has a micro_batch": config.micro_batch,
        "it runs in several processes": config.devices not in ("auto", 1),
        "fp16 may skip updates": config.precision == "fp16",
        "it thaws parameters on the way": config.freeze and config.freeze.until,
        "it has a collate function": config.collate,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def has_regular_batches(train: Any) -> bool:
    collate = getattr(train, "collate_fn", None)
    is_stacked = collate is None or collate.__module__.startswith("torch.utils.data")
    return as_tensors(train) is not None and is_stacked and not has_own_sampler(train)
