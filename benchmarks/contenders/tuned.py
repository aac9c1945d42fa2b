"""A loop tuned by hand: resident tensors, one gather for each epoch, a fused optimiser, no log."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    model, objective = job.model, job.workload.objective()
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.workload.lr, fused=True)
    if isinstance(job.data, tuple):
        job = replace(job, data=tuple(tensor.to(job.workload.device) for tensor in job.data))
    for _ in range(job.workload.epochs):
        for batch in _epoch(job):
            optimizer.zero_grad()
            objective(model, *batch).backward()
            optimizer.step()
    return updates_made(optimizer)


def _epoch(job: Job) -> Iterable[Sequence[torch.Tensor]]:
    if not isinstance(job.data, tuple):
        device = job.workload.device
        return ([each.to(device, non_blocking=True) for each in batch] for batch in job.loader())
    order = torch.randperm(len(job.data[0]), device=job.workload.device)
    return zip(*(each[order].split(job.workload.batch_size) for each in job.data), strict=True)
