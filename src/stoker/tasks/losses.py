"""Any loss as a sum and a count, with its shapes checked."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stoker.config.scoring import Kind, LossSpec
from stoker.data.batches import length_of
from stoker.engine.gradients import Undivided
from stoker.engine.precision import in_full_precision
from stoker.engine.task import Loss, aligned
from stoker.errors import ConfigError, DataError
from stoker.tasks.outputs import OutputForm, class_axes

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
TORCH_LOSSES = {module.__name__: module for module in _MODULE_FOR.values()}
_FUNCTION_FOR = {module: function for function, module in _MODULE_FOR.items()}
# What each module's `forward` hands on to its function, besides the reduction.
_SETTINGS: Mapping[type[nn.Module], tuple[str, ...]] = {
    nn.HuberLoss: ("delta",),
    nn.SmoothL1Loss: ("beta",),
    nn.BCELoss: ("weight",),
    nn.BCEWithLogitsLoss: ("weight", "pos_weight"),
    nn.CrossEntropyLoss: ("weight", "ignore_index", "label_smoothing"),
    nn.NLLLoss: ("weight", "ignore_index"),
}


class Criterion(nn.Module):
    """A user's own function or module, which returns a mean, values to average, or a `Loss`."""

    kind: Kind | None = None

    def __init__(self, function: Callable[[Any, Any], Any]) -> None:
        super().__init__()
        self.function: Any = function

    def forward(self, output: Any, target: Any) -> Loss:
        return in_full_precision(self._loss, output, target)

    def says(self, kind: Kind | None) -> OutputForm:
        """What it is known to take, for a target of this kind."""
        return OutputForm(kind)

    def read_as(self, form: OutputForm) -> None:
        """The user's own loss gets the output as it is."""

    def _loss(self, output: Any, target: Any) -> Loss:
        value = self._call(aligned(output, target), target)
        if isinstance(value, Loss):
            return value if value.output is not None else value._replace(output=output)
        _require_tensor(value)
        if value.ndim:
            return Loss(value.sum(), value.numel(), None, output)
        count = len(target) if isinstance(target, Tensor | list) else length_of(target)
        if getattr(self.function, "reduction", None) == "sum":
            return Loss(value, Undivided(count), None, output)
        return Loss(value * count, count, None, output)

    def _call(self, output: Any, target: Any) -> Any:
        are_tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
        if not are_tensors or output.shape == target.shape:
            return self.function(output, target)
        sizes = zip(output.shape[::-1], target.shape[::-1], strict=False)
        if any(one != other and 1 not in (one, other) for one, other in sizes):
            try:  # they cannot be broadcast, and watching for it takes time
                return self.function(output, target)
            except RuntimeError:
                pass  # it fails again below, with a better message if it compares the two
        with _NoBroadcast(output, target):
            return self.function(output, target)


class TorchLoss(Criterion):
    """One of torch's loss modules. It may be the user's, and a callback may change it, so its
    settings are read at each call and nothing is ever set on it."""

    is_by_name = False
    """Whether the config only named it, so that it is to suit the model."""
    _form = OutputForm()

    def says(self, kind: Kind | None) -> OutputForm:
        values: Any = "probabilities" if type(self.function) is nn.BCELoss else None
        ignored = getattr(self.function, "ignore_index", None)
        return OutputForm(kind, values, ignore=ignored)

    def read_as(self, form: OutputForm) -> None:
        self._form = form
        if self.is_by_name and self.kind == "multiclass":
            self.function.ignore_index = form.ignored

    def _scores(self, output: Any, target: Any) -> Tensor:
        """The part that is scored, and as logits for a loss that was only named."""
        form = self._form
        scores: Tensor = output if type(output) is Tensor else form.scored(output, target)
        _require_tensors(scores, target)
        if form.values in (None, "logits") or not self.is_by_name or self.kind == "regression":
            return scores
        return scores if self.training and form.values != "probabilities" else form.logits(scores)

    def each(self, output: Any, target: Any) -> Loss:
        """With a total for each value, and the count that a mean of them all would have."""
        return in_full_precision(self._loss, output, target, "none")

    @contextmanager
    def lent_to(self, device: torch.device) -> Iterator[None]:
        """Its weights are on the device meanwhile, as the same objects. Otherwise each call would
        copy them there, and wait for that."""
        lent = [(each, each.data) for each in self.function.buffers() if each.device != device]
        for weights, own in lent:
            weights.data = own.to(device, torch.float32 if device.type == "mps" else None)
        try:
            yield
        finally:
            for weights, own in lent:
                if not torch.equal(now := weights.to(own.device), own.to(now.dtype)):
                    own.copy_(now)
                weights.data = own

    def _loss(self, output: Any, target: Any, reduction: str = "sum") -> Loss:
        raise NotImplementedError

    def _settings(self, like: Tensor) -> dict[str, Any]:
        module: Any = self._modules["function"]  # quicker than the attribute
        settings = {}
        for name in _SETTINGS.get(type(module), ()):
            value = getattr(module, name)
            settings[name] = value.to(like) if isinstance(value, Tensor) and value.ndim else value
        return settings

    def _reduced(
        self, output: Tensor, target: Tensor, settings: dict[str, Any], count: Any, reduction: str
    ) -> tuple[Tensor, Any]:
        """The total and the count. `count` is what the module's own mean divides by."""
        module: Any = self._modules["function"]
        if reduction == "none":
            return self._apply_function(output, target, settings, "none"), count
        if module.reduction == "mean" and not _is_customised(module):
            return self._apply_function(output, target, settings, "sum"), count
        if not _is_customised(module):
            value = self._apply_function(output, target, settings, module.reduction)
        elif moved := {k: v for k, v in settings.items() if v is not getattr(module, k)}:
            value = torch.func.functional_call(module, moved, (output, target))
        else:
            value = module(output, target)
        _require_tensor(value)
        if value.ndim:
            return value.sum(), value.numel()
        if module.reduction == "sum":
            return value, Undivided(self._values(output, target))
        if isinstance(count, Tensor):  # the mean of nothing is NaN
            return (value * count).where(count != 0, 0), count
        return value * count, count

    def _apply_function(
        self, output: Tensor, target: Tensor, settings: dict[str, Any], reduction: str
    ) -> Tensor:
        function = _FUNCTION_FOR[type(self._modules["function"])]  # type: ignore[index]
        value: Tensor = function(output, target, reduction=reduction, **settings)
        return value

    def _values(self, output: Tensor, target: Tensor) -> int:
        return target.numel()


def _is_customised(module: nn.Module) -> bool:
    """Whether calling it does more than its class's `forward`."""
    everywhere = nn.modules.module
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or "forward" in module.__dict__
        or everywhere._global_forward_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
    )


class Elementwise(TorchLoss):
    """One of torch's losses that compare each output with a target."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.kind = "binary" if type(module) in (nn.BCELoss, nn.BCEWithLogitsLoss) else "regression"

    def _loss(self, output: Any, target: Any, reduction: str = "sum") -> Loss:
        fitted = self.fit(output, target)
        if target.dtype != fitted.dtype:
            dtype = torch.promote_types(fitted.dtype, torch.float32)
            fitted, target = fitted.to(dtype), target.to(dtype)
        settings = self._settings(fitted)
        if (weights := settings.get("pos_weight")) is not None:
            _require_a_weight_a_label(weights, target)
        total, count = self._reduced(fitted, target, settings, target.numel(), reduction)
        return Loss(total, count, None, output)

    def fit(self, output: Any, target: Any) -> Tensor:
        output = self._scores(output, target)
        fitted: Tensor = output if output.shape == target.shape else aligned(output, target)
        if fitted.shape != target.shape:
            raise _mismatch(output, target, "They must be equal, and are never broadcast.")
        return fitted


class OnClasses(TorchLoss):
    """Cross-entropy, whose count is that of the labels not ignored, or the sum of their weights."""

    kind = "multiclass"

    def __init__(self, module: Any, label_range: tuple[int, int] | None) -> None:
        super().__init__(module)
        self._lowest = label_range[0] if label_range else -math.inf
        self._highest = label_range[1] if label_range else 0

    def _loss(self, output: Any, target: Any, reduction: str = "sum") -> Loss:
        logits, labels = self.fit(output, target)
        settings = self._settings(logits)
        weight, ignored = settings["weight"], settings["ignore_index"]
        if weight is not None and len(weight) != logits.shape[1]:
            raise ConfigError(
                f"loss.weight has {len(weight)} weights, for {logits.shape[1]} classes"
            )
        # Counting on the host saves three operations, which a small step notices.
        ignores_none = weight is None and self._lowest > ignored
        try:
            if ignores_none or labels.is_floating_point():  # or a distribution over the classes
                count: Any = self._values(logits, labels)
            else:
                kept = labels != ignored
                count = kept.sum() if weight is None else (weight[labels * kept] * kept).sum()
            total, count = self._reduced(logits, labels, settings, count, reduction)
        except IndexError:
            wrong = (labels != ignored) & ((labels < 0) | (labels >= logits.shape[1]))
            if not wrong.any():
                raise
            raise _unknown_label(int(labels[wrong][0]), logits) from None
        return Loss(total, count, None, output)

    def _apply_function(
        self, output: Tensor, target: Tensor, settings: dict[str, Any], reduction: str
    ) -> Tensor:
        # With more axes, a GPU's kernel has no deterministic way to sum (NLLLoss2d.cu).
        if output.ndim > 2 and not target.is_floating_point():
            output, target = output.movedim(1, -1).flatten(0, -2), target.flatten()
        return super()._apply_function(output, target, settings, reduction)

    def _values(self, output: Tensor, target: Tensor) -> int:
        return target.numel() // (output.shape[1] if target.is_floating_point() else 1)

    def fit(self, output: Any, target: Any) -> tuple[Tensor, Tensor]:
        """Logits (batch, class, ...), and labels (batch, ...) or distributions like the logits."""
        output = self._scores(output, target)
        if output.ndim < 2 or output.shape[1:] == (1,):
            raise _mismatch(
                output,
                target,
                "cross_entropy needs an output for each class. For one output use bce or mse.",
            )
        labels = target
        if output.ndim > 2 or target.ndim > 1:
            if target.shape != output.shape and not class_axes(output, target):
                raise _mismatch(output, target, "Labels have the output's shape, less the classes.")
            form = self._form
            if form.class_axis is None and not self.is_by_name:  # torch's own rule comes first
                form = replace(form, class_axis=min(class_axes(output, target), default=1))
            output, labels = form.against(output, target)
        if labels.shape == output.shape:
            return output, labels if labels.is_floating_point() else labels.to(output.dtype)
        if labels.shape != output.shape[:1] + output.shape[2:]:
            raise _mismatch(output, target, "Labels have the output's shape, less the classes.")
        if self._highest >= output.shape[1] and self._highest != self.function.ignore_index:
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
    has_classes = type(loss) in (nn.CrossEntropyLoss, nn.NLLLoss)
    criterion = OnClasses(loss, label_range) if has_classes else Elementwise(loss)
    criterion.is_by_name = spec.is_built_in
    criterion.read_as(criterion.says(criterion.kind))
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
        if spec.type == "cross_entropy":
            ignored = arguments.get("ignore_index")
            counts = [0 if label == ignored else count for label, count in enumerate(counts)]
            share = sum(counts) / sum(count > 0 for count in counts)
            arguments["weight"] = [share / max(count, 1) for count in counts]
        elif arguments.get("pos_weight") is not None:
            raise ConfigError("loss: give `weight: balanced` or `pos_weight`, not both")
        else:  # with several labels, the counts are of each one's positives
            several, arguments["weight"] = facts.get("multilabel"), None
            total, ones = (facts["num_samples"], counts) if several else (sum(counts), counts[-1:])
            arguments["pos_weight"] = [max(total - count, 1) / max(count, 1) for count in ones]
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


def _require_tensor(value: Any) -> None:
    if not isinstance(value, Tensor):
        raise ConfigError(f"the loss returned a {type(value).__name__}, not a tensor or a Loss")


def _require_a_weight_a_label(weights: Tensor, target: Tensor) -> None:
    count = len(weights) if weights.ndim == 1 else 1
    if count > 1 and (target.ndim < 2 or target.shape[-1] != count):
        raise ConfigError(
            f"loss.pos_weight has {count} weights, one for each label, but the target "
            f"has the shape {tuple(target.shape)}"
        )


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
