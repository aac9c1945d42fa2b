"""Any loss as a sum and a count, with its shapes checked."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stoker.config.scoring import LossSpec
from stoker.data.batches import length_of
from stoker.engine.task import Loss, aligned
from stoker.errors import ConfigError, DataError

Kind = Literal["regression", "binary", "multilabel", "multiclass"]

_BUILT_IN = {
    "mse": nn.MSELoss,
    "mae": nn.L1Loss,
    "huber": nn.HuberLoss,
    "cross_entropy": nn.CrossEntropyLoss,
    "bce": nn.BCEWithLogitsLoss,
}
_MODULE_FOR: Mapping[Any, type[nn.Module]] = {
    F.mse_loss: nn.MSELoss,
    F.l1_loss: nn.L1Loss,
    F.huber_loss: nn.HuberLoss,
    F.smooth_l1_loss: nn.SmoothL1Loss,
    F.binary_cross_entropy: nn.BCELoss,
    F.binary_cross_entropy_with_logits: nn.BCEWithLogitsLoss,
    F.cross_entropy: nn.CrossEntropyLoss,
    F.nll_loss: nn.NLLLoss,
}


class Criterion(nn.Module):
    """A user's own function or module, which returns a mean, values to average, or a `Loss`."""

    kind: Kind | None = None

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.function = function
        self._watched = False

    def forward(self, output: Any, target: Any) -> Loss:
        fitted = output
        if isinstance(target, Tensor) and isinstance(output, Tensor):
            fitted = aligned(output, target)
            if fitted.shape != target.shape and not self._watched:
                with _NoBroadcast(fitted, target):
                    return self._as_loss(self.function(fitted, target), output, target)
        return self._as_loss(self.function(fitted, target), output, target)

    def logits(self, output: Tensor) -> Tensor:
        return output

    def _as_loss(self, value: Any, output: Any, target: Any) -> Loss:
        self._watched = True
        if isinstance(value, Loss):
            return value if value.output is not None else value._replace(output=output)
        if not isinstance(value, Tensor):
            raise ConfigError(f"the loss returned a {type(value).__name__}, not a tensor or a Loss")
        if value.ndim:
            return Loss(value.sum(), value.numel(), None, output)
        count = len(target) if isinstance(target, Tensor | list) else length_of(target)
        is_sum = getattr(self.function, "reduction", None) == "sum"
        return Loss(value if is_sum else value * count, count, None, output)


class Elementwise(Criterion):
    """One of torch's losses that compare each output with a target."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._sum = module.forward
        weights = getattr(module, "pos_weight", None)
        self._weights = len(weights) if weights is not None and weights.ndim == 1 else 1
        self.kind = "binary" if type(module) in (nn.BCELoss, nn.BCEWithLogitsLoss) else "regression"

    def forward(self, output: Any, target: Any) -> Loss:
        fitted = self.fit(output, target)
        if target.dtype != fitted.dtype:
            dtype = torch.promote_types(fitted.dtype, torch.float32)
            fitted, target = fitted.to(dtype), target.to(dtype)
        return Loss(self._sum(fitted, target), target.numel(), None, output)

    def fit(self, output: Any, target: Any) -> Tensor:
        _require_tensors(output, target)
        fitted: Tensor = output if output.shape == target.shape else aligned(output, target)
        if fitted.shape != target.shape:
            raise _mismatch(output, target, "They must be equal, and are never broadcast.")
        if self._weights > 1 and (target.ndim < 2 or target.shape[-1] != self._weights):
            raise ConfigError(
                f"loss.pos_weight has {self._weights} weights, one for each label, but the target "
                f"has the shape {tuple(target.shape)}"
            )
        return fitted

    def logits(self, output: Tensor) -> Tensor:
        return output.logit(eps=1e-7) if type(self.function) is nn.BCELoss else output


class Classes(Criterion):
    """Cross-entropy, whose count is that of the labels not ignored, or the sum of their weights."""

    kind = "multiclass"

    def __init__(self, module: Any, label_range: tuple[int, int] | None) -> None:
        super().__init__(module)
        self._sum = module.forward
        self._ignored = module.ignore_index
        self._highest = label_range[1] if label_range else 0
        # Counting on the host saves three operations, which a small step notices.
        self._ignores_none = label_range is not None and label_range[0] > self._ignored

    def forward(self, output: Any, target: Any) -> Loss:
        logits, labels = self.fit(output, target)
        weight = self.function.weight  # type: ignore[attr-defined]
        if weight is not None and len(weight) != logits.shape[1]:
            raise ConfigError(
                f"loss.weight has {len(weight)} weights, for {logits.shape[1]} classes"
            )
        if labels.is_floating_point():  # a distribution over the classes
            return Loss(self._sum(logits, labels), labels.numel() // logits.shape[1], None, output)
        try:
            total = self._sum(logits, labels)
        except IndexError:
            wrong = (labels != self._ignored) & ((labels < 0) | (labels >= logits.shape[1]))
            raise _unknown_label(int(labels[wrong][0]), logits) from None
        if weight is None and self._ignores_none:
            return Loss(total, labels.numel(), None, output)
        counted = labels != self._ignored
        count = counted.sum() if weight is None else (weight[labels * counted] * counted).sum()
        return Loss(total, count, None, output)

    def fit(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        """Logits (batch, class, ...), and labels (batch, ...) or distributions like the logits."""
        _require_tensors(output, target)
        if output.ndim < 2 or output.shape[1:] == (1,):
            raise _mismatch(
                output,
                target,
                "cross_entropy needs an output for each class. For one output use bce or mse.",
            )
        if target.shape == output.shape:
            return output, target if target.is_floating_point() else target.to(output.dtype)
        labels = target[:, 0] if output.ndim == 2 and target.shape[1:] == (1,) else target
        if labels.shape != output.shape[:1] + output.shape[2:]:
            if labels.shape != output.shape[:-1]:
                raise _mismatch(output, target, "Labels have the output's shape, less the classes.")
            output = output.movedim(-1, 1)
        if self._highest >= output.shape[1] and self._highest != self._ignored:
            raise _unknown_label(self._highest, output)
        if labels.is_floating_point() and labels.frac().any():
            raise DataError("cross_entropy needs whole class numbers, but the target has fractions")
        return output, labels if labels.dtype == torch.int64 else labels.long()


def build_criterion(
    spec: LossSpec, facts: Mapping[str, Any], label_range: tuple[int, int] | None = None
) -> Criterion:
    """`label_range` is the lowest and highest label in all the data, where that is known."""
    loss = _built_in(spec, facts) if spec.is_built_in else spec.bind(facts)
    function, arguments = (loss.func, loss.keywords) if type(loss) is partial else (loss, {})
    if not callable(loss):
        raise ConfigError(f"loss: expected a function of (output, target), not {loss!r}")
    if any(function is known for known in _MODULE_FOR):
        loss = _MODULE_FOR[function](**arguments)
    if isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
        raise ConfigError(
            "the loss has parameters, which would never train. Put them in the model."
        )
    if type(loss) not in _MODULE_FOR.values():
        return Criterion(loss)
    summing = copy.deepcopy(loss)
    summing.reduction = "sum"
    if type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss):
        return Classes(summing, label_range)
    criterion = Elementwise(summing)
    lowest, highest = label_range or (0, 1)
    if criterion.kind == "binary" and (lowest < 0 or highest > 1):
        raise DataError(
            f"unknown label {lowest if lowest < 0 else highest}: bce takes targets from 0 to 1. "
            "Recode two classes as 0 and 1, or use cross_entropy for more."
        )
    return criterion


def _built_in(spec: LossSpec, facts: Mapping[str, Any]) -> nn.Module:
    arguments, counts = spec.arguments, facts.get("class_counts")
    if arguments.get("weight") == "balanced":
        if not counts:
            raise ConfigError("loss.weight: the classes of this data cannot be counted. List them.")
        arguments["weight"] = [sum(counts) / (len(counts) * max(count, 1)) for count in counts]
    for key in ("weight", "pos_weight"):
        if arguments.get(key) is not None:
            arguments[key] = torch.tensor(arguments[key], dtype=torch.float32)
    module: nn.Module = _BUILT_IN[spec.type](**arguments)
    return module


class _NoBroadcast(TorchFunctionMode):
    """Shapes may differ for a good reason, as with a mean and a variance; but not in `a - b`."""

    _COMPARISONS = (
        "sub",
        "__sub__",
        "__rsub__",
        "subtract",
        "mse_loss",
        "l1_loss",
        "huber_loss",
        "smooth_l1_loss",
    )

    def __init__(self, output: Tensor, target: Tensor) -> None:
        super().__init__()
        self._pair = output, target

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        compares = getattr(func, "__name__", None) in self._COMPARISONS
        if compares and set(map(id, args[:2])) == set(map(id, self._pair)):
            raise _mismatch(
                *self._pair, "The loss would broadcast them. If you mean it, use expand_as."
            )
        return func(*args, **(kwargs or {}))


def _require_tensors(output: Any, target: Any) -> None:
    if not (isinstance(output, Tensor) and isinstance(target, Tensor)):
        raise ConfigError(
            f"this loss compares two tensors, but the output is a {type(output).__name__} and the "
            f"target a {type(target).__name__}. Give a loss function that takes them apart."
        )


def _mismatch(output: Tensor, target: Tensor, rule: str) -> DataError:
    return DataError(
        f"the model's output has the shape {tuple(output.shape)} and the target "
        f"{tuple(target.shape)}. {rule}"
    )


def _unknown_label(label: int, logits: Tensor) -> DataError:
    width = logits.shape[1]
    return DataError(
        f"unknown label {label}: the model has {width} outputs, for the labels 0 to {width - 1}"
    )
