"""A run's books: its record, metric log and checkpoints, in a folder or in memory."""

import getpass
import logging
import os
import shutil
import socket
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path
from time import monotonic
from typing import Any

from stoker.config.components import leaves
from stoker.config.schema import ExperimentConfig
from stoker.config.writing import plain_config, to_yaml
from stoker.errors import StokerError, StorageError, Terminated
from stoker.experiment.console import logging_to
from stoker.experiment.forks import check_forkable
from stoker.experiment.hardware import git_commit
from stoker.experiment.identify import data_fingerprint
from stoker.experiment.plan import Job, references
from stoker.experiment.result import Result
from stoker.files import write_json, write_table, write_text, writing
from stoker.runs.folder import Record, RunFolder, read_json
from stoker.runs.identity import PARENT, Identity, digest_of
from stoker.runs.metric_log import MemoryLog, MetricLog
from stoker.runs.place import Choice, own
from stoker.runs.trust import trust
from stoker.state.store import CheckpointStore, MemoryStore, Store
from stoker.state.weights import save_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Past:
    """What earlier work decided, and this run goes on with."""

    finished: Result | None = None
    inputs: dict[str, Any] | None = None
    autos: dict[str, Any] = field(default_factory=dict)


class Books:
    """Keeps a run in memory. This is all that the processes after the first need, too."""

    folder: RunFolder | None = None

    def __init__(self) -> None:
        self.log: MemoryLog | MetricLog = MemoryLog()
        self.store: Store = MemoryStore()
        self.record: Record = _blank_record()
        self.is_fork = False
        """Whether the state to start from was reached under other settings."""

    @property
    def directory(self) -> Path | None:
        return self.folder.path if self.folder else None

    def look(self, job: Job, identity: Identity) -> Past:
        return Past(autos=self.record["auto"])

    @contextmanager
    def opened(self, job: Job, inputs: Mapping[str, Any]) -> Iterator[None]:
        yield

    def starting_state(self) -> Any | None:
        return self.store.newest()

    def update(self, **entries: Any) -> None:
        self.record |= entries

    def inexact(self, reason: str) -> None:
        if reason not in self.record["inexact_because"]:
            log.warning("This run is not exact: %s.", reason)
            self.update(exact=False, inexact_because=[*self.record["inexact_because"], reason])

    def describe_model(self, text: str) -> None:
        pass

    def keep(self, weights: Mapping[str, Any], predictions: Mapping[str, Any]) -> None:
        pass

    def result(self) -> Result:
        rows = tuple(self.log.rows) if isinstance(self.log, MemoryLog) else ()
        return Result.of(self.folder, self.record, rows=rows)


class FolderBooks(Books):
    folder: RunFolder

    def look(self, job: Job, identity: Identity) -> Past:
        """Finds the run's folder, and writes nothing yet: bad data should leave none behind."""
        self._identity = identity
        self._parent: dict[str, Any] | None = None
        self._in_place = False
        source = job.parent
        if source is not None:
            record = source.read()
            changes = identity.differences(record, [PARENT])
            stopped = record["status"] == "finished" and record["stopped_by"] == "callback"
            self._in_place = not changes and not (
                stopped and record["callbacks"] != identity.callbacks
            )
            if self._in_place:
                self._identity = replace(identity, parts=record["identity"])
            else:
                check_forkable(changes)
                self._fork_from(source, record)
        choice = self._choose(job)
        self.folder = choice.folder
        if choice.record is not None and choice.is_finished:
            return Past(finished=Result.of(choice.folder, choice.record, reused=True))
        source = choice.folder if choice.record and choice.folder.inputs.exists() else source
        if source is None or not source.inputs.exists():
            return Past()
        return Past(None, read_json(source.inputs), source.read()["auto"])

    @contextmanager
    def opened(self, job: Job, inputs: Mapping[str, Any]) -> Iterator[None]:
        assert job.place is not None
        with ExitStack() as held:
            first = self._first_record(job)
            if self._in_place:
                held.enter_context(own(self.folder))
                choice = self._choose(job)
            else:
                choice = held.enter_context(
                    job.place.claim(self._identity, first, restart=job.restart)
                )
            self.folder = folder = choice.folder
            self.record = choice.record or first
            self._opened, self._seconds = monotonic(), self.record["seconds"]
            renewed = {key: first[key] for key in ("status", "owner", "callbacks", "code", "error")}
            self.record |= renewed
            held.enter_context(self._recording_the_end())
            with writing(folder.path):
                held.enter_context(logging_to(folder.log))
            if choice.why_new:
                log.info("A new run, as this one %s.", choice.why_new)
            self._write_setup(job, inputs)
            self.log = held.enter_context(closing(MetricLog(folder.metrics)))
            keep = job.config.checkpoint.keep
            self.store = CheckpointStore(folder.checkpoints, None if keep == "all" else keep)
            yield

    def starting_state(self) -> Any | None:
        state, parent = self.store.newest(), self.record["parent"]
        if state is None and parent and parent["step"]:
            source, self.is_fork = RunFolder(Path(parent["directory"])), True
            state = CheckpointStore(source.checkpoints).load(parent["step"])
            with writing(self.folder.metrics):
                shutil.copyfile(source.metrics, self.folder.metrics)
                if source.summary.exists():
                    shutil.copyfile(source.summary, self.folder.summary)
        if state is None:
            self.log.load_state_dict(0)
        return state

    def update(self, **entries: Any) -> None:
        self.record |= entries | {"seconds": round(self._seconds + monotonic() - self._opened, 3)}
        self.folder.write(self.record)

    def describe_model(self, text: str) -> None:
        write_text(self.folder.summary, text)

    def keep(self, weights: Mapping[str, Any], predictions: Mapping[str, Any]) -> None:
        save_weights(weights, self.folder.weights)
        for split, table in predictions.items():
            path = self.folder.predictions(split)
            with writing(path):
                path.parent.mkdir(exist_ok=True)
            write_table(table, path)

    def _choose(self, job: Job) -> Choice:
        assert job.place is not None
        if job.parent is not None and self._in_place:
            return Choice(job.parent, job.parent.read())
        return job.place.choose(self._identity, restart=job.restart)

    def _fork_from(self, source: RunFolder, record: Record) -> None:
        state = CheckpointStore(source.checkpoints).newest(repair=False)
        if state is None and record["status"] == "finished":
            raise StorageError(
                f"{source.path} has no checkpoint left. Start from it with `weights`."
            )
        step = state["step"] if state else 0
        self._parent = {"directory": str(source.path.resolve()), "step": step}
        lineage = f"step {step} of {digest_of(record['identity'])}"
        self._identity = self._identity.with_parts({PARENT: lineage})

    def _first_record(self, job: Job) -> Record:
        assert job.place is not None
        inherited: Record = {}
        if job.parent is not None and self._parent and self._parent["step"]:
            kept = ("exact", "inexact_because", "versions", "hardware", "steps_per_epoch")
            inherited = {key: value for key, value in job.parent.read().items() if key in kept}
        return _blank_record() | inherited | {
            "member": job.place.member,
            "parent": self._parent,
            "started": datetime.now().astimezone().isoformat(timespec="seconds"),
            "owner": {"pid": os.getpid(), "host": socket.gethostname(), "user": _user()},
            "git_commit": git_commit(next(iter(job.sources.paths), Path.cwd())),
            "data_fingerprint": data_fingerprint(self._identity),
            "identity": dict(self._identity.parts),
            "callbacks": self._identity.callbacks,
            "code": job.sources.to_json(),
        }  # fmt: skip

    def _write_setup(self, job: Job, inputs: Mapping[str, Any]) -> None:
        job.sources.copy_to(self.folder.code)
        write_text(self.folder.config, to_yaml(plain_config(job.config)))
        write_json(self.folder.inputs, inputs)
        if _names_code(job.config):
            trust(self.folder, self.record)

    @contextmanager
    def _recording_the_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            stopped = isinstance(error, KeyboardInterrupt | Terminated)
            cause = str(error) if isinstance(error, StokerError) else repr(error)
            steps = max(CheckpointStore(self.folder.checkpoints).steps(), default=0)
            if self.record["status"] != "finished":
                with suppress(StorageError):  # the error in hand matters more
                    status = "interrupted" if stopped else "failed"
                    self.update(status=status, steps=steps, error=None if stopped else cause)
            raise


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


def _names_code(config: ExperimentConfig) -> bool:
    return bool(references(dict(leaves(config.written()))))


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under a number with no name
        return "an unnamed user"
