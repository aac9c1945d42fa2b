"""Works out what an output means from one real pass: its values, its target and its graph.

The graph shows what made the output, however the model is written, and what the loss does with it.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from stoker.config.scoring import Kind, Values
from stoker.engine.task import aligned
from stoker.metrics.classification import IGNORED
from stoker.tasks.outputs import OutputForm, class_axes, named_tensors

# Autograd's nodes, by the start of their names. These pick, arrange or average values, so that
# probabilities stay probabilities and logits stay logits.
_CARRYING = (
    *("View", "UnsafeView", "Reshape", "Squeeze", "Unsqueeze", "Permute", "Transpose", "TBackward"),
    *("Clone", "ToCopy", "Alias", "Expand", "Select", "Slice", "Index", "MaskedSelect", "Split"),
    *("Unbind", "Cat", "Stack", "Clamp", "Mean", "Max", "Amax", "Avg", "Adaptive", "Upsample"),
)
_LINEAR = ("Addmm", "MmBackward", "Linear", "Convolution")
_SOFTMAX = ("Softmax", "LogSoftmax")
_ON_LABELS = ("BinaryCrossEntropy", "Sigmoid", "LogSigmoid", "Softplus")
_ON_PROBABILITIES = ("BinaryCrossEntropyBackward", "LogBackward")
_ON_AMOUNTS = ("MseLoss", "HuberLoss", "SmoothL1Loss", "SubBackward")
_ROUNDING = 2e-2  # of bf16
_MOST = 0.9


def observed(
    known: OutputForm,
    output: Any,
    target: Any = None,
    total: Tensor | None = None,
    *,
    expects_classes: bool = False,
    may_be_one_map: bool = False,
) -> OutputForm:
    """Fills in what `known` leaves open and the pass shows. `total` is the user's own loss.

    `expects_classes` says that classes are asked for, so that shapes and targets may be trusted.
    `may_be_one_map` leaves it to the pass whether yes or no is said of one class, or of several.
    """
    if not isinstance(output, Tensor):
        tensors = dict(named_tensors(output))
        if known.part is None:
            used = {
                name: each for name, each in tensors.items() if _gradient(total, each) is not None
            }
            known = replace(known, part=known.only_part(used or tensors, target))
        output = tensors.get(str(known.part))
    if not isinstance(output, Tensor) or not output.is_floating_point():
        return replace(known, values=known.values or "logits", ignore=known.ignored)
    seen = _Pass(output, target if isinstance(target, Tensor) else None, total)
    kind = known.kind or seen.kind(expects_classes)
    if kind in ("binary", "multilabel") and may_be_one_map:
        kind = "binary" if seen.is_one_map() else "multilabel"
    axis = known.class_axis
    if axis is None and kind in ("multiclass", "multilabel"):
        axis = seen.class_axis(kind)
    ignore = seen.ignored() if known.ignore is None and kind else known.ignored
    values = known.values or seen.values(kind, axis)
    return replace(known, kind=kind, values=values, class_axis=axis, ignore=ignore)


@dataclass(frozen=True)
class _Pass:
    output: Tensor
    target: Tensor | None
    total: Tensor | None

    def kind(self, expects_classes: bool) -> Kind | None:
        output, target = self.output, self.target
        if target is None:
            is_table = output.ndim == 2 and output.shape[1] > 1
            return "multiclass" if expects_classes and is_table else None
        is_compared = self._loss_has(_ON_AMOUNTS) and not self._loss_has((*_SOFTMAX, *_ON_LABELS))
        is_softmax = self._takes_softmax or bool(self._distribution_axes(output))
        if class_axes(output, target):
            if target.double().frac().any():
                return None
            if not self._follows_labels(is_softmax):
                return "regression"  # plain numbers, such as an embedding
            is_plain = output.ndim == 2 and not target.is_floating_point() and not is_compared
            is_plain = is_plain and bool(target.max() < output.shape[1])
            return "multiclass" if is_softmax or is_plain or expects_classes else None
        if aligned(output, target).shape != target.shape:
            return None
        is_exclusive = bool(self._distribution_axes(target))
        if is_exclusive and is_softmax and (expects_classes or not is_compared):
            return "multiclass"
        if not set(target.nan_to_num().unique().tolist()) <= {0, 1, self.ignored()}:
            return None
        if not self._loss_has((*_ON_LABELS, *_ON_PROBABILITIES)):
            # Amounts may be 0 and 1 too. One 1 in each row may be a class, or a lone label.
            is_plain = self._ends_in(*_LINEAR) or bool(((output < 0) | (output > 1)).any())
            is_plain = is_plain and not (is_compared or is_exclusive)
            if not (expects_classes and (is_plain or self._ends_in("Sigmoid"))):
                return None
        return "binary" if self.is_one_map() else "multilabel"

    def _follows_labels(self, is_softmax: bool) -> bool:
        """Whether the loss raises the score that a label names, at that label's own position.

        One that shifts or renumbers the labels does not, nor one that compares samples by them.
        """
        assert self.target is not None
        if self._gradient is None or (is_softmax and not self._likelihoods):
            return True
        # Smoothing or distillation may lower that score, so an NLL is asked alone.
        for pull in self._likelihoods.values() or [self._gradient]:
            for axis in class_axes(pull, self.target):
                rows = pull.movedim(axis, -1).flatten(end_dim=-2)  # (position, class)
                named = self.target.reshape(-1, 1) == torch.arange(rows.shape[1]).to(rows.device)
                agrees = (named & (rows == rows.amin(1, keepdim=True))).any(1)[rows.any(1)]
                if agrees.sum() >= _MOST * len(agrees):
                    return True
        return False

    def is_one_map(self) -> bool:
        """Whether all its values stand for one class, as those of a mask do."""
        if self.output.ndim <= 2:
            return self.output.shape[1:] in ((), (1,))
        width = self._channels(self.output.new_ones(self.output.shape))
        return width == 1 or (width is None and 1 in (self.output.shape[1], self.output.shape[-1]))

    def class_axis(self, kind: Kind) -> int | None:
        output, target = self.output, self.target
        if output.ndim <= 2:
            return 1
        axes = [1, output.ndim - 1]
        if target is not None and kind == "multiclass":
            axes = class_axes(output, target) or self._distribution_axes(target) or axes
        for shown in (self._softmax_axes, self._channel_axes()):
            axes = [axis for axis in axes if axis in shown] or axes
        return None if len(axes) > 1 else 1 if axes[0] == 1 else -1

    def values(self, kind: Kind | None, axis: int | None) -> Values:
        if kind == "multiclass":
            axes = self._distribution_axes(self.output)
            are_chances = bool(axes) and (axis is None or axis % self.output.ndim in axes)
            are_chances = are_chances and not self._ends_in(*_LINEAR, "Sigmoid")
        else:
            are_chances = self._ends_in("Sigmoid", "Softmax") or self._loss_has(_ON_PROBABILITIES)
        return "probabilities" if are_chances and kind not in ("regression", None) else "logits"

    def ignored(self) -> int:
        """The label that the loss is told to pass over, or else the one that gets no gradient."""
        told = {_signed(node._saved_ignore_index) for node in self._likelihoods}
        if len(told := told - {IGNORED}) == 1:
            return told.pop()
        gradient, target = self._gradient, self.target
        if gradient is None or target is None:
            return IGNORED
        axes = [axis for axis in class_axes(gradient, target) if axis in self._softmax_axes]
        counts = (gradient != 0).any(axes[0]) if axes else gradient != 0
        if counts.numel() != target.numel():
            return IGNORED
        counts, labels = counts.flatten(), target.flatten().double().nan_to_num(IGNORED)
        silent = set(labels[~counts].unique().tolist()) - {IGNORED}
        # A margin, or a choice of hard samples, leaves out some of several classes.
        if len(silent) != 1 or not counts.any() or (labels[counts] == min(silent)).any():
            return IGNORED
        label = int(silent.pop())
        is_class = 0 <= label < (gradient.shape[axes[0]] if axes else 2)
        return IGNORED if is_class and not (axes and self._takes_softmax) else label

    @cached_property
    def _gradient(self) -> Tensor | None:
        return _gradient(self.total, self.output)

    @cached_property
    def _likelihoods(self) -> dict[Any, Tensor]:
        """The NLL nodes that the output reaches by any way, each with its own gradient."""
        if self.total is None or self._gradient is None:
            return {}
        nodes = _upstream(self.total.grad_fn, lambda node: node is self.output.grad_fn)
        pulls = {node: _pull_of(node, self.output) for node in nodes if _is(node, "NllLoss")}
        return {node: pull for node, pull in pulls.items() if pull is not None}

    @cached_property
    def _loss(self) -> list[Any]:
        """The nodes that are given the output, as it is or rearranged, and any NLL after them."""
        if self.total is None or self._gradient is None:
            return []
        nodes = list(_upstream(self.total.grad_fn, lambda node: node is self.output.grad_fn))
        carriers, takers = {self.output.grad_fn}, []
        while found := [
            node
            for node in nodes
            if node not in carriers and node not in takers and carriers & set(_inputs(node))
        ]:
            takers += [node for node in found if not _is(node, *_CARRYING)]
            carriers |= {node for node in found if _is(node, *_CARRYING, "LogSoftmax")}
        return takers

    def _loss_has(self, names: tuple[str, ...]) -> bool:
        return any(_is(node, *names) for node in self._loss)

    @property
    def _takes_softmax(self) -> bool:
        return self._loss_has((*_SOFTMAX, "NllLoss", "Logsumexp"))

    @cached_property
    def _softmax_axes(self) -> list[int]:
        """A softmax in the loss makes the gradient sum to 0 over the classes."""
        if (gradient := self._gradient) is None or not gradient.any():
            return []
        axes, gradient = range(1, gradient.ndim), gradient.float()
        return [a for a in axes if gradient.sum(a).abs().sum() < _ROUNDING * gradient.abs().sum()]

    @staticmethod
    def _distribution_axes(values: Tensor) -> list[int]:
        values = values.detach().float()
        return [
            axis
            for axis in sorted({1, values.ndim - 1})
            if 0 < axis < values.ndim and values.shape[axis] > 1 and values.min() >= 0
            if (values.sum(axis) - 1).abs().max() < _ROUNDING
        ]

    def _ends_in(self, *names: str) -> bool:
        nodes = _upstream(self.output.grad_fn, lambda node: not _is(node, *_CARRYING))
        last = [node for node in nodes if not _is(node, *_CARRYING)]
        return bool(last) and all(_is(node, *names) for node in last)

    def _channel_axes(self) -> list[int]:
        """Those along which one index comes from one channel of the last layer."""
        found = []
        for axis in (1, self.output.ndim - 1):
            first = torch.zeros_like(self.output)
            first.select(axis, 0).fill_(1)
            found += [axis] if self._channels(first) == 1 else []
        return found

    def _channels(self, where: Tensor) -> int | None:
        """How many channels of the last linear layer, convolution or softmax reach these values."""
        nodes = _upstream(self.output.grad_fn, lambda node: _is(node, *_LINEAR, *_SOFTMAX))
        if (layer := next((n for n in nodes if _is(n, *_LINEAR, *_SOFTMAX)), None)) is None:
            return None
        edge = torch.autograd.graph.GradientEdge(layer, 0)
        (reach,) = torch.autograd.grad(self.output, [edge], where, retain_graph=True)
        axis = 1 if _is(layer, "Convolution") else -1
        if _is(layer, *_SOFTMAX):
            axis = _signed(layer._saved_dim)
        return int((reach != 0).movedim(axis, 0).flatten(1).any(1).sum())


def _gradient(total: Tensor | None, output: Tensor) -> Tensor | None:
    if total is None or not (total.requires_grad and output.requires_grad):
        return None
    return torch.autograd.grad(total, output, retain_graph=True, allow_unused=True)[0]


def _pull_of(likelihood: Any, output: Tensor) -> Tensor | None:
    edge = torch.autograd.graph.GradientEdge(likelihood, 0)
    is_reduced = likelihood._saved_reduction != 0
    ones = output.new_ones(() if is_reduced else likelihood._saved_target.shape)
    return torch.autograd.grad([edge], output, [ones], retain_graph=True, allow_unused=True)[0]


def _signed(number: int) -> int:
    """Autograd gives its saved integers back without their sign."""
    return (number + 2**63) % 2**64 - 2**63


def _is(node: Any, *names: str) -> bool:
    return type(node).__name__.startswith(names)


def _inputs(node: Any) -> list[Any]:
    return [each for each, _ in node.next_functions if each is not None]


def _upstream(start: Any, is_last: Callable[[Any], bool]) -> Iterator[Any]:
    """The nearest first, and none beyond a node that `is_last`."""
    nodes = [] if start is None else [start]
    seen = set(nodes)
    for node in nodes:  # which grows meanwhile
        yield node
        for each in () if is_last(node) else _inputs(node):
            if each not in seen:
                seen.add(each)
                nodes.append(each)
