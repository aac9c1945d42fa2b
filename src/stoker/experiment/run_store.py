"""Where a run keeps its record, metric log and checkpoints: in a folder or in memory."""

import getpass
import logging
import os
import shutil
import socket
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from time import monotonic
from typing import Any, Self

from stoker.config.writing import config_yaml
from stoker.errors import ConfigError, StokerError, StorageError, Terminated, TrainingError
from stoker.experiment.console import logging_to
from stoker.experiment.hardware import git_commit
from stoker.experiment.result import Result
from stoker.experiment.saved_state import read_inputs, read_preparation, write_preparation
from stoker.identity.identify import check_unedited, code_named_by, data_fingerprint
from stoker.identity.job import Job
from stoker.identity.matching import OwnCodeIdentity
from stoker.identity.trust import trust
from stoker.io.files import replacing, sync, write_table, write_text, writing
from stoker.runs.folder import FORMAT, Record, RunFolder
from stoker.runs.identity import DIGEST, MEMBER_KEYS, PARENT, Identity, digest_of
from stoker.runs.media import copy_media
from stoker.runs.metric_log import MemoryLog, MetricLog
from stoker.runs.place import Choice, own
from stoker.runs.remote.lease import Lease
from stoker.runs.remote.mirror import fetch, refresh_versions
from stoker.state.store import CheckpointStore, MemoryStore, Store
from stoker.state.weights import save_weights
from stoker.tasks.family import Preparation

_FIXED = {
    "batch_size": "the step would no longer say which samples have been seen",
    "drop_last": "the step would no longer say which samples have been seen",
    "seed": "the weights would still be those that the old seed began",
    "data": "samples that were trained on could end up held out",
    "weights": "the checkpoint's weights would replace them",
}
_INHERITED = ("exact", "inexact_because", "versions", "hardware", "steps_per_epoch")


@dataclass(frozen=True)
class Fork:
    """A new run that goes on from another's newest checkpoint."""

    parent: RunFolder
    record: Record
    """The parent's."""
    changes: Mapping[str, str]
    step: int
    checksum: str | None

    @classmethod
    def needed(cls, parent: RunFolder, record: Record, changes: Mapping[str, str]) -> Self | None:
        """None where nothing that decides the result has changed."""
        if not changes:
            return None
        check_forkable(changes)
        store = CheckpointStore(parent.checkpoints)
        if (step := store.newest_step()) is not None:
            return cls(parent, record, changes, step, store.checksum(step))
        if record["status"] == "finished":
            raise StorageError(
                f"{parent.path} has no checkpoint left. Start from it with `weights`."
            )
        return cls(parent, record, changes, 0, None)

    def identity(self, own: Identity) -> Identity:
        setting = {k: v for k, v in self.record["identity"].items() if k not in MEMBER_KEYS}
        lineage = {PARENT: DIGEST + digest_of(setting)}
        return replace(own.with_parts(lineage), fork_point=self.checksum)

    def entries(self) -> dict[str, Any]:
        """For the fork's own record. It trains alone, even where its parent was in a stack."""
        inherited = {key: self.record[key] for key in _INHERITED if key in self.record}
        autos = unchanged_autos(self.record, ["stack", *self.changes])
        parent = {"directory": str(self.parent.path.resolve()), "step": self.step}
        parent |= {"checksum": self.checksum, "changes": list(self.changes.values())}
        return (inherited if self.step else {}) | {"auto": autos, "parent": parent}

    def __str__(self) -> str:
        changes = "; ".join(self.changes.values())
        return f"A fork of {self.parent.path} at step {self.step:,}: {changes}."


def unchanged_autos(record: Record, changes: Collection[str]) -> dict[str, Any]:
    """A section that a fork gives other keys is laid over its default anew."""
    sections = {key.partition(".")[0] for key in changes}
    return {key: value for key, value in record["auto"].items() if key not in sections}


def check_forkable(changes: Mapping[str, str]) -> None:
    """`changes` holds a phrase for each dotted key."""
    for key, phrase in changes.items():
        if (reason := _FIXED.get(key.partition(".")[0])) and not key.endswith(".py"):
            raise ConfigError(
                f"cannot resume with this change ({phrase}): {reason}. "
                "Train a new run that starts from this one's `weights`."
            )


_RENEWED = ("format", "status", "error", "owner", "callbacks", "code")
"""The entries of the record that each start writes anew."""
_OF_THE_START = ("identity", "start", "reads", "left")

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Past:
    """What earlier work decided, and this run goes on with."""

    finished: Result | None = None
    preparation: Preparation | None = None
    autos: dict[str, Any] = field(default_factory=dict)
    is_used: bool = False
    """Whether the live objects are as that work left them."""
    redrawn: Collection[str] = ()
    """The tensors that a script with no seed has drawn anew since."""


class RunStore:
    """Keeps a run in memory. This is all that the processes after the first need, too."""

    folder: RunFolder | None = None

    def __init__(self) -> None:
        self.log: MemoryLog | MetricLog = MemoryLog()
        self.checkpoints: Store = MemoryStore()
        self.record: Record = _blank_record()
        self.is_fork = False
        """Whether the state to start from was reached under other settings."""
        self.reused: Result | None = None
        self.error: Exception | None = None

    @property
    def directory(self) -> Path | None:
        return self.folder.path if self.folder else None

    def look(self, job: Job, identity: Identity) -> Past:
        return Past(autos=self.record["auto"], is_used=True)

    @contextmanager
    def opened(self, job: Job, preparation: Preparation) -> Iterator[None]:
        yield

    def starting_state(self, built: Collection[Any] = (), in_place: bool = False) -> Any | None:
        """`built` has the run's tensors as they are now."""
        return self.checkpoints.newest(built)

    def update(self, **entries: Any) -> None:
        self.record |= entries

    def inexact(self, reason: str) -> None:
        if reason not in self.record["inexact_because"]:
            log.warning("This run is not exact: %s.", reason)
            self.update(exact=False, inexact_because=[*self.record["inexact_because"], reason])

    def describe_model(self, text: str) -> None:
        pass

    def keep(
        self, weights: Mapping[str, Any], attributes: Any, predictions: Mapping[str, Any]
    ) -> None:
        pass

    def outcome(self) -> Result | None:
        """None if the run has not been taken up."""
        if self.reused or self.record["status"] == "running":
            return self.reused
        return replace(self.result(), error=self.error)

    def result(self) -> Result:
        rows = tuple(self.log.rows) if isinstance(self.log, MemoryLog) else ()
        return Result.of(self.folder, self.record, rows=rows)


class FolderRunStore(RunStore):
    folder: RunFolder
    checkpoints: CheckpointStore
    _lease: Lease | None

    def look(self, job: Job, identity: Identity) -> Past:
        """Finds the run's folder, and writes nothing yet: bad data should leave none behind."""
        assert job.place is not None
        self._fork, self._identity = None, identity
        refresh_versions(job.place.base)
        if job.parent:
            fetch(job.parent.path, checkpoints=True)
            resumed, changes = identity.resuming(job.parent, parents := job.parent.read())
            self._fork = Fork.needed(job.parent, parents, changes)
            self._identity = self._fork.identity(resumed) if self._fork else resumed
        self._in_place = None if self._fork else job.parent
        choice = self._choose(job)
        self.folder = folder = choice.folder
        record = choice.record and folder.read()  # found by its identity, it needs all entries now
        if record and choice.is_finished:
            return Past(finished=Result.of(folder, record, reused=True))
        if record and job.rung and _has_been_tried(record, job.rung):
            error = TrainingError(record["error"]) if record["status"] == "failed" else None
            return Past(finished=Result.of(folder, record, reused=True, error=error))
        if record:
            fetch(folder.path, checkpoints=True)
        past, source = Past(autos=record["auto"] if record else {}), folder
        if record and _has_preparation(folder, record):
            past = Past(None, _preparation(folder, job), record["auto"])
        elif self._fork and self._fork.parent.inputs.exists():
            source, autos = self._fork.parent, (record or self._fork.entries())["auto"]
            past = Past(None, _preparation(source, job), autos)
        if not (isinstance(identity, OwnCodeIdentity) and source.saved_step() and past.autos):
            return past
        found = identity.match(source, source.read(), keeps_weights=job.parent is not None)
        if found.redrawn and identity.start.is_live and not job.parent:
            log.info("The model's new random start gives way to the run in %s.", source.path)
        return replace(past, is_used=found.is_used, redrawn=found.redrawn)

    @contextmanager
    def opened(self, job: Job, preparation: Preparation) -> Iterator[None]:
        assert job.place is not None
        check_unedited(job.sources, self._identity)
        first = self._first_record(job) | {"held_out": preparation.held_out()}
        with ExitStack() as held:
            if self._in_place:
                lease = held.enter_context(own(self._in_place))
                choice = replace(self._choose(job), lease=lease)
            else:
                claim = job.place.claim(self._identity, first, restart=job.restart)
                choice = held.enter_context(claim)
            self.folder = folder = choice.folder
            self.record, self._lease = choice.record or first, choice.lease
            self._opened, self._seconds = monotonic(), self.record["seconds"]
            held.enter_context(self._recording_the_end())
            folder.set_aside_damage(self.record)
            self.record["checksums"] = {}  # so that a kill leaves none that is out of date
            if self.record.pop("rung", None):
                self.record["metrics"] = {}
            self.record.pop("diverged", None)
            renewed = {key: first[key] for key in _RENEWED}
            if not folder.saved_step():
                renewed |= {key: first[key] for key in _OF_THE_START}
            self.record |= renewed | {"directory": str(folder.path.resolve())}
            if choice.record:  # a new one has just been written
                self.update()
            with writing(folder.path):
                held.enter_context(logging_to(folder.log))
            if choice.record is None and (news := self._fork or choice.why_new):
                log.info("%s", news)
            self._write_setup(job, preparation)
            self.log = held.enter_context(closing(MetricLog(folder.metrics)))
            keep = job.config.checkpoint.keep
            self.checkpoints = CheckpointStore(folder.checkpoints, None if keep == "all" else keep)
            self.checkpoints.on_commit = self._push
            self._push()
            yield

    def starting_state(self, built: Collection[Any] = (), in_place: bool = False) -> Any | None:
        state, parent = self.checkpoints.newest(built, in_place=in_place), self.record["parent"]
        if state is None and parent and parent["step"]:
            source, self.is_fork = RunFolder(Path(parent["directory"])), True
            fetch(source.path, checkpoints=True)
            parents = CheckpointStore(source.checkpoints)
            state = parents.load(parent["step"], parent["checksum"], built, in_place=in_place)
            self.checkpoints.frozen.expect_as(parents.frozen)
            if not source.is_intact(source.metrics, source.peek() or {}):
                log.warning("%s is damaged, so rows may be missing or wrong.", source.metrics)
            with writing(self.folder.metrics):
                if source.metrics.is_file():
                    shutil.copyfile(source.metrics, self.folder.metrics)
                    copy_media(source, self.folder)
                if source.summary.exists():
                    shutil.copyfile(source.summary, self.folder.summary)
        if state is None:
            self.log.load_state_dict(0)
        return state

    def update(self, **entries: Any) -> None:
        if entries.get("status") == "finished":  # first, as a finished run is not opened again
            self.checkpoints.rely_on([self.folder.weights, self.folder.attributes])
        if entries.get("status") == "failed" and isinstance(self.error, TrainingError):
            entries["diverged"] = True
        self.record |= entries | {"seconds": round(self._seconds + monotonic() - self._opened, 3)}
        self.folder.write(self.record)
        if "hardware" in entries:  # the record is now as it stays until the end
            self._push()

    def describe_model(self, text: str) -> None:
        write_text(self.folder.summary, text)

    def keep(
        self, weights: Mapping[str, Any], attributes: Any, predictions: Mapping[str, Any]
    ) -> None:
        if attributes:
            save_weights({"changes": attributes}, self.folder.attributes)
        save_weights(weights, self.folder.weights)
        for split, table in predictions.items():
            path = self.folder.predictions(split)
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            if isinstance(table, bytes):
                with replacing(path.with_name(split)) as draft:
                    draft.write_bytes(table)
            else:
                write_table(table, path)
        with writing(self.folder.path):
            sync(self.folder.path)  # on the disk before the record says that they are
        self.record["checksums"] = self.folder.checksums(finished=True)

    def _push(self) -> None:
        if self._lease:
            self._lease.push()

    def _choose(self, job: Job) -> Choice:
        assert job.place is not None
        if self._in_place:
            return Choice(self._in_place, self._in_place.read())
        return job.place.choose(self._identity, restart=job.restart)

    def _first_record(self, job: Job) -> Record:
        assert job.place is not None
        own = {
            "format": FORMAT,
            "member": job.place.member,
            "parent": None,
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "owner": {"pid": os.getpid(), "host": socket.gethostname(), "user": _user()},
            "git_commit": git_commit(next(iter(job.sources.paths), Path.cwd()), job.asked_at),
            "data_fingerprint": data_fingerprint(self._identity),
            "identity": dict(self._identity.parts),
            "callbacks": self._identity.callbacks,
            "code": job.sources.to_json(),
            "start": getattr(self._identity, "start_digest", None),
            "reads": {},
            "left": None,
        }
        return _blank_record() | own | job.inherited | (self._fork.entries() if self._fork else {})

    def _write_setup(self, job: Job, preparation: Preparation) -> None:
        job.sources.copy_to(self.folder.code)
        write_text(self.folder.config, config_yaml(job.config))
        write_preparation(self.folder, preparation)
        self.record["checksums"] = self.folder.checksums(finished=False)
        if code_named_by(job.config):
            trust(self.folder, self.record)

    @contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt | Terminated)
            cause = str(error) if isinstance(error, StokerError) else repr(error)
            steps = self.folder.saved_step()
            if self.record["status"] not in ("finished", "pruned"):
                self.error = error if isinstance(error, TrainingError) else self.error
                with suppress(StorageError):  # the error in hand matters more
                    status = "interrupted" if stopped else "failed"
                    self.update(status=status, steps=steps, error=None if stopped else cause)
            raise


def _has_been_tried(record: Record, rung: float) -> bool:
    """Whether a trial that is not finished has come this far, or would only diverge again."""
    if record["status"] == "failed":
        return bool(record.get("diverged"))
    return bool(record["status"] == "pruned" and record.get("rung", 0) >= rung)


def _has_preparation(folder: RunFolder, record: Record) -> bool:
    files = (folder.inputs, folder.samples)
    return folder.inputs.exists() and all(folder.is_intact(file, record) for file in files)


def _preparation(folder: RunFolder, job: Job) -> Preparation:
    return read_preparation(folder, read_inputs(folder, job.config))


def _blank_record() -> Record:
    return {
        "status": "running",
        "error": None,
        "steps": 0,
        "best_step": None,
        "stopped_by": None,
        "metrics": {},
        "seconds": 0.0,
        "exact": True,
        "inexact_because": [],
        "auto": {},
    }


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number with no name
        return "an unnamed user"
