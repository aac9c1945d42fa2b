"""What runs inside a contender's own process."""

import gc
import importlib
import math
import multiprocessing
import os
import tempfile
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import torch
from torch.utils.data import DataLoader

from benchmarks.workloads import Job, Workload


@dataclass(frozen=True)
class Fit:
    seconds: float
    """From building the trainer and its optimiser to the end of training."""
    harness_seconds: float
    """Spent on making the data and on checking the result, for which no contender is charged."""
    updates: int
    expected_updates: int
    loss_before: float
    loss_after: float


def prepare_process() -> None:
    """Hide progress bars, which are still drawn and paid for, and start children as usual."""
    with Path(os.devnull).open("w") as sink:
        os.dup2(sink.fileno(), 1)
        os.dup2(sink.fileno(), 2)
    multiprocessing.set_start_method(None, force=True)


def time_fit(contender: str, workload: Workload, **more: Any) -> Fit:
    fit = importlib.import_module(f"{workload.package}.{contender}").fit
    entered = perf_counter()
    tensors = workload.data()
    data = workload.dataset(*tensors) if workload.dataset else tensors
    torch.manual_seed(0)
    model = workload.model().to(workload.device)
    loss_before = _loss(workload, deepcopy(model), tensors)  # a first call may leave a trace
    with tempfile.TemporaryDirectory() as directory:
        job = Job(workload, model.train(), data, Path(directory))
        workload.write_files(job.directory)
        gc.collect()
        started = perf_counter()
        updates = fit(job, **more)
        torch.get_device_module(workload.device).synchronize()
        seconds = perf_counter() - started
    return Fit(
        seconds=seconds,
        updates=updates,
        expected_updates=workload.epochs * math.ceil(len(tensors[0]) / workload.batch_size),
        loss_before=loss_before,
        loss_after=_loss(workload, model, tensors),
        harness_seconds=perf_counter() - entered - seconds,
    )


def _loss(workload: Workload, model: torch.nn.Module, tensors: tuple[torch.Tensor, ...]) -> float:
    batches: Any = zip(*(each.split(workload.batch_size) for each in tensors), strict=True)
    if workload.dataset and workload.collate:
        dataset = workload.dataset(*tensors)
        batches = DataLoader(dataset, workload.batch_size, collate_fn=workload.collate)
    objective, model, total = workload.objective(), model.to(workload.device).eval(), 0.0
    for batch in batches:
        with torch.set_grad_enabled(callable(workload.loss)):  # which may take derivatives
            mean = objective(model, *(each.to(workload.device) for each in batch))
        total += mean.item() * len(batch[-1])
    return total / len(tensors[0])
