"""The limit: the model in channels_last and a fused optimiser, on batches that are ready-made."""

import torch

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    model, criterion = job.model.to(memory_format=torch.channels_last), job.workload.criterion()
    optimizer = torch.optim.AdamW(model.parameters(), lr=job.workload.lr, fused=True)
    (x, y), size, device = job.data, job.workload.batch_size, job.workload.device
    x, y = x.to(device).contiguous(memory_format=torch.channels_last), y.to(device)
    torch.backends.cudnn.benchmark = True
    for _ in range(job.workload.epochs):
        for images, labels in zip(x.split(size), y.split(size), strict=True):
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, job.workload.precision == "bf16"):
                loss = criterion(model(images), labels)
            loss.backward()
            optimizer.step()
    return updates_made(optimizer)
