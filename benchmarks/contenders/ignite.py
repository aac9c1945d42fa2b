"""Ignite's supervised trainer, with no handlers."""

import torch
from ignite.engine import create_supervised_trainer

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    optimizer = torch.optim.AdamW(job.model.parameters(), lr=job.workload.lr)
    criterion, device = job.workload.criterion(), job.workload.device
    trainer = create_supervised_trainer(job.model, optimizer, criterion, device, non_blocking=True)
    trainer.run(job.loader(), max_epochs=job.workload.epochs)
    return updates_made(optimizer)
