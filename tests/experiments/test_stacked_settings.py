"""Settings of a sweep in one stack, and stacks that shrink."""

import json
import signal
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support import classification, logged, record, regression, weights_bytes, write_config
from torch import nn

import stoker
from stoker.accel.stack import Stack
from stoker.accel.stacked_update import _Joint
from stoker.engine.run import Run
from stoker.errors import Terminated


def net(dropout=0.2, width=32, activation="ReLU", outputs=1):
    middle = [nn.Linear(4, width), getattr(nn, activation)(), nn.Dropout(dropout)]
    return nn.Sequential(*middle, nn.Linear(width, outputs))


def train(runs="runs", **settings):
    config = {"task": "custom", "data": {"train": regression(50), "valid": regression(20, seed=1)}}
    config |= {"model": {"type": net}, "epochs": 3, "batch_size": 16}
    return stoker.train(config | settings, runs=runs)


def sizes(results):
    plans = (record(each.directory)["auto"].get("stack", {}) for each in results)
    return [len(plan.get("members", [None])) for plan in plans]


def assert_as_alone(stacked, solo):
    for one, other in zip(stacked, solo, strict=True):
        weights = (load_file(run.directory / "model.safetensors") for run in (one, other))
        torch.testing.assert_close(*weights, rtol=1e-3, atol=1e-5)
        assert (one.steps, one.best_step) == (other.steps, other.best_step)
        assert one.history.value.tolist() == pytest.approx(other.history.value.tolist(), rel=1e-3)


def test_each_setting_is_its_solo_run(device):
    sweep = {
        "draws": 4,
        "optimizer.lr": {"min": 1e-3, "max": 1e-1, "log": True},
        "optimizer.weight_decay": [0, 0.3],
        "optimizer.betas": [[0.9, 0.999], [0.5, 0.9]],
        "optimizer.eps": [1e-8, 1e-2],
        "model.dropout": {"min": 0.1, "max": 0.6},
        "loss.label_smoothing": [0, 0.1, 0.3],
        "schedule": [None, {"type": "cosine", "warmup": "1 epoch"}, "onecycle"],
        "clip_norm": [None, 0.1, 0.5],
        "ema": [None, 0.5, 0.9],
        "epochs": [2, 3],
    }
    settings = {"sweep": sweep, "model": {"type": net, "outputs": 3}, "device": device}
    settings |= {"data": {"train": classification(60), "valid": 0.2}, "loss": "cross_entropy"}
    stacked = train(**settings)
    assert sizes(stacked) == [4] * 4
    assert_as_alone(stacked, train("solo", stack=False, **settings))


def test_a_table_stacks_its_settings_with_their_folds():
    model = {"type": "ensemble", "hidden": [16]}
    config = write_config(model=model, epochs=2, folds=2, sweep={"model.dropout": [0.1, 0.4]})
    stacked = stoker.train(config)
    assert sizes(stacked) == [4] * 4
    assert_as_alone(stacked, stoker.train(config, {"stack": False}, runs="solo"))


def test_other_shapes_and_no_dropout_form_stacks_of_their_own():
    results = train(sweep={"model.width": [8, 16], "model.dropout": [0, 0.1, 0.2]}, epochs=1)
    assert sizes(results) == [1, 2, 2] * 2


class Cap(nn.Module):
    def __init__(self, limit):
        super().__init__()
        self.limit, self.capped = limit, lambda values: values.clamp(max=self.limit)

    def forward(self, values):
        return self.capped(values)


def test_a_number_that_a_closure_reads_is_not_stacked():
    model = {"type": lambda limit: nn.Sequential(nn.Linear(4, 1), Cap(limit))}
    results = train(model=model, sweep={"model.limit": [50.0, 90.0]}, epochs=1, seeds=2)
    assert sizes(results) == [2] * 4


class Fading(stoker.Task):
    def loss(self, model, batch):
        inputs, target = batch
        errors = (model(inputs).flatten() - target.flatten()).square()
        return stoker.Loss(errors.sum() * (1 - self.progress), len(errors))


def test_runs_that_follow_their_progress_stack_only_with_their_own_length():
    settings = {"task": Fading, "sweep": {"epochs": [1, 2]}, "seeds": 2, "optimizer": "sgd"}
    stacked = train(**settings)
    assert sizes(stacked) == [2] * 4
    assert_as_alone(stacked, train("solo", stack=False, **settings))


@pytest.fixture
def slots(monkeypatch):
    """The stack's size at each step. It shrinks as soon as it can."""
    seen, step, run_ahead = [], Stack.step, Stack.run_ahead

    def noting(stack, *arguments):
        seen.extend([stack.size] * (taken := run_ahead(stack, *arguments)))
        return taken

    monkeypatch.setattr(Stack, "run_ahead", noting)
    monkeypatch.setattr("stoker.accel.policy.idle_steps_worth_shrinking", lambda *_: 0)
    monkeypatch.setattr(Stack, "step", lambda *each: (step(*each), seen.append(each[0].size)))
    return seen


@pytest.mark.parametrize(
    ("activation", "width", "shrinks"), [("ReLU", 32, True), ("SiLU", 5, False)]
)
def test_a_member_keeps_its_bits_whoever_is_left(
    monkeypatch, capsys, slots, activation, width, shrinks
):
    model = {"type": net, "activation": activation, "width": width}
    settings = {"model": model, "sweep": {"epochs": [2, 4, 3, 5]}, "ema": 0.5}
    unbroken = train("unbroken", **settings)
    assert slots == ([4] * 8 + [3] * 4 + [2] * 8 if shrinks else [4] * 20)
    assert "eagerly" not in capsys.readouterr().err

    with monkeypatch.context() as patch, pytest.raises(Terminated):
        log = Run.log
        patch.setattr(Run, "log", lambda run: (signal.raise_signal(signal.SIGTERM), log(run)))
        train(**settings)
    slots.clear()
    train(**settings | {"sweep": {"epochs": [5]}})
    assert set(slots) == {2 if shrinks else 4}
    for one, other in zip(train(**settings), unbroken, strict=True):
        assert weights_bytes(one.directory) == weights_bytes(other.directory)
        assert logged(one.directory) == logged(other.directory) and one.exact


class Branching(nn.Module):
    """Its tensors fill whole cache lines or leave a rest, and one has no gradient."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.ones(16))
        self.body = nn.Sequential(nn.Linear(4, 32), nn.Dropout(0.2), nn.Linear(32, 21), nn.ReLU())
        self.head = nn.Linear(21, 1)

    def forward(self, inputs):
        return self.head(self.body(inputs))


PLATEAU = {"type": "plateau", "patience": "1 epoch", "min_delta": 0.02}


@pytest.mark.parametrize(
    ("optimizer", "more", "joined"),
    [
        (
            {"type": "adamw", "groups": [{"params": "head.*", "lr": 0.02}]},
            {"schedule": "cosine"},
            1,
        ),
        ({"type": "sgd", "momentum": 0.9}, {"sweep": {"optimizer.lr": [0.01, 0.02]}}, 2),
        ({"type": "adam", "lr": 0.03, "amsgrad": True}, {"schedule": PLATEAU, "epochs": 6}, 1),
    ],
)
def test_shared_updates_and_steps_run_ahead_give_the_eager_bits(
    monkeypatch, capsys, optimizer, more, joined
):
    joints, ahead, start, run_ahead = [], [], _Joint.__init__, Stack.run_ahead
    monkeypatch.setattr(_Joint, "__init__", lambda *each: joints.append(start(*each)))
    monkeypatch.setattr(Stack, "run_ahead", lambda *x: ahead.append(run_ahead(*x)) or ahead[-1])
    settings = {"model": {"type": Branching}, "optimizer": optimizer, "seeds": 3, "batch_size": 6}
    settings |= {"log_every": "7 steps"} | more
    replayed = train(**settings)
    assert len(joints) == joined and max(ahead) > 3 and "eagerly" not in capsys.readouterr().err
    for one, other in zip(replayed, train("eager", compile=False, **settings), strict=True):
        assert weights_bytes(one.directory) == weights_bytes(other.directory)
        assert logged(one.directory) == logged(other.directory)
    rates = {tuple(run.history.query("metric == 'lr'").value) for run in replayed[:3]}
    assert (len(rates) > 1) == (more.get("schedule") is PLATEAU)


def test_a_stack_of_an_earlier_release_goes_on_and_is_not_called_exact(monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Terminated):
        patch.setattr(Run, "log", lambda run: signal.raise_signal(signal.SIGTERM))
        train(seeds=2)
    for path in Path("runs").glob("*/*/*/run.json"):
        entries = json.loads(path.read_text())
        entries["auto"]["stack"] = {"members": ["seed0", "seed1"], "seed": 0}
        path.write_text(json.dumps(entries))
    assert [(each.status, each.exact) for each in train(seeds=2)] == [("finished", False)] * 2
