"""System metrics, the profiler, TensorBoard, model.txt and extract."""

import json
import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from by_hand import fit, mse
from stopping import Crash, Stopper, crash
from support import cli, logged, mlp, regression
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import stoker

X, Y = regression()


def test_system_metrics():
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            time.sleep(0.002)
            return X[index], Y[index]

    fit(mlp(), Slow(), batch_size=4, directory="run")
    system = json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["system"]
    assert system["samples_per_second"] == pytest.approx(4 * system["steps_per_second"], 1e-2)
    assert 0 < system["samples_per_second"] < 500 and 0 < system["data_wait"] <= 1
    assert system["memory_mb"] > 50 and system["cpu_percent"] >= 0


def test_the_profiler_traces_its_steps():
    profiler = {"type": "profiler", "skip": 1, "steps": 3}
    fit(mlp(), (X, Y), callbacks=[profiler], directory="run", compile=False)
    events = json.loads(Path("run/trace.json").read_text())["traceEvents"]
    assert sum(event.get("name") == "aten::tanh" for event in events) == 3


def test_tensorboard_holds_each_value_once_after_a_crash():
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    settings = {"trackers": ["tensorboard"], "directory": "run", "log_every": "1 step"}
    settings["checkpoint"] = {"every": "3 steps"}
    with pytest.raises(Crash):
        fit(mlp(), (X, Y), (X, Y), callbacks=[Stopper(6, crash)], **settings)
    fit(mlp(), (X, Y), (X, Y), callbacks=[Stopper()], **settings)
    events = EventAccumulator("run/tensorboard", tensor_size_guidance={"scalars": 0}).Reload()
    for split in ("train", "valid"):
        rows = [
            (row["step"], row["metrics"]["loss"]) for row in logged("run") if row["split"] == split
        ]
        shown = [
            (each.step, each.tensor_proto.float_val[0]) for each in events.Tensors(f"{split}/loss")
        ]
        np.testing.assert_allclose(shown, rows, rtol=1e-6)
    assert events.Tensors("system/samples_per_second")


@pytest.mark.parametrize("observer", [{"trackers": "tensorboard"}, {"callbacks": "profiler"}])
def test_what_writes_files_needs_a_directory(observer):
    with pytest.raises(stoker.ConfigError, match="needs `directory`"):
        fit(mlp(), (X, Y), **observer)


def convolutions():
    return nn.Sequential(
        nn.Unflatten(1, (1, 2, 2)),
        nn.ConvTranspose2d(1, 6, 3),
        nn.Conv2d(6, 4, 3, stride=2, padding=1),
        nn.Flatten(),
        nn.Linear(16, 1),
    )


def attention():
    block = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    return nn.Sequential(mlp(4, 24), nn.Unflatten(1, (3, 8)), block, nn.Flatten(), mlp(24))


@pytest.mark.parametrize("build", [mlp, convolutions, attention])
def test_model_txt_counts_as_torch_does(build):
    fit(model := build(), (X, Y), steps=1, micro_batch=20, directory="run")
    text = Path("run/model.txt").read_text().replace(",", "")
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):
        mse(model.train(), X[:32], Y[:32]).backward()
    flops = int(re.search(r"FLOPs[^:]*: (\d+)", text)[1])
    # Fused attention works out its scores again on the way back.
    again = 2 * 32 * 3 * 3 * 8 if build is attention else 0
    assert flops == counter.get_total_flops() + again
    assert f"Parameters: {sum(p.numel() for p in model.parameters())}\n" in text


class Tokened(nn.Module):
    """Has a weight of its own, beside its layers'."""

    def __init__(self):
        super().__init__()
        self.head = nn.utils.parametrizations.weight_norm(nn.Linear(8, 1, bias=False))
        self.body = nn.Sequential(nn.Linear(4, 8), nn.ReLU(inplace=True), nn.Dropout())
        self.token = nn.Parameter(torch.ones(4))

    def forward(self, inputs):
        return self.head(self.body(inputs + self.token))


@torch.no_grad()
def test_extract():
    trainer = stoker.Trainer(model := Tokened().eval(), eval_batch_size=7)
    inputs = X + model.token
    np.testing.assert_allclose(trainer.extract(X), model.body(inputs), atol=1e-6)
    np.testing.assert_allclose(trainer.extract(X, "body.0"), model.body[0](inputs), atol=1e-6)
    with pytest.raises(stoker.ConfigError, match=r"body\.0"):
        trainer.extract(X, "bdy.0")
    model.extract_features = lambda inputs: 2 * inputs
    np.testing.assert_array_equal(trainer.extract(X), 2 * X)


@pytest.mark.parametrize("own_task", [False, True])
def test_the_extract_command(own_task):
    Path("own.py").write_text(
        "import stoker\nfrom torch import nn\n"
        "def net():\n    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))\n"
        "class Small(stoker.Task):\n    def loss(self, model, batch):\n"
        "        return stoker.Loss(model(batch).square().sum(), len(batch))\n"
    )
    np.savez("data.npz", x=X, **({} if own_task else {"y": Y}))
    task, data = "own.py:Small" if own_task else "custom", {"train": "data.npz", "valid": 0.25}
    (result,) = stoker.train({"task": task, "data": data, "model": "own.py:net", "epochs": 1})
    expected = stoker.load(result.directory).model[:2](X).detach().numpy()
    assert (
        cli("extract", result.directory, "data.npz", "-o", "all.npy", "--layer", 1).exit_code == 0
    )
    np.testing.assert_allclose(np.load("all.npy"), expected, atol=1e-6)
    assert cli("extract", result.directory, "--split", "valid", "-o", "valid.npz").exit_code == 0
    embeddings, rows = sorted(np.load("valid.npz").values(), key=np.ndim, reverse=True)
    np.testing.assert_allclose(embeddings, expected[rows], atol=1e-6)
    assert len(rows) == 24
