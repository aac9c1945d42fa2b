"""A detector as it is exported: 8-bit pixels in, and boxes in the original's pixels out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from stoker.family.export import (
    Comparisons,
    ExportSpec,
    NamedArrays,
    NamedTensors,
    Predict,
    made_up_pictures,
    reading,
)
from stoker.family.training import Samples
from stoker.io.levels import Levels, described
from stoker.tasks.detection.task import Detection


@dataclass(frozen=True)
class DetectionExport(ExportSpec):
    categories: Mapping[str, Any]
    """The data's id for the name of each class."""
    size: tuple[int, int]
    levels: Levels | None

    def examples(self, count: int, random: np.random.Generator) -> Any:
        return made_up_pictures(count, self.size, random)

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        dataset = samples.data
        pixels = [(dataset[n][0] * 255).round().byte() for n in range(len(dataset))]
        sizes = np.array([image.size for image in dataset.images], np.int64)
        return {
            "images": torch.stack(pixels).permute(0, 2, 3, 1).contiguous().numpy(),
            "sizes": sizes,
        }

    def forward(self, model: nn.Module, task: Detection, inputs: NamedTensors) -> NamedTensors:
        found = task.predict(model, (inputs["images"].permute(0, 3, 1, 2).float() / 255,))
        extent = inputs["sizes"].flip(1).float()[:, None]  # (batch, 1, 2): width and height
        starts, stops = found["boxes"][..., :2] * extent, found["boxes"][..., 2:] * extent
        return {**found, "boxes": torch.cat([starts, stops - starts], 2)}

    def pairs(self, outputs: NamedArrays, predict: Predict) -> Comparisons:
        """Boxes that all but tie may change places, so each is set beside the likest exported one.

        That is done for the better half, since a tie at the very end may drop a box.
        """
        count, most = outputs["scores"].shape
        places = {name: place for place, name in enumerate(self.categories)}
        rows = [[*b["bbox"], b["score"], places[b["category"]]] for b in predict("prediction")]
        expected = np.reshape(rows, (count, most, 6))[:, : -(-most // 2)]
        found = np.dstack([outputs["boxes"], outputs["scores"], outputs["labels"]])
        weights = [*[1 / expected[..., :4].max()] * 4, 1, 1]
        likest = [
            mine[(np.abs(theirs[:, None] - mine) @ weights).argmin(1)]
            for mine, theirs in zip(found, expected, strict=True)
        ]
        matched = np.stack(likest)
        parts: dict[str, Any] = {"boxes": slice(4), "scores": 4, "labels": 5}
        return {name: (matched[..., part], expected[..., part]) for name, part in parts.items()}

    def contract(self) -> dict[str, Any]:
        meanings = {
            "boxes": "x, y, width and height, in the pixels that `sizes` gives.",
            "scores": "From the highest down. No further suppression is needed.",
            "labels": "Places in `classes` and `category_ids`.",
        }
        return {
            "inputs": {
                "images": reading(self.size, "RGB", "bilinear", "stretch") | described(self.levels),
                "sizes": {"meaning": "The height and width of each upright original."},
            },
            "outputs": {name: {"meaning": text} for name, text in meanings.items()},
            "classes": list(self.categories),
            "category_ids": list(self.categories.values()),
        }
