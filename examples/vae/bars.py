"""A VAE for small pictures of bars. The weight of its KL term rises from 0 to 1 as it trains.

stoker.load("vae").predict(pictures) gives their codes.
"""

import torch
from torch import nn
from torch.nn import functional as F

import stoker

SIDE = 4


def bars(count):
    rows, columns = torch.rand(count, SIDE, 1) < 0.25, torch.rand(count, 1, SIDE) < 0.25
    return (rows | columns).flatten(1).float()  # (count, pixels)


class VAE(nn.Module):
    def __init__(self, width, latent):
        super().__init__()
        self.encoder = layers(SIDE * SIDE, width, 2 * latent)
        self.decoder = layers(latent, width, SIDE * SIDE)

    def forward(self, pictures):
        return self.encoder(pictures).chunk(2, dim=1)  # the code's mean and log variance


def layers(inputs, width, outputs):
    return nn.Sequential(nn.Linear(inputs, width), nn.ReLU(), nn.Linear(width, outputs))


class Evidence(stoker.Task):
    def __init__(self, warmup):
        self.warmup = warmup  # a share of the run

    def loss(self, model, pictures):
        mean, log_variance = model(pictures)
        code = mean + torch.randn_like(mean) * (log_variance / 2).exp()
        error = F.binary_cross_entropy_with_logits(model.decoder(code), pictures, reduction="sum")
        kl = (mean.square() + log_variance.exp() - log_variance - 1).sum() / 2

        beta = min(1, self.progress / self.warmup)
        self.log("beta", beta)
        return stoker.Loss(error + beta * kl, len(pictures), {"kl": kl, "bound": error + kl})

    def predict(self, model, pictures):
        return model(pictures)[0]
