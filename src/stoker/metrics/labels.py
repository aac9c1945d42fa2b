"""Brings every accepted layout of logits and class targets to one form."""

import torch
from torch import Tensor

from stoker.errors import DataError

IGNORED = -100
"""The label of a position that is not scored, as in `cross_entropy`."""


def one_label_each(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Logits (rows, classes) and labels (rows,). A single logit becomes the second of two."""
    shapes = tuple(logits.shape), tuple(target.shape)
    logits = logits.detach()
    if logits.ndim < 2:
        logits = logits.reshape(-1, 1)
    classes, positions = logits.shape[1], (logits.shape[0], *logits.shape[2:])
    if classes > 1 and target.shape == logits.shape:  # one-hot or soft
        target = target.float().argmax(1)
    elif target.shape not in (positions, (positions[0], 1, *positions[1:])):
        raise DataError(
            f"A classification metric got logits of shape {shapes[0]} and a target of shape "
            f"{shapes[1]}. Expected (n, classes, ...) with (n, ...), or one logit for each target."
        )
    logits = logits.movedim(1, -1).reshape(-1, classes)
    if classes == 1:
        logits = torch.nn.functional.pad(logits, (1, 0))
    return logits, _as_labels(target).reshape(-1)


def many_labels_each(logits: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """Logits and 0/1 labels, both (rows, labels)."""
    if logits.ndim < 2 or logits.shape != target.shape:
        raise DataError(
            f"A multi-label metric got logits of shape {tuple(logits.shape)} and a target of shape "
            f"{tuple(target.shape)}. Expected (n, labels) for both."
        )
    logits, labels = logits.detach().movedim(1, -1), _as_labels(target).movedim(1, -1)
    return logits.flatten(end_dim=-2), labels.flatten(end_dim=-2)


def _as_labels(target: Tensor) -> Tensor:
    if target.is_floating_point():  # a gap is ignored, and a smoothed 0 or 1 is the nearer one
        target = target.nan_to_num(IGNORED).round()
    return target.long()
