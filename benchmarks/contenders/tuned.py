"""A loop tuned by hand: resident tensors, one gather for each epoch, a fused optimiser, no log."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job, Pair


def fit(job: Job) -> int:
    model, criterion = job.model, job.workload.criterion()
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.workload.lr, fused=True)
    if isinstance(job.data, tuple):
        job = replace(job, data=tuple(tensor.to(job.workload.device) for tensor in job.data))
    for _ in range(job.workload.epochs):
        for x, y in _epoch(job):
            optimizer.zero_grad()
            criterion(model(x), y).backward()
            optimizer.step()
    return updates_made(optimizer)


def _epoch(job: Job) -> Iterable[Pair]:
    if not isinstance(job.data, tuple):
        device = job.workload.device
        return ([each.to(device, non_blocking=True) for each in pair] for pair in job.loader())
    (x, y), size = job.data, job.workload.batch_size
    order = torch.randperm(len(x), device=x.device)
    return zip(x[order].split(size), y[order].split(size), strict=True)
