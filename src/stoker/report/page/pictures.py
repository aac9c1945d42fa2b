"""The pictures that a run has drawn of its own predictions."""

from base64 import b64encode
from xml.etree.ElementTree import Element

from stoker.report.comparison import Comparison
from stoker.report.page.markup import block, tag


def pictures(comparison: Comparison) -> Element | None:
    """Those of the leading setting that has any."""
    split = comparison.split
    for setting in comparison.settings:
        if files := [file for run in setting.finished[:1] for file in run.folder.pictures(split)]:
            images = (
                tag(
                    "img",
                    src=f"data:image/jpeg;base64,{b64encode(file.read_bytes()).decode()}",
                    alt=file.stem,
                )
                for file in files
            )
            caption = (
                f"Some {split} images, evenly spread. True boxes are thin and white, and those "
                "found are in colour, with their scores."
            )
            heading = f"Predictions of {comparison.label(setting)}"
            return block(heading, caption, tag("div.gallery.large", *images))
    return None
