"""The user's own model and task as they are exported: a batch in, and `predict` out."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from stoker.errors import ConfigError, DataError
from stoker.family.config import Output
from stoker.family.export import (
    Comparisons,
    ExportSpec,
    NamedArrays,
    NamedTensors,
    Predict,
    class_pairs,
    mean_of,
)
from stoker.family.training import (
    Batch,
    LoaderFactory,
    OutputForm,
    Placement,
    Samples,
    Shard,
    Supervised,
    Task,
    dataset_of,
    is_stream,
    map_leaves,
)
from stoker.tasks.custom.config import CustomConfig
from stoker.tasks.custom.data import TARGET, Vocabulary, convert


@dataclass
class _Seen:
    """What the trials have shown of a batch and its output, which nothing else says."""

    batch: Batch = None
    output: OutputForm = field(default_factory=OutputForm)
    shapes: dict[str, list[tuple[int, ...]]] = field(default_factory=dict)


@dataclass(frozen=True)
class CustomExport(ExportSpec):
    config: CustomConfig
    vocabulary: Vocabulary
    specimen: Any
    output: Output = "prediction"
    seen: _Seen = field(default_factory=_Seen)

    @classmethod
    def aligned(cls, specs: Sequence[Self]) -> Sequence[Self]:
        return [replace(spec, seen=specs[0].seen) for spec in specs]

    def raw(self) -> Self:
        return replace(self, output="raw")

    def examples(self, count: int, random: np.random.Generator) -> Any:
        if self.specimen is None:
            raise ConfigError(
                "nothing shows what this model takes, as when it was trained on a stream or on "
                "text. Give a few inputs as the example: --example FILE, or example=…"
            )
        return [_made_up(self.specimen, turn, random) for turn in range(count)]

    def trials(self, example: Any, counts: Sequence[int], random: np.random.Generator) -> list[Any]:
        """Each is one batch. They differ, so that padding to the longest sample differs too."""
        if example is None:
            return super().trials(example, counts, random)
        data = convert(example, self.vocabulary, labelled=False)
        if is_stream(data):
            raise DataError("the example is a stream. Give arrays, a list of samples or a Dataset.")
        pool = dataset_of(data)
        picks: list[Any] = [
            [pool[int(n)] for n in random.permutation(len(pool))[:count]] for count in counts
        ]
        if not isinstance(data, DataLoader):
            return picks
        return [DataLoader(samples, len(samples), collate_fn=data.collate_fn) for samples in picks]

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        pool = dataset_of(samples.data)
        for place in range(len(pool)):  # alone, a sample shows which of its sides are its own
            self._fed(samples.data, [pool[place]])
        return self._fed(samples.data, [pool[place] for place in range(len(pool))])

    def axes(self) -> Mapping[str, Mapping[int, str]]:
        return {
            name: {
                axis: f"{name}_axis{axis}"
                for axis, sides in enumerate(zip(*shapes, strict=False))
                if axis and len(set(sides)) > 1
            }
            for name, shapes in self.seen.shapes.items()
        }

    def forward(self, model: nn.Module, task: Task, inputs: NamedTensors) -> NamedTensors:
        floats = next((p.dtype for p in model.parameters() if p.is_floating_point()), torch.float32)
        fed = iter(inputs.values())
        batch = map_leaves(lambda x: next(fed) if isinstance(x, Tensor) else x, self.seen.batch)
        batch = self._placement(floats)(batch)
        if self.output == "raw":
            return _named(task.raw(model, batch), "raw")
        if not isinstance(task, Supervised) or not self.config.task.is_built_in:
            return _named(task.predict(model, batch), "prediction")
        raw, self.seen.output = task.raw(model, batch), task.output
        outputs = _named(task.interpret(raw, "prediction"), "prediction")
        if task.output.has_classes:
            outputs["probabilities"] = task.interpret(raw, "probabilities")
        return outputs

    def average(self, members: Sequence[NamedTensors]) -> NamedTensors:
        mean = mean_of(members)
        if self._has_chances(members[0]):
            chosen = self.seen.output.choose(mean["probabilities"])
            return {"prediction": chosen.reshape(-1, *members[0]["prediction"].shape[1:])} | mean
        if self.output == "raw" or mean.keys() != members[0].keys():
            return super().average(members)
        return mean

    def pairs(self, outputs: NamedArrays, predict: Predict) -> Comparisons:
        if not self._has_chances(outputs):
            expected = dict(_leaves(predict(self.output), self.output))
            return {name: (found, expected.get(name)) for name, found in outputs.items()}
        chances = predict("probabilities")
        form = self.seen.output
        if form.mean_over and getattr(chances, "shape", ()) != outputs["probabilities"].shape:
            logits = predict("raw")[form.part or "logits"]  # with the padding, as the graph has it
            chances = form.interpret(torch.from_numpy(logits), "probabilities").numpy()
        if form.kind == "multiclass" or (form.kind == "binary" and chances.shape[1:] == (2,)):
            axis, chosen = form.class_axis or 1, outputs["prediction"]
            chosen = chosen.reshape(-1) if chances.ndim == 2 else chosen
            pairs = class_pairs(outputs | {"prediction": chosen}, np.moveaxis(chances, axis, 1))
            return pairs | {"probabilities": (outputs["probabilities"], chances)}
        chosen = np.where(outputs["prediction"], chances, 1 - chances)
        return {
            "prediction": (chosen, np.maximum(chances, 1 - chances)),
            "probabilities": (outputs["probabilities"], chances),
        }

    def contract(self) -> dict[str, Any]:
        names, columns = list(self.seen.shapes), self.vocabulary.columns
        inputs = {
            name: {"columns": columns[key]}
            for place, name in enumerate(names)
            if (key := name if name in columns else str(place)) in columns
        }
        facts: dict[str, Any] = {"classes": self.vocabulary.classes, "targets": columns.get(TARGET)}
        if self.seen.output.class_axis == -1:
            facts["class_axis"] = -1
        return {"inputs": inputs} | {key: value for key, value in facts.items() if value}

    def _has_chances(self, outputs: Mapping[str, Any]) -> bool:
        is_ours = self.config.task.is_built_in and self.output != "raw"
        return is_ours and "probabilities" in outputs

    def _placement(self, floats: torch.dtype) -> Placement:
        return Placement(torch.device("cpu"), floats, self.config.input_dtype, labelled=False)

    def _fed(self, data: Any, samples: Any) -> NamedArrays:
        collate = self.config.collate.bind() if self.config.collate else None
        collate = data.collate_fn if isinstance(data, DataLoader) else collate
        loaders = LoaderFactory(
            self._placement(torch.float32), Shard(), self.config.seed, collate=collate
        )
        with closing(loaders.evaluation(samples, len(samples))) as source:
            ((_, batch),) = source.once()
        inputs = {}
        for name, leaf in _leaves(batch, "input"):
            if not isinstance(leaf, Tensor) or leaf.shape[:1] != (len(samples),):
                what = f"of shape {tuple(leaf.shape)}" if isinstance(leaf, Tensor) else repr(leaf)
                raise ConfigError(
                    "an exported model takes tensors with a row for each sample, but in a batch "
                    f"of {len(samples)}, `{name}` is {what[:60]}."
                )
            self.seen.shapes.setdefault(name, []).append(leaf.shape)
            inputs[name] = leaf.numpy()
        self.seen.batch = batch
        return inputs


def _leaves(value: Any, name: str, *, is_top: bool = True) -> Iterator[tuple[str, Any]]:
    """A dict's parts are named by their keys, and a tuple's by their places."""
    if isinstance(value, Mapping):
        for key, part in value.items():
            yield from _leaves(part, str(key) if is_top else f"{name}_{key}", is_top=False)
    elif isinstance(value, tuple | list):
        for place, part in enumerate(value):
            yield from _leaves(part, f"{name}_{place}" if len(value) > 1 else name, is_top=False)
    elif value is not None:
        yield name, value


def _named(result: Any, name: str) -> NamedTensors:
    outputs = dict(_leaves(result, name))
    for key, value in outputs.items():
        if not isinstance(value, Tensor):
            raise ConfigError(
                f"an exported model gives tensors, but `{key}` is a {type(value).__name__}. "
                "With --raw, or raw=True, the model is exported without the task's `predict`."
            )
    return outputs


def _made_up(specimen: Any, turn: int, random: np.random.Generator) -> Any:
    """A sample with the shapes of one that was seen, and values within the range of them all."""
    if isinstance(specimen, list):
        return tuple(_made_up(part, turn, random) for part in specimen)
    if not isinstance(specimen.get("dtype"), str):
        return {key: _made_up(part, turn, random) for key, part in specimen.items()}
    dtype, shapes = np.dtype(specimen["dtype"]), specimen["shapes"]
    ends, shape = (specimen["low"], specimen["high"]), shapes[turn % len(shapes)]
    if dtype.kind == "f":
        values = random.uniform(*ends, shape)
    else:
        low, high = np.array(ends, np.int64)
        values = random.integers(low, high, shape, endpoint=True)
    array = np.asarray(values, dtype)
    forms = {"tensor": torch.from_numpy(array), "array": array, "plain": array.tolist()}
    return forms[specimen["form"]]
