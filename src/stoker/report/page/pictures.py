"""The pictures that a run has drawn of its own predictions."""

from base64 import b64encode
from pathlib import Path
from xml.etree.ElementTree import Element

from stoker.report.comparison import Comparison
from stoker.report.page.markup import block, tag

_TYPES = {".jpg": "image/jpeg", ".svg": "image/svg+xml"}
_CAPTIONS = {
    "detection": "Some {} images, evenly spread. True boxes are thin and white, and those found "
    "are in colour, with their scores.",
    "skeleton": "Some {} clips, evenly spread, with time running to the right. The redder a joint, "
    "the more it speaks for the predicted class.",
}


def pictures(comparison: Comparison) -> Element | None:
    """Those of the leading setting that has any."""
    split = comparison.split
    for setting in comparison.settings:
        if files := [file for run in setting.finished[:1] for file in run.folder.pictures(split)]:
            task = str(setting.finished[0].setting.get("task.type"))
            caption = _CAPTIONS.get(task, "Some {} samples.").format(split)
            heading = f"Predictions of {comparison.label(setting)}"
            return block(heading, caption, tag("div.gallery.large", *map(_image, files)))
    return None


def _image(file: Path) -> Element:
    """As an image, an SVG can run no script, whoever wrote it."""
    content = b64encode(file.read_bytes()).decode()
    return tag("img", src=f"data:{_TYPES[file.suffix]};base64,{content}", alt=file.stem)
