"""The limit: the model in channels_last and a fused optimiser, on batches that are ready-made."""

import torch

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    model, criterion = job.model.to(memory_format=torch.channels_last), job.workload.criterion()
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.workload.lr, fused=True)
    (x, y), size = job.data, job.workload.batch_size
    x = x.contiguous(memory_format=torch.channels_last)
    for _ in range(job.workload.epochs):
        for images, labels in zip(x.split(size), y.split(size), strict=True):
            optimizer.zero_grad()
            criterion(model(images), labels).backward()
            optimizer.step()
    return updates_made(optimizer)
