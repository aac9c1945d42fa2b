"""The program of each further process that `devices` starts."""

import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from stoker.distributed.children import end_with_parent
from stoker.engine.signals import stop_signals
from stoker.errors import Terminated

# For the first process to see which one failed, or for this one to see that the first did.
_LINGER_SECONDS = 0.5


def follow(meeting: Path, rank: int, size: int) -> None:
    import torch

    from stoker.distributed.launch import join, leave, meeting_store, reporting_failure
    from stoker.distributed.world import LostProcess
    from stoker.experiment.data_cache import DataCache
    from stoker.experiment.run import run
    from stoker.experiment.run_store import RunStore

    store = meeting_store(meeting)
    try:
        with suppress(KeyboardInterrupt, Terminated), reporting_failure(store, rank):
            job = torch.load(meeting / "job", map_location="cpu", weights_only=False, mmap=True)
            store.add("ready", 1)
            run([job], [RunStore()], join(job, store, rank, size, lambda: None), DataCache())
    except Exception as error:
        if isinstance(error, LostProcess):
            time.sleep(_LINGER_SECONDS)
        sys.stdout.flush()
        os._exit(1)  # at once: closing the connections is what tells the others
    leave(store)


def main(folder: str, rank: str, size: str) -> None:
    # The folder may hold a copy of the data.
    end_with_parent(lambda: shutil.rmtree(folder, ignore_errors=True))
    for number in stop_signals():
        signal.signal(number, signal.SIG_IGN)  # outside the loop, the first process decides
    follow(Path(folder), int(rank), int(size))
    sys.stdout.flush()
    os._exit(0)  # the first process is waiting, and unloading torch takes a second


if __name__ == "__main__":
    main(*sys.argv[1:])
