"""Both encoders as they are exported: raw features in, and embeddings of length 1 out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stoker.family.export import Comparisons, ExportSpec, NamedArrays, NamedTensors, Predict
from stoker.family.training import Samples
from stoker.tasks.retrieval.data import Preprocessor
from stoker.tasks.retrieval.model import Features, Packing, Sequences, Stories

_THINNING = (
    "A sequence of n > max_steps steps keeps those at floor((2i + 1) n / (2 max_steps)), for i "
    "from 0 to max_steps - 1."
)


@dataclass(frozen=True)
class RetrievalExport(ExportSpec):
    views: Mapping[str, Preprocessor]
    output = "raw"

    def examples(self, count: int, random: np.random.Generator) -> Any:
        def steps(view: Preprocessor, length: int) -> Any:
            values: Any = random.standard_normal((length, view.features), np.float32)
            mean, deviation = view.scaling or (0, 1)
            return mean + values * deviation

        def sequences(view: Preprocessor, number: int) -> list[Any]:
            return [steps(view, 2 + count + place) for place in range(number)]

        def items(view: Preprocessor) -> Any:
            if view.kind == "stories":
                return [sequences(view, 1 + number) for number in range(count)]
            return steps(view, count) if view.kind == "vectors" else sequences(view, count)

        return {name: items(view) for name, view in self.views.items()}

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        given: NamedTensors = {}
        for name, view in self.views.items():
            items = samples.origin.items[name]
            features = view.batch(items, np.arange(len(items)), is_raw=True)
            if isinstance(features, Stories):
                parts, packing = features.parts, features.packing
                rows, mask = packing.rows, packing.mask
                given[f"{name}_parts"] = parts.padded()[rows] * mask[..., None, None]
                given[f"{name}_part_lengths"] = parts.mask.sum(1)[rows] * mask
                features = features.whole
            if isinstance(features, Sequences):
                given[f"{name}_lengths"], features = features.mask.sum(1), features.padded()
            given[name] = features
        return {name: given[name].numpy() for name in self.axes()}

    def axes(self) -> Mapping[str, Mapping[int, str]]:
        axes = {}
        for name, view in self.views.items():
            batch = {0: f"{name}_batch"}
            axes[name] = batch if view.kind == "vectors" else batch | {1: f"{name}_steps"}
            if view.kind != "vectors":
                axes[f"{name}_lengths"] = batch
            if view.kind == "stories":
                parts = batch | {1: f"{name}_part_count"}
                axes[f"{name}_parts"] = parts | {2: f"{name}_part_steps"}
                axes[f"{name}_part_lengths"] = parts
        return axes

    def forward(self, model: nn.Module, task: Any, inputs: NamedTensors) -> NamedTensors:
        batch = tuple(_features(name, view, inputs) for name, view in self.views.items())
        return {f"{name}_embedding": each for name, each in task.raw(model, batch).items()}

    def average(self, members: Sequence[NamedTensors]) -> NamedTensors:
        """Laid end to end, as an `Ensemble` lays them."""
        scale = len(members) ** -0.5
        return {k: torch.cat([each[k] for each in members], 1) * scale for k in members[0]}

    def pairs(self, outputs: NamedArrays, predict: Predict) -> Comparisons:
        return {
            f"{name}_embedding": (outputs[f"{name}_embedding"][: len(own)], own)
            for name, own in predict("raw").items()
        }

    def contract(self) -> dict[str, Any]:
        inputs: dict[str, Any] = {}
        for name, view in self.views.items():
            inputs[name] = {"meaning": "features as in the files; they are standardised inside"}
            if view.columns is not None:
                inputs[name]["columns"] = view.columns.names or view.columns.places
            if view.kind != "vectors":
                inputs[name] |= {"max_steps": view.max_steps, "thinning": _THINNING}
                inputs[f"{name}_lengths"] = {"meaning": "the steps of each, before its zeros"}
            if view.kind == "stories":
                inputs[f"{name}_parts"] = {"meaning": "the clips or sentences, thinned alike"}
                inputs[f"{name}_part_lengths"] = {"meaning": "their steps; 0 past the last part"}
        return {
            "inputs": inputs,
            "outputs": {f"{name}_embedding": {"meaning": "of length 1"} for name in self.views},
            "similarity": "The dot product of two embeddings.",
            "views": "They are independent. To embed one, give the other a single item of ones.",
        }


def _features(name: str, view: Preprocessor, inputs: NamedTensors) -> Features:
    if view.kind == "vectors":
        return view.scaled(inputs[name].clone())
    whole = _sequences(view, inputs[name], inputs[f"{name}_lengths"])
    if view.kind == "sequences":
        return whole
    lengths = inputs[f"{name}_part_lengths"]
    parts = _sequences(view, inputs[f"{name}_parts"].flatten(0, 1), lengths.flatten().clamp(min=1))
    return Stories(whole, parts, Packing.over(lengths > 0))


def _sequences(view: Preprocessor, padded: Tensor, lengths: Tensor) -> Sequences:
    mask = torch.arange(padded.shape[1]) < lengths[:, None]
    return Sequences(view.scaled(padded.flatten(0, 1).clone()), Packing.over(mask))
