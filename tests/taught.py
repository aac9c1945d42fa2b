"""A student and its teacher, in a module that other processes can import."""

import copy

import torch
from torch import nn

import stoker
from stoker.state.seeds import derive_seed


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)


def pair(seed=0):
    torch.manual_seed(derive_seed(seed, "weights"))
    return Pair()


class Taught(stoker.Task):
    def loss(self, model, batch, phase=None):
        x, y = batch
        output = model.student(x)[:, 0].float()
        errors = (output - y).square() + self.progress * (output - model.teacher(x)[:, 0]).square()
        self.log("hits", (output > 0) == (y > 0))
        self.log("before", self.step)
        return stoker.Loss(errors.sum(), len(x), {"step": len(x) * self.step})

    def after_step(self, model):
        for old, new in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            old.lerp_(new, 1 / (1 + self.step))
        self.log("after", self.step)
        self.log("teacher/bias", model.teacher[2].bias)

    def predict(self, model, batch):
        return model.student(batch) * 0 + self.progress
