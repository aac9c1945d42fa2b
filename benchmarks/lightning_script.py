"""What `stoker train` does for a small table, as a Lightning script.

python -m benchmarks.lightning_script TABLE EPOCHS
"""

import sys

import lightning
import pandas as pd
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Regressor(lightning.LightningModule):
    def __init__(self, features: int) -> None:
        super().__init__()
        layers = nn.Linear(features, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU()
        self.model = nn.Sequential(*layers, nn.Linear(128, 1))

    def training_step(self, batch):
        self.log("train_loss", loss := nn.functional.mse_loss(self.model(batch[0]), batch[1]))
        return loss

    def validation_step(self, batch):
        self.log("valid_loss", nn.functional.mse_loss(self.model(batch[0]), batch[1]))

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main(table: str, epochs: str) -> None:
    values = torch.tensor(pd.read_csv(table).sample(frac=1).to_numpy(), dtype=torch.float32)
    held = len(values) // 10
    values = (values - values[held:].mean(0)) / values[held:].std(0)
    valid, train = (TensorDataset(x[:, :-1], x[:, -1:]) for x in (values[:held], values[held:]))
    best = ModelCheckpoint(monitor="valid_loss")
    trainer = lightning.Trainer(max_epochs=int(epochs), accelerator="cpu", callbacks=[best])
    loaders = DataLoader(train, 128, shuffle=True), DataLoader(valid, 1024)
    trainer.fit(Regressor(values.shape[1] - 1), *loaders)


if __name__ == "__main__":
    main(*sys.argv[1:])
