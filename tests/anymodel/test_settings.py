"""Each setting shows its effect."""

import logging
import os
import random
import signal
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from by_hand import assert_close, assert_equal, by_hand, fit, mse
from stopping import fitting, stops_anywhere
from support import logged, mlp, record, regression
from torch import nn

import stoker

DATA = regression()


def watched(model, look):
    seen = []
    model[-1].register_forward_hook(lambda layer, inputs, output: seen.append(look(layer, output)))
    return seen


def test_micro_batch_and_eval_batch_size_bound_each_forward_pass():
    sizes = watched(model := mlp(), lambda layer, output: (layer.training, len(output)))
    fit(model, DATA, regression(25), steps=1, micro_batch=12, eval_batch_size=20)
    assert sizes == [(True, 11), (True, 11), (True, 10), (False, 20), (False, 5)]


def test_batch_norm_never_gets_a_last_batch_of_one():
    sizes = watched(model := mlp(4, 1, nn.BatchNorm1d(8)), lambda _, output: len(output))
    fit(model, regression(65), epochs=1, compile=False)
    assert sizes == [32, 33]


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_precision_is_that_of_autocast_and_grad_scaler(name, dtype):
    dtypes = watched(model := mlp(), lambda _, output: output.dtype)
    trainer = stoker.Trainer(
        model, optimizer={"type": "sgd", "lr": 0.1}, precision=name, shuffle=False, epochs=3
    )
    trainer.fit(DATA)
    assert trainer.predict(DATA[0]).dtype == np.float32 and set(dtypes) == {dtype}

    expected, scaler = mlp(), torch.amp.GradScaler("cpu", enabled=name == "fp16")
    optimizer = torch.optim.SGD(expected.parameters(), 0.1)
    for inputs, target in 3 * list(zip(*(field.split(32) for field in DATA), strict=True)):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype):
            loss = mse(expected, inputs, target)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert_close(model, expected, 1e-6)


def test_fp16_scaling_saves_small_gradients():
    def faint(output, target):
        return 1e-8 * (output - target).square().mean()

    fit(model := mlp(), DATA, loss=faint, optimizer={"type": "sgd", "lr": 1e7}, precision="fp16")
    assert_close(model, by_hand(mlp(), DATA), 1e-2)


def test_fp16_stops_anywhere():
    data = DATA[0], 5 * DATA[1]
    stops_anywhere(fitting(mlp, data, precision="fp16", ema=0.9, schedule="cosine", steps=6))


def test_the_average_warms_up_and_is_what_is_evaluated_and_kept():
    def build():
        return mlp(4, 1, nn.BatchNorm1d(8))

    live, expected, updates = build(), build(), iter(range(1, 13))

    def average():
        decay = min(0.5, (1 + (count := next(updates))) / (10 + count))
        for key, value in expected.state_dict().items():
            new = live.state_dict()[key]
            value.copy_(new.lerp(value, decay) if value.is_floating_point() else new)

    by_hand(live, DATA, epochs=4, after=average)
    for valid in (None, DATA):
        result = fit(model := build(), DATA, valid, ema=0.5, epochs=4, eval_every=valid and "100%")
        assert_close(model, expected)
    assert result.metrics["valid"]["loss"] == pytest.approx(
        mse(expected.eval(), *DATA).item(), 1e-4
    )


def test_the_average_of_tied_weights_is_under_both_names():
    def build():
        model = nn.Sequential(mlp(4, 4), mlp(4, 4), mlp())
        model[1][0].weight = model[0][0].weight
        return model

    fit(model := build(), DATA, ema=0.9, directory="run")
    assert_equal(stoker.load("run", model=build(), checkpoint="last").model, model)


def test_the_average_of_bf16_weights_takes_in_small_changes():
    from stoker.engine.averaging import MovingAverage, exponential

    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    average = MovingAverage(model, exponential(0.999))
    nn.init.constant_(model.weight, 2)
    for updates in range(10_000, 11_000):
        average.update(updates)
    with average.applied():
        assert model.weight.item() == pytest.approx(2 - 0.999**1000, abs=0.01)


def test_freeze_until():
    settings = {"freeze": {"params": ["*", "!2.*"], "until": "1 epoch"}}
    fit(model := mlp(), DATA, optimizer={"type": "adamw", "lr": 0.01}, **settings)
    expected = mlp()
    optimizer = torch.optim.AdamW(expected.parameters(), 0.01)
    for trains in (False, True):
        expected[0].requires_grad_(trains)
        by_hand(expected, DATA, epochs=1, optimizer=optimizer)
    assert_close(model, expected)


def test_freeze_holds_against_weight_decay_and_is_undone_afterwards():
    fit(model := mlp(), DATA, freeze="0.*", optimizer={"type": "adamw", "weight_decay": 0.5})
    assert_equal(model[0], mlp()[0])
    assert not torch.equal(model[2].weight, mlp()[2].weight)
    assert all(parameter.requires_grad for parameter in model.parameters())


def test_freeze_stops_anywhere():
    def build():
        return mlp(4, 1, nn.BatchNorm1d(8))

    freeze = {"params": ["0.*", "1.*"], "until": "2 steps"}
    stops_anywhere(fitting(build, DATA, freeze=freeze, ema=0.9, steps=5))


@pytest.mark.parametrize(("pattern", "message"), [("*", "no parameter"), ("body.*", "body")])
def test_freezing_all_or_nothing_is_an_error(pattern, message):
    with pytest.raises(stoker.ConfigError, match=message):
        fit(mlp(), DATA, freeze=pattern)


def test_evaluation_gets_denser_towards_the_end():
    every = {"every": "2 epochs", "after": "70%", "then": "2 steps"}
    fit(mlp(), DATA, DATA, epochs=7, eval_every=every, directory="run")
    assert [row["step"] for row in logged("run") if row["split"] == "valid"] == [
        6,
        12,
        16,
        18,
        20,
        21,
    ]


def test_threads():
    counts = watched(model := mlp(), lambda *_: torch.get_num_threads())
    fit(model, DATA, steps=1, threads=2)
    assert set(counts) == {2} and torch.get_num_threads() == 1


def test_a_kernel_with_no_deterministic_form():
    def put(*_):
        torch.zeros(1).put_(torch.tensor([0]), torch.ones(1))

    def build():
        model = mlp()
        model.register_forward_hook(put)
        return model

    assert not fit(build(), DATA, directory="run").exact
    assert "put_" in str(record("run"))
    assert not fit(mlp(), DATA, deterministic=False).exact
    with pytest.raises(stoker.TrainingError, match=r"deterministic is true, but put_"):
        fit(build(), DATA, deterministic=True)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no GPU")
def test_a_device_that_is_not_there():
    with pytest.raises(stoker.ConfigError, match="torch sees 0"):
        fit(mlp(), DATA, device="cuda")


def process_state():
    loggers = [logging.getLogger(), logging.getLogger("stoker")]
    return {
        "random": (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]),
        "torch": torch.get_rng_state().tolist(),
        "threads": (torch.get_num_threads(), torch.is_grad_enabled()),
        "kernels": (torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "logging": [(each.level, each.propagate, list(each.handlers)) for each in loggers],
        "warnings": (warnings.showwarning, list(warnings.filters)),
        "process": (dict(os.environ), list(sys.path), sys.excepthook, sys.stdout, Path.cwd()),
        "running": {thread for thread in threading.enumerate() if not thread.daemon},
    }


@pytest.mark.parametrize("fails", [False, True])
def test_the_process_is_left_as_it_was_found(fails):
    model, data = (
        mlp(4, 1, nn.Dropout()),
        [(x, y + fails * 1e30) for x, y in zip(*DATA, strict=True)],
    )
    with torch.no_grad():
        before = process_state()
        trainer = stoker.Trainer(model, epochs=1, threads=2, workers=1, directory="run")
        with pytest.raises(stoker.TrainingError) if fails else warnings.catch_warnings():
            trainer.fit(data, 0.2)
        trainer.evaluate(DATA), trainer.predict(DATA[0]), trainer.extract(DATA[0])
        assert process_state() == before
    assert all(parameter.grad is None for parameter in model.parameters())
