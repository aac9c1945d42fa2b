"""What tests in several folders share."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from click.testing import CliRunner
from torch import nn

from stoker.cli.main import main

ROOT = Path(__file__).parents[1]
STOKER = [sys.executable, "-m", "stoker"]


def cli(*words):
    """The command, in this process. The result has exit_code, stdout and stderr."""
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def process(*words, **options):
    """The command, in a process of its own."""
    command = [*STOKER, *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, **options)


def regression(rows=96, features=4, seed=0):
    generator = torch.Generator().manual_seed(seed)
    inputs = torch.randn(rows, features, generator=generator)
    return inputs, inputs.sum(1).sin() + 0.1 * torch.randn(rows, generator=generator)


def classification(rows=96, features=4, classes=3, seed=0):
    inputs, _ = regression(rows, features, seed)
    return inputs, inputs[:, :classes].argmax(1)


def mlp(in_features=4, out_features=1, *middle, seed=0):
    """The same weights every time. `middle` goes after the first layer, which is 8 wide."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        first, last = nn.Linear(in_features, 8), nn.Linear(8, out_features)
    return nn.Sequential(first, *middle, nn.Tanh(), last)


def houses(rows=120, seed=0):
    """A table with numbers, a category, a group, an id and two possible targets."""
    random = np.random.default_rng(seed)
    area, age = random.uniform(40, 200, rows).round(1), random.integers(0, 80, rows)
    town = random.choice(["north", "south", "coast"], rows)
    price = 2000 * area - 500 * age + 90_000 * (town == "coast") + random.normal(0, 5000, rows)
    columns = {"id": [f"{n:04d}" for n in range(rows)], "area": area, "age": age, "town": town}
    columns |= {"street": np.arange(rows) % 12, "price": price.round()}
    return pd.DataFrame(columns | {"band": np.where(price > np.median(price), "high", "low")})


def write_config(path="houses.yaml", *, data=None, **settings):
    """A quick config over `houses`, which is written beside it."""
    path = Path(path)
    houses().to_csv(path.with_name("houses.csv"), index=False)
    section = {"train": "houses.csv", "target": "price", "drop": ["band"], "id": "id"}
    config = {"task": "tabular", "data": section | (data or {})}
    config |= {"model": {"type": "mlp", "hidden": [8]}, "epochs": 2, "batch_size": 32}
    path.write_text(json.dumps(config | settings, indent=1))
    return path


def logged(directory):
    """The rows of metrics.jsonl, less `system`, which holds timings."""
    lines = (Path(directory) / "metrics.jsonl").read_text().splitlines()
    return [{k: v for k, v in json.loads(line).items() if k != "system"} for line in lines]


def record(directory):
    return json.loads((Path(directory) / "run.json").read_text())


def weights_bytes(directory):
    return (Path(directory) / "model.safetensors").read_bytes()


def assert_not_rounded(outputs):
    """They use more of fp32's bits than bf16 has."""
    outputs = torch.tensor(np.asarray(outputs))
    assert outputs.dtype == torch.float32
    assert (outputs != outputs.bfloat16().float()).float().mean() > 0.9
