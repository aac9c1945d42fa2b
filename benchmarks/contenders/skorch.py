"""skorch, made to shuffle and to train on every row as the others do."""

import torch
from skorch import NeuralNet

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job


def fit(job: Job) -> int:
    net = NeuralNet(
        job.model,
        criterion=job.workload.criterion,
        optimizer=torch.optim.AdamW,
        lr=job.workload.lr,
        max_epochs=job.workload.epochs,
        batch_size=job.workload.batch_size,
        iterator_train__shuffle=True,
        train_split=None,
        device=job.workload.device,
    )
    if isinstance(job.data, tuple):
        net.fit(*(tensor.numpy() for tensor in job.data))
    else:
        net.fit(job.data)
    return updates_made(net.optimizer_)
