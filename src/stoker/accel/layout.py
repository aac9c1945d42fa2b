"""Lends channels_last to a user's own convolutional model, for as long as it trains."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress

import torch
from torch import Tensor, nn

from stoker.accel.audit import distance, dry_running
from stoker.accel.dry_run import Subject, prove_pure
from stoker.data.batches import Batch, cut, length_of, map_leaves
from stoker.data.sources import IndexedBatches
from stoker.engine.freezing import modes_kept
from stoker.engine.gradients import mean_gradients
from stoker.state.randomness import seeder

_TRIAL_SAMPLES = 4
_TOLERANCE = 0.05  # a GPU's convolutions round to 10 bits, and that can flip a ReLU


def lend_channels_last(
    subject: Subject, source: IndexedBatches, is_pure: Callable[[], bool], cleanup: ExitStack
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
        changing = (
            prove_pure(subject, batch, training=False).tensors + prove_pure(subject, batch).tensors
        )
        expected = _gradients(subject, batch, changing, training=False)
        lent.callback(_lay_out, weights, torch.contiguous_format)
        _lay_out(weights, torch.channels_last)
        _gradients(subject, batch, changing, training=True)  # dropout's masks follow the layout
        if distance(_gradients(subject, batch, changing, training=False), expected) <= _TOLERANCE:
            cleanup.push(lent.pop_all())


def _gradients(
    subject: Subject, batch: Batch, changing: Sequence[Tensor], *, training: bool
) -> list[Tensor | None]:
    trained = [parameter for parameter in subject.model.parameters() if parameter.requires_grad]
    with dry_running(changing, subject.device):
        seeder(subject.device)(0)
        loss = subject.task.loss(subject.model.train(training), map_leaves(torch.clone, batch))
        return mean_gradients(loss, trained)


def _lay_out(weights: Sequence[Tensor], layout: torch.memory_format) -> None:
    for weight in weights:  # `contiguous` would leave the strides of a single channel as they are
        weight.data = torch.empty_like(weight, memory_format=layout).copy_(weight.detach())
