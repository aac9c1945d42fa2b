"""An image model with its normalisation, for export."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor, nn

from stoker.family.export import (
    ClassExport,
    Comparisons,
    NamedArrays,
    NamedTensors,
    Predict,
    made_up_pictures,
    mean_of,
    reading,
)
from stoker.family.training import Samples
from stoker.io.levels import Levels, described
from stoker.tasks.image.images import Frame
from stoker.tasks.image.view import View


@dataclass(frozen=True)
class ImageExport(ClassExport):
    view: View
    target: Any
    levels: Sequence[Levels | None]
    """Of all the runs in the file. Folds fit their own, and then each needs its own input."""

    @classmethod
    def aligned(cls, specs: Sequence[Self]) -> Sequence[Self]:
        levels = list(dict.fromkeys(spec.view.stored.levels for spec in specs))
        return [replace(spec, levels=levels) for spec in specs]

    def examples(self, count: int, random: np.random.Generator) -> Any:
        pictures = made_up_pictures(count, self.view.stored[:2], random)
        if not (levels := self.view.stored.levels):
            return pictures
        greys = np.stack([each.resize(pictures[0].size) for each in pictures])
        planes = [np.interp(greys[..., n], *curve[::-1]) for n, curve in enumerate(levels)]
        return np.stack(planes, -1)

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        images = samples.origin.source
        return {k: np.vstack(list(images.blocks(frame))) for k, frame in self._frames().items()}

    def batch(self, inputs: NamedTensors) -> Tensor:
        place = self.levels.index(self.view.stored.levels)
        return self.view(inputs[list(self._frames())[place]])

    def forward(self, model: nn.Module, task: Any, inputs: NamedTensors) -> NamedTensors:
        if self.target.kind == "regression":
            return {"prediction": task.predict(model, self.batch(inputs))}
        if self.target.kind == "multilabel":
            return _tagged(task.probabilities(model, self.batch(inputs)))
        return super().forward(model, task, inputs)

    def average(self, members: Sequence[NamedTensors]) -> NamedTensors:
        if self.target.kind == "multilabel":
            return _tagged(mean_of(members)["probabilities"])
        return mean_of(members) if self.target.kind == "regression" else super().average(members)

    def pairs(self, outputs: NamedArrays, predict: Predict) -> Comparisons:
        if self.target.kind == "multiclass":
            return super().pairs(outputs, predict)
        if self.target.kind == "regression":
            table = predict("prediction").filter(regex="^prediction")
            found = outputs["prediction"].reshape(table.shape)
            return {name: (found[:, n], table[name].to_numpy()) for n, name in enumerate(table)}
        chances = predict("probabilities")  # near a half, either answer is right
        chosen = np.where(outputs["prediction"], chances, 1 - chances)
        return {
            "prediction": (chosen, np.maximum(chances, 1 - chances)),
            "probabilities": (outputs["probabilities"], chances),
        }

    def contract(self) -> dict[str, Any]:
        frame = self.view.stored
        fill = np.atleast_1d(np.asarray(frame.blank())[0, 0]).tolist()
        how = reading(frame[:2], frame.mode, frame.resample, frame.fit, fill)
        inputs = {name: how | described(each.levels) for name, each in self._frames().items()}
        if self.target.kind == "regression":
            names = self.target.target_names
            return {"inputs": inputs} | ({"targets": names} if names else {})
        contract = {"inputs": inputs, "classes": list(self.target.classes)}
        if self.target.kind == "multilabel":
            contract["outputs"] = {"prediction": {"meaning": "A 0 or a 1 for each of `classes`."}}
        return contract

    def _frames(self) -> dict[str, Frame]:
        return {
            f"images_{number}" if number > 1 else "images": self.view.stored._replace(levels=levels)
            for number, levels in enumerate(self.levels, 1)
        }


def _tagged(probabilities: Tensor) -> NamedTensors:
    return {"prediction": (probabilities > 0.5).long(), "probabilities": probabilities}
