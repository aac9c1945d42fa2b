"""A plain loop prepared by Accelerate, with no tracker."""

import torch
from accelerate import Accelerator

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    accelerator, criterion = Accelerator(cpu=job.workload.device == "cpu"), job.workload.criterion()
    optimizer = torch.optim.AdamW(job.model.parameters(), lr=job.workload.lr)
    model, optimizer, loader = accelerator.prepare(job.model, optimizer, job.loader())
    for _ in range(job.workload.epochs):
        for x, y in loader:
            optimizer.zero_grad()
            accelerator.backward(criterion(model(x), y))
            optimizer.step()
    return updates_made(optimizer)
