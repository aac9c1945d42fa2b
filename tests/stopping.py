"""Stops a job at each of its steps, resumes it, and expects the bytes of the unbroken run.

A feature or a task joins in a few lines:

    def test_ema_stops_anywhere():
        stops_anywhere(fitting(mlp, regression(), valid=0.25, ema=0.9, epochs=2))

    def test_images_stop_anywhere():
        stops_anywhere(training("images.yaml", {"epochs": 2}))

Each step costs two starts of the job, so keep it to about ten steps.
"""

import signal
from pathlib import Path

import pytest
from support import logged, record, weights_bytes

import stoker


class Crash(Exception):
    """Ends a run unsaved, as a kill would."""


class Stopper(stoker.Callback):
    """Calls `how` after step `at`, and notes the step from which each start went on."""

    def __init__(self, at=None, how=None):
        self.at, self.how, self.starts, self.last = at, how, [], 0

    def on_start(self, event):
        self.starts.append(event.step)

    def on_step(self, event):
        self.last = event.step
        if event.step == self.at:
            self.how()


def interrupt():
    signal.raise_signal(signal.SIGINT)


def crash():
    raise Crash


def fitting(build, train, valid=None, test=None, *, live=lambda model: {}, **settings):
    """A job for `Trainer`. `build()` makes the model anew, and `live(model)` more settings."""

    def job(root, callbacks=(), **more):
        model = build()
        given = settings | live(model) | more
        given["callbacks"] = [*given.get("callbacks", ()), *callbacks]
        trainer = stoker.Trainer(model, directory=Path(root, "run"), verbose=0, **given)
        return [trainer.fit(train, valid, test)]

    return job


def training(config, overrides=None):
    """A job for `stoker.train`. Several runs must share their steps, as those of a stack do."""

    def job(root, callbacks=(), **more):
        given = (overrides or {}) | more
        given["callbacks"] = [*given.get("callbacks", ()), *callbacks]
        return stoker.train(config, given, runs=root, verbose=0)

    return job


def stops_anywhere(job, *, save_every=3, root="."):
    """Both by a signal, and by a crash after an older checkpoint. Returns the unbroken results."""
    root, counter = Path(root), Stopper()
    unbroken = job(root / "unbroken", [counter])
    steps = range(1, counter.last + 1)
    assert len(steps) > save_every

    stopper = Stopper(how=interrupt)
    for stopper.at in steps:
        with pytest.raises(KeyboardInterrupt):
            job(root / "signalled", [stopper])
    assert_same_runs(job(root / "signalled", [Stopper()]), unbroken)
    assert stopper.starts == [step - 1 for step in steps]

    stopper, saving = Stopper(how=crash), {"checkpoint": {"every": f"{save_every} steps"}}
    for stopper.at in steps:
        with pytest.raises(Crash):
            job(root / "crashed", [stopper], **saving)
    assert_same_runs(job(root / "crashed", [Stopper()], **saving), unbroken)
    assert stopper.starts == [max(step - 2, 0) // save_every * save_every for step in steps]
    return unbroken


def assert_same_runs(results, expected):
    for result, other in zip(results, expected, strict=True):
        assert_same_run(result.directory, other.directory)


def assert_same_run(directory, expected):
    assert Path(directory).resolve() != Path(expected).resolve()
    assert logged(directory) == logged(expected)
    assert weights_bytes(directory) == weights_bytes(expected)
    assert _predictions(directory) == _predictions(expected)
    for key in ("status", "steps", "best_step", "stopped_by", "metrics", "exact"):
        assert record(directory)[key] == record(expected)[key], key


def _predictions(directory):
    return {file.name: file.read_bytes() for file in Path(directory).glob("predictions/*")}
