"""The command's side of the trackers. It only tells their senders which folders to follow.

So no tracker's library can fail, hang, draw a random number or hold the interpreter in training.
"""

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from time import monotonic
from typing import Self

from stoker.config.components import Component
from stoker.errors import ConfigError, needs_extra

_PATIENCE_SECONDS = 20.0  # at the end, for a tracker that makes no progress
_HASTE_SECONDS = 5.0  # for all of them, after a signal
_DEFAULTS = {
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # a request that is sent again may be stored twice
    "WANDB_ERROR_REPORTING": "false",
}
_OF_ANOTHER_RECORD = ("WANDB_SERVICE", "WANDB_RUN_ID", "WANDB_SWEEP_ID")

log = logging.getLogger(__name__)


def check_trackers(specs: Sequence[Component], *, has_folder: bool) -> None:
    """What no later try could mend is refused before training."""
    names = [spec.type for spec in specs if spec.is_built_in]
    for name in names:
        if names.count(name) > 1:
            raise ConfigError(f"trackers: {name} is named twice")
        if not has_folder:
            raise ConfigError(f"trackers: {name} reads the run's folder, so it needs `directory`")
        with needs_extra(name, f"the {name} tracker"):
            if not ((found := find_spec(name)) and found.origin):  # ./wandb has none
                raise ModuleNotFoundError(name=name)


class Trackers:
    """On leaving, it waits while they catch up."""

    def __init__(self) -> None:
        self._senders: dict[str, _Sender] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        senders, asked = self._senders.values(), monotonic()
        is_signal = kind is not None and not issubclass(kind, Exception)
        try:
            for sender in senders:
                sender.tell("end")
            for sender in senders:
                sender.wait(asked, is_hasty=is_signal)
        finally:
            for sender in senders:
                sender.stop()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Around runs, until their records say how they ended."""
        try:
            yield
        finally:
            for sender in self._senders.values():
                sender.tell("over")

    def follow(self, folder: Path, specs: Sequence[Component], resumed_at: int | None) -> None:
        request = {"folder": str(folder.absolute()), "resumed_at": resumed_at}
        for spec in (each for each in specs if each.is_built_in):
            if spec.type not in self._senders:
                self._senders[spec.type] = _Sender(spec.type)
            self._senders[spec.type].tell(json.dumps(request | {"options": spec.arguments}))


class _Sender:
    def __init__(self, service: str) -> None:
        self._service, self._heard, self._has_warned = service, monotonic(), False
        self._process: subprocess.Popen[bytes] | None = None
        inherited = {k: v for k, v in os.environ.items() if k not in _OF_ANOTHER_RECORD}
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "stoker.runs.trackers.sender", service],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=_DEFAULTS | inherited,
                start_new_session=True,  # Ctrl-C is for the run, whose end is still to be sent
            )
        except OSError as error:
            self._warn(f"cannot be started ({error})")
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def tell(self, line: str) -> None:
        if self._process and self._process.stdin:
            with suppress(OSError):  # it has died, which the listener says
                self._process.stdin.write(f"{line}\n".encode())

    def wait(self, asked: float, *, is_hasty: bool) -> None:
        while self._listener.is_alive():
            patient = max(asked, self._heard) + _PATIENCE_SECONDS
            if monotonic() > (asked + _HASTE_SECONDS if is_hasty else patient):
                self._warn("has not caught up" if is_hasty else "does not answer")
                return
            self._listener.join(0.1)

    def stop(self) -> None:
        if process := self._process:
            self._has_warned = True
            with process:  # which closes the pipes
                process.kill()
                self._listener.join(1)

    def _listen(self) -> None:
        if self._process and self._process.stdout:
            for line in self._process.stdout:
                if reason := line.decode(errors="replace").strip():
                    self._warn(f"failed ({reason})")
                else:
                    self._heard = monotonic()
            if status := self._process.wait():
                self._warn(f"ended with status {status}")

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            log.warning(
                "The %s tracker %s. No run is affected. The same command sends what it lacks.",
                self._service,
                what,
            )
