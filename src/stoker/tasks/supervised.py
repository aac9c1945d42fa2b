"""The task of predicting a target from inputs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stoker.config.scoring import Kind, Link, Output
from stoker.data.batches import Batch, call, inputs_and_target
from stoker.data.cached import onto
from stoker.engine.gradients import Undivided
from stoker.engine.task import Loss, Task
from stoker.errors import ConfigError
from stoker.tasks.losses import Criterion, Elementwise
from stoker.tasks.outputs import OutputForm

_LEAST = 1e-12  # of the mean, so that an amount has a logarithm


class Supervised(Task):
    def __init__(
        self,
        criterion: Criterion,
        kind: Kind | None,
        *,
        may_be_classes: bool = False,
        classes: Sequence[Any] | None = None,
        targets: Sequence[str] | None = None,
        flat: bool = False,
        positive: int = 1,
    ) -> None:
        self.criterion = criterion
        self.stated = criterion.says(kind)
        """What the loss and the data say of the output. The user's own loss says nothing."""
        self.may_be_classes = may_be_classes
        """Whether the target is one integer a sample."""
        self.classes = classes
        """The original labels, by class number."""
        self.positive = positive
        """Of two classes, the number of the one that binary metrics are about."""
        self.targets = targets
        self._flat = flat
        """Whether the target has one axis, so that predictions should too."""
        self.read_as(self.stated)

    @property
    def kind(self) -> Kind | None:
        return self.output.kind

    def read_as(self, form: OutputForm) -> None:
        self.output = form
        self.criterion.read_as(form)

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        """Several optimisers, such as Muon and AdamW, each get the same loss."""
        inputs, target = inputs_and_target(batch)
        return self.criterion.forward(call(model, inputs), target)

    def predict(self, model: nn.Module, batch: Batch) -> Any:
        return self.interpret(self.raw(model, batch), "prediction")

    def probabilities(self, model: nn.Module, batch: Batch) -> Any:
        return self.interpret(self.raw(model, batch), "probabilities")

    def metrics(self) -> Mapping[str, Any] | Sequence[Any]:
        return ("accuracy",) if self.stated.has_classes else ()

    def interpret(self, output: Any, wanted: Output) -> Any:
        result = self.output.interpret(output, wanted)
        is_column = isinstance(result, Tensor) and result.shape[1:] == (1,)
        return result[:, 0] if self._flat and is_column and wanted != "raw" else result

    def original_labels(self, numbers: Any) -> Any:
        return numbers if self.classes is None else np.asarray(self.classes)[np.asarray(numbers)]


class Classification(Supervised):
    def metrics(self) -> Sequence[str]:
        return ("accuracy", "top5", "f1") if len(self.classes or ()) > 5 else ("accuracy", "f1")


class Regression(Supervised):
    """Losses see standardised targets, and metrics see the original units."""

    def __init__(self, criterion: Criterion, targets: Sequence[str], mean: Any, scale: Any) -> None:
        self._several = len(targets) > 1
        super().__init__(criterion, "regression", targets=targets if self._several else None)
        self._mean, self._scale = mean, scale

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        inputs, target = inputs_and_target(batch)  # the target is (batch, targets)
        output = shaped(call(model, inputs), target.shape[0], len(self._mean))
        return self._compared(
            output, target if target.ndim > 1 else target[:, None], model.training
        )

    def _compared(self, output: Tensor, target: Tensor, is_training: bool) -> Loss:
        if not self._several:  # a row without its one target was left out
            return self.criterion.forward(output, target)
        known = ~target.isnan()
        if not isinstance(self.criterion, Elementwise):
            return self.criterion.forward(output[known], target[known])._replace(output=output)
        # A gap is filled with the output itself, which costs nothing and keeps the shapes fixed.
        filled = torch.where(known, target, output.detach())
        loss = self.criterion.forward(output, filled)
        return loss if type(loss.count) is Undivided else loss._replace(count=known.sum())

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        return self._unscaled(self.raw(model, batch))

    def metrics(self) -> Sequence[str]:
        return ("rmse", "mae", "r2")

    def outcome(self, output: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._unscaled(output), self._unscaled(inputs_and_target(batch)[1])

    def _unscaled(self, values: Tensor, *line: Any) -> Tensor:
        """By the targets' mean and scale, or else by this offset and factor."""
        dtype = np.float32 if values.is_mps else np.float64
        mean, scale = onto(np.array(line or [self._mean, self._scale], dtype), values.device)
        amounts = torch.addcmul(mean, values.to(mean.dtype).reshape(-1, len(mean)), scale)
        return amounts if self._several else amounts[:, 0]


class Skewed(Regression):
    """For amounts from 0 up with a long tail, such as prices and counts.

    The output passes through a link, so it is positive, and inputs act as factors. The loss
    compares it with the amounts themselves, and so there is no transform whose undoing would bias
    it: the deviance and `mse` are least at the mean, and `mae` at the median.
    """

    def __init__(
        self, *arguments: Any, highest: Sequence[float], link: Link, has_deviance: bool
    ) -> None:
        super().__init__(*arguments)
        self.stated = replace(self.stated, link=link)
        self.read_as(self.stated)
        self._has_deviance = has_deviance
        self.links = nn.ModuleList(map(_Link, self._mean, self._scale, highest))

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        if self.output.link == "identity":
            return super().predict(model, batch)
        output = self.raw(model, batch).reshape(-1, len(self.links))
        ratios = self._by_target(lambda link, own: link.ratios(own, self.output.link), output)
        return self._unscaled(ratios, [0.0] * len(self.links), self._mean)

    def _compared(self, output: Tensor, target: Tensor, is_training: bool) -> Loss:
        if self.output.link == "identity":
            return super()._compared(output, target, is_training)
        ratios = self._by_target(lambda link, own: link.ratios(own, self.output.link), output)
        standard = self._by_target(_Link.standardised, ratios)
        if not (is_training and self._has_deviance):  # so `loss` scores as for any other model
            return super()._compared(standard, target, is_training)
        each = self._by_target(_Link.deviance, ratios, target)
        count = (~target.isnan()).sum() if self._several else each.numel()
        return Loss(each.sum(), count, None, standard)

    def _by_target(self, function: Callable[..., Tensor], *matrices: Tensor) -> Tensor:
        columns = zip(self.links, *(each.split(1, 1) for each in matrices), strict=True)
        return torch.cat([function(*each) for each in columns], 1)


class _Link(nn.Module):
    """Of one target. Its numbers are a module's floats, in which a stack's folds may differ."""

    def __init__(self, mean: float, scale: float, highest: float) -> None:
        super().__init__()
        self.variation, self.mean = scale / mean, mean / scale  # the mean is in deviations
        self.pace = math.sqrt(math.log1p(self.variation**2))  # a log-normal's sigma
        self.top = math.log(highest / mean)

    def ratios(self, output: Tensor, link: Link | None) -> Tensor:
        """To the mean. An output of 0 gives 1, and beyond all training amounts they grow evenly."""
        logs = output.to(torch.promote_types(output.dtype, torch.float32)) * self.pace
        if link == "sqrt":  # with the same value and slope at 0
            return F.softplus(logs * (0.5 / (1 - 1 / math.e)) + math.log(math.e - 1)).square()
        excess = (logs - self.top).relu()
        return (logs - excess).exp() * (1 + excess) + _LEAST

    def standardised(self, ratios: Tensor) -> Tensor:
        return (ratios - 1) * self.mean

    def deviance(self, ratios: Tensor, target: Tensor) -> Tensor:
        """Poisson's, which is the squared error near the mean, and heeds large amounts less."""
        true = (target * self.variation + 1).clamp(min=_LEAST)
        true = true.where(~target.isnan(), ratios.detach())  # a gap costs nothing
        return (true * (true / ratios).log() - true + ratios) * self.mean * self.mean * 2


def shaped(output: Any, count: int, width: int) -> Tensor:
    """(count, width), with any axis of 1 that the model squeezed away put back."""
    shape = count, width
    if isinstance(output, Tensor):
        if output.shape == shape:
            return output
        if output.squeeze().shape == tuple(size for size in shape if size > 1):
            return output.reshape(shape)
    found = f"the shape {tuple(output.shape)}" if isinstance(output, Tensor) else "no one shape"
    raise ConfigError(
        f"the model's output has {found}, where the target and the loss call for {shape}. "
        "Give the model an argument `out_features`, which Stoker fills in."
    )
