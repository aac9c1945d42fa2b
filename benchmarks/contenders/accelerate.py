"""A plain loop prepared by Accelerate, with no tracker."""

import torch
from accelerate import Accelerator

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    accelerator, objective = Accelerator(cpu=job.workload.device == "cpu"), job.workload.objective()
    optimizer = torch.optim.AdamW(job.model.parameters(), lr=job.workload.lr)
    model, optimizer, loader = accelerator.prepare(job.model, optimizer, job.loader())
    for _ in range(job.workload.epochs):
        for batch in loader:
            optimizer.zero_grad()
            accelerator.backward(objective(model, *batch))
            optimizer.step()
    return updates_made(optimizer)
