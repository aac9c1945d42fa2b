"""The built-in families and their options. `--help` reads this, so it needs no pydantic."""

from importlib import import_module
from typing import Literal, NamedTuple

CUSTOM = "custom"
"""The family of a user's own Task, which goes with the user's own data."""
# Each is what an entry point would name. Looking those up would slow the start of every command.
BUILT_IN = {
    "tabular": "stoker.tasks.tabular.config:TabularConfig",
    "image": "stoker.tasks.image.config:ImageConfig",
    "skeleton": "stoker.tasks.skeleton.config:SkeletonConfig",
    "detection": "stoker.tasks.detection.config:DetectionConfig",
    "retrieval": "stoker.tasks.retrieval.config:RetrievalConfig",
    "text": "stoker.tasks.text.config:TextConfig",
    "crystal": "stoker.tasks.crystal.config:CrystalConfig",
    CUSTOM: "stoker.tasks.custom.config:CustomConfig",
}


class Option(NamedTuple):
    """A family's own keyword of `predict`, which is also an option of the command."""

    help: str
    type: Literal["text", "int", "float", "input", "folder"] = "text"
    """An `input` is data, as that to predict is. A `folder` is written to."""
    metavar: str | None = None
    least: float | None = None
    most: float | None = None


def built_in_options() -> dict[str, tuple[str, Option]]:
    """Each with its family, whose package holds them as `OPTIONS`."""
    return {
        key: (name, option)
        for name in BUILT_IN
        for key, option in getattr(import_module(f"stoker.tasks.{name}"), "OPTIONS", {}).items()
    }
