"""What `stoker clean` would remove, what has to stay, and the removing."""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import FileLock
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from stoker.config.components import leaves
from stoker.errors import StokerError
from stoker.io.files import writing
from stoker.runs.folder import Busy, holding
from stoker.runs.listing import Run, runs_of
from stoker.runs.media import MEDIA_FILE
from stoker.runs.remote import mirror
from stoker.state.checkpoints import CheckpointFolder

_OF_CHECKPOINT = re.compile(
    r"checkpoints/(?:step-([0-9]+)|damaged-step-[0-9]+|\.partial)/"
    r"(?:state\.json|(?:state|part-[0-9]+)\.safetensors)"
)
_FROZEN = re.compile(r"checkpoints/(?:\.partial/)?frozen-[^/]*\.safetensors")
_WRITTEN = (
    r"config\.yaml|inputs\.json|metrics\.jsonl|log\.txt|model\.txt|run\.json|trace\.json|\.step",
    r"(?:model|attributes|samples)\.safetensors",
    r"predictions/(?:valid|test)(?:\.csv|-[^/]*\.(?:jpg|svg))",
    r"tensorboard/events\.out\.tfevents\.[^/]*|trackers/[a-z]+\.(?:json|lock)",
    r"tags\.json|\.tags\.lock",
    _OF_CHECKPOINT.pattern,
    _FROZEN.pattern,
    MEDIA_FILE.pattern,
)
_OWN = re.compile(rf"(?:damaged-|\.partial-)?(?:{'|'.join(_WRITTEN)})")
_OWN_FOLDERS = ("checkpoints", "code", "media", "predictions", "tensorboard", "trackers")
_OF_EXPERIMENT = ("oof.csv", ".oof.lock", "tags.json", ".tags.lock", ".claim")


@dataclass(frozen=True)
class Wanted:
    """Whole runs of these kinds; or, with none named, checkpoints."""

    kinds: Collection[str] = ()
    """Among failed, interrupted, pruned and superseded."""
    all_checkpoints: bool = False
    """Whether a finished run loses its last one too."""


@dataclass(frozen=True)
class Removal:
    run: Run
    is_whole: bool
    files: Sequence[Path] = ()
    """None where the run is only mentioned for the `remark`."""
    remark: str = ""

    @property
    def size(self) -> int:
        remote = mirror.files_of(self.run.folder.path) if self.files else {}
        here = {file: file.lstat().st_size for file in self.files if os.path.lexists(file)}
        return sum(here.get(file) or remote.get(file, 0) for file in self.files)

    @property
    def steps(self) -> list[int]:
        """Of the checkpoints that go."""
        return sorted({step for file in self.files if (step := _step_of(self.run, file))})


def plan(chosen: Sequence[Run], known: Sequence[Run], wanted: Wanted) -> list[Removal]:
    """Only looks. `known` are all the runs that might need something of the `chosen`."""
    found = (_removal(run, wanted) for run in chosen if run.record)
    removals = {each.run.name: each for each in found if each}
    homes = {home.resolve() for each in removals.values() for home in each.run.homes}
    named = _needs(known) if removals else ()
    needs = [(run, path) for run, path in named if not homes.isdisjoint((path, *path.parents))]
    while True:  # a run that stays for another's sake keeps what it needs in turn
        gone = {name for name, each in removals.items() if each.is_whole and each.files}
        staying = [(run, path) for run, path in needs if run.name not in gone]
        spared = {name: _sparing(each, staying, known, gone) for name, each in removals.items()}
        if spared == removals:
            return list(removals.values())
        removals = spared


def remove(removal: Removal) -> bool:
    """False if the run has been taken up since it was looked at."""
    run, path = removal.run, removal.run.folder.path
    home = run.homes[0]
    with writing(path), ExitStack() as held:
        try:  # in the order in which a run takes them
            held.enter_context(FileLock(home / ".claim", timeout=2))
            held.enter_context(holding(path))
        except (Busy, TimeoutError):
            return False
        if run.folder.peek() != run.record or not mirror.withdraw(path, removal.files):
            return False
        # A checkpoint goes before what it reads, and the record last, so that it is still listed.
        last = path / "run.json"
        for file in sorted(removal.files, key=lambda f: (f == last, _step_of(run, f) is None)):
            file.unlink(missing_ok=True)
        emptied = {up for file in removal.files for up in file.parents if path in up.parents}
        locks = [path / ".lock"] if removal.is_whole else []
        if removal.is_whole:
            emptied |= {path, home, *(path / name for name in _OWN_FOLDERS)}
            if not any(each.is_member for each in runs_of(home)):
                locks += [home / name for name in _OF_EXPERIMENT]
        mirror.unpublish([*removal.files, *locks])
        if os.name == "nt":  # where a file that is open cannot be removed
            held.close()
        for file in locks:
            file.unlink(missing_ok=True)
    for folder in sorted(emptied, reverse=True):
        with suppress(OSError):  # it holds something of the user's
            folder.rmdir()
    return True


def _removal(run: Run, wanted: Wanted) -> Removal | None:
    is_whole = bool(wanted.kinds)
    kinds = {run.status, "superseded" if run.successor else ""}
    if is_whole and kinds.isdisjoint(wanted.kinds):
        return None
    if run.status == "running":
        return Removal(run, is_whole, remark="it is running")
    path = run.folder.path
    depth = max(len(Path(run.name).parts), 1)
    if any(each.is_symlink() for each in (path, *path.parents)[:depth]):
        return Removal(run, is_whole, remark="it lies behind a link")
    files = list(_own_files(run))
    if is_whole:
        return Removal(run, True, files)
    frozen = [file for file in files if _FROZEN.fullmatch(file.relative_to(path).as_posix())]
    files = [file for file in files if _step_of(run, file) is not None]
    try:
        kept, remark = _kept_step(run, wanted, len({file.parent for file in files}))
    except StokerError as error:
        return Removal(run, False, remark=str(error))
    files = [file for file in files if _step_of(run, file) != kept]
    if run.is_finished and kept is None and files:
        files += frozen
    return Removal(run, False, files, remark) if files or remark else None


def _kept_step(run: Run, wanted: Wanted, count: int) -> tuple[int | None, str]:
    """The one checkpoint that stays, and why, if that was not asked for."""
    remark, checkpoints = "", CheckpointFolder(run.folder.checkpoints)
    if wanted.all_checkpoints and count:
        mirror.fetch(run.folder.path)
        if not run.is_finished:
            remark = "it needs its last checkpoint to go on"
        elif not run.folder.weights.is_file() or run.folder.damaged(run.record):
            remark = "its results are damaged, and its last checkpoint has the only sound weights"
        else:
            return None, ""
    if count < 2 and (steps := checkpoints.steps()):  # there is nothing to choose, nor to read
        return steps[-1], remark
    if (step := checkpoints.newest_step(mirror.fetch_checkpoint)) is None and checkpoints.steps():
        raise StokerError("none of its checkpoints is whole")
    return step, remark


def _own_files(run: Run) -> Iterator[Path]:
    """What Stoker wrote there. No link is followed, or counts."""
    path, code = run.folder.path, run.section("code")
    copies = {
        f"code/{name}" for name in (*code.get("modules", {}).values(), *code.get("assets", ()))
    }
    # A project's own `code` may be where the run's copies would go.
    is_source = Path(code.get("root", "")).resolve().is_relative_to(run.folder.code.resolve())
    listed = {name for name in run.section("checksums") if name.startswith("predictions/")}
    listed |= set() if is_source else copies
    files = set(mirror.files_of(path))
    for folder, inner, names in os.walk(path):
        if Path(folder) == path:
            inner[:] = [name for name in inner if name in _OWN_FOLDERS]
        files.update(Path(folder, name) for name in names)
    for file in sorted(files):
        name = file.relative_to(path).as_posix()
        if (name in listed or _OWN.fullmatch(name)) and not file.is_symlink():
            yield file


def _step_of(run: Run, file: Path) -> int | None:
    """0 for a checkpoint that is damaged or half written, and None for any other file."""
    match = _OF_CHECKPOINT.fullmatch(file.relative_to(run.folder.path).as_posix())
    return int(match[1] or 0) if match else None


def _needs(runs: Sequence[Run]) -> Iterator[tuple[Run, Path]]:
    """What each run reads from elsewhere when it starts."""
    waiting = {run.version for run in runs if run.status == "pending"}
    for run in (each for each in runs if each.record):
        paths, parent = [], run.section("parent")
        if parent.get("step") and not (run.is_finished or run.folder.saved_step()):
            source = CheckpointFolder(Path(parent["directory"], "checkpoints"))
            paths.append(str(source.path(parent["step"])))
        if not run.is_finished or run.version in waiting or "weights" in run.setting:
            with suppress(OSError, ValueError, YAMLError):
                named = leaves(YAML(typ="safe", pure=True).load(run.folder.config))
                paths += [v for _, v in named if isinstance(v, str) and Path(v).is_absolute()]
        needer = replace(run, status="pending") if run.version in waiting else run
        for path in paths:
            with suppress(OSError, ValueError):
                yield needer, Path(path).resolve()
                if was := run.record.get("directory"):  # the project may have been moved since
                    yield needer, (run.folder.path / os.path.relpath(path, was)).resolve()


def _sparing(
    removal: Removal, needs: Sequence[tuple[Run, Path]], known: Sequence[Run], gone: Collection[str]
) -> Removal:
    run, files, remark = removal.run, removal.files, removal.remark
    if not files:
        return removal
    home = run.folder.path.resolve()
    for other, path in needs:
        is_inside = path.parts[: len(home.parts)] == home.parts
        if other.name == run.name or not (is_inside or (run.is_member and path == home.parent)):
            continue
        inside = run.folder.path / path.relative_to(home) if is_inside else run.folder.path
        step = _step_of(run, inside if inside.suffix else inside / "state.json")
        needed = [f for f in files if removal.is_whole or (step and _step_of(run, f) == step)]
        if needed and other.is_finished:
            remark = f"{other.name} started from it, and cannot be forked or trained again without"
        elif needed:
            what = "it" if removal.is_whole else f"step {step:,}"
            rest = [f for f in files if f not in needed and _step_of(run, f) is not None]
            files, remark = rest, f"{other.name} needs {what}"
            if not files:
                break
    if files and removal.is_whole and run.is_member and not run.successor:
        others = (each for each in known if each.version == run.version and each.record)
        if any(each.name not in gone for each in others):
            # Were it pending, the name of its experiment might come to mean an older version.
            if run.fold is not None and run.status == "failed":
                files, remark = (), "the other folds would count as an unfinished experiment"
            remark = remark or "its experiment will list it as pending"
    return replace(removal, files=files, remark=remark)
