"""Stoker with its default settings, logging and a run folder."""

from typing import Any

from torch import Tensor, nn

import stoker
from benchmarks.workloads import Job, Objective


class OwnLoss(stoker.Task):
    def __init__(self, objective: Objective) -> None:
        self.objective = objective

    def loss(self, model: nn.Module, batch: tuple[Tensor, ...]) -> stoker.Loss:
        count = len(batch[-1])
        return stoker.Loss(self.objective(model, *batch) * count, count)


def fit(job: Job, **more: Any) -> int:
    loss = job.workload.loss
    trainer = stoker.Trainer(
        job.model,
        **{"task": OwnLoss(loss)} if callable(loss) else {"loss": loss},
        optimizer={"type": "adamw", "lr": job.workload.lr},
        epochs=job.workload.epochs,
        batch_size=job.workload.batch_size,
        device=job.workload.device,
        directory=job.directory / "run",
        **more,
    )
    return trainer.fit(job.loader() if job.workload.collate else job.data).steps
