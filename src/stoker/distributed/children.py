"""Processes that run one of Stoker's modules, and never outlive the one that started them."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress


def start_child(module: str, *arguments: object) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.PIPE,
        stdout=sys.__stderr__,  # what the user's code prints there is not part of the result
        start_new_session=True,  # so that Ctrl-C reaches the parent alone
    )


def ask_to_stop(child: subprocess.Popen[bytes]) -> None:
    """Through its input: on Windows, a signal that is sent to a process just ends it."""
    assert child.stdin is not None
    with suppress(OSError):  # it has ended
        os.write(child.stdin.fileno(), b"\n")


def end_child(child: subprocess.Popen[bytes]) -> None:
    assert child.stdin is not None
    child.kill()
    child.wait()
    child.stdin.close()


def end_with_parent(tidy_up: Callable[[], object] = lambda: None) -> None:
    """The parent holds the other end of standard input, and writes only in `ask_to_stop`."""

    def wait() -> None:
        while os.read(sys.stdin.fileno(), 1):
            signal.raise_signal(signal.SIGTERM)
        tidy_up()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
