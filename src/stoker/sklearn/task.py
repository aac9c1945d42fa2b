"""What an estimator learns: its loss, weighed sample by sample where `fit` was given weights."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stoker.config.document import Origin, from_python
from stoker.config.schema import TrainingConfig, validate
from stoker.data.batches import Batch, call
from stoker.engine.task import Loss
from stoker.errors import ConfigError
from stoker.tasks.losses import Criterion, Kind, TorchLoss, build_criterion
from stoker.tasks.supervised import Supervised


def criterion_of(loss: Any, facts: Mapping[str, Any]) -> Criterion:
    spec = validate(TrainingConfig, from_python({"loss": loss}, Origin("loss"))).loss
    assert spec is not None
    counts = facts.get("class_counts")
    return build_criterion(spec, facts, (0, len(counts) - 1) if counts else None)


class Weighted(Supervised):
    """The weights have a mean of 1, and so leave the counts as they are."""

    criterion: TorchLoss

    def __init__(self, criterion: Criterion, kind: Kind, *, flat: bool) -> None:
        if not isinstance(criterion, TorchLoss):
            raise ConfigError("sample_weight needs a built-in loss, or one of torch's")
        super().__init__(criterion, kind, flat=flat)

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        inputs, weights, target = batch
        each = self.criterion.each(call(model, (inputs,)), target)
        by_sample: Tensor = each.total.reshape(len(weights), -1).sum(1)
        return each._replace(total=(by_sample * weights).sum())
