"""An image classifier as it is exported: 8-bit pixels in, with the normalisation inside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stoker.tasks.family import Samples
from stoker.tasks.graph import Arrays, ClassGraph, Tensors
from stoker.tasks.image.view import View
from stoker.tasks.picture_contract import made_up_pictures, reading


@dataclass(frozen=True)
class ImageGraph(ClassGraph):
    view: View
    classes: Sequence[Any]

    def examples(self, count: int, random: np.random.Generator) -> Any:
        return made_up_pictures(count, self.view.frame[:2], random)

    def inputs(self, data: Any, samples: Samples) -> Arrays:
        return {"images": samples.origin.rows.take(samples.origin.index)}

    def batch(self, inputs: Tensors) -> Tensor:
        images = self.view.centre(inputs["images"].permute(0, 3, 1, 2).float() / 255)
        mean, std = torch.tensor([self.view.mean, self.view.std])[:, :, None, None]
        return images.sub(mean).div(std)

    def contract(self) -> dict[str, Any]:
        frame = self.view.frame
        fill = np.atleast_1d(np.asarray(frame.blank())[0, 0]).tolist()
        how = reading(frame[:2], frame.mode, frame.resample, frame.fit, fill)
        return {"inputs": {"images": how}, "classes": list(self.classes)}
