"""`stoker find-lr`, against a plain loop."""

import copy
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from support import cli, regression, write_config
from torch import nn

import stoker


def linear(data, **settings):
    torch.manual_seed(0)
    config = {"task": "custom", "model": nn.Linear(4, 1), "loss": "mse", "data": {"train": data}}
    return config | {"optimizer": {"type": "sgd", "lr": 0.5}, "ema": 0.9, "epochs": 3} | settings


def test_the_curve_is_a_plain_loops_and_the_model_is_left_alone():
    inputs = regression()[0] * 3
    targets = inputs.sum(1)
    config = linear((inputs, targets), batch_size=96)
    model = copy.deepcopy(config["model"])
    test = stoker.find_lr(config, steps=60)
    assert torch.equal(model.weight, config["model"].weight) and not Path("runs").exists()
    assert test.rates == pytest.approx(np.geomspace(1e-6, 10, 60)[: len(test.rates)])
    for rate, found in zip(test.rates, test.losses, strict=True):
        loss = nn.functional.mse_loss(model(inputs)[:, 0], targets)
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), rate).step()
        if loss > 1e-3 and rate < 0.1:  # beyond that, rounding errors are what grows
            assert found == pytest.approx(loss.item(), 1e-3)
    diverges_from = 1 / torch.linalg.eigvalsh(inputs.T @ inputs / 96).max()
    assert len(test.rates) < 60 and diverges_from / 30 < test.suggestion < diverges_from


def test_noise_gets_no_suggestion():
    inputs, noise = regression(4000)[0], torch.randn(4000, generator=torch.manual_seed(1))
    config = linear((inputs / 100, noise))
    nn.init.zeros_(config["model"].bias)
    assert stoker.find_lr(config).suggestion is None


def test_the_command_draws_and_saves_the_curve():
    config = write_config(seeds=3, folds=2, sweep={"ema": [0.9, 0.99]}, early_stopping=1)
    shown = cli("find-lr", config, "optimizer.lr=1", "--steps", 40, "-o", "curve.csv").stdout
    found = json.loads(cli("find-lr", config, "--steps", 40, "--json").stdout)
    assert "█" in shown and f"train houses.yaml optimizer.lr={found['suggestion']}\n" in shown
    assert list(pd.read_csv("curve.csv")["loss"]) == pytest.approx(found["losses"], 1e-3)
    assert "lowest < highest" in cli("find-lr", config, "--lowest", 20).stderr
