"""The text family: from tables of texts to batches of tokens, a classifier and its answers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from stoker.errors import ConfigError
from stoker.family.config import Output
from stoker.family.data import Part
from stoker.family.training import (
    Amounts,
    Classes,
    Family,
    Infer,
    Samples,
    Tags,
    Task,
    bind_outputs,
)
from stoker.tasks.text.config import (
    HEAD_RATE,
    LOSSES,
    TextConfig,
    TextsForModel,
    learning_rate,
    sized_defaults,
)
from stoker.tasks.text.export import TextExport
from stoker.tasks.text.model import Checkpoint, TextClassifier, last_layer, text_classifier
from stoker.tasks.text.packing import TokenDataset
from stoker.tasks.text.texts import Texts, open_texts

_PASS = 2048  # tokens at once, which keep the kernels busy without gradients


@dataclass(frozen=True)
class TextState:
    mean_length: float
    """Of the training texts, in tokens."""
    checkpoint: Checkpoint
    seen_tokens: list[int]


class TextFamily(Family[TextState]):
    Target = Classes, Tags, Amounts
    State = TextState
    models: ClassVar[Mapping[str, Callable[..., Any]]] = {"transformers": text_classifier}
    suits_bf16 = True

    @classmethod
    def open(cls, data: TextsForModel, source: Any, split: str | None, labelled: bool) -> Texts:
        return open_texts(data, source, "multilabel" if data.separator else data.kind, labelled)

    @classmethod
    def open_all(cls, data: TextsForModel) -> dict[str, Any]:
        """The training labels decide how the others are read."""
        train = cls.open(data, data.train, "train", True)
        others = {name: each for name, each in data.sources().items() if name != "train"}
        return {"train": train} | {
            k: open_texts(data, v, train.kind, True) for k, v in others.items()
        }

    @classmethod
    def fit(cls, data: TextsForModel, train: Part, known: Checkpoint | None = None) -> TextState:
        checkpoint = known or Checkpoint.fetch(data.model, data.max_length)
        tokens = train.source.tokens(checkpoint.tokenizer)
        lengths = tokens.lengths[train.index]
        train.roles["tokens"] = f"{lengths.mean():.0f} in a usual text, and {lengths.max()} at most"
        is_own = np.repeat(np.isin(np.arange(len(tokens.lengths)), train.index), tokens.lengths)
        return TextState(float(lengths.mean()), checkpoint, np.unique(tokens.ids[is_own]).tolist())

    @classmethod
    def refit(cls, data: TextsForModel, train: Part, source: Family[TextState]) -> TextState:
        before = source.state.checkpoint
        is_same = str(data.model) == before.name
        if is_same and data.max_length in (None, before.tokenizer.max_length):
            return cls.fit(data, train, before)
        state = cls.fit(data, train)
        if state.checkpoint.vocabulary() != before.vocabulary():
            raise ConfigError(
                f"weights: that run began from {before.name}, whose tokens are not those of "
                f"{data.model}. Set `model` to it."
            )
        return state

    def dataset(self, part: Part) -> TokenDataset:
        tokenizer = self.state.checkpoint.tokenizer
        tokens = part.source.tokens(tokenizer)
        if cut := tokens.are_cut.sum():
            part.notes.append(
                f"{cut:,} of the {len(part.source):,} texts of {part.source.title} are cut at "
                f"{tokenizer.max_length} tokens (data.max_length)."
            )
        return TokenDataset(tokens, part.index, part.targets, tokenizer)

    def outputs(self) -> list[Any]:
        names = list(self.target.names())
        is_unnamed = isinstance(self.target, Amounts) and not self.target.target_names
        return self.data.target if is_unnamed else names

    def facts(self, config: TextConfig) -> dict[str, Any]:
        return super().facts(config) | {
            "checkpoint": self.state.checkpoint,
            "seen_tokens": self.state.seen_tokens,
            "outputs": self.outputs(),
            "lora": config.lora,
            "saved": self.saved,
        }

    def defaults(self, config: TextConfig) -> dict[str, Any]:
        found: dict[str, Any] = {
            **sized_defaults(self.target.facts()["num_samples"], self.state.mean_length),
            "loss": LOSSES[self.target.kind],
        }
        if config.micro_batch is None:
            found["eval_batch_size"] = min(max(round(_PASS / self.state.mean_length), 8), 64)
        if isinstance(self.target, Classes):  # whose loss rises while the answers still improve
            found["monitor"] = "accuracy"
        if (optimizer := config.optimizer) and optimizer.is_open:
            checkpoint = self.state.checkpoint
            rate = learning_rate(*checkpoint.size(), has_lora=config.lora is not None)
            found["optimizer"] = own = {"lr": rate} | optimizer.written()
            if not (optimizer.groups or config.lora):
                head = f"network.{checkpoint.last_layer()}"
                own["groups"] = [{"params": head, "lr": float(f"{HEAD_RATE * own['lr']:.6g}")}]
        return found

    def task(self, config: TextConfig) -> Task:
        task = super().task(config)
        task.has_many_tokens = True
        return task

    def describe(self, model: TextClassifier) -> dict[str, Any]:
        return {"packing": model.packing and list(model.packing), "lora_scale": model.lora_scale}

    def carry(
        self, source: Family[TextState], weights: dict[str, Any], model: TextClassifier
    ) -> dict[str, Any]:
        plain = model.plain_weights(weights, (source.saved or {}).get("lora_scale", 0.0))
        return bind_outputs(model.own_weights(plain), model, self.outputs(), source.outputs())

    def output_layers(self, model: TextClassifier) -> list[Any]:
        return [last_layer(model.network)[1]]

    def open_new(self, source: Any, labelled: bool) -> Texts:
        return open_texts(self.data, source, self.target.kind, labelled)

    def predictions(self, samples: Samples, infer: Infer, output: Output) -> Any:
        found = super().predictions(samples, infer, output)
        return self._with_ids(found, samples.origin, 0) if output == "prediction" else found

    def record(self, samples: Samples, infer: Infer) -> Any:
        return self._with_ids(super().record(samples, infer), samples.origin, 1)

    def keys(self, samples: Samples) -> Any:
        ids = samples.origin.source.ids
        return super().keys(samples) if ids is None else ids[samples.origin.index]

    def export(self, config: TextConfig) -> TextExport:
        names, decision = (self.outputs(), self.data.text), (config.calibration, config.threshold)
        return TextExport(self.target, self.state.checkpoint, *names, *decision)

    def _with_ids(self, table: Any, part: Part, place: int) -> Any:
        if (ids := part.source.ids) is not None:
            table.insert(place, "id" if self.data.id in table else self.data.id, ids[part.index])
        return table.infer_objects()
