"""The process that feeds one tracker, for all the runs of a command.

Each line of its input is a request to follow a run, `over` for all that it follows, or `end`. Each
line of its output is a sign of life, and one that is not empty tells of a failure.
"""

import json
import os
import sys
import threading
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from time import monotonic, sleep

from stoker.runs.trackers.feed import Feed, without_secrets
from stoker.runs.trackers.services import SERVICES

_POLL_SECONDS = 2.0
_RETRY_SECONDS = 30.0
_ORPHAN_SECONDS = 15.0  # for a tracker to answer, once the command has been killed


class Sender:
    def __init__(self, service: str) -> None:
        self._service = service
        self._requests: SimpleQueue[str] = SimpleQueue()
        self._heard = monotonic()
        self._output = os.dup(1)
        os.dup2(2, 1)  # what the libraries print goes nowhere, as it may quote a key

    def serve(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        due: dict[Feed, float] = {}
        over: set[Feed] = set()
        is_last = False
        while not is_last:
            for line in self._take():
                if line in ("over", "end"):
                    over, is_last = set(due), is_last or line == "end"
                else:
                    request = json.loads(line)
                    file = Path(request["folder"], "trackers", f"{self._service}.json")
                    due[Feed(SERVICES[self._service], file, request)] = 0.0
            for feed in [each for each, time in due.items() if is_last or time <= monotonic()]:
                try:
                    feed.advance(is_over=feed in over, progress=self._tell)
                except Exception as error:  # a library's may be of any class
                    reason = without_secrets(f"{type(error).__name__}: {error}")
                    self._tell(" ".join(reason.split())[:300], is_progress=False)
                    due[feed] = monotonic() + _RETRY_SECONDS
                else:
                    if feed in over:
                        del due[feed]

    def _take(self) -> list[str]:
        lines = []
        with suppress(Empty):
            lines.append(self._requests.get(timeout=_POLL_SECONDS))
            sleep(0.05)  # a finished run's `over` follows at once
            while True:
                lines.append(self._requests.get_nowait())
        return lines

    def _listen(self) -> None:
        with open(0, closefd=False) as lines:
            for line in lines:
                self._requests.put(line.strip())
        self._requests.put("end")
        self._heard = monotonic()
        while monotonic() - self._heard < _ORPHAN_SECONDS:
            sleep(1)
        os._exit(1)

    def _tell(self, text: str = "", *, is_progress: bool = True) -> None:
        if is_progress:
            self._heard = monotonic()
        with suppress(OSError):
            os.write(self._output, f"{text}\n".encode(errors="replace"))


if __name__ == "__main__":
    Sender(sys.argv[1]).serve()
