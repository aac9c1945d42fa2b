"""The folder of a setting, which is named after the overrides that decide its result.

A path goes by its last part, so that a run is found again when its data has moved. But a folder's
later versions supersede the earlier ones, so two things that end alike must not share a name.
"""

import filecmp
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from stoker.config.components import leaves
from stoker.config.compose import Overrides, read_overrides
from stoker.config.document import Origin, read_file
from stoker.config.schema import ExperimentConfig
from stoker.config.section import INCIDENTAL, Section
from stoker.config.values import locate
from stoker.config.writing import plain, plain_config
from stoker.errors import ConfigError
from stoker.io.files import digest_text
from stoker.runs.folder import RunFolder
from stoker.runs.names import look_up, runs_in
from stoker.runs.versions import split_version, versions_of

_LONGEST_NAME = 80


@dataclass(frozen=True)
class SettingName:
    short: str
    """With each path's last part."""
    whole: str
    paths: Mapping[str, str]
    """The values in which the two differ, by their dotted keys."""

    @classmethod
    def of(
        cls,
        config: ExperimentConfig,
        root: Path,
        overrides: Overrides,
        swept: Overrides = (),
        *,
        is_trial: bool = False,
    ) -> Self:
        """A search's trial has many keys, so they go by their last parts where those differ."""
        given, drawn = (
            list(_deciding(config, read_overrides(each).plain())) for each in (overrides, swept)
        )
        brief = {key: key.removesuffix(".type").rpartition(".")[2] for key, _ in drawn if is_trial}
        given += drawn
        words = [*brief.values(), *(key for key, _ in given if key not in brief)]
        brief = {
            k: word for k, word in brief.items() if words.count(word) == 1 and word.isidentifier()
        }
        found = (pair for key, value in given for pair in leaves(value, key))
        paths = {key: _from_root(value, root) for key, value in found if "/" in str(value)}
        short, whole = (
            ",".join(filter(None, [config.name, _name(given, kept, brief)])) or "base"
            for kept in ({}, paths)
        )
        return cls(short, whole, paths)

    def unlike(self, taken: Collection[str], number: int) -> Self:
        """Numbered, where an earlier setting of the sweep has the name."""
        short, whole = (f"{n}~{number}" if n in taken else n for n in (self.short, self.whole))
        return replace(self, short=short, whole=whole)

    def folder(self, root: Path, group: str, config: ExperimentConfig) -> Path:
        """By the short name, unless that stands for something else."""
        short, whole = root / group / self.short, root / group / self.whole
        if not self.paths or versions_of(whole):
            return whole
        # A run's last part, such as `base` or `seed0`, is that of many others too.
        run = look_up(Path(self.paths["weights"]), root) if "weights" in self.paths else None
        is_run = run is not None and run.is_relative_to(root)
        saved = list(_saved_values(short))
        if not saved:
            return whole if is_run else short
        new = dict(leaves(plain_config(config)))
        is_known = any(not self._differs(old, new, is_run) for old in saved)
        return short if is_known else whole

    def _differs(self, old: Mapping[str, Any], new: Mapping[str, Any], is_run: bool) -> bool:
        return any(
            (is_run and dotted == "weights") or not _has_moved(str(old[key]), str(new[key]))
            for dotted, given in self.paths.items()
            for key in old.keys() & new.keys()
            if f"{key}.".startswith(f"{dotted}.") and old[key] != new[key]
            if f"/{_bare(given)}/" not in f"/{_bare(str(old[key]))}/"
        )


def _saved_values(base: Path) -> Iterator[dict[str, Any]]:
    """Each version's config, by dotted keys."""
    for version in versions_of(base):
        for run in runs_in(version)[:1]:
            with suppress(ConfigError):
                yield dict(leaves(read_file(RunFolder(run).config, Origin("")).plain()))


def _from_root(text: str, root: Path) -> str:
    """A run's path as its name, so that both lead to one folder, wherever the root is."""
    path, top = locate(text), locate(str(root))
    return path.relative_to(top).as_posix() if top in path.parents else text


def _bare(path: str) -> str:
    """Without what a copy of the project, or a run's new version, would change."""
    parts = (part for part in re.split(r"[/\\]", path) if part.strip(".~"))
    return "/".join(split_version(part)[0] for part in parts)


def _has_moved(old: str, new: str) -> bool:
    """Whether the old one is gone or a copy. After a colon may come a sheet, or a name in code."""
    before, now = (Path(re.sub(r":[^/\\]*$", "", text)) for text in (old, new))
    try:
        return before.is_absolute() and (not before.exists() or _are_equal(before, now))
    except OSError:
        return False


def _are_equal(one: Path, other: Path) -> bool:
    if not (one.is_dir() and other.is_dir()):
        return filecmp.cmp(one, other, shallow=False)
    names, others = ({path.name for path in each.iterdir()} for each in (one, other))
    return one.samefile(other) or (
        names == others and all(_are_equal(one / name, other / name) for name in names)
    )


def _name(
    given: Sequence[tuple[str, Any]], kept: Mapping[str, str], brief: Mapping[str, str]
) -> str:
    """The `kept` paths stay whole, and the keys with a `brief` form come last."""
    words = (
        (
            key in brief,
            f"{brief.get(key, key.removesuffix('.type'))}="
            + "-".join(kept.get(place) or _word(leaf) for place, leaf in leaves(value, key)),
        )
        for key, value in given
    )
    text = ",".join(word for _, word in sorted(words))
    name = re.sub(r"[^\w.,=%+-]+", "_", text)
    if len(name) > _LONGEST_NAME:
        return f"{name[: _LONGEST_NAME - 9]}~{digest_text(text)[:8]}"
    return name


def _deciding(schema: Any, section: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        known = type(schema).model_fields.get(key) if isinstance(schema, Section) else None
        if known and (prefix + key == "seed" or INCIDENTAL in known.metadata):
            continue
        if type(value) is dict:
            yield from _deciding(getattr(schema, key, None), value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", plain(value)


def _word(value: Any) -> str:
    if isinstance(value, str):
        return re.split("/|<locals>.", value)[-1].strip("<>").replace(" ", "")
    return "null" if value is None else str(value).lower()
