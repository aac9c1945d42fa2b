"""The program of a worker, which trains the groups of runs that its pool sends.

Messages come on standard input and leave on standard output. Each that it sends is a tuple:

    "ready", objection      once, when it has taken on the pool's conditions
    "stdout" or "stderr", line
    "begun", index, start   for each job of the group that claims its folder, and again to train
    "ended", results, error the error is what cut the group short, as a signal does
    "refused", reason       in place of that, if the group cannot be unpacked
    "unshared", reason      or if this machine does not have the runs folder
"""

import gc
import io
import os
import pickle
import signal
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from functools import partial
from queue import SimpleQueue
from typing import Any

import cloudpickle

from stoker.engine.signals import raising_on_signals
from stoker.errors import Terminated, TrainingError


class _Channel:
    """Takes over both streams, so that nothing that a run reads or prints can get in between."""

    def __init__(self) -> None:
        self.inbox: SimpleQueue[bytes | None] = SimpleQueue()
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        self._sending = threading.RLock()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        threading.Thread(target=self._listen, daemon=True).start()

    def send(self, *message: Any) -> None:
        whole = pickle.dumps(cloudpickle.dumps(message))
        with self._sending:
            self._output.write(whole)
            self._output.flush()

    def _listen(self) -> None:
        with suppress(EOFError, OSError, pickle.UnpicklingError):
            while True:
                if isinstance(message := pickle.load(self._input), int):
                    signal.raise_signal(message)
                else:
                    self.inbox.put(message)
        os._exit(1)  # the parent has died, and the command that follows will want the locks


class _Lines(io.TextIOBase):
    """Whole lines, so that those of several workers do not run into each other."""

    def __init__(self, channel: _Channel, stream: str) -> None:
        self._channel, self._stream, self._process, self._rest = channel, stream, os.getpid(), ""

    def fileno(self) -> int:
        return 2

    def write(self, text: str) -> int:
        if os.getpid() != self._process:  # a forked child, which loads data
            return os.write(2, text.encode(errors="replace"))
        *lines, self._rest = (self._rest + text).split("\n")
        for line in lines:
            self._channel.send(self._stream, line)
        return len(text)


def _serve(channel: _Channel) -> None:
    gc.disable()  # it would walk torch's lasting objects over and over
    from stoker.experiment.console import speaking
    from stoker.experiment.group import Group
    from stoker.experiment.packing import unpack, why_not_shared
    from stoker.experiment.runner import Runner

    gc.freeze()
    gc.enable()
    conditions = pickle.loads(channel.inbox.get() or b"")
    channel.send("ready", conditions.adopt())
    sys.stdout, sys.stderr = _Lines(channel, "stdout"), _Lines(channel, "stderr")
    held: dict[int, Any] = {}
    with speaking(conditions.verbose), Runner() as runner:
        while parcel := channel.inbox.get():
            try:
                jobs, marks = unpack(parcel, held)
            except Exception as error:
                channel.send("refused", repr(error))
                continue
            if obstacle := why_not_shared(marks):
                channel.send("unshared", obstacle)
                continue
            group, stop = Group(jobs), None
            try:
                runner.train(group, partial(channel.send, "begun"))
            except BaseException as error:
                stop = _portable(error)
            ended = {
                index: replace(result, error=result.error and _portable(result.error))
                for index, result in group.ended.items()
            }
            channel.send("ended", ended, stop)


def _portable(error: BaseException) -> BaseException:
    """Not every exception can be built again from its arguments."""
    with suppress(Exception):
        if str(pickle.loads(cloudpickle.dumps(error))) == str(error):
            return error
    return TrainingError(f"{type(error).__name__}: {error}")


def main() -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without
    with suppress(KeyboardInterrupt, Terminated), raising_on_signals():
        _serve(_Channel())
    os._exit(0)  # the parent is waiting, and unloading torch takes a second


if __name__ == "__main__":
    main()
