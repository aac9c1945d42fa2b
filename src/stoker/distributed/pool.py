"""Shares runs out over several GPUs, with one process for each."""

import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import cloudpickle

from stoker.distributed.children import ask_to_stop, end_child, end_with_parent, start_child
from stoker.engine.signals import StopSignals
from stoker.errors import TrainingError
from stoker.experiment.console import speaking, verbosity
from stoker.experiment.plan import shard
from stoker.experiment.result import Result
from stoker.identity.job import Job

Runner = Callable[[Sequence[Job], list[Result]], None]


def share_out(
    jobs: Sequence[Job], devices: Sequence[str], run: Runner, results: list[Result]
) -> None:
    """Each device gets the same share of the jobs every time, so that a rerun is exact."""
    with tempfile.TemporaryDirectory(prefix="stoker-") as folder, StopSignals() as signals:
        workers = {}
        for number, device in enumerate(devices):
            own = [_on(device, job) for job in shard(jobs, number, len(devices))]
            order = Path(folder, str(number))
            order.write_bytes(cloudpickle.dumps((run, own, verbosity())))
            workers[order] = start_child(__name__, order)
        try:
            _wait(list(workers.values()), signals)
        finally:
            for worker in workers.values():
                end_child(worker)
        reports = [order.with_suffix(".results") for order in workers]
        results += [
            each
            for file in reports
            if file.exists()
            for each in cloudpickle.loads(file.read_bytes())
        ]
        for device, worker in zip(devices, workers.values(), strict=True):
            if worker.returncode and not signals.received:
                raise TrainingError(
                    f"the process for {device} ended with status {worker.returncode}"
                )


def _on(device: str, job: Job) -> Job:
    return replace(job, config=job.config.model_copy(update={"device": device}))


def _wait(workers: list[subprocess.Popen[bytes]], signals: StopSignals) -> None:
    passed_on = False
    while running := [worker for worker in workers if worker.poll() is None]:
        if signals.received and not passed_on:
            passed_on = True
            for worker in running:
                ask_to_stop(worker)
        with suppress(subprocess.TimeoutExpired):
            running[0].wait(0.1)


def _serve(order: Path) -> None:
    end_with_parent()
    run, jobs, verbose = cloudpickle.loads(order.read_bytes())
    results: list[Result] = []
    try:
        with speaking(verbose):
            run(jobs, results)
    finally:
        order.with_suffix(".results").write_bytes(cloudpickle.dumps(results))


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
