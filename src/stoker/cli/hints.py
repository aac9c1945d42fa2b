"""The command to type after `train` or `resume`."""

import logging
import os
import re
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path

from stoker.runs.listing import find_runs
from stoker.runs.names import name_of
from stoker.runs.selection import runs_root
from stoker.runs.versions import split_version

log = logging.getLogger(__name__)


def suggest(given_root: Path | None, *commands: Sequence[str]) -> None:
    is_usual = runs_root(given_root).absolute() == runs_root().absolute()
    root = [] if is_usual else ["--runs", str(runs_root(given_root))]
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    for lead, words in zip(("Next:", "  or:"), commands, strict=False):
        log.info("%s %s", lead, join(["stoker", *words, *root]))


def commands_after(experiments: Sequence[Path], root: Path) -> list[list[str]]:
    """To predict, after one setting. To compare, wherever there is something to compare with."""
    commands = [["predict", name_of(experiments[0], root), "INPUT"]] * (len(experiments) == 1)
    groups = list(dict.fromkeys(folder.parent for folder in experiments))
    if not all(group.parent == root for group in groups):
        return commands
    finished = [run for group in groups for run in find_runs(group, group.name) if run.is_finished]
    settings = {split_version(run.version)[0] for run in finished}
    if len(settings) > 1:
        bases = [name for name in settings if name.endswith("/base")]
        baseline = ["--baseline", "base"] if len(groups) == len(bases) == 1 else []
        commands.append(["compare", *map(_pattern, groups), *baseline])
    return commands


def _pattern(group: Path) -> str:
    """Its path, where its name would be read as an option or have wildcards."""
    return group.name if re.fullmatch(r"\w[\w.,=+-]*", group.name) else str(group.absolute())
