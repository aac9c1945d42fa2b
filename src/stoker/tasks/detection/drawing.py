"""An image with boxes on it. No torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from stoker.tasks.detection.scenes import Scene

_GOLDEN_ANGLE = 137.5  # between the hues of neighbouring classes, however many there are


def drawn(
    scene: Scene,
    boxes: Sequence[Mapping[str, Any]],
    classes: Sequence[str],
    longest: int | None = None,
    *,
    with_truth: bool = False,
) -> Image.Image:
    """`boxes` are COCO results with their `category`, from the highest score down."""
    scale = min(longest / max(scene.size), 1) if longest else 1
    height, width = (max(round(side * scale), 1) for side in scene.size)
    image: Image.Image = scene.picture(min(height, width)).resize((width, height))
    pen, line = ImageDraw.Draw(image), max(round(max(height, width) / 320), 1)
    font = ImageFont.load_default(max(6 * line, 10))
    for corners in scene.boxes * scale if with_truth else ():
        pen.rectangle(corners.tolist(), outline="white")
    for box in reversed(boxes):
        x, y, wide, high = (value * scale for value in box["bbox"])
        colour = f"hsl({(215 + _GOLDEN_ANGLE * classes.index(box['category'])) % 360:.0f},85%,34%)"
        pen.rectangle((x, y, x + wide, y + high), outline=colour, width=line)
        text = f"{box['category']} {box['score']:.2f}"
        *_, right, bottom = pen.textbbox((line, 0), text, font)
        x, y = max(min(x, width - right - line), 0), max(y - bottom - line, 0)
        pen.rectangle((x, y, x + right + line, y + bottom + line), fill=colour)
        pen.text((x + line, y), text, "white", font)
    return image
