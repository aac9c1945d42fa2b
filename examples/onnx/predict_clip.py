"""Feeds an exported skeleton model a clip of one body, from a .npy file.

The contract's `steps` give the rules for several bodies, for lost joints and for the other `fit`s.
"""

import json
from pathlib import Path

import numpy as np
import onnxruntime


def predict_clip(model, path):
    with Path(f"{model}.json").open(encoding="utf-8") as file:
        contract = json.load(file)
    form = contract["inputs"]["clips"]
    clip = np.load(path).transpose([form["axes"].index(axis) for axis in ("frame", "joint", "xyz")])
    clip = clip[clip.any((1, 2))]
    times = np.linspace(0, len(clip) - 1, form["frames"])
    clip = np.apply_along_axis(lambda line: np.interp(times, range(len(line)), line), 0, clip)
    feed = {"clips": clip[None, :, None].astype(np.float32)}
    chances = onnxruntime.InferenceSession(model).run(["probabilities"], feed)[0][0]
    return dict(zip(contract["classes"], chances, strict=True))
