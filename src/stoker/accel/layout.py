"""Lends channels_last to a user's own convolutional model, for as long as it trains."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from functools import partial

import torch
from torch import Tensor, nn

from stoker.accel.audit import distance, dry_running
from stoker.accel.dry_run import Subject, prove_branches
from stoker.data.batches import Batch, cut, length_of, map_leaves
from stoker.data.sources import IndexedBatches
from stoker.engine.freezing import modes_kept
from stoker.engine.gradients import mean_gradients
from stoker.engine.position import Position, at
from stoker.state.randomness import seeder

_TRIAL_SAMPLES = 4
_TOLERANCE = 0.05  # a GPU's convolutions round to 10 bits, and that can flip a ReLU


def lend_channels_last(
    subject: Subject,
    source: IndexedBatches,
    steps: int,
    is_pure: Callable[[], bool],
    cleanup: ExitStack,
) -> None:
    """Where the model gives the same gradients in it. `x.view(len(x), -1)`, for one, does not."""
    model = subject.model
    convolutions = [module for module in model.modules() if isinstance(module, nn.Conv2d)]
    weights = [
        weight for each in convolutions for weight in each.parameters(False) if weight.ndim == 4
    ]
    if not all(weight.is_contiguous() for weight in weights):
        return  # the user has chosen a layout
    if not is_pure():
        return  # the trial would leave its trace
    # A fault that is not the layout's will come again, with its traceback.
    with suppress(Exception), modes_kept(model), ExitStack() as lent:
        batch = source.peek(0)[0]
        batch = cut(batch, slice(_TRIAL_SAMPLES), length_of(batch))
        trials = [
            *prove_branches(subject, batch, steps, training=False).items(),
            *prove_branches(subject, batch, steps).items(),
        ]
        changing = list(dict.fromkeys(each for _, pure in trials for each in pure.tensors))
        gradients = partial(_gradients, subject, batch, changing, dict(trials))
        expected = gradients(training=False)
        lent.callback(_lay_out, weights, torch.contiguous_format)
        _lay_out(weights, torch.channels_last)
        gradients(training=True)  # dropout's masks follow the layout
        if distance(gradients(training=False), expected) <= _TOLERANCE:
            cleanup.push(lent.pop_all())


def _gradients(
    subject: Subject,
    batch: Batch,
    changing: Sequence[Tensor],
    positions: Iterable[Position],
    *,
    training: bool,
) -> list[Tensor | None]:
    trained = [parameter for parameter in subject.model.parameters() if parameter.requires_grad]
    found = []
    for position in positions:
        with dry_running(changing, subject.device), at(position):
            seeder(subject.device)(0)
            loss = subject.task.loss(subject.model.train(training), map_leaves(torch.clone, batch))
            found += mean_gradients(loss, trained)
    return found


def _lay_out(weights: Sequence[Tensor], layout: torch.memory_format) -> None:
    for weight in weights:  # `contiguous` would leave the strides of a single channel as they are
        weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.detach())
