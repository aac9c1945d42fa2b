"""Which runs the user means: gitignore-style patterns, paths, and files that list them."""

import glob
import logging
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path

from stoker.config.problems import unknown
from stoker.errors import ConfigError, DataError
from stoker.io.text import read_text
from stoker.runs.listing import Run, find_runs
from stoker.runs.names import with_successors
from stoker.runs.remote.mirror import local_folder, refresh

log = logging.getLogger(__name__)

TAG = "tag:"
_MOST_BYTES = 10_000_000


def runs_root(given: str | Path | None = None, *, offline: bool = False) -> Path:
    """For a URL, its mirror. That is first brought up to date, unless `offline`."""
    root = local_folder(given or os.environ.get("STOKER_RUNS") or "runs")
    if not offline:
        refresh(root)
    return root


def read_patterns(file: Path) -> list[str]:
    """One to a line, less blank lines and # comments."""
    try:
        lines = read_text(file, _MOST_BYTES, "list of runs").splitlines()
    except DataError as error:
        raise ConfigError(str(error)) from None
    patterns = [line for line in map(str.strip, lines) if line and not line.startswith("#")]
    if not patterns:
        raise ConfigError(f"{file} lists no runs")
    return patterns


def runs_under(root: Path, name: str = "") -> list[Run]:
    return with_successors(find_runs(root, name))


def select(
    runs: Sequence[Run], patterns: Sequence[str], root: Path, *, with_newest: bool = False
) -> list[Run]:
    """Each pattern adds runs or, after `!`, takes them away. A first `!` takes from them all.

    `with_newest`, a name brings along the version that has superseded it. Of what the others
    leave, `tag:NAME` keeps the runs with that tag, and `!tag:NAME` those without.
    """
    if tagged := [each for each in patterns if each.removeprefix("!").startswith(TAG)]:
        others = [each for each in patterns if each not in tagged]
        return _by_tags(select(runs, others, root, with_newest=with_newest), tagged, root)
    if not patterns:
        return list(runs)
    known, under = {run.name: run for run in runs}, _by_folder(runs)
    chosen = set(known) if patterns[0].startswith("!") else set()
    idle = []
    for given in patterns:
        pattern = given.removeprefix("!")
        names = _matching(pattern, under, root)
        if not names and (first := re.sub(r"@1(?=/|$)", "", pattern)) != pattern:
            names = _matching(first, under, root)
        elif with_newest and pattern == given and _is_name(pattern, root):
            names = names | _successors([known[name] for name in names], under)
        if not names and os.path.isdir(pattern):  # noqa: PTH112 (Path.is_dir can raise)
            elsewhere = runs_under(Path(pattern), Path(pattern).as_posix())
            known |= {run.name: run for run in elsewhere}
            names = {run.name for run in elsewhere}
        chosen = chosen | names if pattern == given else chosen - names
        if not names and _below(pattern, root) is None:  # a shell's runs/* names stray files too
            idle.append(given)
    if not chosen:
        is_file = any(map(os.path.isfile, idle))
        remedy = "A list file goes after --from." if is_file else "`stoker list` shows them all."
        raise ConfigError(f"no run in {root} matches {' '.join(patterns[:5])}. {remedy}")
    for pattern in idle:
        log.warning("No run matches %s.", pattern)
    return [run for name, run in known.items() if name in chosen]


def _by_tags(runs: Sequence[Run], patterns: Sequence[str], root: Path) -> list[Run]:
    asked = {each.partition(TAG)[2]: each.startswith(TAG) for each in patterns}
    known = {name for run in runs for name in run.tags.names}
    for name in (each for each in asked if each not in known):
        if asked[name]:
            raise ConfigError(f"{unknown('tag', name, known)} `stoker list` shows them all.")
        log.warning("No run has the tag %s.", name)
    chosen = [run for run in runs if all((k in run.tags.names) == v for k, v in asked.items())]
    if not chosen:
        raise ConfigError(f"no run in {root} matches {' '.join(patterns[:5])}")
    return chosen


def _is_name(pattern: str, root: Path) -> bool:
    return "@" not in pattern and _below(pattern, root) is None


def _successors(matched: Sequence[Run], under: Mapping[str, set[str]]) -> set[str]:
    """Of the versions that were matched whole, unless the pattern has had its pick of them."""
    names, found = {run.name for run in matched}, set[str]()
    for version, successor in {(run.version, run.successor) for run in matched if run.successor}:
        newer = under.get(f"{Path(version).parent.joinpath(successor).as_posix()}/", set())
        if under.get(f"{version}/", names) <= names and names.isdisjoint(newer):
            found |= newer
    return found


def _by_folder(runs: Sequence[Run]) -> dict[str, set[str]]:
    """The names of the runs at or below each folder, whose own name ends in a slash."""
    under = defaultdict(set, {"./": {run.name for run in runs}})
    for run in runs:
        for folder in accumulate(f"{part}/" for part in run.name.split("/")):
            under[folder].add(run.name)
    return dict(under)


def _matching(pattern: str, under: Mapping[str, set[str]], root: Path) -> set[str]:
    if "/" in pattern.rstrip("/") and (names := under.get(f"{pattern.strip('/')}/")):
        return names  # spares a list of a thousand runs a million comparisons
    if names := under.get(f"{_below(pattern, root)}/"):
        return names
    from pathspec import GitIgnoreSpec

    as_from_root = (
        pattern.removeprefix(f"{root.as_posix()}/") if glob.has_magic(pattern) else pattern
    )
    line = pattern if as_from_root == pattern else f"/{as_from_root}"
    try:
        spec = GitIgnoreSpec.from_lines([line])
    except ValueError:
        raise ConfigError(f"{pattern!r} is not a gitignore-style pattern") from None
    return {name for folder in spec.match_files(under.keys() - {"./"}) for name in under[folder]}


def _below(pattern: str, root: Path) -> str | None:
    """Where a pattern is the path of something in the root, its name there."""
    if not os.path.exists(pattern):  # noqa: PTH110 (Path.exists can raise)
        return None
    path, top = os.path.realpath(pattern), os.path.realpath(root)
    return Path(os.path.relpath(path, top)).as_posix() if Path(path).is_relative_to(top) else None
