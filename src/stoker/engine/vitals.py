"""Stops a run whose loss or weights are no longer finite, before anything is saved."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import dataclass

from torch import nn

from stoker.data.batches import has_target, inputs_and_target, tensors_of
from stoker.data.sources import BatchSource
from stoker.engine.precision import all_finite
from stoker.engine.tally import LossTally
from stoker.errors import TrainingError

_REMEDY = "Lower the learning rate or set clip_norm, and look for a log or a division of zero."


@dataclass(frozen=True)
class Vitals:
    tally: LossTally
    labels: frozenset[str]
    """The losses that are trained on, as against their terms."""
    parameters: Mapping[str, nn.Parameter]
    source: BatchSource

    def check_losses(self) -> None:
        for step, name, value in self.tally.fetch():
            if name in self.labels:
                what = "NaN" if value != value else "infinite"
                raise TrainingError(f"the {name} is {what} at step {step + 1}. {self._cause(step)}")

    def check_all(self, step: int) -> None:
        self.check_losses()
        if not all_finite(list(self.parameters.values())):
            name = next(name for name, value in self.parameters.items() if not all_finite([value]))
            raise TrainingError(f"{name} holds NaN or infinity after step {step}. {_REMEDY}")

    def _cause(self, step: int) -> str:
        """A batch is a function of its step, so the one at fault can be looked at again."""
        if self.source.steps_per_epoch is None:
            return _REMEDY
        with closing(self.source.batches(step, step + 1)) as batches:
            pieces = next(batches)
        for piece in pieces:
            parts = inputs_and_target(piece) if has_target(piece) else (piece,)
            for name, part in zip(("inputs", "targets"), parts, strict=False):
                if not all_finite(tensors_of(part)):
                    return f"That batch has NaN or infinity in its {name}. Fill or drop them."
        return _REMEDY
