"""One run's metric log on its way to one tracker, which gets each name at each step once."""

import math
import os
import re
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock
from ruamel.yaml import YAML

from stoker.io.files import digest_text, write_json
from stoker.runs.folder import RunFolder, read_json
from stoker.runs.listing import as_scores
from stoker.runs.media import MEDIA_FILE
from stoker.runs.metric_log import Row, parse_row

_BATCH = 500  # values
_SECRET_NAME = re.compile(r"(?i)(key|token|secret|password|credentials?)(_id)?$")
_IN_ADDRESS = re.compile(r"(?<=://)\S*@|(?<=\?)\S+=\S+|(?<=Basic )\S+|(?<=Bearer )\S+")


@dataclass(frozen=True)
class Point:
    name: str
    step: int
    value: float | Path
    """A number, or a file of `media`."""


@dataclass(frozen=True)
class Tracked:
    """A run, as a tracker is told of it."""

    folder: RunFolder
    options: Mapping[str, Any]
    name: str
    project: str
    parameters: Mapping[str, Any]
    """The config, by dotted keys."""
    tags: Mapping[str, str]
    resumed_at: int | None
    """The step that its log has just been cut back to."""


class Tracker(ABC):
    """Opens the run's record, or continues it. `state` is kept in the run's folder. It has the
    record's `id`, and under `sent` the last step of each name, which a tracker may correct."""

    can_rewind: ClassVar[bool] = False

    def __init__(self, run: Tracked, state: dict[str, Any]) -> None:
        self.run, self.state = run, state

    @staticmethod
    def destination(options: Mapping[str, Any]) -> str:
        """Another one needs another record."""
        return ""

    @staticmethod
    def spell(name: str) -> str:
        return name

    @abstractmethod
    def send(self, points: Sequence[Point]) -> None: ...

    @abstractmethod
    def close(self, status: str) -> None: ...

    def abandon(self) -> None:  # noqa: B027
        """After a failure."""


class Feed:
    def __init__(self, kind: type[Tracker], file: Path, request: Mapping[str, Any]) -> None:
        self._kind, self._file, self._request = kind, file, request
        self._folder = RunFolder(Path(request["folder"]))
        self._tracker: Tracker | None = None
        self._held = ExitStack()
        self._offset = 0

    def advance(self, *, is_over: bool, progress: Callable[[], None]) -> None:
        """Sends what is new. After an error, the next call opens the record again."""
        try:
            if self._tracker or self._open(is_over):
                progress()
                self._send(is_over, progress)
        except Exception:
            tracker, self._tracker = self._tracker, None
            if tracker:
                with suppress(Exception):
                    tracker.abandon()
            raise
        finally:
            if is_over or self._tracker is None:
                self._held.close()

    def _open(self, is_over: bool) -> bool:
        """False where the tracker has it all, which takes no word with the tracker."""
        self._file.parent.mkdir(exist_ok=True)
        # The sender of a run that was killed may still be at work.
        self._held.enter_context(FileLock(self._file.with_suffix(".lock")))
        record, options = self._folder.read(), self._request["options"]
        # A run that begins anew in the same folder, from other weights, is another run.
        facts = [record.get("started"), record.get("start"), self._kind.destination(options)]
        key, state = digest_text(_IN_ADDRESS.sub("", repr(facts))), None
        with suppress(OSError):
            state = read_json(self._file)
        if not (isinstance(state, dict) and state.get("key") == key):
            state = {"key": key, "id": uuid.uuid4().hex, "sent": {}}
            write_json(self._file, state)
        if state.pop("closed", None) == self._ending() and is_over:
            return False
        self._offset, self._tracker = 0, self._kind(self._describe(record), state)
        write_json(self._file, state)
        return True

    def _send(self, is_over: bool, progress: Callable[[], None]) -> None:
        assert self._tracker is not None
        tracker, state = self._tracker, self._tracker.state
        sent, ending = state["sent"], self._ending()  # first, as the log may grow meanwhile
        for batch in self._batches(is_over and ending[0] not in ("interrupted", "pruned")):
            named = {(tracker.spell(each.name), each.step): each.value for each in batch}
            if new := [Point(*at, v) for at, v in named.items() if at[1] > sent.get(at[0], -1)]:
                tracker.send(new)
                sent |= {each.name: each.step for each in new}
                write_json(self._file, state)
            progress()
        if is_over:
            tracker.close(ending[0])
            write_json(self._file, state | {"closed": ending})

    def _batches(self, has_ended: bool) -> Iterator[list[Point]]:
        record, batch = self._folder.read(), list[Point]()
        # An inexact run would log other values after a kill, so its rows wait for a checkpoint.
        is_settled = has_ended or record["exact"] or self._kind.can_rewind
        last_step = math.inf if is_settled else self._folder.saved_step()
        with self._folder.metrics.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                if row := parse_row(line):
                    # The test data is scored again if a callback then changes the model.
                    if row["step"] > last_step or (row.get("split") == "test" and not has_ended):
                        break
                    if len(batch) >= _BATCH and row["step"] > batch[-1].step:
                        yield batch
                        batch = []
                    batch += self._points(row)
                self._offset += len(line)
        if has_ended and record["status"] == "finished":
            for split in record["metrics"].keys() - {"test"}:
                chosen = as_scores(record["metrics"][split]).items()
                batch += [Point(f"best/{split}/{k}", record["steps"], v) for k, v in chosen]
        yield batch

    def _points(self, row: Row) -> Iterator[Point]:
        split, step = row.get("split"), int(row["step"])
        for section, key in ((split, "metrics"), ("system", "system")):
            for name, value in as_scores(row.get(key, {})).items():
                yield Point(f"{section}/{name}", step, value)
        for name, file in row.get("media", {}).items():
            path = self._folder.path.resolve() / file
            if MEDIA_FILE.fullmatch(file) and path.is_file() and path.resolve() == path:
                yield Point(f"{split}/{name}", step, path)

    def _ending(self) -> list[Any]:
        status = self._folder.read()["status"]
        return [
            "interrupted" if status == "running" else status,
            self._folder.metrics.stat().st_size,
        ]

    def _describe(self, record: Mapping[str, Any]) -> Tracked:
        config = YAML(typ="safe", pure=True).load(self._folder.config)
        settings = {k: v for k, v in config.items() if k not in ("callbacks", "trackers")}
        autos = {key: value for key, value in record["auto"].items() if key != "stack"}
        path = self._folder.path.resolve()
        group, *name = path.parts[-3:] if record["member"] else ("stoker", path.name)
        tags = {
            "directory": str(path),
            "git_commit": record.get("git_commit"),
            "parent": (record["parent"] or {}).get("directory"),
        }
        return Tracked(
            self._folder,
            self._request["options"],
            "/".join(name),
            group,
            dict(_flat(settings | {"auto": autos})),
            {key: value for key, value in tags.items() if value},
            self._request["resumed_at"],
        )


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + str(key), without_secrets(value) if isinstance(value, str) else value


def without_secrets(text: str) -> str:
    """Less the environment's keys and passwords, and whatever an address or a header carries."""
    secrets = [v for name, v in os.environ.items() if _SECRET_NAME.search(name) and len(v) > 5]
    for address in os.environ.values():
        secrets += re.findall(r"://[^:/\s]*:(\S+)@", address)
    for secret in sorted(secrets, key=len, reverse=True):
        text = text.replace(secret, "***")
    return _IN_ADDRESS.sub("***", text)
