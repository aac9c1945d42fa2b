"""Predicts a machine's wear from two inputs: a trace of its vibration, and its make."""

import torch
from torch import nn
from torch.utils.data import Dataset

MAKES = 4


class Machines(Dataset):
    """Made-up machines. A worn one shakes more, and some makes shake more than others."""

    def __init__(self, count):
        self.wear = torch.rand(count)
        self.make = torch.randint(MAKES, (count,))
        wave = torch.sin(torch.arange(64) * 0.7 + 6.28 * torch.rand(count, 1))
        strength = (0.5 + self.wear) * (1 + self.make / 2)
        self.vibration = strength[:, None] * wave + 0.1 * torch.randn(count, 64)

    def __len__(self):
        return len(self.wear)

    def __getitem__(self, index):
        # `target` is the target, and the other keys are the names of forward's arguments.
        return {
            "vibration": self.vibration[index],
            "make": self.make[index],
            "target": self.wear[index],
        }

    def fingerprint(self):
        """Says what the data is, so that a finished run can be reused."""
        return self.vibration, self.make, self.wear


class WearModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.filters = nn.Sequential(nn.Conv1d(1, width, 9), nn.ReLU())
        self.makes = nn.Embedding(MAKES, width)
        self.head = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, vibration, make):
        shaking = self.filters(vibration[:, None]).mean(-1)  # (batch, width)
        return self.head(torch.cat([shaking, self.makes(make)], dim=1))
