"""Stoker with its default settings, logging and a run folder."""

import stoker
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    trainer = stoker.Trainer(
        job.model,
        loss=job.workload.loss,
        optimizer={"type": "adamw", "lr": job.workload.lr},
        epochs=job.workload.epochs,
        batch_size=job.workload.batch_size,
        device=job.workload.device,
        directory=job.directory / "run",
    )
    return trainer.fit(job.data).steps
