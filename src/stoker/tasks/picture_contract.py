"""What the families that take pictures have in common when they are exported."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image

_FITS = {
    "crop": "Scale it until it covers height × width, and keep the centre (Pillow's ImageOps.fit).",
    "pad": (
        "Scale it until it fits in height × width, round its sides, and centre it on the colour "
        "`fill`, with any odd pixel to the right and below."
    ),
    "stretch": "Resize it to height × width.",
}


def reading(
    size: tuple[int, int], mode: str, resample: str, fit: str, fill: Sequence[int] = (0, 0, 0)
) -> dict[str, Any]:
    """How a file becomes an input, for the contract."""
    return {
        "meaning": "8-bit pixels: batch, height, width, channel. They are normalised inside.",
        "height": size[0],
        "width": size[1],
        "mode": mode,
        "fit": fit,
        "resample": resample,
        **({"fill": list(fill)} if fit == "pad" else {}),
        "steps": [
            "Decode the file. A large JPEG is decoded at a half, a quarter or an eighth of its "
            "size, if both sides stay twice the greater of height and width (Image.draft).",
            "Turn it as its EXIF orientation says.",
            "Scale 16-bit values to 8 bits, and put transparent parts on white.",
            "Convert it to the Pillow `mode`.",
            f"{_FITS[fit]} Use the antialiased filter that `resample` names.",
        ],
    }


def made_up_pictures(
    count: int, size: tuple[int, int], random: np.random.Generator
) -> list[Image.Image]:
    """Patches of colour with some grain. To a network, one field of noise is much like another."""
    pictures = []
    for _ in range(count):
        height, width = (round(side * random.uniform(1, 1.5)) for side in size)
        patches = Image.fromarray(random.integers(224, size=(5, 5, 3), dtype=np.uint8))
        grain = random.integers(32, size=(height, width, 3), dtype=np.uint8)
        pictures.append(Image.fromarray(np.asarray(patches.resize((width, height))) + grain))
    return pictures
