"""Runs the contenders in turn on one workload, and checks that they did the same work."""

import math
import multiprocessing
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from statistics import median
from time import perf_counter

from benchmarks.worker import Fit, prepare_process, time_fit
from benchmarks.workloads import Workload

LOSS_TOLERANCE = 0.2
"""How far a final loss may lie from the contenders' median, whose batch orders all differ."""


@dataclass
class Standing:
    contender: str
    cold_seconds: float = math.nan
    """From starting the process to the end of its first fit."""
    fits: list[Fit] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)
    """Why the times cannot be compared, if they cannot."""

    @property
    def cold_us_per_step(self) -> float:
        return 1e6 * self.cold_seconds / self.fits[0].expected_updates

    @property
    def warm_us_per_step(self) -> float:
        return min(1e6 * fit.seconds / fit.expected_updates for fit in self.fits[1:])


@contextmanager
def processes_for(contenders: Sequence[str]) -> Iterator[dict[str, ProcessPoolExecutor]]:
    """Each starts at its first call, so the first cold round pays for it."""
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        yield {
            contender: stack.enter_context(ProcessPoolExecutor(1, spawn, prepare_process))
            for contender in contenders
        }


def race(
    workload: Workload,
    processes: Mapping[str, ProcessPoolExecutor],
    repeats: int,
    tell: Callable[[str], None],
) -> list[Standing]:
    """One cold round and `repeats` warm ones.

    A machine's speed drifts, so each contender waits in a process of its own and they take turns.
    """
    standings = [Standing(contender) for contender in processes]
    for lap in range(1 + repeats):
        for standing in standings:
            if not standing.faults:
                tell(f"{standing.contender}, " + (f"warm {lap}/{repeats}" if lap else "cold"))
                _take_turn(standing, processes[standing.contender], workload)
    _check_work([standing for standing in standings if not standing.faults])
    return standings


def _take_turn(standing: Standing, process: ProcessPoolExecutor, workload: Workload) -> None:
    started = perf_counter()
    try:
        fit = process.submit(time_fit, standing.contender, workload).result()
    except Exception as error:  # one missing or broken contender leaves the others' times useful
        standing.faults.append(str(error.__cause__ or repr(error)).strip('\n"'))
        return
    if not standing.fits:
        standing.cold_seconds = perf_counter() - started - fit.harness_seconds
    standing.fits.append(fit)


def _check_work(standings: Sequence[Standing]) -> None:
    losses = [fit.loss_after for standing in standings for fit in standing.fits]
    usual = median([loss for loss in losses if math.isfinite(loss)] or [math.nan])
    for standing in standings:
        faults = (_fault(fit, usual) for fit in standing.fits)
        standing.faults.extend(sorted({fault for fault in faults if fault}))


def _fault(fit: Fit, usual_loss: float) -> str | None:
    if fit.updates != fit.expected_updates:
        return f"made {fit.updates} updates, not {fit.expected_updates}"
    if not fit.loss_after < (1 - LOSS_TOLERANCE) * fit.loss_before:
        return f"its loss went only from {fit.loss_before:.4f} to {fit.loss_after:.4f}"
    if abs(fit.loss_after - usual_loss) > LOSS_TOLERANCE * usual_loss:
        return f"its loss ended at {fit.loss_after:.4f}, far from the usual {usual_loss:.4f}"
    return None
