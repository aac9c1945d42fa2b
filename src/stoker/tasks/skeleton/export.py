"""A skeleton classifier as it is exported: positions in, with the three inputs made inside."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from stoker.family.export import ClassExport, NamedArrays, NamedTensors
from stoker.family.training import Samples
from stoker.tasks.skeleton.data import ClipFormat
from stoker.tasks.skeleton.transforms import Preprocessing

_FITS = {
    "resample": "Drop the frames that show nobody. Interpolate linearly at `frames` evenly spaced "
    "times from the first frame to the last; where a body enters or leaves, take the nearer frame.",
    "pad": "Keep the first `frames` frames, and fill a shorter clip up with zeros.",
    "loop": "Drop the frames that show nobody, and repeat or cut the rest to `frames` frames.",
}


@dataclass(frozen=True)
class SkeletonExport(ClassExport):
    preprocessing: Preprocessing
    form: ClipFormat
    classes: Sequence[Any]

    def examples(self, count: int, random: np.random.Generator) -> Any:
        """Poses that drift a little from frame to frame, as people do."""
        sizes = {"body": self.form.bodies, "joint": self.form.joints, "xyz": 3, "xy": 2}
        clips = []
        for frames in random.integers(3, 2 * self.form.frames, count):
            pose = random.normal(0, 0.3, [sizes.get(axis, 1) for axis in self.form.axes])
            steps = random.normal(0, 0.01, [sizes.get(axis, frames) for axis in self.form.axes])
            clips.append(pose + steps.cumsum(self.form.axes.index("frame")))
        return clips

    def inputs(self, data: Any, samples: Samples) -> NamedArrays:
        return {"clips": samples.data.rows.take(samples.data.index)}

    def batch(self, inputs: NamedTensors) -> Tensor:
        return self.preprocessing(inputs["clips"])

    def contract(self) -> dict[str, Any]:
        clips = {
            "meaning": "(batch, frame, body, joint, xyz): positions as the training files have "
            "them, with z at 0 where they have none.",
            "steps": [
                "A body that is absent from a frame is all zeros. Interpolate NaN over time.",
                "Keep the bodies with the largest std(x) + std(y) + std(z), largest first.",
                _FITS[self.form.fit],
            ],
        }
        return {"inputs": {"clips": clips | self.form._asdict()}, "classes": list(self.classes)}
