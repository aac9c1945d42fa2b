"""Processes that run one of Stoker's modules, and never outlive the one that started them."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable


def start_child(module: str, *arguments: object) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        stdin=subprocess.PIPE,
        stdout=sys.__stderr__,  # what the user's code prints there is not part of the result
        start_new_session=True,  # so that Ctrl-C reaches the parent alone
    )


def end_with_parent(tidy_up: Callable[[], object] = lambda: None) -> threading.Thread:
    """The parent holds the other end of standard input, and never writes to it."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        tidy_up()
        os._exit(1)

    watch = threading.Thread(target=wait, daemon=True)
    watch.start()
    return watch
