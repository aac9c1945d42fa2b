"""Which runs a word stands for: an experiment's, a group's best, or a blend of a group's."""

import logging
import os
from collections import Counter
from pathlib import Path

from stoker.errors import ConfigError
from stoker.report.comparison import ranked_settings
from stoker.report.settings import Setting
from stoker.runs.folder import RunFolder
from stoker.runs.listing import Run, find_runs, members_of, runs_of
from stoker.runs.names import holds_runs, locate, tell_version

log = logging.getLogger(__name__)


def finished_members(experiment: Path) -> list[Run]:
    """Of one setting. A warning counts the rest."""
    members = members_of(experiment)
    finished = [run for run in members if run.is_finished]
    if odd := next((run for run in finished if run.setting != finished[0].setting), None):
        raise ConfigError(
            f"{odd.folder.path} and {finished[0].folder.path} differ in more than their seed and "
            "fold, so they are not averaged. Name one of them."
        )
    if finished and (left_out := Counter(run.status for run in members if not run.is_finished)):
        log.warning(
            "Only %d of the %d runs in %s are finished and used (%s).",
            len(finished),
            len(members),
            experiment,
            ", ".join(f"{count} {status}" for status, count in left_out.items()),
        )
    return finished


def find_group(word: str | Path, root: Path) -> Path | None:
    """A folder of settings, by its path or its name. None for any other word."""
    path = Path(word) if holds_runs(Path(word)) else root / word
    is_group = os.path.isdir(path) and not runs_of(path) and find_runs(path)  # noqa: PTH112
    return path if is_group else None


def candidates(group: Path) -> list[Setting]:
    """Best first. A setting looks better without its failures, so only whole ones count."""
    scored = ranked_settings(group)
    ranked = [each for each in scored if len(each.finished) == len(each.runs)]
    if partial := [each.name for each in scored if each not in ranked]:
        log.warning("Passing over %s: not all runs there are finished.", ", ".join(partial))
    if not ranked:
        raise ConfigError(
            f"{group} has no setting that is finished and has a validation score, and test scores "
            "never choose. `stoker list` shows its runs. Finish one, or name one."
        )
    return ranked


def best_runs(word: str | Path, root: Path) -> list[Run]:
    """Those of a group's best setting; or of the one experiment or run that the word names."""
    if group := find_group(word, root):
        best, *others = candidates(group)
        among = f"the best of {len(others) + 1} settings" if others else "the only whole setting"
        log.info("Using %s, %s on validation.", best.directory or best.name, among)
        return best.finished
    tell_version(word, path := locate(word, root))
    own = Run.read(path.name, RunFolder(path))
    runs = [run for run in ([own] if own else finished_members(path)) if run.is_finished]
    if not runs:
        raise ConfigError(f"{path} has no finished run. `stoker list` shows why.")
    return runs
