"""What a model's output means. The loss, the metrics, `predict` and export all read this."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from stoker.config.scoring import Kind, Link, MeanOver, Output, OutputSpec, Values
from stoker.data.batches import parts_of
from stoker.data.cached import onto
from stoker.engine.task import aligned
from stoker.errors import ConfigError
from stoker.metrics.classification import IGNORED
from stoker.metrics.decisions import Decision

_TINY = 1e-30  # a probability of 0 has no logarithm


@dataclass(frozen=True)
class OutputForm:
    """The fields are the config's `output`, which explains them. None is not known, or not yet."""

    kind: Kind | None = None
    values: Values | None = None
    class_axis: int | None = None
    ignore: int | None = None
    part: str | int | None = None
    shift: int | None = None
    mean_over: MeanOver | None = None
    link: Link | None = None
    decision: Decision | None = None
    """The config's `calibration` and `threshold`, once they are numbers."""

    def under(self, given: OutputSpec | None) -> Self:
        """With what the config says in place of these."""
        said = {each.name: getattr(given, each.name, None) for each in fields(self)}
        form = replace(self, **{key: value for key, value in said.items() if value is not None})
        if self.kind not in (None, form.kind) and {self.kind, form.kind} != {
            "binary",
            "multilabel",
        }:
            raise ConfigError(
                f"output.kind is {form.kind}, but the loss is for a {self.kind} target"
            )
        return form

    def filled_from(self, other: Self) -> Self:
        return replace(other, **{k: v for k, v in vars(self).items() if v is not None})

    @property
    def is_settled(self) -> bool:
        return self.values is not None and self.ignore is not None

    @property
    def has_classes(self) -> bool:
        return self.kind not in ("regression", None)

    @property
    def has_probabilities(self) -> bool:
        return self.values not in ("logits", None)

    def scored(self, output: Any, target: Any = None) -> Any:
        """The tensor that counts: the `part`, or else the only one that suits the target."""
        if isinstance(output, Tensor) or not (tensors := dict(named_tensors(output))):
            return output
        names = ", ".join(tensors)
        if self.part is not None:
            if str(self.part) not in tensors:
                raise ConfigError(f"output.part is {self.part!r}, but the output has {names}")
            return tensors[str(self.part)]
        if (name := self.only_part(tensors, target)) is None:
            raise ConfigError(
                f"the model's output has the parts {names}. Say which one is scored, as in "
                f"output: {{part: {next(iter(tensors))}}}, or give a loss that takes them apart."
            )
        return tensors[name]

    def only_part(self, tensors: dict[str, Tensor], target: Any) -> str | None:
        names = list(tensors)
        if len(names) > 1 and isinstance(target, Tensor):
            names = [name for name in names if self._suits(tensors[name], target)]
        return names[0] if len(names) == 1 else None

    def _suits(self, output: Tensor, target: Tensor) -> bool:
        has_axis = self.kind in ("multiclass", None) and bool(class_axes(output, target))
        return has_axis or aligned(output, target).shape == target.shape

    def axis(self, output: Tensor, target: Tensor | None = None) -> int:
        if output.ndim <= 2:
            return 1
        if self.class_axis is not None:
            return self.class_axis % output.ndim
        if target is not None and len(axes := class_axes(output, target)) == 1:
            return axes[0]
        raise ConfigError(
            f"the model's output has the shape {tuple(output.shape)}, and nothing shows which "
            "axis has the classes. Set output: {class_axis: 1} for (batch, class, position), or "
            "output: {class_axis: -1} for (batch, position, class)."
            + " If each value is a yes or no of one class, set output: binary."
            * (self.kind == "multilabel")
        )

    def logits(self, scores: Tensor) -> Tensor:
        if not self.has_probabilities:
            return scores
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        logits = scores.clamp(min=_TINY).log()
        return logits if self.kind == "multiclass" else logits - (1 - scores).clamp(min=_TINY).log()

    def has_tags(self, scores: Tensor) -> bool:
        """Whether an axis has classes that are decided one by one, unlike the pixels of a mask."""
        is_known = scores.ndim == 2 or (scores.ndim > 2 and self.class_axis is not None)
        return self.kind == "multilabel" and is_known

    def classes_first(self) -> Self:
        """The form of the scores that `against` gives."""
        return replace(self, class_axis=1) if self.kind == "multiclass" or self.class_axis else self

    def calibrated(self, scores: Tensor) -> Tensor:
        """The logits of the probabilities that the run gives."""
        logits = self.logits(scores)
        if not (self.decision and (calibration := self.decision.calibration)):
            return logits
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        scale, offset = (
            self._along(each, logits) for each in (calibration.scale, calibration.offset)
        )
        return logits * scale + offset

    def margins(self, scores: Tensor) -> Tensor:
        """Logits that the thresholds have been taken from, so that the highest wins, or 0 cuts."""
        logits = self.calibrated(scores)
        if not (self.decision and self.decision.threshold):
            return logits
        exclusive = self.kind == "multiclass"
        count = logits.shape[self.axis(logits)] if exclusive or self.has_tags(logits) else 1
        thresholds = self.decision.thresholds(count, exclusive=exclusive)
        odds = np.log(thresholds if exclusive else thresholds / (1 - thresholds))
        return logits - self._along(odds, logits)

    def _along(self, values: Any, like: Tensor) -> Tensor | float:
        """A number for each class, shaped to be broadcast."""
        if len(values) == 1:
            return float(values[0])
        if like.ndim < 2 or like.shape[axis := self.axis(like)] != len(values):
            raise ConfigError(
                f"calibration has {len(values)} numbers, for an output of {tuple(like.shape)}"
            )
        each = onto(np.array(values, np.float32), like.device)
        return each.reshape(-1, *[1] * (like.ndim - 1 - axis))

    def interpret(self, output: Any, wanted: Output) -> Any:
        """Class numbers, or probabilities along the output's own axis. Amounts are as they are."""
        if wanted == "probabilities" and not self.has_classes:
            raise ConfigError(
                "there are no probabilities, since the loss is not for classes. If it is, set "
                "`output` to multiclass, binary or multilabel."
            )
        if wanted == "raw" or not self.has_classes:
            return output
        scores = self.scored(output)
        if self.decision:
            logits = self.margins(scores) if wanted == "prediction" else self.calibrated(scores)
            return replace(self, values="logits", decision=None).interpret(logits, wanted)
        if self.kind == "multiclass":
            if wanted == "prediction":
                return scores.argmax(self.axis(scores))
            return (
                scores.float()
                if self.has_probabilities
                else scores.float().softmax(self.axis(scores))
            )
        if wanted == "prediction":
            return (scores > (0.5 if self.has_probabilities else 0)).long()
        scores = scores.float()
        if self.kind == "multilabel" or scores.shape[1:] not in ((), (1,)):
            return scores if self.has_probabilities else scores.sigmoid()
        scores = scores.reshape(-1)  # one for each sample, which gives (batch, 2)
        if self.has_probabilities:
            return torch.stack([1 - scores, scores], dim=1)
        return torch.stack([-scores, scores], dim=1).sigmoid()

    def choose(self, probabilities: Tensor) -> Tensor:
        """The prediction from what `interpret` gave as probabilities, or from a mean of such."""
        form = self._of_probabilities(probabilities)
        return cast(Tensor, form.interpret(probabilities, "prediction"))

    def evened(self, probabilities: Tensor) -> Tensor:
        """Such probabilities, moved so that the likeliest class is the one that `choose` gives."""
        form = self._of_probabilities(probabilities)
        logits = form.margins(probabilities)
        return logits.softmax(self.axis(logits)) if form.kind == "multiclass" else logits.sigmoid()

    def _of_probabilities(self, probabilities: Tensor) -> Self:
        is_pair = self.kind == "binary" and probabilities.shape[1:] == (2,)
        return replace(
            self,
            kind="multiclass" if is_pair else self.kind,
            values="probabilities",
            decision=self.decision and replace(self.decision, calibration=None),
        )

    def against(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        """Scores (batch, class, ...) with labels (batch, ...), or else with a target like them."""
        scores = self.scored(output, target)
        if self.kind != "multiclass":
            scores = aligned(scores, target)
            if self.kind == "multilabel" and scores.ndim > 2 and self.class_axis is not None:
                return scores.movedim(self.class_axis, 1), target.movedim(self.class_axis, 1)
            return scores, target
        axis = self.axis(scores, target)
        if target.ndim == scores.ndim:  # a distribution, or labels with an axis of 1
            target = target.movedim(axis, 1)
            target = target[:, 0] if target.shape[1] == 1 else target
        return scores.movedim(axis, 1), target

    def labels(self, scores: Tensor, target: Tensor) -> Tensor:
        """Of what `against` gave, as class numbers. A gap becomes the ignored label."""
        if self.kind == "multiclass" and target.shape == scores.shape:
            return target.float().argmax(1)
        if target.is_floating_point():  # a smoothed 0 or 1 is the nearer one
            target = target.nan_to_num(self.ignored).round()
        return target.long()

    @property
    def ignored(self) -> int:
        return IGNORED if self.ignore is None else self.ignore


def joint_form(members: Sequence[OutputForm]) -> OutputForm:
    """What the mean of these runs' probabilities is chosen from by."""
    positive = next((each.decision.positive for each in members if each.decision), 1)
    decisions = [each.decision or Decision(positive=positive) for each in members]
    return replace(members[0], decision=Decision.mean(decisions) or None)


def named_tensors(output: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """By key, field or place. Those of nested parts are joined by dots."""
    if isinstance(output, Tensor):
        yield name, output
    keys = getattr(output, "_fields", None) if isinstance(output, tuple) else None
    for key, part in (parts_of(output) or {}).items():
        key = keys[key] if keys else key
        yield from named_tensors(part, f"{name}.{key}" if name else str(key))


def class_axes(output: Tensor, labels: Tensor) -> list[int]:
    """The axes without which the output has the shape of these labels."""
    shape = tuple(output.shape)
    return [
        axis
        for axis in sorted({1, output.ndim - 1})
        if 0 < axis < output.ndim and shape[axis] > 1
        if labels.shape
        in (shape[:axis] + shape[axis + 1 :], (*shape[:axis], 1, *shape[axis + 1 :]))
    ]
