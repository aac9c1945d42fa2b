"""Learning from a table. Losses see standardised targets; metrics see the original units."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.data.batches import Batch
from stoker.data.cached import onto
from stoker.engine.gradients import Undivided
from stoker.engine.task import Loss
from stoker.errors import ConfigError
from stoker.tasks.losses import Criterion, Elementwise
from stoker.tasks.supervised import Supervised


class Classification(Supervised):
    def __init__(self, criterion: Criterion, classes: Sequence[Any]) -> None:
        super().__init__(criterion, criterion.kind or "multiclass", classes=classes, flat=True)
        self._width = 1 if self.kind == "binary" else len(classes)

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        inputs, labels = batch  # (batch, in_features), (batch,)
        return self.criterion.forward(_output(model, inputs, self._width), labels)

    def metrics(self) -> Sequence[str]:
        return ("accuracy", "f1", "auc")


class Regression(Supervised):
    def __init__(self, criterion: Criterion, targets: Sequence[str], mean: Any, scale: Any) -> None:
        self._several = len(targets) > 1
        super().__init__(criterion, "regression", targets=targets if self._several else None)
        self._mean, self._scale = mean, scale

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        inputs, target = batch  # (batch, in_features), (batch, targets)
        output = _output(model, inputs, len(self._mean))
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
        return self._unscaled(output), self._unscaled(batch[1])

    def _unscaled(self, values: Tensor) -> Tensor:
        dtype = np.float32 if values.is_mps else np.float64
        mean, scale = onto(np.array([self._mean, self._scale], dtype), values.device)
        amounts = torch.addcmul(mean, values.to(mean.dtype).reshape(-1, len(mean)), scale)
        return amounts if self._several else amounts[:, 0]


def _output(model: nn.Module, inputs: Tensor, width: int) -> Tensor:
    """(batch, width), with any axis of 1 that the model squeezed away put back."""
    output, shape = model(inputs), (inputs.shape[0], width)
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
