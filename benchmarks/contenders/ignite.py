"""Ignite with no handlers: its supervised trainer, or an engine where the loss is the user's."""

import torch
from ignite.engine import Engine, create_supervised_trainer

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    model, loss, device = job.model, job.workload.loss, job.workload.device
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.workload.lr)

    def train_step(engine: Engine, batch: list[torch.Tensor]) -> float:
        model.train()
        optimizer.zero_grad()
        value = loss(model, *(each.to(device, non_blocking=True) for each in batch))
        value.backward()
        optimizer.step()
        return value.item()

    if callable(loss):
        trainer = Engine(train_step)
    else:
        criterion = job.workload.criterion()
        trainer = create_supervised_trainer(model, optimizer, criterion, device, non_blocking=True)
    trainer.run(job.loader(), max_epochs=job.workload.epochs)
    return updates_made(optimizer)
