"""Worker processes, and the machine that has room for them. No torch."""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Protocol

import psutil

from stoker.distributed.children import end_child, how_it_ended
from stoker.distributed.copies import Copy
from stoker.io.memory import CGROUP, free_memory

_PROGRAM = "stoker.experiment.worker"
_MEMORY_SHARE = 0.8  # of what is to be had, as a run may yet grow


class Worker(Protocol):
    """One thread receives, and any may send or end."""

    def send(self, message: bytes | int | None) -> None:
        """A number is a signal for it to raise, and None asks it to leave."""

    def receive(self) -> bytes | None:
        """Waits for its next message. None once it has gone."""

    def end(self) -> str:
        """Kills it if need be, and says how it ended."""


class Host(Protocol):
    """Where workers run: this machine, or a cluster."""

    is_remote: bool

    def room(self, threads: int) -> int:
        """How many runs of so many threads can train at once with gain."""

    def holds(self) -> float:
        """How many fit into memory."""

    def start(self, number: int, threads: int) -> Worker:
        """No two workers have the same number at once. 0 is for the process that starts them."""

    def close(self) -> None: ...


class Child:
    """A worker on this machine. It ends with this process, which holds its standard input."""

    def __init__(self, variables: Mapping[str, str], copy: Copy | None = None) -> None:
        self._sending = threading.Lock()
        self._process = copy or subprocess.Popen(
            [sys.executable, "-P", "-m", _PROGRAM],
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # so that Ctrl-C reaches the parent alone
        )
        self.pid = self._process.pid

    def send(self, message: bytes | int | None) -> None:
        assert self._process.stdin is not None
        with self._sending, suppress(OSError, ValueError):  # it has gone, as `receive` will say
            pickle.dump(message, self._process.stdin)
            self._process.stdin.flush()

    def receive(self) -> bytes | None:
        assert self._process.stdout is not None
        try:
            message: bytes = pickle.load(self._process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self._process.stdout.close()
            return None
        return message

    def end(self) -> str:
        with suppress(OSError):
            end_child(self._process)
        return how_it_ended(self._process.returncode or 0)


class ThisMachine:
    is_remote = False

    def __init__(self, cores: int, gpus: Sequence[int], variables: Mapping[str, str]) -> None:
        """With `gpus`, each run has one of them to itself."""
        self._cores, self._gpus, self._variables = min(cores, _core_quota()), gpus, variables
        self._processes = {0: psutil.Process()}
        self._copies: set[psutil.Process] = set()
        self._peak = 1

    def room(self, threads: int) -> int:
        return len(self._gpus) or max(self._cores // threads, 1)

    def holds(self) -> float:
        """Any run may come to need what the largest has. Much of a copy's is this process's."""
        sizes = {}
        for process in list(self._processes.values()):
            with suppress(psutil.Error):
                sizes[process] = process.memory_info().rss
        self._peak = max(self._peak, *sizes.values())
        own = sum(size for process, size in sizes.items() if process not in self._copies)
        return (free_memory() + own) * _MEMORY_SHARE // self._peak

    def start(self, number: int, threads: int) -> Worker:
        variables = dict(self._variables)
        if self._gpus:
            gpu = self._gpus[number % len(self._gpus)]
            visible = variables.get("CUDA_VISIBLE_DEVICES")
            variables["CUDA_VISIBLE_DEVICES"] = visible.split(",")[gpu] if visible else str(gpu)
        return self._watched(number, Child(variables))

    def copy(self, number: int) -> Worker:
        """In place of `start`, where this process `can_be_copied`."""
        child = self._watched(number, Child({}, Copy(import_module(_PROGRAM).main)))
        self._copies.update(each for each in self._processes.values() if each.pid == child.pid)
        return child

    def _watched(self, number: int, child: Child) -> Child:
        with suppress(psutil.Error, OSError):
            self._processes[number] = psutil.Process(child.pid)
            # Where memory does run out, Linux is to kill a worker, whose runs can be tried again.
            Path(f"/proc/{child.pid}/oom_score_adj").write_text("1000")
        return child

    def close(self) -> None:
        """Its workers are all that it has."""


def _core_quota() -> int:
    """A container may see every core, and have the time of only a few."""
    with suppress(OSError, ValueError):
        quota, period = map(int, (CGROUP / "cpu.max").read_text().split())
        return max(quota // period, 1)
    return os.cpu_count() or 1
