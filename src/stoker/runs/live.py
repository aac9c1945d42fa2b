"""Where a running run is now. Its record only changes when it starts and ends."""

import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from stoker.runs.listing import Run
from stoker.runs.metric_log import last_entries

_STEP = ".step"
_SECONDS = 1.0


@contextmanager
def telling_steps(steps: Mapping[Path, Callable[[], int]]) -> Iterator[None]:
    """For these run folders. A thread does it, so that a training step has nothing more to do."""
    done, told = threading.Event(), dict[Path, int]()

    def tell() -> None:
        while not done.wait(_SECONDS):
            for folder, read in steps.items():
                if told.get(folder) != (step := read()):
                    with suppress(OSError):
                        (draft := folder / f".partial-{_STEP}").write_text(str(step))
                        draft.replace(folder / _STEP)
                        told[folder] = step

    def forget() -> None:
        for folder in steps:
            with suppress(OSError):
                (folder / _STEP).unlink()

    forget()  # a killed run's
    thread = threading.Thread(target=tell, daemon=True)
    if steps:
        thread.start()
    try:
        yield
    finally:
        done.set()
        if steps:
            thread.join()
        forget()


def as_of_now(run: Run) -> Run:
    """A running run with its step, its time, and the latest scores of each split."""
    if run.status != "running":
        return run
    latest = last_entries(run.folder.metrics)
    steps = [run.number("steps") or 0, *(entry.step for entry in latest.values())]
    seconds = run.number("seconds") or 0
    with suppress(OSError, ValueError):
        seconds += max(time.time() - (run.folder.path / "run.json").stat().st_mtime, 0)
        steps.append(int((run.folder.path / _STEP).read_text()))
    scores = {split: entry.metrics for split, entry in latest.items() if split != "callback"}
    if "train" in scores:  # its rates and norms are no scores
        scores["train"] = {k: v for k, v in scores["train"].items() if k == "loss"}
    now = {"steps": int(max(steps)), "seconds": round(seconds, 3)}
    return replace(run, scores=scores, record=run.record | now)
