"""The task of predicting a target from inputs."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.config.scoring import Output
from stoker.data.batches import Batch, call, inputs_and_target
from stoker.engine.task import Loss, Task, aligned
from stoker.errors import ConfigError
from stoker.tasks.losses import Classes, Criterion, Kind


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
    ) -> None:
        self.criterion = criterion
        self.kind = kind
        """None where the loss is the user's own, and so says nothing about the target."""
        self._may_be_classes = may_be_classes
        self.classes = classes
        """The original labels, by class number."""
        self.targets = targets
        self._flat = flat
        """Whether the target has one axis, so that predictions should too."""

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        """Several optimisers, such as Muon and AdamW, each get the same loss."""
        inputs, target = inputs_and_target(batch)
        return self.criterion.forward(call(model, inputs), target)

    def predict(self, model: nn.Module, batch: Batch) -> Any:
        return self.interpret(self.criterion.logits(self.raw(model, batch)), "prediction")

    def probabilities(self, model: nn.Module, batch: Batch) -> Any:
        return self.interpret(self.criterion.logits(self.raw(model, batch)), "probabilities")

    def metrics(self) -> Mapping[str, Any] | Sequence[Any]:
        return () if self.kind in ("regression", None) else ("accuracy",)

    def outcome(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        target = inputs_and_target(batch)[1]
        if isinstance(self.criterion, Classes):
            return self.criterion.fit(output, target)
        if self.kind in ("binary", "multilabel"):
            target = (target > 0.5).long()
        return aligned(self.criterion.logits(output), target), target

    def interpret(self, output: Any, wanted: Output) -> Any:
        """Logits as probabilities or class numbers. Any other output is its own prediction."""
        if wanted == "raw":
            return output
        if self.gives_classes(output) and self.kind != "binary":
            return output.argmax(1) if wanted == "prediction" else output.float().softmax(1)
        if self._flat and isinstance(output, Tensor) and output.shape[1:] == (1,):
            output = output[:, 0]
        if self.kind in ("regression", None):
            if wanted == "probabilities":
                raise ConfigError("there are no probabilities, since the loss is not for classes")
            return output
        if wanted == "prediction":
            return (output > 0).long()
        if self.kind == "multilabel":
            return output.float().sigmoid()
        logits = output.float().reshape(-1)
        return torch.stack([-logits, logits], dim=1).sigmoid()  # (batch, 2)

    def gives_classes(self, output: Any) -> bool:
        """With the user's own loss: an integer target, against several outputs for each sample."""
        if self.kind is None and self._may_be_classes and isinstance(output, Tensor):
            return output.ndim == 2 and output.shape[1] > 1
        return self.kind in ("binary", "multiclass")

    def original_labels(self, numbers: Any) -> Any:
        return numbers if self.classes is None else np.asarray(self.classes)[np.asarray(numbers)]
