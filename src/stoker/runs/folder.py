"""The layout of one run's folder, and its record."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stoker.errors import StorageError
from stoker.files import write_json
from stoker.runs.lock import is_held

FORMAT = 1
Record = dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def weights(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def attributes(self) -> Path:
        return self.path / "attributes.safetensors"

    @property
    def inputs(self) -> Path:
        return self.path / "inputs.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def summary(self) -> Path:
        return self.path / "model.txt"

    @property
    def code(self) -> Path:
        return self.path / "code"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    def predictions(self, split: str) -> Path:
        return self.path / "predictions" / f"{split}.csv"

    def pictures(self, split: str) -> list[Path]:
        """Of predictions, where the task draws any."""
        files = self.predictions(split).parent.glob(f"{split}-*")
        return sorted(file for file in files if file.suffix in (".jpg", ".svg"))

    def contents(self) -> list[Path]:
        """What is here under any name that a run writes to. The record comes last."""
        files = (self.config, self.weights, self.inputs, self.metrics, self.log, self.summary)
        folders = (self.code, self.checkpoints, self.path / "predictions")
        return [path for path in (*files, *folders, self.path / "run.json") if path.exists()]

    def saved_step(self) -> int:
        """That of the newest checkpoint, or 0."""
        steps = (path.name.removeprefix("step-") for path in self.checkpoints.glob("step-*"))
        return max(map(int, filter(str.isdecimal, steps)), default=0)

    def read(self) -> Record:
        record: Record = read_json(self.path / "run.json")
        match record:
            case {"format": int(version)} if version > FORMAT:
                raise StorageError(
                    f"{self.path} was written by a newer Stoker. Upgrade to open it."
                )
            case {"format": int(), "status": "running", "identity": dict(), "steps": int(steps)}:
                return record | {"steps": max(steps, self.saved_step())}  # saves leave it as it is
            case {"format": int(), "status": str(), "identity": dict()}:
                return record
        raise StorageError(f"{self.path / 'run.json'} is not the record of a Stoker run")

    def peek(self) -> Record | None:
        """The record, or None where there is none that this Stoker can use."""
        try:
            return self.read()
        except StorageError:
            return None

    def write(self, record: Record) -> None:
        write_json(self.path / "run.json", as_json({"format": FORMAT} | record))

    def status(self, record: Record) -> str:
        """A killed run could not say so itself, but its lock died with it."""
        is_orphan = record["status"] == "running" and not is_held(self.path)
        return "interrupted" if is_orphan else str(record["status"])


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise StorageError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from None


def as_json(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, Mapping):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
