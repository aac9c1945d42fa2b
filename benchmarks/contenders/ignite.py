"""Ignite's supervised trainer, with no handlers."""

import torch
from ignite.engine import create_supervised_trainer

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    optimizer = torch.optim.AdamW(job.model.parameters(), lr=job.workload.lr)
    trainer = create_supervised_trainer(job.model, optimizer, job.workload.criterion())
    trainer.run(job.loader(), max_epochs=job.workload.epochs)
    return updates_made(optimizer)
