"""Two examples whose tasks follow the step, each against its loop in plain PyTorch."""

import math
import runpy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from stopping import stops_anywhere, training
from support import ROOT, logged, record
from torch.nn import functional as F

import stoker
from stoker.state.seeds import derive_seed

VAE, BYOL = ROOT / "examples/vae/vae.yaml", ROOT / "examples/byol/byol.yaml"
STEPS = 40


def trained(config, data, **more):
    settings = {"data.train": data, "data.valid": None, "steps": STEPS, "batch_size": 16}
    return stoker.train(config, settings | {"shuffle": False, "device": "cpu"} | more, verbose=0)


def batches(data):
    """With the draws that Stoker's steps make."""
    for step in range(STEPS):
        torch.manual_seed(derive_seed(0, "step", step, 0, 0))
        yield step, data.split(16)[step % 4]


def assert_same_weights(result, model):
    found = load_file(result.directory / "model.safetensors")
    torch.testing.assert_close(found, model.state_dict(), rtol=1e-3, atol=1e-4)


def test_the_vae_is_its_plain_loop(plays):
    code = runpy.run_path(VAE.with_name("bars.py"))
    (result,) = trained(VAE, data := code["bars"](64), monitor=None)

    torch.manual_seed(derive_seed(0, "weights"))
    model = code["VAE"](64, 8)
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    for step, x in batches(data):
        mean, log_variance = model(x)
        posterior = torch.distributions.Normal(mean, (log_variance / 2).exp())
        logits = model.decoder(posterior.rsample())
        error = F.binary_cross_entropy_with_logits(logits, x, reduction="none").sum(1)
        kl = torch.distributions.kl_divergence(posterior, torch.distributions.Normal(0, 1)).sum(1)
        optimizer.zero_grad()
        (error + min(1, step / 12) * kl).mean().backward()
        optimizer.step()
    assert_same_weights(result, model)
    betas = [row["metrics"]["beta"] for row in logged(result.directory)]
    assert betas[:4] == pytest.approx([1.5 / 12, 5.5 / 12, 9.5 / 12, 1])
    assert len(plays) > 30


def test_byol_is_its_plain_loop(plays):
    code = runpy.run_path(BYOL.with_name("tones.py"))
    (result,) = trained(BYOL, data := code["tones"](64), schedule="constant")

    torch.manual_seed(derive_seed(0, "weights"))
    model = code["Pair"](64)
    online = [*model.student.parameters(), *model.predictor.parameters()]
    optimizer = torch.optim.AdamW(online, lr=3e-3)
    for step, x in batches(data):
        views = code["noisy_cut"](x), code["noisy_cut"](x)
        guesses = [F.normalize(model.predictor(model.student(view))) for view in views]
        targets = [F.normalize(model.teacher(view)) for view in reversed(views)]
        optimizer.zero_grad()
        (torch.stack(guesses) - torch.stack(targets)).square().sum().div(16).backward()
        optimizer.step()
        tau = 1 - 0.1 * (math.cos(math.pi * (step + 1) / STEPS) + 1) / 2
        for old, new in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            old.data = tau * old.data + (1 - tau) * new.data
    assert_same_weights(result, model)
    assert len(plays) > 30


def test_the_vae_learns_and_chooses_weights_by_its_bound():
    (result,) = stoker.train(VAE, {"epochs": 12}, verbose=0)
    assert result.metrics["valid"]["loss/bound"] < 8 and result.best_step > 0.3 * result.steps
    assert stoker.load(result.directory).predict(np.eye(16)).shape == (16, 8)


def test_byol_learns_the_pitch():
    (result,) = stoker.train(BYOL, verbose=0)
    pitch = np.repeat([0.5, 1.0, 1.5, 2.0], 2)[:, None]
    cuts = np.sin(pitch * np.arange(32) + np.tile([0, np.pi], 4)[:, None])  # each, and its opposite
    found = F.normalize(torch.tensor(stoker.load(result.directory).predict(cuts)))
    assert (found @ found.T).fill_diagonal_(-1).argmax(1).tolist() == [1, 0, 3, 2, 5, 4, 7, 6]


@pytest.mark.parametrize("config", [VAE, BYOL], ids=["vae", "byol"])
def test_each_stops_anywhere(config):
    small = {"steps": 8, "model.width": 8, "data.train.count": 40, "batch_size": 12}
    stops_anywhere(training(config, small | {"log_every": "3 steps"}))


@pytest.mark.parametrize("config", [VAE, BYOL], ids=["vae", "byol"])
def test_seeds_of_each_are_stacked(config):
    small = {"steps": 8, "model.width": 8, "data.train.count": 40, "batch_size": 12, "seeds": 2}
    assert all("stack" in record(r.directory)["auto"] for r in stoker.train(config, small))
