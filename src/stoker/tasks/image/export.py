"""An image model with its normalisation, for export."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from stoker.family.export import (
    NamedArrays,
    NamedTensors,
    TargetExport,
    made_up_pictures,
    reading,
)
from stoker.family.training import Samples
from stoker.io.levels import Levels, described
from stoker.tasks.image.images import Frame
from stoker.tasks.image.view import View


@dataclass(frozen=True)
class ImageExport(TargetExport):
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

    def contract(self) -> dict[str, Any]:
        frame = self.view.stored
        fill = np.atleast_1d(np.asarray(frame.blank())[0, 0]).tolist()
        how = reading(frame[:2], frame.mode, frame.resample, frame.fit, fill)
        inputs = {name: how | described(each.levels) for name, each in self._frames().items()}
        return {"inputs": inputs} | super().contract()

    def _frames(self) -> dict[str, Frame]:
        return {
            f"images_{number}" if number > 1 else "images": self.view.stored._replace(levels=levels)
            for number, levels in enumerate(self.levels, 1)
        }
