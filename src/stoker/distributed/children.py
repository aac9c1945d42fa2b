"""Processes that run one of Stoker's modules, and never outlive the one that started them."""

import os
import subprocess
import sys
import threading
from collections.abc import Callable

from stoker.distributed.copies import Copy


def start_child(module: str, *arguments: object) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", module, *map(str, arguments)],
        env=inherited_variables(),
        stdin=subprocess.PIPE,
        stdout=sys.__stderr__,  # what the user's code prints there is not part of the result
        start_new_session=True,  # so that Ctrl-C reaches the parent alone
    )


def inherited_variables() -> dict[str, str]:
    """With them, a child imports what this process would."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def end_child(child: subprocess.Popen[bytes] | Copy) -> None:
    assert child.stdin is not None
    child.kill()
    child.wait()
    child.stdin.close()


def how_it_ended(status: int) -> str:
    return f"was killed by signal {-status}" if status < 0 else f"exited with {status}"


def end_with_parent(tidy_up: Callable[[], object]) -> None:
    """The parent holds the other end of standard input, and writes nothing to it."""

    def wait() -> None:
        os.read(sys.stdin.fileno(), 1)
        tidy_up()
        os._exit(1)

    threading.Thread(target=wait, daemon=True).start()
