"""Fails a test for what the emulated device saw, even where Stoker caught the error."""

import traceback
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import stoker
from stoker.engine.loop import Loop

_SOURCE = str(Path(stoker.__file__).parent)

# The functions that may wait for the device inside a step.
_MAY_WAIT = {
    ("graphs.py", "record"): "a graph is recorded once for each shape",
    ("audit.py", "distance"): "and then tried against the eager step",
    ("precision.py", "accepts"): "fp16 must know whether it overflowed",
    ("step.py", "_update_by_closure"): "LBFGS decides on the host how to go on",
}
_FAULTS = {
    "mixed": "mixes devices",
    "waits": "makes the host wait inside a step",
    "inexact": "has no deterministic form",
}


@contextmanager
def guarded(device, *, waits=None, inexact=None):
    """`waits` and `inexact` are a test's reasons for allowing such kernels."""
    faults, steps, step = set(), [], Loop._step

    def notice(kind, kernel):
        if kind == "waits" and (waits or not steps):
            return
        if kind == "waits" and kernel == "_to_copy" and steps[-1] == "first":
            return  # a constant may be brought to the device once
        if kind == "inexact" and inexact:
            return
        frames = [each for each in traceback.extract_stack() if each.filename.startswith(_SOURCE)]
        if kind == "waits" and any((Path(f.filename).name, f.name) in _MAY_WAIT for f in frames):
            return
        place = f" under {frames[-1].filename}:{frames[-1].lineno}" if frames else ""
        faults.add(f"{kernel} {_FAULTS[kind]}{place}")

    def watched_step(loop, *arguments):
        """A flag and not the stack, since autograd runs the backward pass on another thread."""
        steps.append("later" if hasattr(loop, "has_stepped") else "first")
        loop.has_stepped = True
        try:
            return step(loop, *arguments)
        finally:
            steps.pop()

    with patch.object(device, "notice", notice), patch.object(Loop, "_step", watched_step):
        yield
    assert not faults, "On the emulated device:\n" + "\n".join(sorted(faults))
