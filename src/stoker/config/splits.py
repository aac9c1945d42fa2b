"""How `valid` and `test` are chosen, alike for every task."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from stoker.config.experiments import Folds
from stoker.config.section import Problem, Section, written
from stoker.config.values import Name, Share, Source, listed


class Split(Section):
    bare_type = Source | Share

    path: Source | None = None
    """Data of its own, apart from `train`."""
    share: Share | None = None
    """A share of the rows, stratified for classes."""
    by: Name | None = None
    """With `share`: a column whose groups stay whole."""
    latest: Name | None = None
    """With `share`: a column whose highest values are held out."""
    where: dict[str, Annotated[list[Any], BeforeValidator(listed)]] | None = None
    """The rows in which each of these columns has one of the given values."""
    fold: Annotated[int, Field(ge=0)] | None = None
    """Filled in for each run of a cross-validation: the fold that it is tested on."""
    folds: Folds | None = None
    """Filled in from the config's `folds`, in the saved config of each run."""

    @property
    def groups(self) -> str | None:
        """The column whose groups this split keeps whole."""
        return self.by or (self.folds and (self.folds.by or self.folds.column)) or None

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        if isinstance(shorthand, int | float) and not shorthand:
            raise ValueError("to do without this split, write null")
        return {"share" if isinstance(shorthand, int | float) else "path": shorthand}

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        keys = {key for key, value in given.items() if value is not None}
        if len(keys & {"path", "share", "where", "folds"}) != 1:
            yield (), "give exactly one of a path, a `share` and `where`"
        elif keys & {"by", "latest"} and "share" not in keys:
            yield (), "`by` and `latest` go with a `share`"
        if len(keys & {"fold", "folds"}) == 1:
            yield (), "for a cross-validation, set `folds` at the top of the config"
        if keys >= {"by", "latest"}:
            yield (), "give `by` or `latest`, not both"

    def written(self, *, deciding_only: bool = False) -> Any:
        return {key: written(value) for key, value in self if value is not None}
