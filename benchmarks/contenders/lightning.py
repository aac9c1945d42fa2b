"""Lightning with its default logger, progress bar and checkpoints, and a logged loss."""

import lightning
import torch
from torch.utils.data import DataLoader

from benchmarks.contenders import updates_made
from benchmarks.workloads import Job, Pair

PRECISIONS = {"fp32": "32-true", "bf16": "bf16-mixed"}


class Supervised(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model, self.criterion, self.lr = job.model, job.workload.criterion(), job.workload.lr

    def training_step(self, batch: Pair, batch_idx: int) -> torch.Tensor:
        x, y = batch
        loss = self.criterion(self.model(x), y)
        self.log("train_loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.lr)


def fit(job: Job, loader: DataLoader[Pair] | None = None) -> int:
    trainer = lightning.Trainer(
        max_epochs=job.workload.epochs,
        accelerator=job.workload.device,
        devices=1,
        precision=PRECISIONS[job.workload.precision],
        default_root_dir=job.directory,
    )
    trainer.fit(Supervised(job), loader or job.loader())
    return updates_made(trainer.optimizers[0])
