"""What a user implements to train on anything: a Task, and the Loss that it returns."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stoker.data.batches import Batch, call, has_target, inputs_and_target
from stoker.engine.position import FromPosition, log, with_logged
from stoker.errors import ConfigError, TrainingError


class Loss(NamedTuple):
    """A sum and a count, so that the mean is the same however the samples are split."""

    total: Tensor
    """The loss, summed over the batch."""
    count: int | float | Tensor  # type: ignore[assignment]
    """What the sum is divided by: samples, tokens, boxes or class weights."""
    terms: Mapping[str, Tensor] | None = None
    """Further sums, divided by the same count and logged as `loss/<name>`."""
    output: Any = None
    """The model's output, for the metrics."""


class Task(ABC):
    """The mathematics of a problem. Batches arrive on the model's device, and may be ragged.

    Whatever trains belongs in the model. The task's own tensors and modules are moved for it, and
    what it changes as it trains is saved with the run, as is any `state_dict`.
    """

    has_many_tokens = False
    """Whether linear layers see hundreds of rows a sample, so that faster kernels for them pay."""
    keeps_metrics = False
    """Whether a config's `metrics` come on top of the task's own, and not in their place."""
    compares_samples = False
    """Whether a sample's loss depends on the others in its update, as a contrastive loss does.

    The loss may then call `gather`, a batch holds at least two, and `micro_batch` is refused.
    """
    predicts_embeddings = False
    """Whether `predict` gives embeddings, which are then what `extract` saves."""

    step: int = FromPosition()  # type: ignore[assignment]
    """The updates made so far. In evaluation, those behind the weights that are scored.

    Micro-batches and several optimisers make one update, and a step that fp16 skips makes none.
    Data is read ahead of the step, so a data set should follow `set_epoch` instead.
    """
    progress: float = FromPosition()  # type: ignore[assignment]
    """`step` as a share of the run's steps."""

    _join_rows: Callable[[Tensor], Tensor] | None = None  # set while several processes train

    @abstractmethod
    def loss(self, model: nn.Module, batch: Batch) -> Loss:
        """With several `optimizers`, this takes the optimiser's name as a third argument.

        It also runs in evaluation, in eval mode and without gradients. If it takes derivatives,
        decorate it with `@torch.enable_grad()`.
        """

    def after_step(self, model: nn.Module) -> None:  # noqa: B027
        """Runs after each update, in every process, without gradients. `step` counts it already.

        Change tensors in place: `p.data = …` keeps the step from being captured or stacked.
        """

    def log(self, name: str, value: Tensor | float) -> None:
        """Adds a mean to the training row, from `loss` or `after_step`. Evaluation ignores it.

        A batch's value weighs as much as its loss's count.
        """
        log(name, value)

    def gather(self, rows: Tensor) -> Tensor:
        """The rows of the whole update, from all devices and in order, with their gradients.

        Every device must make the same calls. Return the loss of all the rows, or of this
        device's own: the gradient is the same. In evaluation a batch is whole already.
        """
        if not self.compares_samples:
            raise ConfigError(f"to gather, set compares_samples = True in {type(self).__name__}")
        return rows if self._join_rows is None else self._join_rows(rows)

    def raw(self, model: nn.Module, batch: Batch) -> Any:
        """The model's own output for a batch of inputs."""
        try:
            return call(model, batch)
        except TypeError as error:
            if has_target(batch):
                error.add_note("In predict every field is an input, so leave any target out.")
            raise

    def predict(self, model: nn.Module, batch: Batch) -> Any:
        """What the user wants for a batch of inputs: tensors, or a list with an item a sample."""
        return self.raw(model, batch)

    def probabilities(self, model: nn.Module, batch: Batch) -> Any:
        raise ConfigError(f"{type(self).__name__} gives no probabilities. Ask for 'raw'.")

    def metrics(self) -> Mapping[str, Any] | Sequence[Any]:
        """Metrics, functions of (target, prediction), torchmetrics metrics or built-in names."""
        return ()

    def outcome(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        """What the metrics compare. The target is the whole batch where it has no other."""
        if not has_target(batch):
            return output, batch
        target = inputs_and_target(batch)[1]
        return aligned(output, target), target


def aligned(output: Any, target: Any) -> Any:
    """The output in the target's shape, where the two differ only as (n,) and (n, 1) do."""
    if isinstance(output, Tensor) and isinstance(target, Tensor):
        given, wanted = output.shape, target.shape
        if given == (*wanted, 1) or (*given, 1) == wanted:
            return output.reshape(wanted)
        if not given and wanted.numel() == 1:  # squeeze() took the axis of a batch of one
            return output.reshape(wanted)
    return output


def checked(loss: Any) -> Loss:
    if not isinstance(loss, Loss):
        raise TrainingError(
            f"Task.loss returned a {type(loss).__name__}. Return stoker.Loss(total, count): the "
            "loss summed over the batch, and the number to divide it by."
        )
    if not isinstance(loss.total, Tensor):
        raise TrainingError(f"Loss.total is a {type(loss.total).__name__}, not a tensor")
    if loss.total.ndim:
        raise TrainingError(f"Loss.total has the shape {tuple(loss.total.shape)}. Sum it.")
    return loss


def training_loss(function: Callable[..., Loss], *arguments: Any) -> Loss:
    """With what it logs among its terms."""
    # Autograd adds up gradients in the order in which each thread has numbered its nodes. Those of
    # a derivative inside the loss would come from a GPU's thread, whose count a resume sets back.
    with torch.autograd.set_multithreading_enabled(False):
        loss, logged = with_logged(function, *arguments)
    checked(loss)
    return loss._replace(terms={**(loss.terms or {}), **logged}) if logged else loss  # type: ignore[no-any-return]


def after_step_of(task: Task) -> Callable[[nn.Module], None] | None:
    is_inherited = getattr(task.after_step, "__func__", None) is Task.after_step
    return None if is_inherited else task.after_step


def modules_of(task: Task) -> nn.Module:
    if isinstance(task, nn.Module):
        return task
    holder = nn.Module()
    holder._modules |= {k: held for k, held in vars(task).items() if isinstance(held, nn.Module)}
    return holder


class TaskBuffers:
    """Saves those that training changes. Constants, such as class weights, stay a fork's own."""

    def __init__(self, task: Task) -> None:
        self._modules = modules_of(task)
        self._first = {name: buffer.clone() for name, buffer in self._buffers().items()}

    def state_dict(self) -> dict[str, Tensor]:
        return {
            name: buffer
            for name, buffer in self._buffers().items()
            if name not in self._first
            or not torch.equal(buffer, self._first[name].to(buffer.device))
        }

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        for name, buffer in self._buffers().items():
            if name in state and state[name].shape == buffer.shape:
                buffer.detach().copy_(state[name])

    def _buffers(self) -> dict[str, Tensor]:
        buffers = self._modules.named_buffers()
        return {name: buffer for name, buffer in buffers if buffer.layout is torch.strided}
