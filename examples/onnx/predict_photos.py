"""Feeds an exported classifier or detector the very pixels that `stoker predict` uses."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
from PIL import Image, ImageOps


def predict_photos(model, paths):
    with Path(f"{model}.json").open(encoding="utf-8") as file:
        inputs = json.load(file)["inputs"]
    form = inputs["images"]
    size, resample = (form["width"], form["height"]), Image.Resampling[form["resample"].upper()]
    feed = {"images": [], "sizes": []}
    for path in paths:
        image = Image.open(path)
        is_sideways = image.getexif().get(0x0112, 1) > 4
        feed["sizes"].append(image.size if is_sideways else image.size[::-1])
        image.draft(None, (2 * max(size), 2 * max(size)))
        image = ImageOps.exif_transpose(image).convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
        image = image.convert(form["mode"])
        if form["fit"] == "crop":
            image = ImageOps.fit(image, size, resample)
        elif form["fit"] == "pad":
            inner = ImageOps.contain(image, size, resample)
            image = Image.new(form["mode"], size, tuple(form["fill"]))
            image.paste(inner, ((size[0] - inner.width) // 2, (size[1] - inner.height) // 2))
        else:
            image = image.resize(size, resample)
        feed["images"].append(np.reshape(image, form["shape"][1:]))
    session = onnxruntime.InferenceSession(model)
    feed = {name: np.array(feed[name], inputs[name]["dtype"]) for name in inputs}
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(names, feed), strict=True))
