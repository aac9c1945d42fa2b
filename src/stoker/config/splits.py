"""How `valid` and `test` are chosen, alike for every task."""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from stoker.config.section import Problem, Section, written
from stoker.config.values import Name, Share, Source, listed


class Split(Section):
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

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        return {"share" if isinstance(shorthand, int | float) else "path": shorthand}

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        keys = {key for key, value in given.items() if value is not None}
        if len(keys & {"path", "share", "where"}) != 1:
            yield (), "give exactly one of a path, a `share` and `where`"
        elif keys & {"by", "latest"} and "share" not in keys:
            yield (), "`by` and `latest` go with a `share`"
        if keys >= {"by", "latest"}:
            yield (), "give `by` or `latest`, not both"

    def written(self, *, deciding_only: bool = False) -> Any:
        return {key: written(value) for key, value in self if value is not None}
