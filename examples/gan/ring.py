"""A GAN that learns to draw points from a ring.

stoker.load("gan").predict(numpy.random.randn(1000, 8)) turns noise into new points.
"""

import torch
from torch import nn
from torch.nn import functional as F

import stoker

NOISE = 8


def ring(count):
    angle, radius = 2 * torch.pi * torch.rand(count), 2 + 0.05 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1)  # (count, 2)


def layers(inputs, width, outputs):
    hidden = [nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, outputs))


class Rivals(nn.Module):
    """One module holds both networks, so that they are saved together."""

    def __init__(self, width):
        super().__init__()
        self.generator = layers(NOISE, width, 2)
        self.critic = layers(2, width, 1)

    def forward(self, noise):
        return self.generator(noise)


class Adversarial(stoker.Task):
    def loss(self, model, real, phase):
        """Only the parameters of the optimiser named `phase` get gradients."""
        fake = model.generator(real.new_empty(len(real), NOISE).normal_())
        if phase == "generator":
            return stoker.Loss(F.softplus(-model.critic(fake)).sum(), len(real))
        terms = {
            "real": F.softplus(-model.critic(real)).sum(),
            "fake": F.softplus(model.critic(fake.detach())).sum(),
        }
        return stoker.Loss(terms["real"] + terms["fake"], len(real), terms)
