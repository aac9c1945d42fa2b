"""One pass of the user's model and loss that leaves no trace, to see what the output means."""

import copy
import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from stoker.data.batches import Batch, call, cloned, inputs_and_target, map_leaves
from stoker.data.own_state import reach_of
from stoker.engine.evaluate import Evaluator
from stoker.engine.task import Task, checked
from stoker.state.randomness import borrowed_generators
from stoker.state.snapshot import Snapshot, is_writable, unchanged_values
from stoker.tasks.labelled import Labelled, ShiftedTwice
from stoker.tasks.losses import TorchLoss
from stoker.tasks.observing import observed
from stoker.tasks.outputs import OutputForm
from stoker.tasks.supervised import Supervised

_LARGE_BYTES = 1 << 24  # of a parameter or an array that no forward pass is expected to write

log = logging.getLogger(__name__)


def first_look(
    evaluator: Evaluator,
    known: OutputForm,
    batch: Batch,
    *,
    labelled: bool,
    expects_classes: bool,
    is_kind_given: bool,
) -> OutputForm:
    """`known`, with what the pass shows. If that fails, the real one will say why."""
    model, task = evaluator.model, evaluator.task
    supervised = task if isinstance(task, Supervised) else None
    if any(map(nn.parameter.is_lazy, [*model.parameters(), *model.buffers()])):
        evaluator = replace(evaluator, model=(model := copy.deepcopy(model)))
    is_named = bool(supervised and (supervised.classes or supervised.targets))
    is_open = not (is_named or is_kind_given)

    def look() -> OutputForm:
        given, expects = map_leaves(cloned, batch), expects_classes
        with evaluator.precision.autocast():
            if isinstance(task, Labelled) and (shown := task.seen(model, given, labelled=labelled)):
                return observed(
                    task.output, *shown, expects_classes=expects, may_be_one_map=is_open
                )
            if supervised and not labelled:
                seen, expects = (task.raw(model, given), None, None), supervised.may_be_classes
            elif (
                supervised
                and type(task).loss in (Supervised.loss, Labelled.loss)
                and isinstance(supervised.criterion, TorchLoss)
            ):
                inputs, target = inputs_and_target(given)  # the loss may be waiting for the answer
                seen = call(model, inputs), target, None
            else:
                seen = _outcome(evaluator, given)
        return observed(known, *seen, expects_classes=expects, may_be_one_map=is_open)

    try:
        with _no_trace(evaluator), torch.enable_grad():
            form = look()
            if supervised and labelled and form.has_probabilities and not known.values:
                model.train()
                supervised.read_as(known)
                if not look().has_probabilities:
                    form = replace(form, values="probabilities_in_eval")
            return form
    except ShiftedTwice:
        raise
    except Exception:
        log.debug("The first look at the output failed.", exc_info=True)
        return known


def _outcome(evaluator: Evaluator, batch: Batch) -> tuple[Any, Any, Any]:
    """The output, the target and the loss, of the last phase that gives an output."""
    task, phases = evaluator.task, evaluator.phases or [""]
    losses = [checked(task.loss(evaluator.model, batch, *filter(None, [p]))) for p in phases]
    loss = next((each for each in reversed(losses) if each.output is not None), losses[-1])
    output, target = task.outcome(loss.output, batch)
    # The usual `outcome` only reshapes, on a branch that the loss does not pass through.
    return loss.output if type(task).outcome is Task.outcome else output, target, loss.total


@contextmanager
def _no_trace(evaluator: Evaluator) -> Iterator[None]:
    reach = reach_of(evaluator.model, evaluator.task)
    values = {
        path: value
        for path, value in (reach.tensors | reach.arrays).items()
        if is_writable(value) and value.nbytes < _LARGE_BYTES
    }
    device = next((each.device for each in evaluator.model.parameters()), None)
    with ExitStack() as undo:
        undo.enter_context(borrowed_generators(device))
        undo.enter_context(unchanged_values(values))
        undo.callback(Snapshot(reach).restore)
        undo.enter_context(evaluator.evaluating())
        if "torch._dynamo" in sys.modules:  # a compiled model would hide its graph
            undo.enter_context(torch.compiler.set_stance("force_eager"))
        yield
