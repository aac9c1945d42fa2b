"""The `data` keys of the tasks whose samples are files, with a class each."""

from collections.abc import Callable
from typing import Annotated, Any

from pydantic import Field

from stoker.config.section import INCIDENTAL, Section
from stoker.config.splits import Split
from stoker.config.values import Renaming, Source


class LabelledData(Section):
    train: Source
    valid: Split | None = Field(default_factory=lambda: Split(share=0.1))
    """Picks the weights. With null, the last are kept."""
    test: Split | None = None
    """Scored once, with the chosen weights."""
    split_seed: int = 0
    """Decides the splits, so that runs with different seeds can be paired."""
    labels: Renaming = Field({})
    """A renaming of class labels, or a list of names for the labels 0, 1, 2…"""
    resident_limit: Annotated[Annotated[float, Field(ge=0)] | None, INCIDENTAL] = None
    """The most gigabytes of decoded samples to hold in memory; by default a quarter of the free."""

    def sources(self) -> dict[str, Any]:
        """Each split that has data of its own."""
        held = {"valid": self.valid, "test": self.test}
        own = {name: split.path for name, split in held.items() if split and split.path is not None}
        return {"train": self.train} | own

    def digests(self, digest: Callable[[str, Any], str]) -> dict[str, str]:
        """`digest(split, source)` for each of `sources`, by its key in the config."""
        return {
            "data.train" if name == "train" else f"data.{name}.path": digest(name, source)
            for name, source in self.sources().items()
        }
