"""Workers that are forked from this process, and so have nothing to import. No torch."""

import gc
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NoReturn

# A run may call these, and would wait for ever for threads of theirs that a copy has not.
_WITH_THREADS = ("hf_xet", "obstore", "polars")


def can_be_copied() -> bool:
    """Another thread may hold a lock, which nothing in the copy would release."""
    is_single = threading.enumerate() == [threading.main_thread()]
    return sys.platform == "linux" and is_single and sys.modules.keys().isdisjoint(_WITH_THREADS)


@contextmanager
def collector_spared() -> Iterator[None]:
    """Of the objects that exist now. A walk over them is slow, and copies all their pages."""
    if gc.get_freeze_count():  # the program sees to this itself
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class Copy:
    """Runs `program` with pipes for its standard input and output, as a `Popen` would."""

    def __init__(self, program: Callable[[], object]) -> None:
        (reads, to_it), (from_it, writes) = os.pipe(), os.pipe()
        self.stdin, self.stdout = os.fdopen(to_it, "wb"), os.fdopen(from_it, "rb")
        self.returncode: int | None = None
        self._waiting = threading.Lock()

        def fork() -> int:
            if pid := os.fork():
                return pid
            _become(program, reads, writes, unwanted=(to_it, from_it))

        for stream in (sys.stdout, sys.stderr):  # or the copy might write the same again
            with suppress(AttributeError, OSError, ValueError):
                stream.flush()
        # From a new thread, which is all that the copy has. OpenMP keeps a team for each thread,
        # and this one's would be missing.
        try:
            with warnings.catch_warnings(), ThreadPoolExecutor(1) as thread:
                warnings.filterwarnings("ignore", ".*is multi-threaded", DeprecationWarning)
                self.pid = thread.submit(fork).result()
        finally:
            os.close(reads)
            os.close(writes)

    def kill(self) -> None:
        with self._waiting, suppress(ProcessLookupError):
            if self.returncode is None:  # afterwards the id may be another's
                os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        with self._waiting:
            if self.returncode is None:
                self.returncode = 0  # all that is known, where SIGCHLD is ignored
                with suppress(ChildProcessError):
                    self.returncode = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])


def _become(
    program: Callable[[], object], reads: int, writes: int, unwanted: tuple[int, ...]
) -> NoReturn:
    try:
        os.setsid()  # so that Ctrl-C reaches the parent alone
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads have stayed behind
        signal.set_wakeup_fd(-1)
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
        for each in unwanted:
            os.close(each)
        os.dup2(reads, 0)
        os.dup2(writes, 1)
        os.close(reads)
        os.close(writes)
        program()
    except BaseException:
        os.write(2, traceback.format_exc().encode(errors="replace"))
    finally:
        os._exit(1)
