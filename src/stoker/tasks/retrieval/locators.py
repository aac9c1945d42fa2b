"""How a config says where features, labels and keys are. No torch."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, Field, ValidatorFunctionWrapHandler, WrapValidator

from stoker.family.config import (
    Name,
    PathOrData,
    Problem,
    Section,
    WrittenAs,
    folder_of,
    is_placeholder,
    locate,
)

COOT_VIEWS = ("video", "text")


def _or_list(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    return value if isinstance(value, list) and value else handler(value)


class Locator(Section):
    """Written `file`, `file:array` or `file:columns`. From Python it may be the data itself."""

    bare_type = PathOrData

    path: Annotated[PathOrData, WrapValidator(_or_list), WrittenAs(PathOrData)]
    """An array file, a table, or a folder with a file for each item."""
    select: Name | None = None
    """An array or group; or columns, as names, patterns, positions and slices with commas."""
    header: bool | None = None
    """Whether a table's first row holds names; by default told from that row."""
    transpose: bool = False
    """Whether an array has its features on the first axis, as MATLAB's often do."""

    @classmethod
    def expand(cls, shorthand: Any) -> Any:
        if not isinstance(shorthand, str) or is_placeholder(shorthand):
            return {"path": shorthand}
        file, select = _file_and_rest(shorthand)
        return {"path": str(file), "select": select}

    @property
    def title(self) -> str:
        if not isinstance(self.path, Path):
            return f"the given {type(self.path).__name__}"
        return f"{self.path}:{self.select}" if self.select else str(self.path)

    def written(self, *, deciding_only: bool = False) -> Any:
        return super().written(deciding_only=True)  # so, without what was left at its default


def _view_name(name: str) -> str:
    if not re.fullmatch(r"[^\W\d]\w*", name) or name in ("keys", "labels", "views"):
        raise ValueError(f"call a view something like image or text, not {name!r}")
    return name


def _by_view(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    """Keys for the pairs are filed under "", which no view is called."""
    is_single = value is not None and (not isinstance(value, dict) or "path" in value)
    return handler({"": value} if is_single else value or {})


class PairFiles(Section):
    """The files of one split."""

    views: dict[Annotated[str, AfterValidator(_view_name)], Locator]
    """The features of each of the two views, by a name of your choice."""
    labels: Locator | None = None
    """Each pair's class, or a matrix of 0 and 1 with a column for each class."""
    keys: Annotated[
        dict[str, Locator], WrapValidator(_by_view), WrittenAs(Locator | dict[str, Locator])
    ] = Field({})
    """A name for each pair, or by view for each item. Rows with the same key belong together."""
    columns: dict[str, Locator] = Field({})
    """Further values for each pair, by name, for `by`, `where`, `latest` and `folds`."""
    meta: PathOrData | None = None
    """COOT's meta_<name>.json. The views are then called `video` and `text`."""
    split: Name | None = None
    """Which of the splits in `meta`."""

    @classmethod
    def conflicts(cls, given: Mapping[str, Any]) -> Iterator[Problem]:
        views, keys = given.get("views"), given.get("keys")
        if not isinstance(views, dict):
            return
        if given.get("meta") is None and given.get("split") is not None:
            yield ("split",), "this picks from COOT's `meta` file, and there is none"
        if given.get("meta") is not None:
            if views.keys() - set(COOT_VIEWS):
                yield ("views",), "with `meta`, the views are called video and text"
            if keys:
                yield ("keys",), "`meta` has the keys"
        if isinstance(keys, dict) and "path" not in keys and keys.keys() - {"", *views}:
            yield ("keys",), f"give one for the pairs, or one for each of {', '.join(views)}"

    def written(self, *, deciding_only: bool = False) -> Any:
        section = {key: value for key, value in super().written().items() if value}
        if set(self.keys) == {""}:
            section["keys"] = section["keys"][""]
        return section


def named_view(word: str) -> tuple[str | None, str]:
    """`text=queries.npy` as the view's name and the rest."""
    match = re.fullmatch(r"(\w+)=(.+)", word)
    return (match[1], match[2]) if match and not locate(word).exists() else (None, word)


def sentence_splits_of(features: Path) -> Path:
    return features.with_name(f"{features.stem}_sentence_splits.json")


def _file_and_rest(text: str) -> tuple[Path, str | None]:
    match = re.fullmatch(r"(.*?\.\w+):(.+)", text)
    if match is None or locate(text).exists():
        return locate(text), None
    return locate(match[1], folder_of(text)), match[2]
