"""A character-level language model, which learns from an endless stream of lines."""

import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import IterableDataset

import stoker

PADDING, NEWLINE = 0, ord("\n")
WHO = ["the stoker", "a tired fireman", "the driver", "an old guard"]
DOES = ["feeds", "watches", "polishes", "forgets about"]
WHAT = ["the fire", "the boiler", "a brass whistle", "the last wagon of the night train"]


class Lines(IterableDataset):
    """Made-up lines. With `state_dict`, a resumed run goes on from the line that it had reached."""

    def __init__(self, seed, count=None):
        self.seed, self.count, self.position = seed, count, 0

    def __iter__(self):
        while self.count is None or self.position < self.count:
            choose = random.Random(f"{self.seed}/{self.position}").choice
            self.position += 1
            line = f"\n{choose(WHO)} {choose(DOES)} {choose(WHAT)}.\n"
            yield torch.tensor(list(line.encode()))
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def pad(lines):
    return pad_sequence(lines, batch_first=True, padding_value=PADDING)  # (batch, character)


class CharacterModel(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(128, width)
        self.memory = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, characters):
        return self.head(self.memory(self.embedding(characters))[0])  # (batch, character, 128)


class NextCharacter(stoker.Task):
    def loss(self, model, batch):
        logits, following = model(batch[:, :-1]), batch[:, 1:]
        total = F.cross_entropy(logits.mT, following, ignore_index=PADDING, reduction="sum")
        # A sum and a count: each character weighs the same, however the lines are batched.
        return stoker.Loss(total, count=(following != PADDING).sum())


class Writer(stoker.Callback):
    @torch.no_grad()
    def on_end(self, event):
        line = torch.tensor([[NEWLINE]], device=event.model.head.weight.device)
        while line.shape[1] == 1 or (line[0, -1] != NEWLINE and line.shape[1] < 80):
            line = torch.cat([line, event.model(line)[:, -1:].argmax(-1)], dim=1)
        print(bytes(line[0].tolist()).decode().strip())
