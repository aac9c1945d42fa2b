"""The program of each further process that `devices` starts."""

import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import cloudpickle

from stoker.errors import Interrupted, StokerError, Terminated, TrainingError


def follow(meeting: Path, size: int, rank: int) -> None:
    sys.path[:], message = cloudpickle.loads((meeting / "job").read_bytes())
    from stoker.experiment.books import Books
    from stoker.experiment.launch import join
    from stoker.experiment.session import Shelf, run_session

    job = cloudpickle.loads(message)
    del message
    (meeting / f"ready-{rank}").touch()
    run_session(job, Books(), join(job, meeting, rank, size), Shelf())


def _end_with_leader() -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the first process is gone, however it went
    os._exit(1)


def main(folder: str, size: str, rank: str) -> None:
    threading.Thread(target=_end_with_leader, daemon=True).start()
    for name in (
        "SIGTERM",
        "SIGUSR1",
    ):  # between the loop's own handlers, the first process decides
        signal.signal(getattr(signal, name), signal.SIG_IGN)
    try:
        follow(Path(folder), int(size), int(rank))
    except (Interrupted, Terminated):
        pass
    except BaseException as error:
        failure = TrainingError(f"process {rank} failed:\n{traceback.format_exc().strip()}")
        draft = Path(folder, f".error-{rank}")
        draft.write_bytes(cloudpickle.dumps(error if isinstance(error, StokerError) else failure))
        draft.rename(Path(folder, f"error-{rank}"))
        os._exit(1)  # at once: closing the connections is what tells the others
    sys.stdout.flush()
    time.sleep(3600)  # the first process may still be saving, and ends this one when it is done


if __name__ == "__main__":
    main(*sys.argv[1:])
