"""A loss that follows the step gives the plain loop's result, and is replayed where it can be."""

import copy
import functools
import math
import types

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from support import logged, mlp, record, regression, weights_bytes
from torch import nn

import stoker
from stoker.state.seeds import derive_seed

DATA, STEPS = regression(32), 40
SETTINGS = {"optimizer": {"type": "sgd", "lr": 0.05}, "batch_size": 8, "shuffle": False}
TABLE = [0.1 * (n % 7) for n in range(STEPS + 1)]


@functools.cache
def cached(stage):
    return 0.3 * stage


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.weight = weight
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -ctx.weight * gradient, None


def caught(t, x):
    try:
        return x / (t.step - 30) ** 2 + x * (1 / (t.step - 30))
    except ZeroDivisionError:
        return x


def kept(t, x):
    t.stage = t.step // 25  # the same number for a long while
    return t.stage * x


# Each is a penalty on `x`, by the task `t`.
REPLAYED = {
    "min": lambda t, x: min(1, t.step / 20) * x,
    "max": lambda t, x: x * max(0.0, 1 - 2 * t.progress),
    "power": lambda t, x: t.progress**2 * x + 0.9**t.step * x,
    "cosine": lambda t, x: x * (1 - math.cos(math.pi * t.progress)) / 2,
    "ramp": lambda t, x: math.exp(-5 * (1 - min(t.progress, 0.5)) ** 2) * x,
    "NumPy's": lambda t, x: x * np.cos(t.progress),
    "branch": lambda t, x: x if t.step > 20 else x * x,
    "truth as a number": lambda t, x: (t.step > 20) * x,
    "period": lambda t, x: x if t.step % 5 == 0 else 0 * x,
    "cycle": lambda t, x: (t.step % 10) / 10 * x,
    "sums": lambda t, x: (t.progress - x) * (x - t.progress) * (t.step + x) / 99,
    "stages": lambda t, x: TABLE[t.step // 20] * x,
    "rounded": lambda t, x: round(t.progress, 1) * math.floor(3 * t.progress) * x,
    "isinstance": lambda t, x: x * t.progress if isinstance(t.step, int) else x,
    "doubles": lambda t, x: ((t.step + 1e9) - 1e9) / 40 * x,
    "copied": lambda t, x: copy.deepcopy(t.progress) * x,
    "divided": lambda t, x: x / (1 + t.step),
}
OTHERS = {
    "reversed gradient": lambda t, x: Reversed.apply(x, t.progress),
    "quotient": lambda t, x: x / (1 + t.step) + t.progress / (1 + x),
    "text": lambda t, x: len(f"{t.step}") * int(str(t.step)[-1]) * x / 9,
    "tensor": lambda t, x: torch.tensor(t.step) / 40 * x,
    "index": lambda t, x: TABLE[t.step] * x,
    "interp": lambda t, x: np.interp(t.step, [0, 20, 40], [0, 1, 0]) * x,
    "float": lambda t, x: float(t.step) / 40 * x,
    "key": lambda t, x: {0: 0.1, 1: 0.9}[t.step // 25] * x,
    "cache": lambda t, x: cached(t.step // 25) * x,
    "argument": lambda t, x: x.clamp(max=t.step) + x**t.progress,
    "narrow": lambda t, x: t.progress * x.bfloat16(),
    "type": lambda t, x: x if type(t.step) is int and t.step > 20 else 0 * x,
    "method": lambda t, x: t.step.bit_length() * x / 5,
    "caught": caught,
    "kept": kept,
    "later side effect": lambda t, x: x * x.item() / 9 if t.step > 20 else x,
}


class Penalised(stoker.Task):
    def __init__(self, penalty):
        self.penalty, self.stage = penalty, 0

    def loss(self, model, batch):
        output = model(batch[0])[:, 0]
        self.log("progress", self.progress)
        self.log("size", output.abs())
        return stoker.Loss(total(self, output, batch[1]), len(output))


def total(task, output, target):
    return (output - target).square().sum() + task.penalty(task, output.abs().sum() / 4)


def plain_loop(model, penalty):
    optimizer, rows = torch.optim.SGD(model.parameters(), lr=0.05), []
    for step in range(STEPS):
        x, y = (field.split(8)[step % 4].to(model[0].weight.device) for field in DATA)
        task = types.SimpleNamespace(step=step, progress=step / STEPS, penalty=penalty)
        optimizer.zero_grad()
        (total(task, output := model(x)[:, 0], y) / 8).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), math.inf)
        rows.append((task.progress, output.abs().mean().item(), norm.item()))
        optimizer.step()
    return model.state_dict(), np.reshape(rows, (-1, 4, 3))


def assert_plain(result, model, penalty):
    weights, rows = plain_loop(model, penalty)
    found = load_file(result.directory / "model.safetensors")
    torch.testing.assert_close(found, weights, rtol=1e-4, atol=1e-5, check_device=False)
    names = ("progress", "size", "grad_norm")
    found = [[row["metrics"][name] for name in names] for row in logged(result.directory)]
    expected = np.c_[rows[:, :, :2].mean(1), rows[:, -1, 2]]
    np.testing.assert_allclose(found, expected, rtol=1e-3)


def fit(penalty, directory, **settings):
    settings = SETTINGS | {"steps": STEPS, "directory": directory, "device": "cpu"} | settings
    return stoker.Trainer(mlp(), task=Penalised(penalty), verbose=0, **settings).fit(DATA)


@pytest.mark.parametrize("form", REPLAYED | OTHERS)
def test_each_form_gives_the_plain_loops_result_and_the_eager_bits(form, plays):
    penalty = (REPLAYED | OTHERS)[form]
    result, eager = fit(penalty, "run"), fit(penalty, "eager", compile=False)
    assert_plain(result, mlp(), penalty)
    assert weights_bytes(result.directory) == weights_bytes(eager.directory)
    assert logged(result.directory) == logged(eager.directory)
    assert len(plays) >= 28 or form in OTHERS
    assert isinstance(math.cos, types.BuiltinFunctionType)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["min", "cosine", "period", "sums", "quotient"])
def test_a_graph_follows_the_step(form, plays):
    penalty, settings = (REPLAYED | OTHERS)[form], {"device": "cuda", "clip_norm": 1e3}
    result = fit(penalty, "run", **settings)
    assert_plain(result, mlp(), penalty)
    eager = fit(penalty, "eager", compile=False, **settings)
    assert logged(result.directory) == logged(eager.directory)
    assert len(plays) >= 28 or form in OTHERS


def test_micro_batches_are_replayed(plays):
    def penalty(t, x):
        return min(1, t.step / 20) * x

    assert_plain(fit(penalty, "run", micro_batch=3), mlp(), penalty)
    assert len(plays) > 2 * STEPS


def test_the_compiler_never_freezes_the_step(plays, capsys):
    assert_plain(fit(REPLAYED["power"], "run", compile=True), mlp(), REPLAYED["power"])
    assert plays and "not compiled: it reads the task's step" in capsys.readouterr().err


def test_an_error_at_a_later_step_is_raised():
    with pytest.raises(ZeroDivisionError):
        fit(lambda t, x: (1 / (30 - t.step), x)[1], "run")


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


STACKED = ["min", "cosine", "branch", "period", "stages", "divided"]


@pytest.mark.parametrize("form", [*STACKED, "index", "kept", "later side effect"])
def test_a_stack_is_formed_only_if_every_branch_allows_it(form, device, plays):
    if device == "cuda" and form not in ("min", "period"):
        pytest.skip("two forms do")
    penalty = (REPLAYED | OTHERS)[form]
    config = {"task": Penalised(penalty), "model": network, "data": {"train": DATA}, "seeds": 2}
    config |= SETTINGS | {"steps": STEPS, "device": device}
    for seed, result in enumerate(stoker.train(config, verbose=0)):
        assert ("stack" in record(result.directory)["auto"]) == (form in STACKED)
        torch.manual_seed(derive_seed(seed, "weights"))
        assert_plain(result, network(), penalty)
    assert len(plays) >= 28 or form not in STACKED
