"""What a word means: a path means that folder, and a name the newest of its versions."""

# ruff: noqa: PTH110, PTH112, PTH113, PTH114 (Path's own tests raise on a word that is too long)

import logging
import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path, PureWindowsPath
from typing import Self

from stoker.config.problems import suggestion
from stoker.errors import ConfigError
from stoker.runs.folder import RunFolder
from stoker.runs.listing import Run, find_runs, natural_order, runs_of
from stoker.runs.search import is_confirming, read_search
from stoker.runs.versions import numbered_in, split_version, versions_of

_TO_COME = ("running", "interrupted", "pending")
_PARTIAL_FORK = "it is a fork of only some of the runs"
_MOST_LISTED = 10

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Version:
    """An experiment's folder or a Trainer's, with the runs that it holds or is to hold."""

    path: Path
    runs: Sequence[Run]

    @classmethod
    def read(cls, path: Path) -> Self:
        return cls(path, runs_of(path))

    def of(self, member: str | None) -> list[Run]:
        return [run for run in self.runs if member in (None, run.folder.path.name)]

    def is_damaged(self, member: str | None = None) -> bool:
        """It may well be the newest result, so an older one must not stand in for it."""
        is_read = any(run.record for run in self.of(member))
        return not is_read and holds_runs(self.path / (member or ""))

    def obstacle(self, member: str | None = None) -> str | None:
        """Why it cannot take the place of the versions before it."""
        runs = self.of(member)
        if not any(run.is_finished for run in runs):
            if any(run.status in _TO_COME for run in runs):
                return "it is not finished"
            if any(run.status == "pruned" for run in runs):
                return "it was pruned"
            return "it cannot be read" if self.is_damaged(member) else "it has failed"
        if {run.fold for run in runs} != {run.fold for run in runs if run.status not in _TO_COME}:
            return "some of its folds are not finished"
        return _PARTIAL_FORK if member is None and self._lacks_forks else None

    @cached_property
    def _lacks_forks(self) -> bool:
        """Whether runs that were finished in a version before it have yet to be forked."""
        stem, number = split_version(self.path.name)
        parents = (run.section("parent").get("directory") for run in self.runs if run.is_member)
        # By name, as the folders may have moved, and between systems too.
        homes = {PureWindowsPath(str(each)).parent.name for each in parents if each}
        earlier = [
            _Version.read(self.path.with_name(home))
            for home in homes
            if split_version(home)[0] == stem and split_version(home)[1] < number
        ]
        forked = {run.folder.path.name for run in self.runs if run.status not in _TO_COME}
        finished = {run.folder.path.name for one in earlier for run in one.runs if run.is_finished}
        return not finished <= forked or any(one._lacks_forks for one in earlier)


def holds_runs(path: Path) -> bool:
    return os.path.isfile(path / "run.json") or bool(runs_in(path))


def runs_in(path: Path) -> list[Path]:
    """The run folders one or two levels down, as under an experiment or a group, in order."""
    found = [*path.glob("*/run.json"), *path.glob("*/*/run.json")] if os.path.isdir(path) else []
    return sorted((record.parent for record in found), key=natural_order)


def locate(word: str | Path, root: Path, *, to_resume: bool = False, or_else: str = "") -> Path:
    """The folder of the run or the experiment that a word stands for.

    A group is named after its config, and that after the data: `photos` may well be both a name
    and a folder. So a word is a path only where that holds runs.
    """
    path = Path(word)
    if not (path.is_absolute() or holds_runs(path)):
        path = look_up(path, root, to_resume=to_resume) or path
    if os.path.isfile(path / "run.json") or runs_of(path):
        return path
    homes = [_split_member(run.folder.path, run.is_member)[0] for run in find_runs(path)]
    homes = [home for home in homes if not is_confirming(home)] or homes
    bases = list(dict.fromkeys(map(_base_of, dict.fromkeys(homes))))
    if len(bases) > 1:
        names = ", ".join(str(Path(word, base.relative_to(path))) for base in bases[:_MOST_LISTED])
        other = f"\nOr {or_else}." if or_else else ""
        raise ConfigError(
            f"{word} holds {len(bases)} experiments. Name one of them: {names}{other}"
        )
    if not (bases or runs_in(path)):
        raise ConfigError(f"{word} is not a run folder, nor a name in {root}.{_hint(path, root)}")
    return _newest(bases[0], None, to_resume) if bases else path


def look_up(name: Path, root: Path, *, to_resume: bool = False) -> Path | None:
    """A name below the root, if there is any such. `base@1` is `base` and no other."""
    path = root / name
    if not name.name or name.name == "..":
        return None
    first = _first_version(path.parent)
    homes = [first] if first else versions_of(path.parent) if len(name.parts) > 1 else []
    base, member = _split_member(path, any(_is_member(home / path.name) for home in homes))
    found = _first_version(base) or _newest(base, member, to_resume)
    found = found / member if member else found
    return found if os.path.isdir(found) else None


def find_run(word: str | Path, root: Path, *, to_resume: bool = False) -> RunFolder:
    return only_run(locate(word, root, to_resume=to_resume))


def only_run(path: Path) -> RunFolder:
    found = [path] if (path / "run.json").is_file() else runs_in(path)
    if len(found) != 1:
        names = ", ".join(str(run.relative_to(path)) for run in found[:_MOST_LISTED])
        raise ConfigError(f"{path} holds {len(found)} runs. Name one of them: {names}")
    return RunFolder(found[0])


def name_of(folder: Path, root: Path) -> str:
    """The plainest word that means this folder."""
    if root in folder.parents:
        for name in (_base_of(folder), folder, Path(f"{folder}@1")):
            word = name.relative_to(root)
            is_usable = not (str(word).startswith("-") or holds_runs(word))
            if is_usable and look_up(word, root) == folder:
                return word.as_posix()
    return f".{os.sep}{folder}" if str(folder).startswith("-") else str(folder)


def tell_version(word: str | Path, path: Path) -> None:
    """One line, where the folder that a word has led to is not the only one of its name."""
    whole = path.resolve() if path.name in ("", "..") or os.path.islink(path) else path
    home, member = _split_member(whole, _is_member(whole))
    home = home.resolve() if home.name in ("", "..") else home
    versions = versions_of(_base_of(home))
    later = map(_Version.read, versions[versions.index(home) + 1 :] if home in versions else [])
    obstacles = {
        each.path: each.obstacle(member if member and each.of(member) else None)
        for each in later
        if each.runs or each.is_damaged()
    }
    newer = [each for each, why in obstacles.items() if not (member and why == _PARTIAL_FORK)]
    if finished := [each for each in newer if obstacles[each] is None]:
        log.warning("Using %s, though %s is newer.", path, finished[-1])
    elif newer:
        log.warning("Using %s. %s is newer, but %s.", path, newer[-1], obstacles[newer[-1]])
    elif len(versions) > 1 and home.name not in Path(word).parts:
        log.info("Using %s, the newest version.", path)


def with_successors(runs: Sequence[Run]) -> list[Run]:
    """Each run, knowing whether a newer version has taken its place."""
    homes: dict[Path, list[Run]] = defaultdict(list)
    for run in runs:
        path = Path(os.path.abspath(run.folder.path))  # noqa: PTH100 (a link keeps its own name)
        homes[path.parent if run.is_member else path].append(run)
    numbered, changed = cache(numbered_in), {}
    for base in {_base_of(home, numbered(home.parent)) for home in homes}:
        if len(paths := versions_of(base, numbered(base.parent))) < 2:
            continue
        versions = [_Version(path, homes.get(path) or runs_of(path)) for path in paths]
        newest = _chosen(versions, None, to_resume=False)
        counted = [] if newest.obstacle() else versions[: paths.index(newest.path) + 1]
        for place, path in enumerate(paths):
            for run in homes.get(path, ()) if path != newest.path else ():
                successor = _successor(run, counted[place + 1 :])
                changed[run.name] = replace(run, is_newest=False, successor=successor)
    searches = {group: read_search(group) for group in {home.parent for home in homes}}
    outdated = {group: search.outdated for group, search in searches.items() if search}
    for home, own in homes.items():
        for run in own if outdated.get(home.parent) else ():
            changed[run.name] = _after_search(changed.get(run.name, run), outdated[home.parent])
    return [changed.get(run.name, run) for run in runs]


def _after_search(run: Run, outdated: Mapping[str, str]) -> Run:
    """An outdated trial takes no other's place, as it would once a config is changed back."""
    successor = None if run.successor in outdated else run.successor
    return replace(run, successor=successor or outdated.get(run.homes[0].name))


def _successor(run: Run, later: Sequence[_Version]) -> str | None:
    """A Trainer's seeds lie in `name`, `name@2` and so on, and all count."""
    if not later:
        return None
    newest = later[-1]
    if run.is_member or any(each.is_member or each.setting != run.setting for each in newest.runs):
        return newest.path.name
    again = (
        version.path.name
        for version in reversed(later)
        for each in version.runs
        if each.seed == run.seed and each.is_finished and each.setting == run.setting
    )
    return next(again, None)


def _newest(base: Path, member: str | None, to_resume: bool) -> Path:
    versions = versions_of(base)
    if len(versions) < 2:
        return versions[0] if versions else base
    return _chosen(list(map(_Version.read, versions)), member, to_resume=to_resume).path


def _chosen(versions: list[_Version], member: str | None, *, to_resume: bool) -> _Version:
    """The newest that has a result; or else that has got anywhere; or else that there is."""

    def standing(version: _Version) -> int:
        runs = [run for run in version.of(member) if run.record]
        if version.is_damaged(member) or version.obstacle(member) is None:
            return 4
        if any(run.status != "failed" or run.folder.saved_step() for run in runs):
            return 4 if to_resume else 2 + any(run.is_finished for run in runs)
        return 1 if runs else 0

    return max(reversed(versions), key=standing)


def _base_of(home: Path, numbered: Mapping[str, list[Path]] | None = None) -> Path:
    """A name of the user's own may end in @5 too, and its second version is then `name@5@2`."""
    stem = split_version(home.name)[0]
    if stem == home.name:
        return home
    has_versions = home.name in (numbered_in(home.parent) if numbered is None else numbered)
    return home if has_versions else home.with_name(stem)


def _first_version(path: Path) -> Path | None:
    stem, number = split_version(path.name)
    return (
        path.with_name(stem)
        if number == 1 and stem != path.name and not os.path.exists(path)
        else None
    )


def _is_member(path: Path) -> bool:
    return (RunFolder(path).peek() or {}).get("member") == path.name


def _split_member(path: Path, is_member: bool) -> tuple[Path, str | None]:
    return (path.parent, path.name) if is_member else (path, None)


def _hint(path: Path, root: Path) -> str:
    if later := [each for each in versions_of(path) if holds_runs(each)]:
        return f" There is {later[-1]}."
    names = {split_version(run.version)[0] for run in find_runs(root)}
    return f" {suggestion(path, names)}" if names else ""
