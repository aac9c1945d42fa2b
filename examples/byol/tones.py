"""BYOL learns the pitch of a tone with no labels: two cuts of one tone get the same embedding.

stoker.load("byol").predict(cuts) gives the embeddings of cuts of 32 samples.
"""

import copy
import math

import torch
from torch import nn
from torch.nn import functional as F

import stoker

CUT = 32


def tones(count):
    pitch, phase = 0.3 + 2 * torch.rand(count, 1), 2 * torch.pi * torch.rand(count, 1)
    return (pitch * torch.arange(2 * CUT) + phase).sin()  # (count, samples)


def noisy_cut(tones):
    starts = torch.randint(CUT, (len(tones), 1), device=tones.device)
    cut = tones.gather(1, starts + torch.arange(CUT, device=tones.device))
    return cut + 0.3 * torch.randn_like(cut)


def layers(inputs, width):
    first, last = nn.Linear(inputs, width, bias=False), nn.Linear(width, width, bias=False)
    return nn.Sequential(first, nn.BatchNorm1d(width), nn.ReLU(), last)


class Pair(nn.Module):
    """The teacher is a part of the model, so that it is saved with the student."""

    def __init__(self, width):
        super().__init__()
        self.student, self.predictor = layers(CUT, width), layers(width, width)
        self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def forward(self, cuts):
        return self.student(cuts)


class Bootstrap(stoker.Task):
    def __init__(self, momentum):
        self.momentum = momentum  # at the start; it rises to 1

    def loss(self, model, tones):
        one, other = noisy_cut(tones), noisy_cut(tones)
        total = 0
        for seen, hidden in ((one, other), (other, one)):
            guess, target = model.predictor(model.student(seen)), model.teacher(hidden)
            total = total + (2 - 2 * F.cosine_similarity(guess, target)).sum()
        self.log("spread", F.normalize(target).std(0))  # 0 if the embeddings collapse
        return stoker.Loss(total, len(tones))

    def after_step(self, model):
        share = (1 - self.momentum) * (1 + math.cos(math.pi * self.progress)) / 2
        pairs = zip(model.teacher.parameters(), model.student.parameters(), strict=True)
        for teachers, students in pairs:
            teachers.lerp_(students, share)
        self.log("momentum", 1 - share)
