"""Works out what a model's own loss is a mean over, from the losses of torch's that it calls."""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stoker.config.scoring import Kind
from stoker.tasks.outputs import OutputForm

_KINDS: Mapping[Any, Kind] = {
    **dict.fromkeys((F.cross_entropy, F.nll_loss), "multiclass"),
    **dict.fromkeys((F.binary_cross_entropy, F.binary_cross_entropy_with_logits), "multilabel"),
    **dict.fromkeys((F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss), "regression"),
}


def own_loss_in(output: Any) -> Tensor | None:
    """The field `loss`, or a single number that comes first or alone."""
    if isinstance(output, Mapping):
        found = output.get("loss")
    else:
        found = getattr(output, "loss", output[0] if isinstance(output, tuple) else output)
    return found if isinstance(found, Tensor) and not found.ndim else None


def lined_up(labels: Tensor, scores: Any, form: OutputForm) -> Tensor:
    """Each position's label. They end together: a learned prompt makes the scores start earlier."""
    is_by_token = labels.ndim == 2 and getattr(scores, "ndim", 0) == 3 and form.class_axis == -1
    length = scores.shape[1] if is_by_token and form.shift else labels.shape[-1]
    return _moved(labels, length, form.shift or 0, form.ignored) if labels.ndim == 2 else labels


def _moved(labels: Tensor, length: int, shift: int, ignored: int) -> Tensor:
    before = length - labels.shape[1] - shift
    return F.pad(labels, (before, shift), value=ignored) if before or shift else labels


class LossCalls(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._calls: list[tuple[Kind, dict[str, Any], Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        value = func(*args, **(kwargs or {}))
        if inspect.isfunction(func) and func in _KINDS:
            given = inspect.signature(func).bind(*args, **(kwargs or {}))
            given.apply_defaults()
            self._calls.append((_KINDS[func], given.arguments, value.detach()))
        return value

    def form(self, loss: Tensor | None, scores: Any, labels: Tensor) -> OutputForm:
        """What the calls show. An answer's span takes two, for the two columns of its labels."""
        targets = [given["target"] for _, given, _ in self._calls]
        is_span = len(targets) == 2 and labels.shape == (targets[0].numel(), 2)
        if is_span and getattr(scores, "shape", ())[:2] == labels.shape:
            return OutputForm(
                "multiclass", class_axis=-1, shift=0, mean_over=self._mean_over(loss, self._calls)
            )
        for each in self._calls:
            kind, given, _ = each
            ignored = given.get("ignore_index")
            if (shift := _shift_of(given["target"], labels, ignored)) is not None:
                is_flattened = given["input"].ndim == 2 and getattr(scores, "ndim", 0) > 2
                axis = -1 if is_flattened or shift else None
                return OutputForm(
                    kind, None, axis, ignored, None, shift, self._mean_over(loss, [each])
                )
        return OutputForm(mean_over="unknown")

    @staticmethod
    def _mean_over(loss: Tensor | None, calls: list[Any]) -> Any:
        """With class weights, or a further term, there is no count that the labels would give."""
        are_plain = all(
            given["reduction"] == "mean" and (kind != "multiclass" or given["weight"] is None)
            for kind, given, _ in calls
        )
        if loss is None or not are_plain:
            return "unknown"
        mean = torch.stack([value for *_, value in calls]).mean().to(loss)
        return "labels" if torch.allclose(loss, mean, equal_nan=True) else "unknown"


def _shift_of(target: Tensor, labels: Tensor, ignored: int | None) -> int | None:
    """How far ahead a position's label stands, if this target was made of these labels."""
    if ignored is None or labels.ndim != 2 or labels.is_floating_point():
        return 0 if torch.equal(target.flatten(), labels.flatten().to(target)) else None
    if (
        target.numel() % len(labels)
        or (length := target.numel() // len(labels)) < labels.shape[1] - 1
    ):
        return None
    readings = [
        (0, labels),
        (1, _moved(labels, length, 1, ignored)),
        (1, _moved(labels, length + 1, 1, ignored)[:, :-1]),  # the last score was cut off
    ]
    rows = target.reshape(len(labels), length)
    return next((shift for shift, each in readings if torch.equal(rows, each.to(rows))), None)
