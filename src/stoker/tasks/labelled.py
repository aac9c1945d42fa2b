"""The task of a model that is called as those of transformers are: `model(**batch).loss`."""

import inspect
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from stoker.config.scoring import Output
from stoker.data.batches import Batch, Collate, call
from stoker.data.huggingface import LABELS, SPANS, Columns, label_names
from stoker.engine.task import Loss
from stoker.errors import ConfigError
from stoker.metrics.classification import IGNORED
from stoker.ownership import is_users
from stoker.state.weights import unwrapped
from stoker.tasks.losses import TorchLoss
from stoker.tasks.observing import observed
from stoker.tasks.outputs import OutputForm
from stoker.tasks.own_loss import LossCalls, lined_up, own_loss_in
from stoker.tasks.supervised import Supervised

_KINDS: Mapping[Any, Any] = {"regression": "regression", "multi_label_classification": "multilabel"}


class ShiftedTwice(ConfigError):
    """Only the first pass checks for it."""


class Labelled(Supervised):
    """For mappings with `labels`, or with an answer's span. Other batches are `Supervised`'s."""

    def __init__(
        self,
        *arguments: Any,
        columns: Collection[str],
        has_loss: bool,
        is_divided: bool,
        **more: Any,
    ) -> None:
        super().__init__(*arguments, **more)
        self._columns = tuple(columns)
        self._has_loss = has_loss
        """Whether the user has named one."""
        self._is_divided = is_divided
        """Whether an update may be made of several batches."""
        self._taken: tuple[str, ...] | None = None
        """The arguments of the model's forward. None if it takes any."""
        self._is_own = self._decodes = self._needs_labels = False

    def meet(self, model: nn.Module) -> None:
        model = unwrapped(model)
        inner: Any = getattr(model, "get_base_model", lambda: model)()  # peft's wrappers
        methods = [each.forward for each in (model, inner) if inspect.ismethod(each.forward)]
        parameters = [p for each in methods for p in inspect.signature(each).parameters.values()]
        named = [p.name for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        takes_more = any(p.kind is p.VAR_KEYWORD for p in parameters)
        # transformers names all its inputs. A user's wrapper may hand on any.
        if named and not (takes_more and is_users(type(inner))):
            self._taken = tuple(named)
        has_decoder = getattr(getattr(inner, "config", None), "is_encoder_decoder", False)
        self._decodes = has_decoder and getattr(inner, "can_generate", bool)()  # from the labels
        self._is_own = not self._has_loss and any(map(self._takes, (*LABELS, *SPANS)))
        is_required = any(p.name in LABELS and p.default is p.empty for p in parameters)
        self._needs_labels = self._decodes or is_required
        if self._is_own and label_names(dict.fromkeys(self._columns, 0)):
            self.stated = OutputForm()  # the usual loss for such labels has no say

    def read_as(self, form: OutputForm) -> None:
        super().read_as(replace(form))  # a copy, for `_learn` to write on

    def _learn(self, form: OutputForm) -> None:
        """In place, as a checkpoint can hold changed values but no new object."""
        vars(self.output).update(vars(form), decision=self.output.decision)
        self.criterion.read_as(self.output)

    def narrowing(self, collate: Collate, data: Any) -> Collate:
        return Columns.around(collate, self._taken, data)

    def notes(self) -> list[str]:
        unused = [
            n for n in self._columns if not (self._takes(n) or n in (*LABELS, *SPANS, "target"))
        ]
        notes = [f"The model is not given the columns {', '.join(unused)}."] if unused else []
        if self._is_own and self.output.mean_over == "unknown":
            notes.append(
                "Nothing shows what the model's own loss is a mean over, so batches weigh by "
                "their samples in the scores. `output.mean_over` says otherwise."
            )
        return notes

    def loss(self, model: nn.Module, batch: Batch, phase: str | None = None) -> Loss:
        if not label_names(batch):
            return super().loss(model, batch)
        output, labels = self._forward(model, batch), _labels(batch)
        if not self._is_own:
            return self._named_loss(output, labels)
        if (mean := own_loss_in(output)) is None:
            raise ConfigError("the model takes labels, but returns no `loss`. Set `loss`.")
        count = self._count(output, labels)
        total = mean.to(torch.promote_types(mean.dtype, torch.float32)) * count
        if isinstance(count, Tensor):  # the mean of nothing is NaN
            total = total.where(count != 0, 0)
        return Loss(total, count, None, self._scores(output, labels))

    def outcome(self, output: Any, batch: Batch) -> tuple[Any, Any]:
        """With a row for each token, so that any metric can leave out the ignored ones."""
        if not label_names(batch):
            return super().outcome(output, batch)
        labels = self._lined_up(output, _labels(batch))
        if label_names(batch) == SPANS:
            labels = labels.clamp(min=0).where(labels < output.shape[-1], self.output.ignored)
        if self._is_by_token(output) and output.shape[:2] == labels.shape:
            return output.flatten(0, 1), labels.flatten()
        return super().outcome(output, (None, labels))

    def raw(self, model: nn.Module, batch: Batch) -> Any:
        if not isinstance(batch, Mapping) or "target" in batch:
            return super().raw(model, batch)
        is_led = label_names(batch) or any(name.startswith("decoder_in") for name in batch)
        if self._decodes and not is_led:
            raise ConfigError(
                "this model predicts each token from the labels before it, so the data needs "
                "`labels` or `decoder_input_ids`. To write new text, call model.generate."
            )
        is_input = self.output.mean_over is None  # they have never been a target
        return call(model, self._inputs(batch, with_labels=self._needs_labels or is_input))

    def predict(self, model: nn.Module, batch: Batch) -> Any:
        return self._unpadded(self.raw(model, batch), batch, "prediction")

    def probabilities(self, model: nn.Module, batch: Batch) -> Any:
        return self._unpadded(self.raw(model, batch), batch, "probabilities")

    def interpret(self, output: Any, wanted: Output) -> Any:
        if self.output.mean_over is None or wanted == "raw":
            return super().interpret(output, wanted)
        result = self.output.interpret(scores := self._scores(output), wanted)
        is_column = getattr(scores, "shape", ())[1:] == (1,) and result.shape == scores.shape
        return result[:, 0] if is_column else result

    def seen(
        self, model: nn.Module, batch: Batch, *, labelled: bool
    ) -> tuple[Any, Any, Any] | None:
        """For a first look: the scores, the labels and the user's loss. None for other batches."""
        if labelled and label_names(batch):
            loss = self.loss(model, batch)
            labels = lined_up(_labels(batch), loss.output, self.output)
            return loss.output, labels, None if self._is_own else loss.total
        config = getattr(model, "config", None)
        if labelled or not (isinstance(batch, Mapping) and hasattr(config, "num_labels")):
            return None
        # With no loss to watch, a model of transformers is read as its own pipelines read it.
        output = call(model, self._inputs(batch, with_labels=self._needs_labels))
        if not (hasattr(output, "logits") or _has_spans(output)):
            return None
        scores = self._scores(output)
        kind = _KINDS.get(getattr(config, "problem_type", None), "multiclass")
        kind = self.output.kind or ("regression" if scores.shape[1:] == (1,) else kind)
        axis = self.output.class_axis or (-1 if scores.ndim == 3 else 1)
        self._learn(replace(self.output, kind=kind, class_axis=axis, mean_over="unknown"))
        return scores, None, None

    def _takes(self, name: str) -> bool:
        return self._taken is None or name in self._taken

    def _inputs(self, batch: Batch, *, with_labels: bool) -> dict[str, Any]:
        """Less the columns that it does not take. What a collator adds is meant for the model."""
        names = label_names(batch)
        inputs = {
            name: value
            for name, value in batch.items()
            if name not in (*names, *LABELS)
            if name not in self._columns or self._takes(name)
        }
        if with_labels and len(names) == 1:
            name = next((each for each in LABELS if self._takes(each)), None)
            return inputs | ({name: batch[names[0]]} if name else {})
        return inputs | {name: batch[name] for name in names if with_labels and self._takes(name)}

    def _forward(self, model: nn.Module, batch: Batch) -> Any:
        """The first pass is watched. That is a first look's, unless the data is a stream."""
        form, labels = self.output, _labels(batch)
        with_labels = self._is_own or self._needs_labels
        if form.mean_over is not None and form.is_settled:
            return call(model, self._inputs(batch, with_labels=with_labels))
        # Its own loss shows where a token's label stands, whichever loss is trained on.
        are_tokens = labels.ndim == 2 and not labels.is_floating_point()
        may_shift = are_tokens and form.shift is None and any(map(self._takes, (*LABELS, *SPANS)))
        if may_shift and labels.eq(IGNORED).all():  # which would show nothing
            with torch.no_grad():
                self._forward(model, {**batch, label_names(batch)[0]: torch.zeros_like(labels)})
            return call(model, self._inputs(batch, with_labels=with_labels))
        with LossCalls() as calls:
            output = call(model, self._inputs(batch, with_labels=with_labels or may_shift))
        scores = self._scores(output, labels)
        shown = calls.form(own_loss_in(output), scores, labels)
        if not (self._is_own or may_shift):
            shown = replace(shown, shift=0)
        if not self._is_own:
            shown = replace(shown, kind=None, values=None, ignore=None)
        form = form.filled_from(shown)
        self._learn(form)
        if self._is_own or isinstance(self.criterion, TorchLoss):
            self._observe(form, scores, lined_up(labels, scores, form))
        return output

    def _observe(self, form: OutputForm, *seen: Any) -> None:
        self._learn(observed(form, *seen, may_be_one_map=self.stated.kind is None))

    def _count(self, output: Any, labels: Tensor) -> int | Tensor:
        form = self.output
        if form.mean_over == "unknown" and self._is_divided:
            raise ConfigError(
                "nothing shows what the model's own loss is a mean over, which `micro_batch` and "
                "several devices need. Set output: {mean_over: samples}, or {mean_over: labels} "
                "for the labels that are not ignored. Or name a `loss`."
            )
        if form.mean_over != "labels":
            return len(labels)
        if labels.is_floating_point() or form.kind == "regression":
            return labels.numel()
        if _has_spans(output):  # an answer beyond the text is passed over
            return labels.lt(output["start_logits"].shape[1]).sum() / 2
        return lined_up(labels, self._scores(output, labels), form).ne(form.ignored).sum()

    def _named_loss(self, output: Any, labels: Tensor) -> Loss:
        scores = self._scores(output, labels)
        labels = self._lined_up(scores, labels)
        try:
            loss = self.criterion.forward(scores, labels)
        except AttributeError as error:
            if error.obj is not scores or not hasattr(output, str(error.name)):
                raise
            loss = self.criterion.forward(output, labels)._replace(output=scores)  # `.logits`
        if not self.output.is_settled:
            if self.output.shift:
                _require_no_second_shift(loss.total, scores, labels)
            self._observe(self.output, scores, labels, loss.total)
        return loss

    def _scores(self, output: Any, labels: Tensor | None = None) -> Any:
        if self.output.part is None:
            if _has_spans(output):
                return torch.stack([output["start_logits"], output["end_logits"]], dim=1)
            is_mapping = isinstance(output, Mapping)
            logits = output.get("logits") if is_mapping else getattr(output, "logits", None)
            if logits is not None:
                return logits
            if type(output) is tuple and len(output) > 1:  # (loss, logits, …), or without the loss
                return output[own_loss_in(output) is not None]
            if self._is_own:
                return output
        return self.output.scored(output, labels)

    def _lined_up(self, scores: Any, labels: Tensor) -> Tensor:
        if self.output.shift is None and getattr(scores, "ndim", 0) == 3 and labels.ndim == 2:
            raise ConfigError(
                "nothing shows where the model's own loss takes a token's label from. Set output: "
                "{shift: 1} if each position predicts the next label, or {shift: 0} if its own."
            )
        return lined_up(labels, scores, self.output)

    def _is_by_token(self, scores: Any) -> bool:
        return getattr(scores, "ndim", 0) == 3 and self.output.class_axis == -1

    def _unpadded(self, output: Any, batch: Batch, wanted: Output) -> Any:
        """A list of each sample's own tokens, which then do not depend on its batch."""
        result = self.interpret(output, wanted)
        if self.output.mean_over is None or not self._is_by_token(self._scores(output)):
            return result
        if _has_spans(output) or not isinstance(batch, Mapping):
            return result
        mask = batch.get("decoder_attention_mask" if self._decodes else "attention_mask")
        if self._decodes and label_names(batch):
            mask = _labels(batch) != IGNORED
        if mask is None or mask.ndim != 2 or mask.shape[1] > result.shape[1]:
            return result
        rows = result[:, -mask.shape[1] :].cpu()  # a learned prompt comes first
        return [row[kept] for row, kept in zip(rows, mask.bool().cpu(), strict=True)]


def _labels(batch: Batch) -> Tensor:
    names = label_names(batch)
    if not isinstance(labels := batch[names[0]], Tensor):
        raise ConfigError(
            f"`{names[0]}` is a {type(labels).__name__} in the batch, not a tensor. Make it one "
            "in `collate`, or write a stoker.Task."
        )
    return labels if len(names) == 1 else torch.stack([batch[n].flatten() for n in names], dim=1)


def _has_spans(output: Any) -> bool:
    return isinstance(output, Mapping) and "start_logits" in output


def _require_no_second_shift(total: Tensor, scores: Tensor, labels: Tensor) -> None:
    """Its gradient would favour the label after the right one."""
    if not (total.requires_grad and scores.requires_grad):
        return
    (gradient,) = torch.autograd.grad(total, scores, retain_graph=True)
    favoured, following = gradient.argmin(-1)[:, :-1], labels[:, 1:]
    differ = (following >= 0) & (following != labels[:, :-1])
    if differ.any() and (favoured == following)[differ].all():
        raise ShiftedTwice(
            "loss: it shifts the labels, which are lined up with the logits already. Remove its "
            "shift."
        )
